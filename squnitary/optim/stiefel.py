"""Matrices with orthonormal rows.

Products run on the real form (…, parts, rows, columns), whose parts are real and imaginary: XLA
multiplies real arrays about twice as fast on a CPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_CHUNK = 1 << 20  # entries that NumPy orthonormalises at once


def to_wide(x: Array) -> Array:
    """The real form, with a vector as one row and a tall matrix transposed."""
    x = jnp.atleast_2d(x)
    x = x.mT if x.shape[-2] > x.shape[-1] else x
    x = x[..., None, :, :]
    # A select, unlike a stack, keeps XLA from fusing a gather into this loop, which would be slow.
    return (
        jnp.where(jnp.arange(2)[:, None, None] == 0, x.real, x.imag) if jnp.iscomplexobj(x) else x
    )


def from_wide(x: Array, like: Array) -> Array:
    x = _join(x)
    return x.reshape(like.shape) if like.ndim == 1 or x.shape == like.shape else x.mT


def gram(a: Array, b: Array) -> Array:
    """AB†."""
    blocks = jnp.matmul(_rows(a), _rows(b).mT, precision="highest")
    if a.shape[-3] == 1:
        return blocks[..., None, :, :]
    (rr, ri), (ir, ii) = (jnp.split(half, 2, -1) for half in jnp.split(blocks, 2, -2))
    return jnp.stack([rr + ii, ir - ri], -3)


def block(x: Array) -> Array:
    """The real matrix that acts on stacked real and imaginary parts as `x` does on complex ones."""
    real, *imaginary = jnp.unstack(x, axis=-3)
    return jnp.block([[real, -imaginary[0]], [imaginary[0], real]]) if imaginary else real


def times(square: Array, x: Array) -> Array:
    return jnp.matmul(block(square), _rows(x), precision="highest").reshape(x.shape)


def excess(x: Array) -> Array:
    """XX† − I."""
    parts, rows, _ = x.shape[-3:]
    return gram(x, x) - np.eye(parts * rows, rows, dtype=x.dtype).reshape(parts, rows, rows)


def conjugate(x: Array) -> Array:
    return x * jnp.array([1, -1][: x.shape[-3]], x.dtype)[:, None, None]


def dagger(x: Array) -> Array:
    return conjugate(x).mT


def inner(a: Array, b: Array) -> Array:
    """Re tr(AB†)."""
    return (a * b).reshape(*a.shape[:-3], -1).sum(-1)


def norm(x: Array) -> Array:
    return jnp.sqrt(inner(x, x))


def project(x: Array) -> Array:
    """The nearest semi-unitary matrix, (XX†)^(−1/2) X, also where X lacks full rank."""

    def in_turn(stack: Array) -> Array:
        # On a CPU, a batched SVD holds one of XLA's threads while it waits for the others. As many
        # of them at once as there are threads would wait for ever.
        return jax.lax.map(_polar, stack.reshape(-1, *stack.shape[-2:])).reshape(stack.shape)

    if x.ndim < 3:
        return _polar(x)
    return jax.lax.platform_dependent(x, cpu=in_turn, default=_polar)


def project_wide(x: Array) -> Array:
    return to_wide(project(_join(x)))


def orthonormalize(stack: np.ndarray) -> np.ndarray:
    """Gram-Schmidt on the rows of each matrix in (count, rows, columns), in place."""
    step = max(1, _CHUNK // stack[0].size)
    for start in range(0, len(stack), step):
        q, r = np.linalg.qr(stack[start : start + step].mT)
        signs = np.where(np.real(np.diagonal(r, axis1=1, axis2=2)) < 0, -1, 1)
        stack[start : start + step] = (q * signs[:, None]).mT
    return stack


def _polar(x: Array) -> Array:
    u, _, vh = jnp.linalg.svd(jnp.atleast_2d(x), full_matrices=False)
    return jnp.matmul(u, vh, precision="highest").reshape(x.shape)


def _join(x: Array) -> Array:
    parts = jnp.unstack(x, axis=-3)
    return jax.lax.complex(*parts) if len(parts) == 2 else parts[0]


def _rows(x: Array) -> Array:
    return x.reshape(*x.shape[:-3], -1, x.shape[-1])
