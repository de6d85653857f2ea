"""A tree of NumPy tensors, the form in which all of the algebra is done.

Axis 0 of a tensor is the bond to its parent, and each index along it is a *unit*: a function of the
variables below. The other axes are the bonds to its children, or at a leaf the variable's basis.
"""

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import pairwise
from typing import Generic, NamedTuple

import numpy as np

from squnitary._compiler.host.matrices import Tensor, lq, transform, transform_axes, unfold
from squnitary._compiler.numbers import scaled
from squnitary.bases import Basis
from squnitary.circuit.charges import with_units
from squnitary.circuit.ir import Circuit, Input, Layer, StateCharges, Sum
from squnitary.circuit.products import KRONECKER, Kronecker
from squnitary.regions.text import describe

Weights = dict[int, np.ndarray]  # by layer
Leg = tuple[int, int]  # one end of a bond: a node, and an axis of its tensor


class Node(NamedTuple):
    """A tensor shaped (width, *widths of the children), or (width, basis size) at a leaf."""

    tensor: np.ndarray
    children: tuple[int, ...]
    first: int  # the smallest variable below; at a leaf, its variable


@dataclass(frozen=True)
class Tree:
    """Nodes with children first and the root, of width 1, last.

    A tree is canonical when the units of every tensor are orthonormal. Its state then has norm 1.
    """

    nodes: list[Node]
    bases: tuple[Basis, ...]
    is_canonical: bool
    charges: StateCharges | None = None  # if it conserves any; those of its units then follow

    @property
    def root(self) -> int:
        return len(self.nodes) - 1

    @property
    def tensors(self) -> list[np.ndarray]:
        """A new list, which the caller may change and pass to `with_tensors`."""
        return [node.tensor for node in self.nodes]

    def with_tensors(self, tensors: Iterable[np.ndarray]) -> "Tree":
        pairs = zip(self.nodes, tensors, strict=True)
        return replace(self, nodes=[node._replace(tensor=tensor) for node, tensor in pairs])

    def with_weights(self, weights: Sequence[np.ndarray]) -> "Tree":
        """`with_tensors`, for the tensors as matrices (width, columns)."""
        shapes = ([len(weights[child]) for child in node.children] or [-1] for node in self.nodes)
        pairs = zip(weights, shapes, strict=True)
        return self.with_tensors(weight.reshape(len(weight), *shape) for weight, shape in pairs)

    def sizes(self, counted: Container[int] | None = None) -> list[int]:
        """The number of variables below each node: of all, or of those that are `counted`."""
        sizes: list[int] = []
        for _, children, variable in self.nodes:
            at_leaf = not children and (counted is None or variable in counted)
            sizes.append(sum(sizes[child] for child in children) + at_leaf)
        return sizes

    def variables(self, index: int) -> set[int]:
        """The variables below a node."""
        below = [index]
        for node in below:  # the list grows as it is read
            below.extend(self.nodes[node].children)
        return {self.nodes[node].first for node in below}

    def find_cut(self, side: Collection[int]) -> int | None:
        """The node over exactly these variables, or else that over all the others, if any."""
        counts = list(zip(self.sizes(side), self.sizes(), strict=True))
        wanted = [(len(side), len(side)), (0, len(self.bases) - len(side))]
        return next((counts.index(count) for count in wanted if count in counts), None)

    def unit_charges(self) -> list[np.ndarray]:
        """For each node (width, charges): those of what each unit's largest entry reads."""
        assert self.charges is not None
        charges: list[np.ndarray] = []
        for tensor, children, variable in self.nodes:
            below = [charges[child] for child in children] or [np.array(self.charges[variable])]
            of_columns = reduce(partial(KRONECKER.combine, np.add), below)
            charges.append(of_columns[np.abs(unfold(tensor, 0)).argmax(1)])
        return charges

    def without_constants(self) -> "Tree":
        """The same state up to a positive factor, without the leaves whose variable is −1.

        Such a leaf has one column. A subtree of them is a mere vector, which joins the node above
        it. Every `first` of an inner node is computed afresh.
        """
        kept: list[Node] = []
        new_position: dict[int, int] = {}
        vectors: dict[int, np.ndarray] = {}  # each as one row
        for index, (tensor, children, variable) in enumerate(self.nodes):
            tensor = transform_axes([None, *map(vectors.get, children)], tensor)
            remaining = tuple(new_position[child] for child in children if child in new_position)
            if remaining:
                tensor = tensor.reshape(
                    len(tensor), *(len(kept[child].tensor) for child in remaining)
                )
                variable = min(kept[child].first for child in remaining)
            elif children or variable < 0:
                vectors[index] = scaled(tensor.reshape(1, -1), (1,)).mantissa
                continue
            new_position[index] = len(kept)
            kept.append(Node(tensor, remaining, variable))
        return replace(self, nodes=kept)

    def tour(self, skipped: Container[int] = ()) -> Iterator[tuple[Leg, Leg]]:
        """Walk round the tree from the root, but not into the `skipped` nodes.

        Each bond is crossed downwards and later upwards. Yields the leg by which each crossing
        leaves a node, and that by which it enters the next.
        """
        path = [(self.root, 0)]  # from the root to the current node, each with its last axis done
        while path:
            index, axis = path.pop()
            children = self.nodes[index].children
            if axis < len(children):
                path.append((index, axis + 1))
                if children[axis] not in skipped:
                    yield path[-1], (children[axis], 0)
                    path.append((children[axis], 0))
            elif path:
                yield (index, 0), path[-1]


