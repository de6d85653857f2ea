"""Two circuits on one binary tree, as one whose nodes each hold a weight of both."""

from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from squnitary._compiler.lower.folds import Fold, Folded, Source
from squnitary._compiler.lower.nodes import ONE, InputShape, Node, Shape, SumShape, Term

Array = Any  # JAX's, which lowering does not import


class _Piece(NamedTuple):
    """The nodes of a joint fold that come from one fold of each circuit."""

    folds: tuple[int, int]
    is_swapped: bool  # whether the second circuit has the operands the other way round
    indices: np.ndarray  # (2, nodes): of the weights in those folds


class Paired(NamedTuple):
    first: Folded
    second: Folded
    joint: Folded  # each width is the larger of the two
    pieces: list[list[_Piece]]  # by joint fold

    def weights(self, first: list[Array], second: list[Array]) -> tuple[list[Array], list[Array]]:
        """From each circuit's weights by its own folds, its weights by the joint ones."""
        return self._joint_weights(0, first), self._joint_weights(1, second)

    def _joint_weights(self, side: int, weights: list[Array]) -> list[Array]:
        folded = (self.first, self.second)[side]
        xp = weights[0].__array_namespace__()

        def read(joint: Shape, piece: _Piece) -> Array:
            fold = piece.folds[side]
            is_swapped = piece.is_swapped and side == 1
            return _embedded(
                weights[fold][piece.indices[side]], folded.folds[fold].shape, joint, is_swapped
            )

        return [
            xp.concatenate([read(fold.shape, piece) for piece in pieces])
            for fold, pieces in zip(self.joint.folds, self.pieces, strict=True)
        ]


@lru_cache(maxsize=16)
def pair(first: Folded, second: Folded) -> Paired | None:
    """None unless both are the same binary tree."""
    if not (first.is_binary_tree and second.is_binary_tree):
        return None
    by_operands = {frozenset(node.operands): n for n, node in enumerate(second.nodes)}
    matches = [ONE]
    nodes = [first.nodes[ONE]]
    members: dict[Shape, dict[tuple[Any, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for index in first.computed:
        node = first.nodes[index]
        operands = [matches[operand] for operand in node.operands]
        if node.variable is not None:
            match = second.inputs[node.variable][0]
        elif (match := by_operands.get(frozenset(operands))) is None:
            return None
        matches.append(match)
        nodes.append(_joint_node(node, second.nodes[match], nodes))
        folds = first.places[index][0], second.places[match][0]
        members[nodes[-1].shape][folds, operands != second.nodes[match].operands].append(index)

    def piece(key: tuple[Any, ...], own: list[int]) -> _Piece:
        indices = [(first.places[n][1], second.places[matches[n]][1]) for n in own]
        return _Piece(key[0], key[1], np.array(indices).T)

    folds = tuple(
        Fold(shape, tuple(Source(None, (), tuple(own)) for own in by_key.values()))
        for shape, by_key in members.items()
    )
    places = {n: (number, i) for number, fold in enumerate(folds) for i, n in enumerate(fold.nodes)}
    pieces = [[piece(*item) for item in by_key.items()] for by_key in members.values()]
    return Paired(first, second, Folded(first.circuit, tuple(nodes), folds, places), pieces)


def _joint_node(a: Node, b: Node, earlier: list[Node]) -> Node:
    width = max(a.shape.width, b.shape.width)
    if isinstance(a.shape, InputShape) and isinstance(b.shape, InputShape):
        basis = max(a.shape.basis, b.shape.basis, key=lambda each: each.size)  # one may be padded
        return a._replace(shape=InputShape(basis, width))
    product = a.terms[0].product if a.terms[0].product == b.terms[0].product else "kronecker"
    left, right = a.operands
    widths = Term(product, earlier[left].shape.width, earlier[right].shape.width)
    return Node(SumShape((widths,), width), (Term(product, left, right),))


def _embedded(weight: Array, shape: Shape, joint: Shape, is_swapped: bool) -> Array:
    """(nodes, width, columns) of one shape, with zeros added to fit the joint one."""
    xp = weight.__array_namespace__()
    sizes = [joint.width, joint.columns]
    if isinstance(shape, SumShape) and isinstance(joint, SumShape):
        [term] = shape.terms
        [joint_term] = joint.terms
        sizes = [joint.width, *joint_term.column_shape]
        weight = weight.reshape(len(weight), shape.width, *term.column_shape)
        if not joint_term.kind.joins_operands:
            if term.kind.joins_operands:  # its one axis is the diagonal of the joint two
                weight = weight[..., None] * xp.eye(term.left, dtype=weight.dtype)
            weight = weight.mT if is_swapped else weight
    extra = [(0, size - old) for size, old in zip(sizes, weight.shape[1:], strict=True)]
    return xp.pad(weight, [(0, 0), *extra]).reshape(len(weight), joint.width, -1)
