"""The arithmetic of amplitudes: a node's value is its vector ℓ(x), in planar form."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit import planar, products
from squnitary._compiler.emit.evidence import Evidence, features, is_state
from squnitary._compiler.lower.nodes import Product
from squnitary.bases import Basis, Categorical
from squnitary.optim.stiefel import block

_NO_EXPONENT = -(2**30)


def blank(slots: int, width: int, rows: int, dtype: jnp.dtype) -> Array:
    parts = 2 if jnp.issubdtype(dtype, jnp.complexfloating) else 1
    return jnp.zeros((slots, parts, width, rows), jnp.finfo(dtype).dtype)


def prepare(weight: Array) -> Array:
    """Weights as `leaf` and `term` take them: (lanes, parts, width, columns)."""
    return planar.split(weight)


def leaf(basis: Basis, weight: Array, evidence: Evidence) -> tuple[Array, Array]:
    """E φ(x) and a power of two. It is zero where the variable is missing."""
    values = evidence.values
    if isinstance(basis, Categorical):
        known = is_state(basis, values)
        states = jnp.where(known, values, 0).astype(jnp.int32)[:, None, None]
        columns = jnp.take_along_axis(weight, states, axis=3, mode="promise_in_bounds")
        return scale(columns, known), jnp.zeros(values.shape, jnp.int32)
    functions, exponent = features(basis, values)
    if jnp.iscomplexobj(functions):
        return planar.apply(block(weight), planar.split(functions.mT)), exponent
    return planar.einsum("lpkm,lbm->lpkb", weight, functions), exponent


def term(
    product: Product, weight: Array, a: Array, b: Array, purity: tuple[bool, bool] = (True, True)
) -> Array:
    lanes, parts, width, _ = weight.shape
    if product == "hadamard":
        return products.hadamard(weight, a, b)
    if width == 1:  # aᵀWb needs no outer product
        matrix = block(weight.reshape(lanes, parts, a.shape[2], -1))
        return planar.times(a, planar.apply(matrix, b)).sum(2, keepdims=True)
    return products.kronecker(weight, a, b)


def total(terms: list[Array]) -> Array:
    return sum(terms[1:], terms[0])


def scale(value: Array, factor: Array) -> Array:
    return value * factor[:, None, None]


def magnitude(value: Array) -> Array:
    """(lanes, rows): within a small factor of each vector's length."""
    entries = jnp.abs(value).reshape(len(value), -1, value.shape[-1])
    return entries.max(1)


def bound(clip: float | None, seed: Array) -> Callable[[Array], Array]:
    """Shorten each row's cotangent to `clip` times the root's. All values are near unit scale."""
    if clip is None:
        return lambda cotangent: cotangent
    limit = clip * magnitude(seed)

    def shorten(cotangent: Array) -> Array:
        size = magnitude(cotangent)
        return scale(cotangent, jnp.where(size > limit, limit / size, 1))

    return shorten


def common_exponent(magnitudes: list[Array], exponents: list[Array]) -> Array:
    """The exponent of the largest term. A term that is exactly zero has no say."""
    pairs = zip(magnitudes, exponents, strict=True)
    largest = jnp.stack(
        [jnp.where(m > 0, e + planar.exponent_of(m), _NO_EXPONENT) for m, e in pairs]
    ).max(0)
    return jnp.where(largest == _NO_EXPONENT, exponents[0], largest)
