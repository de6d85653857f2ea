"""Asking a mixture of hundreds of circuits about rows of states, a run of rows at a time.

A table's weights are unitary by construction, so every query skips the check for drift.
"""

from collections.abc import Iterator

import jax
import numpy as np
from jax import Array
from scipy.special import logsumexp, softmax

from squnitary.models import Mixture, Model
from squnitary.tables.rules.schema import Evidence

_CHUNK_VALUES = 1 << 23  # in the largest array for a run of rows
_GROUPS = 4, 64  # the components of one call, and the rows of each. Their answers stay in cache
_COMPLETED_ROWS = 256, 16  # in one call, with one draw each and with more
_NEGLIGIBLE = 1e-4  # the responsibility of all the components that a posterior leaves out

Likelihoods = dict[int, np.ndarray] | None


def log_probabilities(mixture: Mixture, rows: Evidence) -> np.ndarray:
    """(rows,), with each one's own factor."""
    logs = rows.log_factor.copy()
    for chunk in _chunks(len(rows), len(mixture.components)):
        logs[chunk] += logsumexp(log_terms(mixture, rows[chunk]), axis=1)
    return logs


def log_terms(mixture: Mixture, rows: Evidence) -> np.ndarray:
    """(rows, components): the log probability of the row, and of coming from that component."""
    if len(rows) == 1:  # alone it would take another kernel, and differ in its last digit
        return log_terms(mixture, rows[np.zeros(2, int)])[:1]
    return np.asarray(
        mixture.assume_unitary().log_terms(rows.states, likelihoods=rows.likelihoods), float
    )


def posteriors(mixture: Mixture, rows: Evidence) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For one run of rows after another, their numbers and (rows, variables, most states).

    A posterior costs several scores, so a row goes only to the components that are responsible.
    """
    shape = mixture.num_variables, max(basis.size for basis in mixture.bases)
    count, size = _GROUPS
    stack = mixture.stacked
    order = np.lexsort(np.isnan(rows.states).T)  # rows with the same holes share vector lanes
    for places in _chunks(len(rows), max(len(mixture.components), shape[0] * shape[1])):
        chunk = order[places]
        shares = _without_negligible(softmax(log_terms(mixture, rows[chunk]), axis=1))
        groups = [
            (component, numbers[first : first + size])
            for component, numbers in enumerate(map(np.flatnonzero, shares.T))
            for first in range(0, len(numbers), size)
        ]
        total = np.zeros((len(chunk), *shape), np.float32)
        for first in range(0, len(groups), count):
            components, numbers = zip(*groups[first : first + count], strict=True)
            # Repeats fill every call to one shape, which is compiled once.
            asked = rows[chunk[np.resize([np.resize(own, size) for own in numbers], _GROUPS)]]
            answers = _state_probabilities(
                stack, np.resize(components, count), asked.states, asked.likelihoods
            )
            answers = np.asarray(answers)[: len(components)]
            for component, own, probs in zip(components, numbers, answers, strict=True):
                total[own] += shares[own, component, None, None] * probs[: len(own)]
        yield chunk, total / total.sum(axis=2, keepdims=True, dtype=float)


def log_without_each(mixture: Mixture, states: np.ndarray) -> np.ndarray:
    """(rows, variables): the log probability of each state given the others. NaN at holes."""
    logs = np.empty(states.shape)
    for chunk in _chunks(len(states), len(mixture.components) * mixture.num_variables):
        logs[chunk] = mixture.assume_unitary().leave_one_out(states[chunk])
    return logs


def posterior(mixture: Mixture, row: Evidence) -> np.ndarray:
    """(1, variables, most states) for one row, from all components."""
    probs = np.asarray(
        mixture.assume_unitary().posterior(row.states, likelihoods=row.likelihoods).probs, float
    )
    return probs / probs.sum(axis=2, keepdims=True)


def complete(mixture: Mixture, rows: Evidence, seeds: np.ndarray) -> np.ndarray:
    """(rows, draws, variables) states, drawn by (rows, draws) seeds where they are open."""
    size = _COMPLETED_ROWS[seeds.shape[1] > 1]
    mixture = jax.device_put(mixture)
    keys = np.stack([seeds >> 32, seeds], axis=-1).astype(np.uint32)
    drawn = np.empty((*seeds.shape, mixture.num_variables), np.float32)
    for start in range(0, len(rows), size):
        numbers = np.arange(start, min(start + size, len(rows)))
        padded = np.resize(numbers, size)  # so that there is one shape to compile
        some = rows[padded]
        states = _completions(mixture, keys[padded], some.states, some.likelihoods)
        drawn[numbers] = np.asarray(states)[: len(numbers)]
    return drawn


@jax.jit
def _state_probabilities(
    stack: Model, components: Array, x: Array, likelihoods: Likelihoods
) -> Array:
    def ask(model: Model, x: Array, likelihoods: Likelihoods) -> Array:
        return model.assume_unitary().posterior(x, likelihoods=likelihoods).probs

    return jax.vmap(ask)(jax.tree.map(lambda array: array[components], stack), x, likelihoods)


@jax.jit
def _completions(mixture: Mixture, keys: Array, x: Array, likelihoods: Likelihoods) -> Array:
    """The inner map is over the keys alone, so the components score each row once."""
    mixture = mixture.assume_unitary()

    def of_row(keys: Array, row: Array, likelihoods: Likelihoods) -> Array:
        row, likelihoods = jax.tree.map(lambda array: array[None], (row, likelihoods))
        return jax.vmap(lambda key: mixture.complete(key, row, likelihoods=likelihoods)[0])(keys)

    return jax.vmap(of_row)(jax.random.wrap_key_data(keys, impl="threefry2x32"), x, likelihoods)


def _without_negligible(shares: np.ndarray) -> np.ndarray:
    """(rows, components), with zeros for the smallest of each row."""
    ascending = np.sort(shares, axis=1)
    least_kept = np.where(ascending.cumsum(axis=1) > _NEGLIGIBLE, ascending, 1).min(axis=1)
    return np.where(shares >= least_kept[:, None], shares, 0).astype(np.float32)


def _chunks(rows: int, row_values: int) -> Iterator[np.ndarray]:
    size = max(_CHUNK_VALUES // row_values // 256, 1) * 256
    return (np.arange(start, min(start + size, rows)) for start in range(0, rows, size))
