"""A structured circuit as a tree of tensors: in canonical form, or in the gauge that was given.

The layers over one set of variables, a *scope*, become one node. From the inputs up, the layers
that leave a scope are written in terms of the units of the nodes below, and that matrix is factored
as L Q with Q Q† = I. Q becomes the scope's tensor, and L goes on to the scope above. What is left
at the root is √Z. The given gauge comes from the same sweep with a diagonal L.

Each row of such a matrix has a power of two. One for the whole layer would not do: in a bad gauge a
unit can be 10⁻⁴⁰⁰ of its neighbour at one bond, and matter just as much in the end.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from squnitary._checks import require_room
from squnitary._compiler.host.forward import log_amplitudes, spliced_rows
from squnitary._compiler.host.matrices import lq, transform, transform_axes, unfold
from squnitary._compiler.host.tree import Node, Tree, to_circuit
from squnitary._compiler.numbers import Scaled, scaled
from squnitary.circuit.ir import Circuit, Input, Sum
from squnitary.circuit.products import KRONECKER, Product, ProductKind
from squnitary.circuit.square import require_structured

_LEAST_WEIGHT = 2.0**-30  # with which a unit is read, so that single precision holds its square
_MAX_CHILDREN = 32  # a tensor has one axis for each child, and NumPy allows few more
_FAR_BETTER = 1000  # near a zero of ψ every gauge is inexact, some a little more than others


def require_tree_network(circuit: Circuit) -> None:
    """Raise a CircuitError unless the circuit is smooth and structured."""
    require_structured(circuit, "Only a structured circuit is a tree tensor network")


class Network:
    """The normalised state of a smooth, structured circuit, as trees in double precision.

    Attributes:
        canonical: The tree whose units are orthonormal.
        log_norm: log Z of the circuit as it was given.

    Raises:
        ValueError: The tree would be too large, a weight is not finite, or ψ is zero everywhere.
    """

    def __init__(self, circuit: Circuit, weights: Mapping[int, np.ndarray]) -> None:
        self._circuit = circuit
        self._scopes = _scopes(circuit)
        _require_room(circuit, self._scopes, is_canonical=True)
        dtype = np.result_type(np.float64, *{weight.dtype for weight in weights.values()})
        self._weights = {index: np.asarray(weight, dtype) for index, weight in weights.items()}
        for index, weight in self._weights.items():
            if not np.isfinite(weight).all():
                raise ValueError(f"The weight of layer {index} holds NaN or infinity.")
        self._sweep = _Sweep(circuit, self._weights, self._scopes, None)
        if not self._sweep.lengths[-1].mantissa.any():
            raise ValueError("The amplitude is zero everywhere, so it defines no distribution.")
        self.canonical = self._sweep.tree
        self.log_norm = 2 * self._sweep.lengths[-1].log().item().real

    @cached_property
    def given(self) -> Tree:
        """The circuit's units, less those that nothing reads, each divided by its norm."""
        _require_room(self._circuit, self._scopes, is_canonical=False)
        return _trimmed(
            _Sweep(self._circuit, self._weights, self._scopes, self._sweep.lengths).tree
        )

    def faithful(self, dtype: DTypeLike | None) -> Tree:
        """The canonical tree, unless it loses rare rows in this precision."""
        return self.given if self.loses_rare_rows(dtype) else self.canonical

    def loses_rare_rows(self, dtype: DTypeLike | None) -> bool:
        """Whether the canonical tree, rounded to `dtype`, is wrong where the given one is right.

        None stands for JAX's precision. The circuit's own weights are taken as exact.
        """
        info = np.finfo(dtype or jax.dtypes.canonicalize_dtype(np.float64))
        sizes = map(np.abs, self.canonical.tensors)
        underflows = any(((size > 0) & (size < info.tiny)).any() for size in sizes)
        if self._sweep.largest_overlap < 100 * info.eps and not underflows:
            return False  # the units were orthogonal already
        rng = np.random.default_rng(0)
        rows = spliced_rows(self.canonical, rng)
        exact = log_amplitudes(self._circuit, self._weights.__getitem__, rows)
        is_possible = np.isfinite(exact)
        exact = exact[is_possible] - self._sweep.lengths[-1].log().item()

        def relative_errors(tree: Tree) -> np.ndarray:
            circuit, weights = to_circuit(tree)

            def rounded(layer: int) -> np.ndarray:
                # Noise stands for the rounding of the weights, and for that of the queries.
                noise = float(info.eps) * rng.uniform(-1, 1, weights[layer].shape)
                return weights[layer] * (1 + noise) * (np.abs(weights[layer]) >= info.tiny)

            logs = log_amplitudes(circuit, rounded, rows[is_possible]) - exact
            return np.abs(np.exp(np.clip(logs.real, -50, 50) + 1j * logs.imag) - 1)

        errors = np.minimum(relative_errors(self.canonical), 1)
        is_wrong = errors > info.eps ** (1 / 3)
        if not is_wrong.any():
            return False
        return bool((is_wrong & (errors > _FAR_BETTER * relative_errors(self.given))).any())


