"""Matrices with orthonormal rows. Products run on planar arrays (…, parts, rows, columns)."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary import _planar
from squnitary._orthonormal import orthonormalize, project, semi_unitary  # noqa: F401  # FORWARD


def to_wide(x: Array) -> Array:
    """Planar, with a vector as one row and a tall matrix transposed."""
    return as_wide(_planar.split(jnp.atleast_2d(x)))


def from_wide(x: Array, like: Array) -> Array:
    """Undo `to_wide(like)`."""
    x = _planar.join(x)
    return x.reshape(like.shape) if like.ndim == 1 or x.shape == like.shape else x.mT


def as_wide(x: Array) -> Array:
    return x.mT if x.shape[-2] > x.shape[-1] else x


def excess(x: Array) -> Array:
    """XX† − I."""
    parts, rows, _ = x.shape[-3:]
    identity = np.eye(parts * rows, rows, dtype=x.dtype).reshape(parts, rows, rows)
    return _planar.gram(x, x) - identity


def inner(a: Array, b: Array) -> Array:
    """Re tr(AB†)."""
    return (a * b).reshape(*a.shape[:-3], -1).sum(-1)


def norm(x: Array) -> Array:
    return jnp.sqrt(inner(x, x))


def project_planar(x: Array) -> Array:
    return _planar.split(project(_planar.join(x)))
