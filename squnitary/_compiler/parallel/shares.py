"""Each worker's share of the weights and of the optimiser's state, to and from the whole.

NumPy moves the matrices, since compiling that would take as long as compiling a pass.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from squnitary import _planar
from squnitary._compiler.emit.sweep import Store
from squnitary._compiler.parallel.forests import Setup
from squnitary.optim.stiefel import as_wide


def deal(setup: Setup, stacks: Sequence[np.ndarray], states: Any) -> Iterator[list[Store]]:
    """Each worker's stores in turn. `states` has the rule's state for each stack, or is None."""
    members = setup.division.members
    sizes = [max(map(len, by_worker)) for by_worker in zip(*members, strict=True)]
    for own in members:
        stores: list[Any] = []
        for fold, (indices, size) in enumerate(zip(own, sizes, strict=True)):
            # Spare matrices give all shares one shape. They are never written.
            index = np.array(indices + (0,) * (size - len(indices)))
            state = None if states is None else _select(states[fold], index)
            stores.append((_planar.split(stacks[fold][index]), state))
        yield stores


def fresh_states(setup: Setup, weights: list[Any]) -> list[Any]:
    """The rule's first state for each matrix of each fold."""
    init = setup.rule_at(0.0).init
    return [jax.vmap(init)(as_wide(planar)) for planar in weights]


def collect_stacks(setup: Setup, by_worker: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
    """The stacks, from each worker's planar weights."""
    return [
        _planar.join(_collect(setup, fold, *parts))
        for fold, parts in enumerate(zip(*by_worker, strict=True))
    ]


def collect_states(setup: Setup, by_worker: Sequence[list[Store]]) -> list[Any]:
    """The rule's state for each stack."""
    init = setup.rule_at(0.0).init
    states = []
    for fold, stores in enumerate(zip(*by_worker, strict=True)):
        shapes = jax.eval_shape(lambda planar: init(as_wide(planar)), stores[0][0])

        def whole(like: Any, *parts: np.ndarray, fold: int = fold) -> np.ndarray:
            by_matrix = _collect(setup, fold, *parts)
            return by_matrix if like.ndim else np.asarray(by_matrix[0])

        states.append(jax.tree.map(whole, shapes, *(state for _, state in stores)))
    return states


def _select(state: Any, index: np.ndarray) -> Any:
    """Each matrix gets its own copy of a scalar."""
    return jax.tree.map(lambda a: a[index] if a.ndim else np.full(len(index), a), state)


def _collect(setup: Setup, fold: int, *parts: np.ndarray) -> np.ndarray:
    members = [own[fold] for own in setup.division.members]
    whole = np.empty(
        (len(setup.sweep.folded.folds[fold].nodes), *parts[0].shape[1:]), parts[0].dtype
    )
    for indices, part in zip(members, parts, strict=True):
        whole[list(indices)] = part[: len(indices)]
    return whole
