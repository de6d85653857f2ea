"""Three-term recurrences that run on NumPy arrays and, as one loop, on JAX arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from squnitary.bases.base import Array


def recur(
    step: Callable[[Any, Array], tuple[Any, tuple[Array, ...]]],
    state: Any,
    coefficients: np.ndarray,
    like: Array,
) -> tuple[Array, ...]:
    """Scan `step` over the rows of `coefficients`, stacking its outputs along a new last axis.

    Args:
        step: From a state and a row to the next state and a tuple of outputs.
        state: The first state.
        coefficients: (steps, coefficients of a step).
        like: An array whose dtype and library, NumPy or JAX, the scan uses.
    """
    coefficients = coefficients.astype(like.dtype)
    if isinstance(like, np.ndarray | np.generic):
        outputs = []
        for row in coefficients:
            state, output = step(state, row)
            outputs.append(output)
        return tuple(np.stack(series, axis=-1) for series in zip(*outputs, strict=True))

    import jax  # already loaded: `like` is a JAX array

    _, stacked = jax.lax.scan(step, state, coefficients)
    return tuple(jax.numpy.moveaxis(series, 0, -1) for series in stacked)
