"""Kernels for Hermitian matrices R = ∫ ℓℓ†, in real arithmetic.

R is packed as the real matrix Re R + Im R. Its symmetric part is Re R and the rest Im R, so it
holds all of R in half the numbers. R is also the Hermitian part of (1 + i) times the packed matrix,
so the kernels multiply by that real matrix, and take the Hermitian part at the end.

Packed matrices are (lanes, rows, width, width), and vectors here are (lanes, rows, parts, width).
"""

import jax.numpy as jnp
from jax import Array

from squnitary import _planar
from squnitary._compiler.emit.scaled import Scaling
from squnitary._compiler.lower.nodes import Term


def _magnitude(packed: Array) -> Array:
    return jnp.sqrt(jnp.abs(jnp.diagonal(packed, axis1=-2, axis2=-1)).max(-1))


def _scale(packed: Array, factor: Array) -> Array:
    factor = factor[..., None, None]
    return packed * factor * factor  # its square alone could underflow


def _units(packed: Array) -> Array:
    return jnp.sqrt(jnp.abs(jnp.diagonal(packed, axis1=-2, axis2=-1))).mT


SCALING = Scaling(_magnitude, _scale, _units, 2)


def pack(planar: Array) -> Array:
    real, *imaginary = jnp.unstack(planar, axis=_planar.PARTS_AXIS)
    return sum(imaginary, real)


def unpack(packed: Array, parts: int) -> Array:
    """The planar matrix."""
    if parts == 1:
        return packed[..., None, :, :]
    return _planar.from_parts(packed + packed.mT, packed - packed.mT) / 2


def outer(vector: Array) -> Array:
    """vv†, packed."""
    parts = jnp.unstack(vector, axis=-2)
    pairs = zip(parts, _closing_parts(parts), strict=True)
    first, *others = [part[..., :, None] * closing[..., None, :] for part, closing in pairs]
    return sum(others, first)


def quadratic_form(gradient: Array, vectors: Array) -> Array:
    """Σ gradient · pack(vv†) as (…, points), for planar `vectors` (…, parts, points, width)."""
    parts = jnp.unstack(vectors, axis=_planar.PARTS_AXIS)
    closing = jnp.stack(_closing_parts(parts), _planar.PARTS_AXIS)
    return (_planar.matmul(vectors, gradient[..., None, :, :]) * closing).sum((-3, -1))


def general(term: Term, weight: Array, a: Array, b: Array) -> Array:
    """W (A ∘ B) W†, packed, without forming a Kronecker product of matrices."""
    if term.product == "hadamard":
        return _hadamard(weight, a, b)
    lanes, parts, width, _ = weight.shape
    rows = a.shape[1]
    tensor = weight.reshape(lanes, parts, width, term.left, term.right)
    by_left = tensor.transpose(0, 3, 2, 1, 4).reshape(lanes, term.left, -1)
    # A ⊗ B is the Hermitian part of aᵀ ⊗ (b − i bᵀ), and aᵀ lets this product run along rows.
    half = _planar.matmul(a.reshape(lanes, -1, term.left), by_left)
    half = half.reshape(lanes, rows, term.left * width, parts * term.right)
    half = _planar.matmul(half, b if parts == 1 else _right_block(b, -b.mT))
    half = half.reshape(lanes, rows, term.left, width, parts, term.right).transpose(
        0, 1, 4, 3, 2, 5
    )
    blocks = _planar.matmul(
        half.reshape(lanes, rows * parts * width, -1), _planar.stack_parts(weight).mT
    )
    product = _planar.from_gram_blocks(blocks.reshape(lanes, rows, parts * width, -1), parts)
    return (pack(product) + pack(_planar.dagger(product))) / 2


def general_flops(term: Term, width: int) -> int:
    """The first of the products is by a real matrix, so it counts half."""
    if term.product == "hadamard":
        return width * term.left * (4 * term.left + 8 * width)
    return width * term.left * term.right * (4 * term.left + 8 * term.right + 8 * width)