def _trimmed(tree: Tree) -> Tree:
    """The tree without its unread units, and with each tiny weight spread over the nodes below."""
    tensors = tree.tensors
    for index in range(tree.root, -1, -1):
        for axis, child in enumerate(tree.nodes[index].children, 1):
            largest = np.abs(unfold(tensors[index], axis)).max(1)
            read = np.flatnonzero(largest)
            factors = np.minimum(largest[read] / _LEAST_WEIGHT, 1)
            tensors[index] = transform(np.diag(1 / factors), tensors[index].take(read, axis), axis)
            tensors[child] = transform(np.diag(factors), tensors[child][read])
    return tree.with_tensors(tensors)


@dataclass(eq=False)
class _Scope:
    """The layers over one set of variables."""

    first: int  # the smallest variable
    size: int
    layers: list[int] = field(default_factory=list)
    outputs: set[int] = field(default_factory=set)  # the layers that the scope above reads
    # For each product of several inputs, the scopes of those inputs.
    products: dict[int, list["_Scope"]] = field(default_factory=dict)
    is_pairwise: bool = False  # whether the children are joined two at a time, as ((a, b), c)

    @property
    def children(self) -> list["_Scope"]:
        children = next(iter(self.products.values()), [])
        return sorted(children, key=lambda child: child.first) if self.is_pairwise else children


def _scopes(circuit: Circuit) -> list[_Scope]:
    """The scopes of a smooth, structured circuit, children first."""
    scopes: dict[tuple[int, int], _Scope] = {}  # in a tree, `first` and `size` tell them apart
    scope_of: list[_Scope] = []  # by layer
    for index, layer in enumerate(circuit.layers):
        below = [scope_of[i] for i in layer.inputs]
        parts = below[:1] if isinstance(layer, Sum) else below
        if isinstance(layer, Input):
            key = layer.variable, 1
        else:
            key = min(part.first for part in parts), sum(part.size for part in parts)
        scope = scopes.setdefault(key, _Scope(*key))
        scope_of.append(scope)
        scope.layers.append(index)
        if isinstance(layer, Product) and len(below) > 1:
            scope.products[index] = below
            # Where inputs share an axis, one tensor would be exponentially larger than the weight.
            axes = len(layer.product.shape(circuit.input_widths(index)))
            scope.is_pairwise |= len(below) > max(2, min(axes, _MAX_CHILDREN))
            for i in layer.inputs:
                scope_of[i].outputs.add(i)
    scope_of[-1].outputs.add(circuit.root)
    return sorted(scopes.values(), key=lambda scope: scope.layers[-1])


