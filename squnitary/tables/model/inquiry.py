"""Asking a mixture about boxes of states, in batches of one size."""

import jax
import numpy as np
from scipy.special import softmax

from squnitary._compiler.queries.posterior import Posterior
from squnitary.models import Mixture, Model
from squnitary.tables.model.evidence import Evidence, blocks


def log_probabilities(model: Model | Mixture, boxes: Evidence) -> np.ndarray:
    result = boxes.log_factor.copy()
    for rows, batch in blocks(np.arange(len(boxes))):
        part = boxes[batch]
        found = model.log_marginal(part.states, **part.bounds)
        result[rows] += np.asarray(found)[: len(rows)]
    return result


def probabilities(posterior: Posterior, variable: int, states: int) -> np.ndarray:
    """(rows, states), without the states that padding added."""
    probs = np.asarray(posterior[variable].probs, float)[:, :states]
    return probs / probs.sum(axis=1, keepdims=True)


def complete(mixture: Mixture, rows: Evidence, rng: np.random.Generator) -> np.ndarray:
    """States drawn from within each box."""
    joint = _joint(mixture, rows)
    return _draw(mixture, rows, (joint + rng.gumbel(size=joint.shape)).argmax(axis=0), rng)


def sample(mixture: Mixture, boxes: Evidence, n: int, rng: np.random.Generator) -> np.ndarray:
    """`n` rows of states from the union of disjoint boxes."""
    free = not boxes.bounds and np.isnan(boxes.states).all()
    joint = _log_shares(mixture) if free else _joint(mixture, boxes)
    components, chosen = np.divmod(rng.choice(joint.size, n, p=softmax(joint).ravel()), len(boxes))
    return _draw(mixture, boxes[chosen], components, rng)


def _log_shares(mixture: Mixture) -> np.ndarray:
    return np.log(np.maximum(np.asarray(mixture.probabilities, float), 1e-300))[:, None]


def _joint(mixture: Mixture, boxes: Evidence) -> np.ndarray:
    """(components, boxes) log probabilities."""
    return _log_shares(mixture) + [log_probabilities(part, boxes) for part in mixture.components]


def _draw(
    mixture: Mixture, boxes: Evidence, components: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each row comes from its own component. `Mixture.complete` would draw it from all."""
    states = np.empty_like(boxes.states)
    for number, component in enumerate(mixture.components):
        for rows, batch in blocks(np.flatnonzero(components == number)):
            part, key = boxes[batch], jax.random.key(rng.integers(2**31))
            drawn = component.complete(key, part.states, **part.bounds)
            states[rows] = np.asarray(drawn)[: len(rows)]
    return states
