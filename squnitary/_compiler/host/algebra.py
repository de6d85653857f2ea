"""States from states: conditioning, products and truncation; and overlaps and Schmidt spectra."""

import math
from collections.abc import Sequence
from itertools import compress
from operator import add

import numpy as np
from jax.typing import DTypeLike

from squnitary._checks import require_room
from squnitary._compiler.host.canonical import Network, require_tree_network
from squnitary._compiler.host.matrices import Exact, lq, refold, schmidt, transform, unfold
from squnitary._compiler.host.tree import Overlap, Tree, Weights, aligned, binary, to_circuit
from squnitary.bases import Basis, Categorical, Continuous, Discrete, Fourier, Hermite, Legendre
from squnitary.circuit.ir import Circuit, StateCharges


def conditioned(
    circuit: Circuit, weights: Weights, values: np.ndarray, dtype: DTypeLike
) -> tuple[Circuit, Weights, bool]:
    """The normalised state of the variables whose `values` (variables,) are NaN, given the others.

    Returns:
        Its circuit, its weights, and whether they are unitary. They are unless that would lose
        rare rows in `dtype`.

    Raises:
        CircuitError: The circuit is not structured.
    """
    require_tree_network(circuit)
    is_missing = np.isnan(values)
    weights = dict(weights)
    bases = list(circuit.bases)
    for variable in np.flatnonzero(~is_missing):
        basis = bases[variable]
        is_outside = (
            isinstance(basis, Continuous) and not basis.low <= values[variable] <= basis.high
        )
        # The functions are right up to a positive factor, which normalising removes.
        functions = (
            np.zeros((1, basis.size))
            if is_outside
            else basis.scaled_functions(values[[variable]])[0]
        )
        for layer in circuit.input_layers[variable]:
            weights[layer] = weights[layer] @ functions.T
        bases[variable] = Categorical(1)  # its only value is the observed one
    # One value may favour just the rows that the canonical form would lose.
    given = Network(Circuit(circuit.layers, bases), weights).given
    numbers = np.where(is_missing, np.cumsum(is_missing) - 1, -1).tolist()
    nodes = [node._replace(first=numbers[node.first]) for node in given.nodes]
    charges = circuit.charges and tuple(compress(circuit.charges.states, is_missing))
    rest = Tree(nodes, tuple(compress(bases, is_missing)), False, charges).without_constants()
    result = Network(*to_circuit(rest)).faithful(dtype)
    return *to_circuit(result), result.is_canonical


def product(a: Tree, b: Tree) -> Tree:
    """The state ψₐ ψ_b, not normalised, on the binary form of a's tree.

    In general each unit is the product of a unit of a and a unit of b. But a small region has fewer
    *points*, joint values of its variables on their quadrature grids, than such pairs. Its units
    are then one for each point, where both factors are mere numbers. So a node is never wider than
    its region needs, and the pairs of two input layers are seldom formed.

    Raises:
        ValueError: The trees or the domains differ, or the result would be too large.
    """
    a = binary(a)
    b = aligned(binary(b), a)
    bases = tuple(map(_product_basis, range(len(a.bases)), a.bases, b.bases))
    grids = [basis.quadrature() for basis in bases]
    by_points = _nodes_by_points(a, b, [len(points) for points, _ in grids])
    at_points: dict[int, list[np.ndarray]] = {}  # for a and for b: (points, units)
    tensors = []
    for index, (_, children, variable) in enumerate(a.nodes):
        x, y = a.nodes[index].tensor, b.nodes[index].tensor
        if not children:  # a leaf's child is its variable, which is by points
            points = grids[variable][0]
            x = x @ np.transpose(a.bases[variable].functions(points))
            y = y @ np.transpose(b.bases[variable].functions(points))
        for axis, child in enumerate(children, 1):
            if child in by_points:
                x, y = map(transform, at_points.pop(child), (x, y), (axis, axis))
        if index in by_points:
            # Each point's scale stays in the tensor, so that the values never underflow.
            values = [unfold(x, 0).T, unfold(y, 0).T]
            sizes = [np.abs(value).max(1, keepdims=True) for value in values]
            at_points[index] = [
                v / np.where(s > 0, s, 1) for v, s in zip(values, sizes, strict=True)
            ]
            tensor = np.diagflat(sizes[0] * sizes[1]).reshape(-1, *x.shape[1:])
        else:
            tensor = _paired(x, y, [False, *([child in by_points for child in children] or [True])])
        if not children:  # from the values at the points to the coefficients in the basis
            points, weights = grids[variable]
            tensor = (tensor * weights) @ bases[variable].functions(points).conj()
        tensors.append(tensor)
    return Tree(a.with_tensors(tensors).nodes, bases, False, _both_charges(a.charges, b.charges))


