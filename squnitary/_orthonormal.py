"""The three ways to give a matrix orthonormal rows.

- `project` finds the nearest such matrix: the factor Q of the polar decomposition X = PQ.
- `lq` and `orthonormalize` run Gram-Schmidt on the host: X = LQ with a triangular L.
- `semi_unitary` is Gram-Schmidt as a smooth map in JAX, for weights that a network generates.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._jax import factorised, standard_promotion
from squnitary._planar import matmul

_CHUNK_SIZE = 1 << 16  # entries that NumPy orthonormalises at once, so that they stay in cache
_MOST_ITERATIONS = 30  # enough for singular values down to 1e-4 of the largest


def project(x: Array) -> Array:
    """The nearest semi-unitary matrix, (XX†)^(−1/2) X, also where X lacks full rank.

    `x` is a vector, or matrices (…, rows, columns). A tall one gets orthonormal columns.
    """
    matrices = jnp.atleast_2d(x)
    if matrices.shape[-2] > matrices.shape[-1]:
        return _polar(matrices.mT).mT
    return _polar(matrices).reshape(x.shape)


def lq(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """L and Q with X = LQ and QQ† = I, for (…, rows, columns). L's diagonal is not negative."""
    q, r = np.linalg.qr(matrices.mT)
    signs = np.where(np.real(np.diagonal(r, axis1=-2, axis2=-1)) < 0, -1, 1).astype(q.dtype)
    return (r * signs[..., None]).mT, (q * signs[..., None, :]).mT


def orthonormalize(stack: np.ndarray, *, is_well_conditioned: bool = False) -> np.ndarray:
    """Replace each matrix of (count, rows, columns) by the Q of `lq`, in place.

    XX† = LL†, so Cholesky's method gives the same L several times sooner. It squares the condition
    number, so it needs the promise `is_well_conditioned`, which a wide Gaussian matrix keeps.
    """
    for chunk in np.array_split(stack, min(len(stack), 1 + stack.size // _CHUNK_SIZE)):
        if is_well_conditioned:
            chunk[:] = np.linalg.inv(np.linalg.cholesky(chunk @ chunk.conj().mT)) @ chunk
        else:
            chunk[:] = lq(chunk)[1]
    return stack


def semi_unitary(x: Array) -> Array:
    """Gram-Schmidt on the rows of a matrix: a smooth map onto the semi-unitary matrices.

    Use it where weights are a function of other parameters. It works under `jit`, `vmap` and
    `grad`, and leaves orthonormal rows as they are. Rows that depend on each other give NaN or
    arbitrary directions, so add a network's output to semi-unitary weights rather than use it
    alone.

    Args:
        x: a vector, or matrices (…, rows, columns). A tall matrix gets orthonormal columns.

    Returns:
        An array of the same shape.

    Example:
        >>> weight = sq.optim.semi_unitary(jnp.eye(2, 4) + 0.1)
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


@jax.custom_jvp
@standard_promotion
def _polar(x: Array) -> Array:
    """Q in X = PQ, for wide matrices, by the Newton-Schulz iteration X ← X − ½ (XX† − I) X.

    That keeps the singular vectors, and takes a singular value s to s (3 − s²) / 2. So any s in
    (0, 1] rises to 1, at first by half of itself and in the end quadratically. It is made of matrix
    products, which a GPU batches at every size, unlike an SVD. Only a matrix that nearly lacks full
    rank is left to the SVD.
    """
    identity = jnp.eye(x.shape[-2], dtype=x.dtype)
    # One more step squares XX† − I. With entries below this, that leaves only rounding.
    tolerance = jnp.sqrt(jnp.finfo(x.dtype).eps / x.shape[-2])

    def is_far(excess: Array) -> Array:
        return (abs(excess) > tolerance).any()

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, q, excess = state
        q -= matmul(excess / 2, q)
        return count + 1, q, matmul(q, q.conj().mT) - identity

    largest = abs(x).max((-2, -1), keepdims=True)
    start = x / jnp.where(largest > 0, largest, 1)  # or XX† could overflow
    gram = matmul(start, start.conj().mT)
    # By Gershgorin's theorem no s² exceeds this. It is at least 1, unless X is zero.
    bound = abs(gram).sum(-1, keepdims=True).max(-2, keepdims=True).clip(min=1)
    state = jnp.int32(0), start / jnp.sqrt(bound), gram / bound - identity
    _, q, excess = jax.lax.while_loop(
        lambda state: (state[0] < _MOST_ITERATIONS) & is_far(state[2]), step, state
    )

    def by_svd(q: Array) -> Array:
        left, _, right = _svd(q)
        return matmul(left, right)

    return jax.lax.cond(is_far(excess), by_svd, lambda q: q - matmul(excess / 2, q), q)


@_polar.defjvp
@standard_promotion
def _polar_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The SVD's own derivative is NaN at equal singular values, which unitary weights all have.

    In the basis of the left singular vectors, P is the diagonal s, and P dP + dP P = d(XX†). That
    gives dP entry by entry, and then dQ = P⁻¹ (dX − dP Q).
    """
    left, values, right = _svd(primals[0])
    change = matmul(left.conj().mT, tangents[0])
    half = matmul(change, right.conj().mT) * values[..., None, :]
    p_change = (half + half.conj().mT) / (values[..., :, None] + values[..., None, :])
    q_change = (change - matmul(p_change, right)) / values[..., :, None]
    return matmul(left, right), matmul(left, q_change)


def _svd(x: Array) -> tuple[Array, Array, Array]:
    """The economy SVD of wide matrices."""

    def through_qr(x: Array) -> tuple[Array, Array, Array]:
        # Asked for a wide SVD directly, CUDA computes a square factor of the longer side.
        q, r = jnp.linalg.qr(x.mT)
        left, values, right = jnp.linalg.svd(r.mT)
        return left, values, matmul(right, q.mT)

    return factorised(through_qr, x)
