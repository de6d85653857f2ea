"""The jitted queries of a tied chain, beside `advance`. _compiler/chains has their terms."""

from functools import lru_cache, partial

import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.chains.operation import advance
from squnitary._compiler.chains.portable import UNITS, Chain, squares
from squnitary._compiler.lower.nodes import is_one_hot
from squnitary._compiler.numbers import Scaled, scaled
from squnitary._planar import einsum
from squnitary.bases import Basis, Discrete
from squnitary.circuit.ir import Circuit, Input
from squnitary.models.model import Model

DRAWN_AT_ONCE = 32  # symbols of each row, in one call


@lru_cache(maxsize=64)
def symbol_circuit(basis: Basis) -> Circuit:
    """The circuit of one symbol."""
    return Circuit([Input(0, 1)], [basis])


@jax.jit(static_argnames=("basis", "on_manifold"))
def begin(basis: Basis, start: Array, transition: Array, on_manifold: bool) -> tuple[Chain, Scaled]:
    """A model's chain, and its empty prefix as one row."""
    prefix = scaled(start)
    relative = prefix._replace(exponent=prefix.exponent - prefix.shared(UNITS).exponent)
    return Chain.of(basis, transition, on_manifold), relative


@jax.jit
def log_next(chain: Chain, prefix: Scaled) -> Array:
    """(rows, states). One step for each state is exact, also where only a trailing unit fits it."""
    assert isinstance(chain.basis, Discrete)

    def of_state(state: Array) -> Array:
        symbols = jnp.full((len(prefix.mantissa), 1), state)
        return advance(chain, (prefix, symbols), with_prefix=False)[1]

    return jax.lax.map(of_state, jnp.arange(chain.basis.states)).T


@jax.jit
def draw(shared: tuple[Chain, Array, Array], per_row: tuple[Scaled, Array]) -> tuple[Scaled, Array]:
    """The prefixes after one draw for each position, and the draws, (rows, positions).

    Args:
        shared: the chain, the key, and the positions.
        per_row: the prefixes and the rows' numbers. A draw depends on its row and its position.
    """
    chain, key, positions = shared
    prefix, row_numbers = per_row
    row_keys = jax.vmap(partial(jax.random.fold_in, key))(row_numbers)

    def draw_one(prefix: Scaled, position: Array) -> tuple[Scaled, Array]:
        keys = jax.vmap(jax.random.fold_in, (0, None))(row_keys, position)
        joint = einsum("bk,mkj->bmj", prefix.shared(UNITS).mantissa, chain.matrices)
        symbols = jax.vmap(partial(_draw_symbol, chain.basis))(keys, joint).astype(chain.real_dtype)
        return advance(chain, (prefix, symbols[:, None]))[0], symbols

    prefix, symbols = jax.lax.scan(draw_one, prefix, positions)
    return prefix, symbols.T


def _draw_symbol(basis: Basis, key: Array, joint: Array) -> Array:
    """From the amplitudes (basis size, width) of the next symbol and the bond after it."""
    masses = squares(joint)
    if is_one_hot(basis):
        return jax.random.categorical(key, jnp.log(masses.sum(1)))
    # Given the bond's unit, the symbol has the distribution of a circuit of one variable.
    unit_key, symbol_key = jax.random.split(key)
    unit = jax.random.categorical(unit_key, jnp.log(masses.sum(0)))
    coefficients = joint[:, unit] / jnp.sqrt(masses[:, unit].sum()).astype(joint.dtype)
    symbol = Model((coefficients[None, None],), symbol_circuit(basis), True)
    return symbol.sample(symbol_key, 1)[0, 0]