def _nodes_by_points(a: Tree, b: Tree, points: Sequence[int]) -> set[int]:
    """The nodes of a product that have a unit for each point. Raises if it would be too large."""
    by_points: set[int] = set()
    widths: list[int] = []
    entries = 0
    for index, (node, other) in enumerate(zip(a.nodes, b.nodes, strict=True)):
        below = [widths[child] for child in node.children] or [points[node.first]]
        pairs = len(node.tensor) * len(other.tensor)
        if by_points.issuperset(node.children) and math.prod(below) < pairs:
            by_points.add(index)
        widths.append(math.prod(below) if index in by_points else pairs)
        entries += widths[-1] * math.prod(below)
    require_room(entries, "The product", "Compress the two models first.")
    return by_points


def _paired(x: np.ndarray, y: np.ndarray, shared: Sequence[bool]) -> np.ndarray:
    """The Kronecker product of two tensors, but entry by entry along the `shared` axes."""
    axes = range(x.ndim)
    left = np.expand_dims(x, [2 * axis + 1 for axis in axes])
    right = np.expand_dims(y, [2 * axis + shared[axis] for axis in axes])
    grid = left * right
    return grid.reshape(np.reshape(grid.shape, (-1, 2)).prod(1))


def _both_charges(a: StateCharges | None, b: StateCharges | None) -> StateCharges | None:
    if a is None or b is None or a == b:
        return a or b
    return tuple(tuple(map(add, *of_variable)) for of_variable in zip(a, b, strict=True))


def _product_basis(variable: int, a: Basis, b: Basis) -> Basis:
    """The smallest of our bases that holds every product of a function of a and one of b."""
    if isinstance(a, Discrete) and isinstance(b, Discrete) and a.states == b.states:
        return Categorical(a.states)
    is_ours = {type(a), type(b)} <= {Fourier, Hermite, Legendre}  # a subclass has other functions
    # Degrees and frequencies add. Two Gaussians of one scale give one that is √2 narrower.
    match a, b:
        case Legendre(), Legendre() if is_ours and (a.low, a.high) == (b.low, b.high):
            return Legendre(a.size + b.size - 1, a.low, a.high)
        case Fourier(), Fourier() if is_ours and (a.low, a.high) == (b.low, b.high):
            return Fourier(2 * (a.size // 2 + b.size // 2) + 1, a.low, a.high)
        case Hermite(), Hermite() if is_ours and (a.center, a.scale) == (b.center, b.scale):
            return Hermite(a.size + b.size - 1, a.center, a.scale / math.sqrt(2))
    raise ValueError(
        f"Variable {variable} has {a!r} in one model and {b!r} in the other. A product needs "
        "discrete bases with the same states, or Legendre, Fourier or Hermite bases that differ "
        "only in size."
    )


def log_inner_product(a: Tree, b: Tree) -> complex:
    """log ⟨a|b⟩, with an exponent for each pair of units. The errors are those of `aligned`."""
    a = binary(a)
    overlap = Overlap(map(Exact, aligned(binary(b), a).tensors))
    for source, destination in a.tour():
        if source[1] == 0:
            overlap.extend(Exact(a.nodes[source[0]].tensor), source, destination)
    above = (a.root, 0)
    overlap.extend(Exact(a.nodes[-1].tensor), above, above)
    return complex(overlap.matrices[above].number.log().item())


def truncate(
    tree: Tree, width: int | None, input_width: int | None, cutoff: float
) -> tuple[Tree, float]:
    """A canonical tree with narrower bonds, and the sum of the weights εᵢ that each cut lost.

    The centre of orthogonality walks round the tree, and cuts on the way up. Each cut is made after
    all those below it, so together they are one orthogonal projection. The fidelity is then exactly
    Π (1 − εᵢ), which is positive and at least 1 − Σ εᵢ.

    Args:
        tree: In canonical form.
        width, input_width: The caps above inner nodes and above leaves, or None.
        cutoff: A cut keeps fewer units if the others' weight is less than this.
    """
    tensors = tree.tensors
    discarded = 0.0
    for (index, axis), (neighbour, its_axis) in tree.tour():
        if axis:
            left, rows = lq(unfold(tensors[index], axis))
        else:
            left, singular, rows = schmidt(unfold(tensors[index], axis))
            tails = np.cumsum(singular[::-1] ** 2)[::-1] / np.sum(singular**2)
            cap = width if tree.nodes[index].children else input_width
            kept = max(1, np.count_nonzero(tails[:cap] >= cutoff))
            discarded += float(tails[kept : kept + 1].sum())
            left = left[:, :kept] / np.linalg.norm(singular[:kept])
            rows = rows[:kept]
        tensors[index] = refold(rows, tensors[index], axis)
        tensors[neighbour] = transform(left.T, tensors[neighbour], its_axis)
    return tree.with_tensors(tensors), discarded


def density_factors(tree: Tree) -> dict[int, np.ndarray]:
    """By node of a canonical tree, C such that C C† is the reduced density matrix of its units.

    C has orthogonal columns, whose lengths are the Schmidt values in decreasing order.
    """
    factors = {tree.root: np.ones((1, 1))}
    for index in range(tree.root, -1, -1):
        centre = transform(factors[index].T, tree.nodes[index].tensor)
        for axis, child in enumerate(tree.nodes[index].children, 1):
            left, singular, _ = schmidt(unfold(centre, axis))
            factors[child] = left / np.linalg.norm(singular)
    return factors
