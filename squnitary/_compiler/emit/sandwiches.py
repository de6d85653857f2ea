"""Kernels for matrices ∫ ℓ O ℓ′† that need not be Hermitian. Arrays here are real or complex.

A slot holds one as (lanes, count, parts, width, width), beside a power of two for each.
"""

import jax.numpy as jnp
from jax import Array

from squnitary import _planar
from squnitary._compiler.emit.scaled import Scaled, Scaling
from squnitary._compiler.lower.nodes import Term


def _magnitude(value: Array) -> Array:
    return jnp.abs(value).reshape(*value.shape[:2], -1).max(2)


def _scale(value: Array, factor: Array) -> Array:
    return value * factor[..., None, None, None]


def _units(value: Array) -> Array:
    return jnp.abs(value).max((2, 4)).mT


SCALING = Scaling(_magnitude, _scale, _units, 1)


def blank(slots: int, width: int, count: int, dtype: jnp.dtype) -> Scaled:
    shape = slots, count, _planar.count_parts(dtype), width, width
    return Scaled(jnp.zeros(shape, jnp.finfo(dtype).dtype), jnp.zeros((slots, count), jnp.int32))


def sandwich(term: Term, ket: Array, bra: Array, a: Array, b: Array) -> Array:
    """ket · (A ∘ B) · bra† for each pair of A and B, which are (lanes, count, width, width)."""
    if term.product == "hadamard":
        return _planar.matmul(_planar.matmul(ket[:, None], a * b), bra.conj().mT[:, None])
    lanes = len(a)
    ket = ket.reshape(lanes, -1, term.left, term.right)
    bra = bra.conj().reshape(lanes, -1, term.left, term.right)
    # Each weight is the right factor of one large product, for all the pairs at once.
    with_a = _planar.einsum("lcim,lqmn->lciqn", a, bra)
    with_b = _planar.einsum("lcjn,lkij->lcnki", b, ket)
    return _planar.einsum("lcnki,lciqn->lckq", with_b, with_a)


def flops(term: Term, width: int) -> int:
    if term.product == "hadamard":
        return 8 * width * term.left * (term.left + width)
    return 8 * width * term.left * term.right * (term.left + term.right + width)
