"""Hyperparameters, which `optax.inject_hyperparams` turns into traced and even complex arrays."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def as_real(value: Any) -> Any:
    """A number or a schedule as it is, and an array without its imaginary part."""
    return value if isinstance(value, Real) or callable(value) else jnp.real(value)


def checked(name: str, value: Any, holds: Callable[[Any], bool], requirement: str) -> Any:
    """`as_real(value)`. Raises a ValueError if it can be read now, and `holds` is false."""
    is_traced = isinstance(value, jax.core.Tracer)  # pyright: ignore[reportAttributeAccessIssue]
    if not is_traced and not holds(np.real(np.asarray(value))):
        raise ValueError(f"{name} must be {requirement}, not {value}.")
    return as_real(value)
