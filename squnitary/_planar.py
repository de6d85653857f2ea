"""Complex arithmetic on real arrays, which XLA multiplies about twice as fast on a CPU.

A planar array has the shape (…, parts, rows, columns). It has two parts, real and imaginary, or
one part if it stands for a real array. The optimisers use it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

PARTS_AXIS = -3
_FUSED_SIZE = 128  # columns of a product that costs a GPU less than its launches would


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` at full precision. Accelerators otherwise round their factors to fewer bits."""
    return jnp.matmul(a, b, precision="highest")


def einsum(subscripts: str, *operands: Array) -> Array:
    """`jnp.einsum` at full precision."""
    return jnp.einsum(subscripts, *operands, precision="highest")


def count_parts(dtype: Any) -> int:
    """The length of the parts axis for numbers of this type."""
    return 2 if jnp.issubdtype(dtype, jnp.complexfloating) else 1


def split(matrices: Any) -> Any:
    """(…, rows, columns) as a planar array, in NumPy or in JAX."""
    if count_parts(matrices.dtype) == 1:
        return matrices[..., None, :, :]
    return from_parts(matrices.real, matrices.imag)


def from_parts(real: Any, imaginary: Any) -> Any:
    # A select, unlike a stack, keeps XLA from fusing a gather into the loop that reads this.
    xp = real.__array_namespace__()
    return xp.where(_is_real_part(xp), real[..., None, :, :], imaginary[..., None, :, :])


def join(planar: Any) -> Any:
    """Undo `split`."""
    real = planar[..., 0, :, :]
    if planar.shape[PARTS_AXIS] == 1:
        return real
    imaginary = planar[..., 1, :, :]
    if isinstance(planar, np.ndarray):
        return real + 1j * imaginary
    return jax.lax.complex(real, imaginary)


def conjugate(planar: Array) -> Array:
    signs = np.array([1, -1], planar.dtype)[: planar.shape[PARTS_AXIS]]
    return planar * signs[:, None, None]


def dagger(planar: Array) -> Array:
    """The conjugate transpose."""
    return conjugate(planar).mT


def block(planar: Array) -> Array:
    """The real matrix [[Re, −Im], [Im, Re]], which acts on parts that lie one above the other."""
    if planar.shape[PARTS_AXIS] == 1:
        return planar[..., 0, :, :]
    real, imaginary = jnp.unstack(planar, axis=PARTS_AXIS)
    return jnp.block([[real, -imaginary], [imaginary, real]])


def apply_block(matrix: Array, planar: Array) -> Array:
    """The matrix product of a `block` and a planar array."""
    *leading, parts, _, columns = planar.shape
    return matmul(matrix, stack_parts(planar)).reshape(*leading, parts, -1, columns)


def product(a: Array, b: Array) -> Array:
    """The matrix product AB. A is written out as a block, so it should be the smaller."""

    def by_block(a: Array, b: Array) -> Array:
        return apply_block(block(a), b)

    if b.shape[-2] > 1 and b.shape[-1] > _FUSED_SIZE:
        return by_block(a, b)
    return jax.lax.platform_dependent(a, b, cpu=by_block, default=_fused_product)


def gram(a: Array, b: Array) -> Array:
    """AB†."""
    if a.shape[-2] == 1:
        return _fused_product(a, dagger(b))
    return from_gram_blocks(matmul(stack_parts(a), stack_parts(b).mT), a.shape[PARTS_AXIS])


def from_gram_blocks(blocks: Array, parts: int) -> Array:
    """AB†, from the real product of every part of A with every part of Bᵀ."""
    if parts == 1:
        return blocks[..., None, :, :]
    upper, lower = jnp.split(blocks, 2, -2)
    real_real, real_imaginary = jnp.split(upper, 2, -1)
    imaginary_real, imaginary_imaginary = jnp.split(lower, 2, -1)
    real = real_real + imaginary_imaginary
    return from_parts(real, imaginary_real - real_imaginary)


def stack_parts(planar: Array) -> Array:
    """(…, parts · rows, columns): the parts one above the other."""
    return planar.reshape(*planar.shape[:PARTS_AXIS], -1, planar.shape[-1])


def _fused_product(a: Array, b: Array) -> Array:
    """AB as a sum of products of entries.

    A GPU takes one launch for this and the arithmetic around it, and four for a `block`'s product.
    """
    terms = join(a)[..., None] * join(b)[..., None, :, :]
    if a.shape[PARTS_AXIS] == 1:
        return terms.sum(-2)[..., None, :, :]
    is_real = _is_real_part(jnp)[..., None]
    return jnp.where(is_real, terms.real[..., None, :, :, :], terms.imag[..., None, :, :, :]).sum(
        -2
    )


def _is_real_part(xp: Any) -> Any:
    """Computed, since XLA would load a constant for every number that it selects."""
    return xp.arange(2)[:, None, None] == 0
