"""Asking a mixture about boxes of states, in batches of one size."""

import jax
import numpy as np
from scipy.special import softmax

from squnitary.models import Mixture
from squnitary.models.posterior import Posterior
from squnitary.tables.model.evidence import Evidence, blocks


def log_probabilities(mixture: Mixture, boxes: Evidence) -> np.ndarray:
    """(boxes,), with each one's own factor."""
    logs = boxes.log_factor.copy()
    for rows, filled in blocks(np.arange(len(boxes))):
        part = boxes[filled]
        logs[rows] += np.asarray(mixture.log_marginal(part.states, **part.bounds))[: len(rows)]
    return logs


def probabilities(posterior: Posterior, variable: int, states: int) -> np.ndarray:
    """(rows, states), without the states that padding added."""
    probs = np.asarray(posterior[variable].probs, float)[:, :states]
    return probs / probs.sum(axis=1, keepdims=True)


def complete(mixture: Mixture, boxes: Evidence, rng: np.random.Generator) -> np.ndarray:
    """States drawn from within each box."""
    states = np.empty_like(boxes.states)
    for rows, filled in blocks(np.arange(len(boxes))):
        part = boxes[filled]
        drawn = mixture.complete(_key(rng), part.states, **part.bounds)
        states[rows] = np.asarray(drawn)[: len(rows)]
    return states


def sample(mixture: Mixture, boxes: Evidence, n: int, rng: np.random.Generator) -> np.ndarray:
    """`n` rows of states from the union of disjoint boxes."""
    if not boxes.bounds and np.isnan(boxes.states).all():
        return np.asarray(mixture.sample(_key(rng), n), boxes.states.dtype)
    chosen = rng.choice(len(boxes), n, p=softmax(log_probabilities(mixture, boxes)))
    return complete(mixture, boxes[chosen], rng)


def _key(rng: np.random.Generator) -> jax.Array:
    return jax.random.key(rng.integers(2**31))
