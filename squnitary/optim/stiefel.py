"""Matrices with orthonormal rows. Products run on planar arrays (…, parts, rows, columns)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary import _planar, _xla

_CHUNK_SIZE = 1 << 20  # entries that NumPy orthonormalises at once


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


def project(x: Array) -> Array:
    """The nearest semi-unitary matrix, (XX†)^(−1/2) X, also where X lacks full rank."""
    matrices = jnp.atleast_2d(x)
    if matrices.shape[-2] > matrices.shape[-1]:
        return _polar(matrices.mT).mT
    return _polar(matrices).reshape(x.shape)


def project_planar(x: Array) -> Array:
    return _planar.split(project(_planar.join(x)))


def orthonormalize(stack: np.ndarray) -> np.ndarray:
    """Gram-Schmidt on the rows of each matrix in (count, rows, columns), in place."""
    step = max(1, _CHUNK_SIZE // stack[0].size)
    for start in range(0, len(stack), step):
        q, r = np.linalg.qr(stack[start : start + step].mT)
        signs = np.where(np.real(np.diagonal(r, axis1=1, axis2=2)) < 0, -1, 1)
        stack[start : start + step] = (q * signs[:, None]).mT
    return stack


@jax.custom_jvp
def _polar(x: Array) -> Array:
    """Q in X = PQ, for a wide X."""
    left, _, right = _svd(x)
    return _planar.matmul(left, right)


@_polar.defjvp
def _polar_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The SVD's own derivative is NaN at equal singular values, which unitary weights all have.

    In the basis of the left singular vectors, P is the diagonal s, and P dP + dP P = d(XX†).
    """
    left, values, right = _svd(primals[0])
    change = _planar.matmul(left.conj().mT, tangents[0])
    half = _planar.matmul(change, right.conj().mT) * values[..., None, :]
    p_change = (half + half.conj().mT) / (values[..., :, None] + values[..., None, :])
    q_change = (change - _planar.matmul(p_change, right)) / values[..., :, None]
    return _planar.matmul(left, right), _planar.matmul(left, q_change)


def _svd(x: Array) -> tuple[Array, Array, Array]:
    """The economy SVD of wide matrices."""

    def direct(matrix: Array) -> tuple[Array, Array, Array]:
        return tuple(jnp.linalg.svd(matrix, full_matrices=False))  # pyright: ignore

    def on_cpu(stack: Array) -> tuple[Array, Array, Array]:
        return direct(stack) if stack.ndim == 2 else _xla.one_matrix_at_a_time(direct, stack)

    return jax.lax.platform_dependent(x, cpu=on_cpu, default=svd_through_qr)


def svd_through_qr(x: Array) -> tuple[Array, Array, Array]:
    """Asked for a wide SVD, CUDA computes a square factor of the longer side, matrix by matrix."""
    q, r = jnp.linalg.qr(x.mT)
    left, values, right = jnp.linalg.svd(r.mT)
    return left, values, _planar.matmul(right, q.mT)


def semi_unitary(x: Array) -> Array:
    """Gram-Schmidt on the rows of (…, rows, columns): a smooth map onto the manifold.

    Use it where weights are a function of other parameters. It works under `jit`, `vmap` and
    `grad`, and leaves orthonormal rows as they are. A tall matrix gets orthonormal columns. Rows
    that depend on each other give NaN or arbitrary directions, so add a network's output to
    semi-unitary weights rather than use it alone.
    """
    x = jnp.asarray(x)
    if x.ndim < 2:
        return semi_unitary(x[None])[0]
    if x.shape[-2] > x.shape[-1]:
        return semi_unitary(x.mT).mT

    def add_row(done: Array, numbered: tuple[Array, Array]) -> tuple[Array, None]:
        number, row = numbered
        for _ in range(2):  # the second pass removes what rounding left of the earlier rows
            overlaps = (row[..., None, :] * done.conj()).sum(-1, keepdims=True)
            row -= (overlaps * done).sum(-2)
            row /= jnp.sqrt((row * row.conj()).real.sum(-1, keepdims=True))
        return done.at[..., number, :].set(row), None

    numbered = jnp.arange(x.shape[-2]), jnp.moveaxis(x, -2, 0)
    return jax.lax.scan(add_row, jnp.zeros_like(x), numbered)[0]