def _require_room(circuit: Circuit, scopes: list[_Scope], is_canonical: bool) -> None:
    """Estimate, from shapes alone, the numbers that the circuit's tree takes."""
    widths: dict[_Scope, int] = {}
    entries = 0
    for scope in scopes:
        below = [widths[child] for child in scope.children] or [circuit.bases[scope.first].size]
        while scope.is_pairwise and len(below) > 2:
            rows = sum(circuit.widths[i] for i in scope.products)
            columns = below[0] * below[1]
            below[:2] = [min(rows, columns) if is_canonical else rows]
            entries += below[0] * columns
        rows = sum(circuit.widths[i] for i in scope.outputs)
        widths[scope] = min(rows, math.prod(below)) if is_canonical else rows
        entries += rows * math.prod(below)
    what = "The circuit's tensors, with Kronecker products only,"
    require_room(entries, what, "Use a narrower circuit.")


class _Layer(NamedTuple):
    """A layer's units, in terms of the products of the units of the nodes below.

    That matrix is the Kronecker product of `factors`, which is formed only if it must be. Its row i
    is the layer's unit `units[i]`.
    """

    factors: Sequence[Scaled]
    units: np.ndarray | slice = slice(None)

    def formed(self) -> Scaled:
        matrix = _multiplied(KRONECKER, self.factors)
        if isinstance(self.units, slice):
            return matrix
        order = np.argsort(self.units)
        return matrix.map(lambda array: array[order])

    def read_by(self, weight: np.ndarray) -> Scaled:
        """The weight times the matrix, one factor at a time."""
        # The factors' exponents move into the columns of the weight, and from there to its rows. A
        # unit that is zero has an arbitrary exponent, which must not count.
        exponents = reduce(np.add.outer, [factor.exponent[:, 0] for factor in self.factors])
        counts = reduce(np.multiply.outer, [factor.mantissa.any(1) for factor in self.factors])
        block = weight[:, self.units] * counts.ravel()
        mantissa, exponent, _ = scaled(block, (), exponents.ravel()).shared((1,))
        matrices = [factor.mantissa.T for factor in self.factors]
        tensor = transform_axes([None, *matrices], mantissa.reshape(-1, *counts.shape))
        return scaled(unfold(tensor, 0), (1,), exponent)


def _multiplied(kind: ProductKind, factors: Sequence[Scaled]) -> Scaled:
    """The matrix of a product of layers. A unit's row is the outer product of its factors' rows."""

    def of_two(a: Scaled, b: Scaled) -> Scaled:
        rows = kind.combine(np.multiply, a.mantissa[:, :, None], b.mantissa[:, None])
        return scaled(unfold(rows, 0), (1,), kind.combine(np.add, a.exponent, b.exponent))

    return reduce(of_two, factors)


