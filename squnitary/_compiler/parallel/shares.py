"""Each worker's share of the weights and of the optimiser's state, to and from the whole.

The whole is a list of leaves: each component's stacks, and then a mixture's amplitudes. NumPy
moves the matrices, since compiling that would take as long as compiling a pass.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from squnitary import _planar
from squnitary._compiler.parallel.forests import Share, Trees
from squnitary._compiler.parallel.passes import Tree
from squnitary.optim.stiefel import as_wide


def deal(trees: Trees, leaves: Sequence[np.ndarray], states: Sequence[Any]) -> Iterator[Share]:
    """Each worker's share in turn. `states` has the rule's state for each leaf, or None."""
    for worker in range(len(trees[0].division.forests)):
        stores: Iterator[Any] = zip(leaves, states, strict=True)
        by_tree = [
            [_select(tree, worker, fold, *next(stores)) for fold in _folds(tree)] for tree in trees
        ]
        amplitudes = [(_planar.split(leaf), state) for leaf, state in stores]
        yield Share(by_tree, amplitudes[0] if amplitudes else None)


def weights_of(share: Share) -> Share:
    """The share with None for each state."""
    amplitudes = share.amplitudes and (share.amplitudes[0], None)
    return Share([[(weight, None) for weight, _ in own] for own in share.trees], amplitudes)


def fresh_states(trees: Trees, share: Share) -> Share:
    """The rule's first state for each matrix, beside None for the weights."""
    init = trees[0].rule_at(0.0).init
    stores: Any = [[(None, jax.vmap(init)(as_wide(w))) for w, _ in own] for own in share.trees]
    amplitudes: Any = share.amplitudes and (None, init(share.amplitudes[0]))
    return Share(stores, amplitudes)


def with_states(weights: Share, states: Share) -> Share:
    """One share's weights, beside the other's states."""
    stores = [
        [(weight, state) for (weight, _), (_, state) in zip(*pair, strict=True)]
        for pair in zip(weights.trees, states.trees, strict=True)
    ]
    if weights.amplitudes is None or states.amplitudes is None:
        return Share(stores, None)
    return Share(stores, (weights.amplitudes[0], states.amplitudes[1]))


def collect_leaves(trees: Trees, by_worker: Sequence[Share]) -> list[np.ndarray]:
    leaves = [
        _collect(tree, fold, *(share.trees[number][fold][0] for share in by_worker))
        for number, tree in enumerate(trees)
        for fold in _folds(tree)
    ]
    amplitudes = by_worker[0].amplitudes
    return list(map(_planar.join, leaves + ([amplitudes[0]] if amplitudes else [])))


def collect_states(trees: Trees, by_worker: Sequence[Share]) -> list[Any]:
    """The rule's state for each leaf."""
    init = trees[0].rule_at(0.0).init
    states = []
    for number, tree in enumerate(trees):
        for fold in _folds(tree):
            stores = [share.trees[number][fold] for share in by_worker]
            shapes = jax.eval_shape(lambda planar: init(as_wide(planar)), stores[0][0])
            collect = partial(_collect_like, tree, fold)
            states.append(jax.tree.map(collect, shapes, *(state for _, state in stores)))
    amplitudes = by_worker[0].amplitudes
    return states + ([amplitudes[1]] if amplitudes else [])


def _folds(tree: Tree) -> range:
    return range(len(tree.sweep.folded.folds))


def _select(tree: Tree, worker: int, fold: int, stack: np.ndarray, state: Any) -> Any:
    members = [own[fold] for own in tree.division.members]
    # Spare matrices give all shares one shape. They are never written.
    spares = max(map(len, members)) - len(members[worker])
    index = np.array(members[worker] + (0,) * spares)
    # Each matrix gets its own copy of a scalar.
    state = jax.tree.map(lambda a: a[index] if a.ndim else np.full(len(index), a), state)
    return _planar.split(stack[index]), state


def _collect(tree: Tree, fold: int, *parts: Any) -> np.ndarray:
    count = len(tree.sweep.folded.folds[fold].nodes)
    whole = np.empty((count, *parts[0].shape[1:]), parts[0].dtype)
    for members, part in zip(tree.division.members, parts, strict=True):
        whole[list(members[fold])] = part[: len(members[fold])]
    return whole


def _collect_like(tree: Tree, fold: int, like: Any, *parts: np.ndarray) -> np.ndarray:
    by_matrix = _collect(tree, fold, *parts)
    return by_matrix if like.ndim else np.asarray(by_matrix[0])
