"""Complex arithmetic on real arrays, which XLA multiplies about twice as fast on a CPU.

A planar vector is (lanes, parts, width, rows). It has two parts, real and imaginary, or one for a
real model. Rows come last so that every elementwise loop runs along them.
"""

import jax
import jax.numpy as jnp
from jax import Array


def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


def einsum(subscripts: str, *operands: Array) -> Array:
    return jnp.einsum(subscripts, *operands, precision="highest")


def split(z: Array) -> Array:
    """(lanes, …) -> (lanes, parts, …)."""
    return jnp.stack([z.real, z.imag], 1) if jnp.iscomplexobj(z) else z[:, None]


def join(v: Array) -> Array:
    """(lanes, parts, …) -> (lanes, …)."""
    return jax.lax.complex(v[:, 0], v[:, 1]) if v.shape[1] == 2 else v[:, 0]


def apply(matrix: Array, v: Array) -> Array:
    """A block matrix times a planar vector, whose width may be spread over several axes."""
    lanes, parts, *_, rows = v.shape
    return matmul(matrix, v.reshape(lanes, -1, rows)).reshape(lanes, parts, -1, rows)


def times(a: Array, b: Array) -> Array:
    """a · Re b + i a · Im b. Both are read twice, which stops XLA fusing their gathers in here."""
    if a.shape[1] == 1:
        return a * b
    real = (jnp.arange(2) == 0).reshape(2, *(1,) * (a.ndim - 2))
    return a * b[:, :1] + jnp.where(real, -a[:, 1:], a[:, :1]) * b[:, 1:]


def power_of_two(exponent: Array, dtype: jnp.dtype) -> Array:
    """2 ** exponent exactly, zero where it underflows, and capped short of overflow."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(exponent + (info.maxexp - 1), 0, 2 * info.maxexp - 3)
    return jax.lax.bitcast_convert_type(biased.astype(f"int{info.bits}") << info.nmant, dtype)


def exponent_of(size: Array) -> Array:
    """e with 2^(e−1) ≤ size < 2^e, for a positive size. Read from the bits: `frexp` is slower."""
    info = jnp.finfo(size.dtype)
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(size), f"int{info.bits}")
    return jnp.where(size > 0, (bits >> info.nmant).astype(jnp.int32) - (info.maxexp - 2), 0)