class _Sweep:
    """Builds a `tree`, one scope at a time from the inputs up.

    It is the canonical tree, or with the `lengths` of a canonical sweep that of the given gauge.

    Attributes:
        lengths: By node, a column with the norm of each unit of the layers that leave it.
        largest_overlap: Of two such units, relative to their norms.
    """

    def __init__(
        self,
        circuit: Circuit,
        weights: Mapping[int, np.ndarray],
        scopes: list[_Scope],
        lengths: list[Scaled] | None,
    ) -> None:
        self.tree = Tree(
            [], circuit.bases, lengths is None, circuit.charges and circuit.charges.states
        )
        self.lengths = lengths or []
        self.largest_overlap = 0.0
        self._circuit = circuit
        self._node_of: dict[_Scope, int] = {}
        self._outputs: dict[int, Scaled] = {}  # layers in terms of the units of their scope's node
        for scope in scopes:
            self._add(scope, weights)

    def _add(self, scope: _Scope, weights: Mapping[int, np.ndarray]) -> None:
        """Add the node of a scope whose children have theirs."""
        children, values = self._products(scope)
        for index in scope.layers:
            layer = self._circuit.layers[index]
            if isinstance(layer, Input):
                values[index] = _Layer([scaled(weights[index], (1,))])
            elif isinstance(layer, Sum):
                starts = accumulate(self._circuit.input_widths(index), initial=0)
                blocks = [weights[index][:, start:stop] for start, stop in pairwise(starts)]
                terms = map(_Layer.read_by, [values[i] for i in layer.inputs], blocks)
                values[index] = _Layer([reduce(lambda a, b: a.plus(b).normalised(), terms)])
            elif len(layer.inputs) == 1:
                values[index] = values[layer.inputs[0]]
        outputs = {index: values[index].formed() for index in sorted(scope.outputs)}
        self._outputs |= self._append(outputs, children, scope.first)
        self._node_of[scope] = self.tree.root

    def _products(self, scope: _Scope) -> tuple[list[int], dict[int, _Layer]]:
        """The children of the scope's node, and its products in terms of their units."""
        children = [self._node_of[child] for child in scope.children]
        kinds: dict[int, ProductKind] = {}
        factors: dict[int, list[Scaled]] = {}  # of each product, in the order of the children
        units: dict[int, np.ndarray] = {}  # the product's units, as that order would have them
        for index, below in scope.products.items():
            layer = self._circuit.layers[index]
            assert isinstance(layer, Product)
            order = [below.index(child) for child in scope.children]
            widths = self._circuit.input_widths(index)
            kind = kinds[index] = layer.product
            factors[index] = [self._outputs[layer.inputs[i]] for i in order]
            units[index] = np.array(kind.strides(widths))[order] @ kind.units(
                [widths[i] for i in order]
            )
        while scope.is_pairwise and len(children) > 2:
            pairs = {index: _multiplied(kinds[index], factors[index][:2]) for index in factors}
            for index, pair in self._append(pairs, children[:2], scope.first).items():
                factors[index][:2] = [pair]
            children[:2] = [self.tree.root]
        values = {}
        for index, kind in kinds.items():
            # The inputs that share an axis of the product's grid become one factor.
            step = len(children) // len(kind.shape([1] * len(children)))
            groups = [factors[index][i : i + step] for i in range(0, len(children), step)]
            values[index] = _Layer([_multiplied(kind, group) for group in groups], units[index])
        return children, values

    def _append(
        self, layers: dict[int, Scaled], children: list[int], first: int
    ) -> dict[int, Scaled]:
        """Add a node whose units span the layers, and return the layers in terms of those units."""
        mantissas, exponents, _ = zip(*layers.values(), strict=True)
        units = Scaled(np.concatenate(mantissas), np.concatenate(exponents))
        left, rows = self._orthonormal(units) if self.tree.is_canonical else self._normal(units)
        widths = [len(self.tree.nodes[child].tensor) for child in children] or [-1]
        self.tree.nodes.append(Node(rows.reshape(len(rows), *widths), tuple(children), first))
        bands = pairwise(accumulate(map(len, mantissas), initial=0))
        parts = [Scaled(left.mantissa[i:j], left.exponent[i:j]) for i, j in bands]
        return dict(zip(layers, parts, strict=True))

    def _orthonormal(self, units: Scaled) -> tuple[Scaled, np.ndarray]:
        left, rows = lq(units.mantissa)
        lengths = np.linalg.norm(left, axis=1, keepdims=True)
        self.lengths.append(Scaled(lengths, units.exponent))
        # Orthogonal units leave L one entry in each row and column.
        sizes = np.sort(np.abs(left) / np.where(lengths > 0, lengths, 1), axis=0)
        self.largest_overlap = max(self.largest_overlap, sizes[:-1].max(initial=0))
        return Scaled(left, units.exponent), rows

    def _normal(self, units: Scaled) -> tuple[Scaled, np.ndarray]:
        """Each unit that is not zero becomes a row, divided by its norm."""
        lengths, exponent, _ = self.lengths[len(self.tree.nodes)]
        kept = np.flatnonzero(lengths)
        rows = units.at(exponent).mantissa[kept] / lengths[kept]
        return Scaled(np.diag(lengths[:, 0])[:, kept], exponent), rows
