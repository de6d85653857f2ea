"""The lowest state of an operator on a binary tree, by one local problem after another (DMRG).

The centre of orthogonality walks round the tree. All other tensors are isometries towards it, so
the energy is a quadratic form in the centre's tensor, and Lanczos's method lowers it. The form is
made of the operator's *channels* (lower/channels.py) on the tensor's three legs. A *block* is a
channel's matrix between the units of one leg.

A bond may take a few more units than its width, in the directions that the operator leads to. The
next crossing keeps the best of old and new, which is also how units move between sectors.

Such sweeps only go downhill, and stop at any eigenstate: a particle never leaves a deep well for a
deeper one far away. So `cooled` first follows exp(−βH) from a state that holds all configurations
alike. At every β the ground state has gained more weight than any other, so it is the last that a
narrow bond would drop. This is the local Krylov method of time evolution, in imaginary time.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import combinations_with_replacement

import numpy as np

from squnitary._compiler.host.matrices import lq, refold, schmidt, transform, transform_axes, unfold
from squnitary._compiler.host.tree import Leg, Overlap, Tree, gram, to_circuit
from squnitary._compiler.lower.channels import CLOSED, IDENTITY, Factors, channel_entries
from squnitary._compiler.lower.folds import fold
from squnitary.circuit.charges import conserving, with_units

UP, LEFT, RIGHT = AXES = range(3)  # at a leaf, LEFT is the variable and RIGHT has size 1
# The channel whose block is the identity. What lies above a closed term is the identity.
_PLAIN = (CLOSED, IDENTITY, IDENTITY)

_LEAST_SPARE_UNITS = 4
_SPARE_FRACTION = 8  # a bond takes one spare unit for so many of its width
_UNUSED = 1e-14  # a Schmidt value that is mere rounding
# The neighbours will change the local problem anyway, so a rough answer is the quicker way.
_LANCZOS_STEPS = 12
_RESIDUAL_LEFT = 0.03
_COOLING_STEPS = 48  # since a penalty term can make the range of energies far wider than the gaps
_LARGE_TENSOR = 4096  # entries, above which arithmetic costs more than Python does

# In cooling, each sweep adds a multiple of the last one's time. The unit is one variable's energy.
_FIRST_TIME = 0.125
_TIME_GROWTH = 3
# Cooling ends when a sweep gains less than this for each variable. Terms that are a thousand times
# weaker than the rest, and so still hot when those have frozen, gain more.
_COLD = 1e-7
_MAX_COOLING_SWEEPS = 14
_MAX_SECTORS = 64  # on one bond of the hot state

Mix = dict[int, complex]  # a sum of one leg's channels: the coefficient of each
Product = tuple[Mix, Mix, Mix]  # by axis
Matrices = list[np.ndarray | None]  # by axis. None is the identity


class Problem:
    """What stays the same from sweep to sweep: the tree, the operator and the states to avoid.

    Args:
        tree: A binary tree, of which only the shape counts.
        terms, coefficients, matrices: A Hermitian operator, as `channel_entries` numbers them.
        others: Normalised states on the same nodes, to stay orthogonal to.

    Attributes:
        products: By leg, the node's part of the operator, with one channel of that leg in each.
        bound: No eigenvalue is larger in size.
        spread: About the energy's standard deviation in a random state.
        penalty: What a fidelity of 1 with one of the others costs. It exceeds any gap.
        strongest: By variable, its matrix in the largest term that it is in.
    """

    def __init__(
        self,
        tree: Tree,
        terms: Sequence[Factors],
        coefficients: np.ndarray,
        matrices: np.ndarray,
        others: Sequence[Tree],
    ) -> None:
        self.tree = tree
        self.others = others
        self.matrices = matrices
        norms = np.linalg.norm(matrices, 2, axis=(1, 2))
        sizes = np.abs(coefficients[-len(terms) :])
        sizes *= [bool(term) * norms[[number for _, number in term]].prod() for term in terms]
        self.bound = float(sizes.sum()) or 1.0
        self.spread = float(np.linalg.norm(sizes)) or 1.0
        self.penalty = 3 * self.bound
        self.strongest = {v: matrices[number] for i in sizes.argsort() for v, number in terms[i]}
        self.products: dict[Leg, list[Product]] = {}
        values = coefficients.tolist()
        by_node = channel_entries(fold(to_circuit(tree)[0]), terms).values()
        for index, (node, [listed]) in enumerate(zip(tree.nodes, by_node, strict=True)):
            entries = defaultdict(int)
            # The channels of a variable are the identity and then the matrices.
            for result, left, right, coefficient in listed:
                entries[result, left + (not node.children), right] += values[coefficient]
            entries[IDENTITY, IDENTITY, IDENTITY] = 1
            self.products |= {(index, axis): _grouped(entries, axis) for axis in AXES}


def cooled(problem: Problem, width: int, rng: np.random.Generator) -> Tree:
    """A state near the lowest, with about `width` units on each bond. It depends on no start."""
    tree = _hot_state(problem, rng)
    sweeper = Sweeper(problem, tree, [width] * len(tree.nodes), rng)
    scale = problem.spread / np.sqrt(len(tree.bases))  # of the energy of one variable
    for number in range(_MAX_COOLING_SWEEPS):
        before = sweeper.objective()
        sweeper.sweep(expands=True, time=_FIRST_TIME * _TIME_GROWTH**number / scale)
        if number > 2 and before - sweeper.objective() < _COLD * scale * len(tree.bases):
            break
    # Levels that are still mixed are close together, and Lanczos's method tells them apart.
    sweeper.sweep(expands=True)
    return sweeper.tree()


def _hot_state(problem: Problem, rng: np.random.Generator) -> Tree:
    """A product state that favours no value of any variable, cut down to the rows with the total.

    Its signs and sizes vary at random, so that no symmetry hides the ground state from it.
    """
    tree = problem.tree
    # Without charges there is one sector, of charge zero.
    states = tree.charges or tuple(((0,),) * basis.size for basis in tree.bases)
    circuit, _ = to_circuit(replace(tree, charges=states))
    total = tuple(circuit.unit_charges[-1][0].tolist())
    layers = list(circuit.weight_shapes)
    room = dict.fromkeys(layers, [total] * _MAX_SECTORS) | {circuit.root: [total]}
    units = conserving(with_units(circuit, states, room), states, total).unit_charges
    sectors = {layer: sorted(set(map(tuple, units[layer].tolist()))) for layer in layers}
    circuit = with_units(circuit, states, sectors)
    tensors = []
    for layer, (like, children, variable) in zip(layers, tree.nodes, strict=True):
        weight = circuit.allowed_entries(layer).astype(like.dtype)
        if not children:
            size = weight.shape[1]
            # The values to treat alike are the eigenstates of the variable's strongest coupling.
            matrix = problem.strongest.get(variable, np.eye(size))[:size, :size]
            _, eigenstates = np.linalg.eigh(np.real((matrix + matrix.T) * (weight.T @ weight)))
            weight *= eigenstates @ (rng.choice([-1, 1], size) * rng.uniform(0.8, 1.2, size))
        tensors.append(weight)
    return tree.with_weights(tensors)


def _grouped(entries: Mapping[tuple[int, ...], complex], axis: int) -> list[Product]:
    """The entries as few products, each with a single channel along `axis`.

    Entries that also share a channel on a second leg are added up on the third. The second is one
    on which an entry is the identity, as that costs nothing, or else the one with fewer channels.
    """
    others = [other for other in AXES if other != axis]
    distinct = defaultdict(set)
    for channels in entries:
        for other in others:
            distinct[channels[axis], other].add(channels[other])
    products = {}
    for channels, coefficient in entries.items():
        channel = channels[axis]
        costs = [(channels[i] != _PLAIN[i], len(distinct[channel, i])) for i in others]
        shared, mixed = others if costs[0] <= costs[1] else others[::-1]
        empty = tuple({} if i == mixed else {channels[i]: 1} for i in AXES)
        product = products.setdefault((channel, shared, channels[shared]), empty)
        product[mixed][channels[mixed]] = coefficient
    return list(products.values())


class Sweeper:
    """A state that changes in place with each `sweep`. Between sweeps its centre is the root.

    Args:
        problem: The operator, and the states to avoid.
        tree: The start, on the problem's nodes. It need not be canonical or normalised.
        widths: The cap on each node's width.
        rng: For the spare units.
    """

    def __init__(
        self, problem: Problem, tree: Tree, widths: Sequence[int], rng: np.random.Generator
    ) -> None:
        self._tree = tree
        self._products = problem.products
        self._penalty = problem.penalty
        self._widths = widths
        self._rng = rng
        self._tensors = list(map(np.atleast_3d, tree.tensors))
        self._others = [Overlap(map(np.atleast_3d, other.tensors)) for other in problem.others]
        self._guides: list[Overlap] = []  # while it cools, the state before this sweep
        self._blocks: dict[Leg, dict[int, np.ndarray]] = {(tree.root, UP): {CLOSED: np.eye(1)}}
        # By leg, the charge that each unit brings into the node. An entry of the tensor is allowed
        # if its three add up to zero. Several charges are packed into one integer, by a sum with
        # random factors modulo 2⁶⁴. Without charges all are zero.
        self._charges: dict[Leg, np.ndarray] = {}
        self._complete: set[int] = set()  # nodes whose units span all states below
        for index in range(len(tree.nodes)):
            self._set_up(index, problem.matrices)
        self._tensors[-1] = self._tensors[-1] / np.linalg.norm(self._tensors[-1])
        self._charges[tree.root, UP] = -self._charges_through(tree.root, UP, self._tensors[-1])

    def sweep(self, expands: bool, time: float = np.inf) -> None:
        """Improve every tensor.

        Args:
            expands: Leave spare units on the bonds, beyond their widths.
            time: If finite, apply exp(−time · H) instead of seeking the lowest state.
        """
        self._guides = [Overlap(self._tensors)] if time < np.inf else []
        for source, destination in self._tree.tour(self._complete):
            # Only the last visit sees the spare units of all three bonds. Earlier ones gain little.
            if source[1] == UP:
                self._improve(source[0], time)
            self._move(source, destination, expands)
            self._look_through(source, destination)
        self._improve(self._tree.root, time)
        self._guides = []

    def narrow(self) -> None:
        """Cut the bonds to their widths."""
        for source, destination in self._tree.tour(self._complete):
            self._move(source, destination, expands=False)
            if source[1] == UP:  # only a local problem would read the blocks from above
                self._look_through(source, destination)

    def tree(self) -> Tree:
        """The state, in canonical form."""
        pairs = zip(self._tensors, self._tree.nodes, strict=True)
        tensors = [tensor if node.children else tensor[..., 0] for tensor, node in pairs]
        return replace(self._tree.with_tensors(tensors), is_canonical=True)

    def energy(self) -> float:
        """⟨ψ|H|ψ⟩, without H's constant term."""
        root = self._tensors[-1]
        return float(np.vdot(root, _applied(self._form(self._tree.root), root)).real)

    def fidelity(self) -> float:
        """The sum of |⟨other|ψ⟩|²."""
        projections = [other.projected(self._tree.root) for other in self._others]
        return float(sum(abs(np.vdot(other, self._tensors[-1])) ** 2 for other in projections))

    def objective(self) -> float:
        """What the sweeps lower."""
        return self.energy() + self._penalty * self.fidelity()

    def variance(self, most_numbers: int) -> float:
        """⟨H²⟩ − ⟨H⟩², or NaN if that would keep more than so many numbers for one node.

        From the leaves up, each bond gets ⟨O_c unit k|O_d unit l⟩ for all channels c and d. At the
        root that of the closed channel with itself is ‖Hψ‖².
        """
        nodes = sorted(set(range(len(self._tensors))) - self._complete)
        for index in nodes:
            count = len(self._products[index, UP])
            shape = self._tensors[index].shape
            if max((count * max(shape)) ** 2, count * math.prod(shape)) > most_numbers:
                return np.nan
        grams: dict[int, np.ndarray] = {}  # by node: (channels, channels, width, width)
        for index in nodes:
            grams[index] = self._grams(index, grams)
        square = grams[self._tree.root][CLOSED, CLOSED].item().real
        return max(square - self.energy() ** 2, 0.0)

    def _grams(self, index: int, grams: dict[int, np.ndarray]) -> np.ndarray:
        """A node's part of `variance`: a sum over the pairs of its products p and q."""
        products = self._products[index, UP]
        pairs = {i: self._pairs((index, i), [p[i] for p in products], grams) for i in (LEFT, RIGHT)}
        blocks = [self._matrices(index, product, UP) for product in products]
        legs = [frozenset(i for i in pairs if matrices[i] is not None) for matrices in blocks]

        @cache
        def half(p: int, axes: frozenset[int]) -> np.ndarray:
            """Where only one product of a pair acts on a leg, its block does. Many share that."""
            return transform_axes([blocks[p][i] if i in axes else None for i in AXES], tensor)

        tensor = self._tensors[index]
        channels = [channel for product in products for channel in product[UP]]
        shape = (max(*channels, CLOSED) + 1,) * 2 + (len(tensor),) * 2
        result = np.zeros(shape, np.result_type(tensor, *pairs.values()))
        for p, q in combinations_with_replacement(range(len(products)), 2):
            both = [pairs[i][p, q] if i in legs[p] & legs[q] else None for i in AXES]
            part = gram(
                half(p, legs[p] - legs[q]), transform_axes(both, half(q, legs[q] - legs[p]))
            )
            result[channels[p], channels[q]] += part
            result[channels[q], channels[p]] += (p != q) * part.conj().T
        return result

    def _pairs(self, leg: Leg, mixes: Sequence[Mix], grams: dict[int, np.ndarray]) -> np.ndarray:
        """(mixes, mixes, width, width): ⟨O_p unit k|O_q unit l⟩ on a leg that leads down."""
        children = self._tree.nodes[leg[0]].children
        if not children or children[leg[1] - LEFT] in self._complete:
            # The units span all states, so the blocks are the operators themselves.
            blocks = np.array([self._block(leg, mix) for mix in mixes])
            return blocks.conj().mT[:, None] @ blocks
        below = grams.pop(children[leg[1] - LEFT])
        dense = np.array([[mix.get(c, 0.0) for c in range(len(below))] for mix in mixes])
        return transform_axes([dense.conj(), dense], below)

    def _set_up(self, index: int, matrices: np.ndarray) -> None:
        """Make the node's children isometries, and look through them."""
        _, children, variable = self._tree.nodes[index]
        if not children:
            size = self._tensors[index].shape[LEFT]
            states = np.array(self._tree.charges[variable] if self._tree.charges else [[0]] * size)
            factors = np.random.default_rng(0).integers(2**62, size=states.shape[1])
            self._charges[index, LEFT] = states @ factors
            self._charges[index, RIGHT] = np.zeros(1, np.int64)
            self._blocks[index, LEFT] = dict(enumerate([np.eye(size), *matrices[:, :size, :size]]))
            self._blocks[index, RIGHT] = {IDENTITY: np.eye(1)}
        for axis, child in enumerate(children, LEFT):
            units = unfold(self._tensors[child], UP)
            units = units / np.linalg.norm(units)  # or the norm of a long chain would overflow
            is_whole = self._complete.issuperset(self._tree.nodes[child].children)
            if is_whole and units.shape[1] <= self._widths[child]:
                # There is room for every state below, so the sweeps need never go there.
                self._complete.add(child)
                factors = units, np.eye(units.shape[1], dtype=units.dtype)
            else:
                factors = lq(units)
            self._cross((child, UP), (index, axis), *factors)
            self._look_through((child, UP), (index, axis))

    def _improve(self, index: int, time: float) -> None:
        """Replace the centre by a tensor of lower energy."""
        up, left, right = (self._charges[index, axis] for axis in AXES)
        is_allowed = up[:, None, None] + left[:, None] + right == 0
        form = self._form(index)
        # Only a few digits of a correction matter, and single precision is twice as fast.
        has_single = is_allowed.size > _LARGE_TENSOR and 1e-15 < self._penalty < 1e15
        single = [[m if m is None else _in_single(m) for m in row] for row in form if has_single]
        projections = [other.projected(index) for other in self._others]

        def times_form(tensor: np.ndarray, is_correction: bool) -> np.ndarray:
            is_rough = is_correction and has_single
            result = _applied(single, _in_single(tensor)) if is_rough else _applied(form, tensor)
            for projection in projections:
                result = result + self._penalty * np.vdot(projection, tensor) * projection
            return is_allowed * (result if np.iscomplexobj(tensor) else np.real(result))

        start = self._guides[0].projected(index) if self._guides else self._tensors[index]
        self._tensors[index] = _evolved(times_form, start, time)

    def _move(self, source: Leg, destination: Leg, expands: bool) -> None:
        """Move the centre across a bond, which keeps its largest Schmidt values."""
        index, axis = source
        width = self._widths[index if axis == UP else destination[0]]
        weights, singular, rows = schmidt(unfold(self._tensors[index], axis))
        kept = np.flatnonzero(singular[:width] > _UNUSED)
        if self._guides:
            # Cooling never brings a sector back, so each keeps a unit, however unlikely it is now.
            charges = self._charges_through(index, axis, refold(rows, self._tensors[index], axis))
            leading = np.unique(charges, return_index=True)[1]
            kept = np.union1d(kept, np.sort(leading)[: 2 * width])
        weights = weights[:, kept] / np.linalg.norm(singular[kept])
        rows = rows[kept]
        if expands:
            spare = max(_LEAST_SPARE_UNITS, width // _SPARE_FRACTION)
            rows = self._with_spare_units(rows, source, spare + max(width - len(kept), 0))
            weights = np.pad(weights, ((0, 0), (0, len(rows) - len(kept))))
        self._cross(source, destination, weights, rows)

    def _with_spare_units(self, rows: np.ndarray, source: Leg, count: int) -> np.ndarray:
        """The orthonormal rows, and up to `count` more that the operator leads to.

        H moves the centre into the span of what each channel makes of it on its other two legs.
        Random combinations of those, more than are needed, find the directions of most weight.
        """
        index, axis = source
        centre = self._tensors[index]
        directions = np.zeros((count + len(rows) // 2, rows.shape[1]), rows.dtype)
        for form in self._forms(source).values():
            mix = self._rng.normal(size=(len(directions), centre.shape[axis]))
            reached = unfold(_applied(form, transform(mix, centre, axis)), axis)
            directions += reached if np.iscomplexobj(centre) else np.real(reached)
        rounding = 1e-8 * np.linalg.norm(directions)
        directions -= directions @ rows.conj().T @ rows
        # A unit has one charge, so the part in each sector is a direction of its own.
        charges = self._charges_of_columns(index, axis)
        parts = (charges == np.unique(charges)[:, None, None]) * directions
        _, lengths, spare = schmidt(parts.reshape(-1, len(charges)))
        spare = spare[:count][lengths[:count] > rounding]
        # What is left along the rows is below 10⁻⁸, so removing it leaves the others orthonormal.
        return np.concatenate([rows, spare - spare @ rows.conj().T @ rows])

    def _cross(self, source: Leg, destination: Leg, weights: np.ndarray, rows: np.ndarray) -> None:
        """Leave the orthonormal `rows` at the source, and pass their `weights` across the bond."""
        index, axis = source
        neighbour, its_axis = destination
        tensor = self._tensors[index] = refold(rows, self._tensors[index], axis)
        self._tensors[neighbour] = transform(weights.T, self._tensors[neighbour], its_axis)
        self._charges[destination] = self._charges_through(index, axis, tensor)
        self._charges[source] = -self._charges[destination]

    def _look_through(self, source: Leg, destination: Leg) -> None:
        """After `_cross`, find the blocks and overlaps that the destination sees on its leg."""
        index, axis = source
        tensor = self._tensors[index]
        forms = self._forms(source).items()
        blocks = {channel: gram(tensor, _applied(form, tensor), axis) for channel, form in forms}
        self._blocks[destination] = blocks | {_PLAIN[destination[1]]: np.eye(tensor.shape[axis])}
        for overlap in self._others + self._guides:
            overlap.extend(tensor, source, destination)

    def _charges_of_columns(self, index: int, axis: int) -> np.ndarray:
        """What the other two legs bring in, for each column of the `unfold` along an axis."""
        first, second = {UP: (LEFT, RIGHT), LEFT: (UP, RIGHT), RIGHT: (LEFT, UP)}[axis]
        return np.add.outer(self._charges[index, first], self._charges[index, second]).ravel()

    def _charges_through(self, index: int, axis: int, tensor: np.ndarray) -> np.ndarray:
        """The charge that each of a tensor's units along an axis carries out of the node."""
        return self._charges_of_columns(index, axis)[np.abs(unfold(tensor, axis)).argmax(1)]

    def _form(self, index: int) -> list[Matrices]:
        """The energy as a quadratic form in the centre's tensor."""
        return [self._matrices(index, product, None) for product in self._products[index, UP]]

    def _forms(self, source: Leg) -> dict[int, list[Matrices]]:
        """For each channel that leaves by a leg, but the identity, its form on the other two."""
        index, axis = source
        forms = defaultdict(list)
        for product in self._products[source]:
            [channel] = product[axis]
            if channel != (IDENTITY if axis == UP else CLOSED):
                forms[channel].append(self._matrices(index, product, axis))
        return forms

    def _matrices(self, index: int, product: Product, left_out: int | None) -> Matrices:
        """A product's matrix on each leg."""
        return [
            None if i == left_out or mix == {_PLAIN[i]: 1} else self._block((index, i), mix)
            for i, mix in enumerate(product)
        ]

    def _block(self, leg: Leg, mix: Mix) -> np.ndarray:
        """The sum of the channels' blocks. A channel that no term reaches has none."""
        blocks = self._blocks[leg]
        zero = np.zeros((len(self._charges[leg]),) * 2)
        return sum((mix[channel] * blocks[channel] for channel in mix if channel in blocks), zero)


def _applied(form: list[Matrices], tensor: np.ndarray) -> np.ndarray:
    """The sum of the products of matrices, applied to a tensor."""
    return reduce(np.add, (transform_axes(matrices, tensor) for matrices in form))


def _in_single(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex64 if np.iscomplexobj(array) else np.float32)


def _evolved(
    times_matrix: Callable[[np.ndarray, bool], np.ndarray], start: np.ndarray, time: float
) -> np.ndarray:
    """exp(−time · A) start, normalised, for a Hermitian map A. Its energy is no higher.

    This is Lanczos's method: A is replaced by its projection on the span of start, A start, and so
    on, which is tridiagonal. An infinite time gives the lowest eigenvector of that projection.
    `times_matrix` is told whether a vector is one of the later ones, which only correct the start.
    """
    steps = _LANCZOS_STEPS if time == np.inf else _COOLING_STEPS
    basis = np.empty((steps, start.size), start.dtype)
    basis[0] = start.ravel() / np.linalg.norm(start)
    projected = np.zeros((steps + 1, steps))
    result = np.ones(1)
    for size in range(1, steps + 1):
        vector = times_matrix(basis[size - 1].reshape(start.shape), size > 1).ravel()
        rounding = (1e-13 if size == 1 else 1e-6) * np.linalg.norm(vector)
        projected[size - 1, size - 1] = np.vdot(basis[size - 1], vector).real
        for _ in range(2):  # the second pass removes what rounding left of the earlier vectors
            vector = vector - (basis[:size] @ vector.conj()).conj() @ basis[:size]
        length = projected[size, size - 1] = np.linalg.norm(vector)
        levels, states = np.linalg.eigh(projected[:size, :size])
        result = states[:, 0]
        if time < np.inf:
            result = states @ (states[0] * np.exp(time * (levels[0] - levels)))
            result /= np.linalg.norm(result)
        # What the span lacks is a part of the first residual, and in `time` it changes little.
        enough = _RESIDUAL_LEFT * min(projected[1, 0], 1 / time or np.inf)
        if size == steps or length <= rounding or length * abs(result[-1]) <= enough:
            break
        basis[size] = vector / length
    return (result @ basis[: len(result)]).reshape(start.shape)
