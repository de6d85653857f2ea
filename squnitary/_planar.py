"""Matrix products at full precision, and complex arithmetic on real arrays for the optimisers.

A *planar* array has the shape (…, parts, rows, columns). It has two parts, real and imaginary, or
one part if it stands for a real array. On a CPU, XLA multiplies those about twice as fast.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from squnitary.bases.base import Array as Numbers

PARTS_AXIS = -3
_FUSED_SIZE = 128  # columns of a product that costs a GPU less than its launches would


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision. Accelerators otherwise round their factors to fewer bits."""
    return jnp.matmul(a, b, precision="highest")


def einsum(subscripts: str, *operands: Array) -> Array:
    """`jnp.einsum` at full precision."""
    return jnp.einsum(subscripts, *operands, precision="highest")


def count_parts(dtype: DTypeLike) -> int:
    """The length of the parts axis for numbers of this type."""
    return 2 if jnp.issubdtype(dtype, jnp.complexfloating) else 1


def split(matrices: Numbers) -> Numbers:
    """(…, rows, columns) as a planar array, in NumPy or in JAX."""
    if count_parts(matrices.dtype) == 1:
        return matrices[..., None, :, :]
    return _from_parts(matrices.real, matrices.imag)


def join(planar: Numbers) -> Numbers:
    """Undo `split`."""
    real = planar[..., 0, :, :]
    if planar.shape[PARTS_AXIS] == 1:
        return real
    imaginary = planar[..., 1, :, :]
    if isinstance(planar, np.ndarray):
        return real + 1j * imaginary
    return jax.lax.complex(real, imaginary)


def as_wide(matrices: Numbers) -> Numbers:
    """Transposed, if they have more rows than columns."""
    return matrices.mT if matrices.shape[-2] > matrices.shape[-1] else matrices


def conjugate(planar: Array) -> Array:
    signs = np.array([1, -1], planar.dtype)[: planar.shape[PARTS_AXIS]]
    return planar * signs[:, None, None]


def dagger(planar: Array) -> Array:
    """The conjugate transpose."""
    return conjugate(planar).mT


def product(a: Array, b: Array) -> Array:
    """The matrix product AB. A should be the smaller."""
    if b.shape[-2] > 1 and b.shape[-1] > _FUSED_SIZE:
        return _block_product(a, b)
    return jax.lax.platform_dependent(a, b, cpu=_block_product, default=_fused_product)


def gram(a: Array, b: Array) -> Array:
    """AB†, from one real product of every part of A with every part of Bᵀ."""
    if a.shape[-2] == 1:
        return _fused_product(a, dagger(b))
    blocks = matmul(_stacked(a), _stacked(b).mT)
    if a.shape[PARTS_AXIS] == 1:
        return split(blocks)
    upper, lower = jnp.split(blocks, 2, -2)
    real_real, real_imaginary = jnp.split(upper, 2, -1)
    imaginary_real, imaginary_imaginary = jnp.split(lower, 2, -1)
    return _from_parts(real_real + imaginary_imaginary, imaginary_real - real_imaginary)


def excess(x: Array) -> Array:
    """XX† − I."""
    parts, rows, _ = x.shape[-3:]
    return gram(x, x) - np.eye(parts * rows, rows, dtype=x.dtype).reshape(parts, rows, rows)


def inner(a: Array, b: Array) -> Array:
    """Re tr(AB†)."""
    return (a * b).reshape(*a.shape[:-3], -1).sum(-1)


def norm(x: Array) -> Array:
    """The Frobenius norm."""
    return jnp.sqrt(inner(x, x))


def _block_product(a: Array, b: Array) -> Array:
    """AB as one real product: [[Re A, −Im A], [Im A, Re A]] times B's stacked parts."""
    block = a[..., 0, :, :]
    if a.shape[PARTS_AXIS] == 2:
        imaginary = a[..., 1, :, :]
        block = jnp.block([[block, -imaginary], [imaginary, block]])
    return matmul(block, _stacked(b)).reshape(*b.shape[:-2], -1, b.shape[-1])


def _fused_product(a: Array, b: Array) -> Array:
    """AB as a sum of products of entries.

    A GPU takes one launch for this and the arithmetic around it, and four for `_block_product`.
    """
    terms = join(a)[..., None] * join(b)[..., None, :, :]
    return split(jax.lax.collapse(terms, -3, -1)).reshape(*a.shape, -1).sum(-2)


def _stacked(planar: Array) -> Array:
    """(…, parts · rows, columns): the parts one above the other."""
    return planar.reshape(*planar.shape[:PARTS_AXIS], -1, planar.shape[-1])


def _from_parts(real: Numbers, imaginary: Numbers) -> Numbers:
    # A select, unlike a stack, keeps XLA from fusing a gather into the loop that reads this. Its
    # condition is computed, since XLA would load a constant for every number that it selects.
    xp = real.__array_namespace__()
    is_real = xp.arange(2)[:, None, None] == 0
    return xp.where(is_real, real[..., None, :, :], imaginary[..., None, :, :])