def to_circuit(tree: Tree) -> tuple[Circuit, Weights]:
    """An input layer for each leaf, and a sum over a Kronecker product for each other node."""
    layers: list[Layer] = []
    weights = {}
    outputs = []  # each node's last layer
    for tensor, children, variable in tree.nodes:
        if children:
            layers.append(Kronecker(tuple(outputs[child] for child in children)))
            layers.append(Sum((len(layers) - 1,), len(tensor)))
        else:
            layers.append(Input(variable, len(tensor)))
        outputs.append(len(layers) - 1)
        weights[outputs[-1]] = unfold(tensor, 0)
    circuit = Circuit(layers, tree.bases)
    if tree.charges is not None:
        units = [list(map(tuple, charges.tolist())) for charges in tree.unit_charges()]
        circuit = with_units(circuit, tree.charges, dict(zip(weights, units, strict=True)))
    return circuit, weights


def binary(tree: Tree) -> Tree:
    """The same state with two children a node, ordered by their smallest variables.

    Children a, b, c become ((a, b), c). A canonical tree stays canonical, and another keeps its
    gauge.
    """
    factorise = lq if tree.is_canonical else _beside_identity
    nodes: list[Node] = []
    new_position: list[int] = []
    for node in tree.nodes:
        order = np.argsort([tree.nodes[child].first for child in node.children])
        children = [new_position[node.children[i]] for i in order]
        tensor = node.tensor.transpose(0, *(order + 1)) if children else node.tensor
        split_off = []
        while tensor.ndim > 3:  # split the last child off, into a node above the others
            width, *others, last = tensor.shape
            left, rows = factorise(np.moveaxis(tensor, -1, 1).reshape(width * last, -1))
            split_off.append(left.reshape(width, last, -1).swapaxes(1, 2))
            tensor = rows.reshape(-1, *others)
        nodes.append(Node(tensor, tuple(children[:2]), node.first))
        for child in children[2:]:
            nodes.append(Node(split_off.pop(), (len(nodes) - 1, child), node.first))
        new_position.append(len(nodes) - 1)
    return replace(tree, nodes=nodes)


def _beside_identity(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and an identity, in the order with the smaller inner size. Nothing is rounded."""
    rows, columns = matrix.shape
    return (np.eye(rows), matrix) if rows < columns else (matrix, np.eye(columns))


def aligned(tree: Tree, like: Tree) -> Tree:
    """A binary tree's state on the nodes of another, in their order and that of their children.

    The two may have their roots on different bonds, as a chain that is read from the other end.

    Raises:
        ValueError: They have different bonds.
    """
    if len(tree.bases) != len(like.bases):
        raise ValueError(f"The models have {len(like.bases)} and {len(tree.bases)} variables.")
    nodes = _with_root_of(like, tree)
    # A leaf is known by its variable, and any other node by its children.
    by_content = {frozenset(node.children) or node.first: i for i, node in enumerate(nodes)}
    matches: list[int] = []
    tensors = []
    for index, (_, children, variable) in enumerate(like.nodes):
        wanted = tuple(matches[child] for child in children)
        match = by_content.get(frozenset(wanted) or variable)
        if match is None:
            raise ValueError(
                f"The models need one tree, but only the first has a region over "
                f"{describe(sorted(like.variables(index)))}."
            )
        matches.append(match)
        tensor = nodes[match].tensor
        tensors.append(tensor if nodes[match].children == wanted else tensor.mT)
    return replace(tree, nodes=like.with_tensors(tensors).nodes, is_canonical=False)


def _with_root_of(like: Tree, tree: Tree) -> list[Node]:
    """The tree's nodes, in no order, with its root moved to the bond on which `like` has its own.

    The root is a matrix on a bond. Moving it into a child and out by another leg only swaps two of
    that child's axes, and leaves an identity for the root. So the gauge is kept.
    """
    nodes = list(tree.nodes)
    target = tree.find_cut(like.variables(max(like.nodes[-1].children, default=0)))
    path = [] if target is None else [target]  # from there up to the root
    for index, node in enumerate(nodes):
        if path and path[-1] in node.children:
            path.append(index)
    for index, following in pairwise(reversed(path[:-1])):
        root = nodes[-1]
        is_left = root.children[0] == index
        tensor = transform(root.tensor[0].T if is_left else root.tensor[0], nodes[index].tensor)
        children = list(nodes[index].children)
        place = children.index(following)
        children[place] = root.children[is_left]
        nodes[index] = Node(tensor.swapaxes(0, place + 1), tuple(children), -1)
        nodes[-1] = Node(np.eye(tensor.shape[place + 1])[None], (following, index), -1)
    return nodes


def gram(bra: Tensor, ket: Tensor, axis: int = 0) -> Tensor:
    """The inner products of two tensors' slices along an axis, (bra's size, ket's size)."""
    return unfold(bra, axis).conj() @ unfold(ket, axis).swapaxes(0, 1)


class Overlap(Generic[Tensor]):
    """The inner product of a tree with a fixed one on the same nodes, built up bond by bond.

    The tensors are NumPy arrays, or `Exact` ones where the products could underflow.

    Attributes:
        kets: The tensors of the fixed tree.
        matrices: By leg, the inner products between the two trees' functions of all that lies
            beyond it. A leg that has none has the same orthonormal functions in both.
    """

    def __init__(self, kets: Iterable[Tensor]) -> None:
        self.kets = list(kets)
        self.matrices: dict[Leg, Tensor] = {}

    def projected(self, index: int, left_out: int | None = None) -> Tensor:
        """A node's ket in terms of the other tree's units, on all legs but one."""
        axes = range(len(self.kets[index].shape))
        matrices = [None if axis == left_out else self.matrices.get((index, axis)) for axis in axes]
        return transform_axes(matrices, self.kets[index])

    def extend(self, bra: Tensor, source: Leg, destination: Leg) -> None:
        """Cross a bond, from a node at which the other tree has the tensor `bra`."""
        self.matrices[destination] = gram(bra, self.projected(*source), source[1])
