"""How far a unitary model's weights are from unitary. Queries assume that they are not far."""

import warnings
from typing import Any

import jax
import numpy as np

from squnitary._compiler.parallel.rows import is_concrete
from squnitary.models.measurements import once_for_each_array

FAR = 0.01  # an entry of WW† − I above this is worth a warning
_CHUNK_SIZE = 1 << 20


def drift(model: Any) -> float | None:
    """The largest entry of any WW† − I: 0 for free weights, and None if the weights are traced."""
    if not model.unitary:
        return 0.0
    if not is_concrete(model):
        return None
    return max(map(_drift_of, jax.tree.leaves(model)))


def warn_if_far(model: Any, subject: str, consequence: str) -> None:
    distance = drift(model)
    if distance is None or not distance > FAR:
        return
    warnings.warn(
        f"{subject} are far from unitary: WW† differs from I by {distance:.2g}. {consequence} "
        "model.project() gives the nearest unitary model, and sq.Model(model.weights, "
        "model.circuit, unitary=False) normalises these weights as they are. Train unitary "
        "weights with sq.landing_pc.",
        RuntimeWarning,
        stacklevel=3,
    )


def vouch_for(model: Any) -> None:
    """Declare that a model is unitary apart from its padding, which no parent reads."""
    for stack in jax.tree.leaves(model):
        _drift_of.remember(stack, 0.0)


def measure(stack: np.ndarray, dtype: Any) -> float:
    """The largest entry of WW† − I in (…, rows, columns), computed in `dtype`."""
    matrices = stack.reshape(-1, *stack.shape[-2:])
    largest = []
    for chunk in np.array_split(matrices, min(len(matrices), 1 + stack.size // _CHUNK_SIZE)):
        rows = chunk.astype(dtype, copy=False)
        with np.errstate(over="ignore", invalid="ignore"):
            largest.append(np.abs(rows @ rows.conj().mT - np.eye(rows.shape[1])).max())
    return float(np.max(largest))


@once_for_each_array
def _drift_of(stack: Any) -> float:
    return measure(np.asarray(stack), stack.dtype)
