"""⟨a|O|b⟩ for two models on one binary tree, from one sweep over both."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.lower.channels import CLOSED, Table
from squnitary._compiler.lower.pairs import pair
from squnitary._compiler.numbers import Scaled, scaled
from squnitary._compiler.portable.channels import Multiplicands, contract
from squnitary._compiler.program import Program
from squnitary._compiler.queries import likelihood
from squnitary._jax import standard_promotion


@partial(jax.jit, static_argnames=("channels", "as_log"))
@standard_promotion
def overlap(
    a: Program,
    b: Program,
    channels: int,
    tables: list[list[Table]],
    coefficients: Array,
    matrices: Array,
    as_log: bool,
) -> Array:
    """⟨a|O|b⟩ / √(Zₐ Z_b), complex, or its logarithm. With one channel, O is the identity."""
    paired = pair(a.folded, b.folded)
    assert paired is not None
    bras, kets = paired.weights(a.fold_weights(), b.fold_weights())
    factors = Multiplicands(kets, [bra.conj() for bra in bras], coefficients, matrices.mT)
    dtype = jnp.result_type(a.dtype, b.dtype)
    if jnp.iscomplexobj(coefficients) or jnp.iscomplexobj(matrices):
        dtype = jnp.result_type(dtype, jnp.complex64)
    factors = jax.tree.map(lambda array: array.astype(dtype), factors)
    # Z is computed for unitary weights too, or training could gain from their drift.
    log_length = (likelihood.log_norm_of(a) + likelihood.log_norm_of(b)) / 2
    if as_log:
        return contract(paired.joint, channels, tables, factors, _logarithm) - log_length
    exponent = jnp.round(jax.lax.stop_gradient(log_length) / math.log(2)).astype(jnp.int32)
    value = contract(paired.joint, channels, tables, factors, _scaled, exponent)
    value *= jnp.exp(exponent.astype(value.real.dtype) * math.log(2) - log_length)
    return value.astype(jnp.result_type(dtype, jnp.complex64))


def _scaled(root: Scaled, exponent: Array) -> tuple[Array, Scaled]:
    """The operator's channel over 2^exponent."""
    channel = min(CLOSED, len(root.mantissa) - 1)
    slopes = scaled(jnp.zeros_like(root.mantissa).at[channel].set(1), exponent=-exponent)
    return root.times(slopes).plain()[channel], slopes


def _logarithm(root: Scaled, _: Array) -> tuple[Array, Scaled]:
    """Of the only channel. At zero it is −inf, with a zero gradient."""
    is_zero = root.mantissa == 0
    inverse = jnp.where(is_zero, 0, 1 / jnp.where(is_zero, 1, root.mantissa))
    return root.log()[0], Scaled(inverse, -root.exponent)