def one_sided(
    term: Term, weight: Array, vectors: list[Array], matrices: list[Array], left_is_vector: Array
) -> Array:
    """`general` for a Kronecker product of a vector and a matrix, in O(width³).

    `left_is_vector` (lanes, rows) says which operand is the vector. The two cases are added, each
    with a zero vector in the other's rows, so that their rows can share a tile.
    """
    lanes, parts, width, _ = weight.shape
    rows = left_is_vector.shape[1]
    size = max(term.left, term.right)
    is_left = left_is_vector[..., None, None]
    tensor = weight.reshape(lanes, parts * width, term.left, term.right)

    def contract(vector: Array, by_vector: Array) -> Array:
        """Every part of the vector times every part of W, which leaves W as it lies."""
        pairs = _planar.matmul(
            vector.reshape(lanes, rows * parts, -1), by_vector.reshape(lanes, vector.shape[-1], -1)
        )
        return _pad(pairs.reshape(lanes, rows, parts, parts, width, -1), size, 1)

    pairs = contract(vectors[0] * is_left, tensor.swapaxes(1, 2))
    pairs += contract(vectors[1] * ~is_left, jnp.moveaxis(tensor, 3, 1))
    contracted = pairs[:, :, 0]  # P = W·v
    if parts == 2:
        contracted += _planar.times_i(pairs[:, :, 1])
    contracted = _planar.stack_parts(contracted)
    matrix = jnp.where(is_left, _pad(matrices[1], size, 2), _pad(matrices[0], size, 2))
    blocks = _planar.matmul(_planar.matmul(contracted, matrix), contracted.mT)
    return _pack_sandwich(_planar.from_gram_blocks(blocks, parts))


def one_sided_flops(term: Term, width: int) -> int:
    size = max(term.left, term.right)
    return width * (8 * term.left * term.right + size * (4 * size + 8 * width))


def _hadamard(weight: Array, a: Array, b: Array) -> Array:
    lanes, parts, _, size = weight.shape
    stacked = _planar.stack_parts(weight)
    product = a * b if parts == 1 else (a * (b + b.mT) + a.mT * (b - b.mT)) / 2
    half = _planar.matmul(product.reshape(lanes, -1, size), stacked.mT)
    blocks = _planar.einsum("lki,lbim->lbkm", stacked, half.reshape(*a.shape[:3], -1))
    return _pack_sandwich(_planar.from_gram_blocks(blocks, parts))


def _pack_sandwich(planar: Array) -> Array:
    """P R P†, packed, from Y = P · packed R · P†: the Hermitian part of (1 + i) Y."""
    real, *imaginary = jnp.unstack(planar, axis=_planar.PARTS_AXIS)
    return real - imaginary[0].mT if imaginary else real


def _closing_parts(parts: tuple[Array, ...]) -> list[Array]:
    """The parts c of z for which Σ uₚ cₚ = Re(u z̄) + Im(u z̄). They give a packed result at once."""
    if len(parts) == 1:
        return list(parts)
    real, imaginary = parts
    return [real - imaginary, real + imaginary]


def _right_block(real: Array, imaginary: Array) -> Array:
    """The real matrix that multiplies, from the right, rows whose parts lie side by side."""
    size = real.shape[-1]
    # Written as a product with constants: XLA's CPU backend concatenates one number at a time.
    same = jnp.eye(2, dtype=real.dtype)[:, None, :, None]
    other = jnp.array([[0, 1], [-1, 0]], real.dtype)[:, None, :, None]
    block = same * real[..., None, :, None, :] + other * imaginary[..., None, :, None, :]
    return block.reshape(*real.shape[:-2], 2 * size, 2 * size)


def _pad(array: Array, size: int, axes: int) -> Array:
    """Zeros up to `size` on the last few axes."""
    extra = [(0, size - length) for length in array.shape[-axes:]]
    return jnp.pad(array, [(0, 0)] * (array.ndim - axes) + extra)
