"""A tied chain, read from its root: v ← vAₓ, and p(x | prefix) = ‖vAₓ‖² / Σᵧ ‖vAᵧ‖².

The sum is v (Σᵧ AᵧAᵧ†) v†, which is ‖v‖² on the manifold. Computing it keeps the model normalised
for any weights, whatever optimiser moves them.

A *prefix* is each row's vector v up to a factor, as a `Scaled` array (rows, width) with an exponent
for each unit. A unit may trail far behind the others and come back after later symbols, as the
unlikely class does in a mixture of Markov chains.
"""

import math
from functools import lru_cache, partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler import numbers
from squnitary._compiler.evidence import features, is_state
from squnitary._compiler.lower.nodes import is_one_hot
from squnitary._compiler.numbers import Scaled, log_mass, scaled
from squnitary._planar import einsum, matmul
from squnitary.bases import Basis, Discrete
from squnitary.circuit.ir import Circuit, Input
from squnitary.models.model import Model

DRAWN_AT_ONCE = 32  # symbols of each row, in one call
_UNITS = (1,)  # the axis of a prefix's units


class Chain(eqx.Module):
    """What the steps need of a `SequenceModel`."""

    start: Array  # (1, width)
    transition: Array  # (width, basis size × width)
    basis: Basis = eqx.field(static=True)

    @property
    def real_dtype(self) -> jnp.dtype:
        return jnp.finfo(self.start.dtype).dtype


@lru_cache(maxsize=64)
def symbol_circuit(basis: Basis) -> Circuit:
    """The circuit of one symbol."""
    return Circuit([Input(0, 1)], [basis])


@jax.jit
def begin(chain: Chain, rows: Array) -> Scaled:
    """The empty prefix, for each entry of `rows`."""
    return scaled(jnp.broadcast_to(chain.start, (len(rows), chain.start.shape[1])))


@jax.jit(static_argnames="clip")
def advance(
    chain: Chain, per_row: tuple[Scaled, Array], clip: float | None = None
) -> tuple[Scaled, Array]:
    """The prefixes after the symbols (rows, length), and the symbols' log probability, (rows,).

    NaN ends a row. A row with a bad symbol, or with one after its end, gives NaN.
    """
    prefix, x = per_row
    x = x.astype(chain.real_dtype)
    step = _Step.of(chain)

    # Without this the gradient would keep a matrix for each symbol, and not just a vector.
    @partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    def unless_all_ended(prefix: Scaled, symbols: Array) -> tuple[Scaled, Array]:
        def idle(prefix: Scaled, symbols: Array) -> tuple[Scaled, Array]:
            return prefix, jnp.zeros_like(symbols)

        def take(prefix: Scaled, symbols: Array) -> tuple[Scaled, Array]:
            taken = step.take(prefix, symbols)
            return taken if clip is None else _with_bounded_gradient(clip, taken)

        return jax.lax.cond(jnp.isnan(symbols).all(), idle, take, prefix, symbols)

    prefix, logs = jax.lax.scan(unless_all_ended, prefix, x.T)
    has_ended = jnp.isnan(x)
    is_bad = (has_ended[:, :-1] & ~has_ended[:, 1:]).any(1)
    if isinstance(chain.basis, Discrete):
        is_bad |= ~(has_ended | is_state(chain.basis, x)).all(1)
    return prefix, jnp.where(is_bad, jnp.nan, logs.sum(0))


@jax.jit
def log_next(chain: Chain, prefix: Scaled) -> Array:
    """(rows, states). One step for each state is exact, also where only a trailing unit fits it."""
    assert isinstance(chain.basis, Discrete)
    step = _Step.of(chain)

    def of_state(state: Array) -> Array:
        return step.take(prefix, jnp.full(len(prefix.mantissa), state))[1]

    return jax.lax.map(of_state, jnp.arange(chain.basis.states, dtype=chain.real_dtype)).T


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
    step = _Step.of(chain)

    def draw_one(prefix: Scaled, position: Array) -> tuple[Scaled, Array]:
        keys = jax.vmap(jax.random.fold_in, (0, None))(row_keys, position)
        joint = einsum("bk,mkj->bmj", prefix.shared(_UNITS).mantissa, step.matrices)
        symbols = jax.vmap(partial(_draw_symbol, chain.basis))(keys, joint).astype(chain.real_dtype)
        return step.take(prefix, symbols)[0], symbols

    prefix, symbols = jax.lax.scan(draw_one, prefix, positions)
    return prefix, symbols.T


def _draw_symbol(basis: Basis, key: Array, joint: Array) -> Array:
    """From the amplitudes (basis size, width) of the next symbol and the bond after it."""
    masses = _squares(joint)
    if is_one_hot(basis):
        return jax.random.categorical(key, jnp.log(masses.sum(1)))
    # Given the bond's unit, the symbol has the distribution of a circuit of one variable.
    unit_key, symbol_key = jax.random.split(key)
    unit = jax.random.categorical(unit_key, jnp.log(masses.sum(0)))
    coefficients = joint[:, unit] / jnp.sqrt(masses[:, unit].sum()).astype(joint.dtype)
    symbol = Model((coefficients[None, None],), symbol_circuit(basis), True)
    return symbol.sample(symbol_key, 1)[0, 0]


class _Step(NamedTuple):
    """What all positions share. A common factor of the matrices cancels, so their largest is 1."""

    basis: Basis
    matrices: Array  # (basis size, width, width)
    gram: Array  # Σₓ AₓAₓ†
    depth: Array  # of the matrices

    @classmethod
    def of(cls, chain: Chain) -> "_Step":
        width = len(chain.transition)
        transition = scaled(chain.transition, (0, 1)).mantissa
        matrices = transition.reshape(width, -1, width).swapaxes(0, 1)
        gram = matmul(transition, transition.conj().T)
        return cls(chain.basis, matrices, gram, _depth(scaled(transition), 0))

    def take(self, prefix: Scaled, symbols: Array) -> tuple[Scaled, Array]:
        """The next prefixes, and log p(symbol | prefix). A row that ends or is impossible stays."""
        vector = prefix.shared(_UNITS)
        depth = self.depth + _depth(prefix, vector.exponent)
        if is_one_hot(self.basis):
            index = jnp.nan_to_num(symbols).astype(jnp.int32)
            functions, exponent = None, 0
            matrices = jnp.take(self.matrices, index, axis=0, mode="clip")
        else:
            functions, exponent = features(self.basis, symbols)
            functions = functions.astype(self.matrices.dtype)
            matrices = einsum("bm,mkj->bkj", functions, self.matrices)
            depth += _depth(scaled(functions), 0)

        def plainly() -> Scaled:
            return scaled(einsum("bk,bkj->bj", vector.mantissa, matrices))

        def term_by_term() -> Scaled:
            relative = Scaled(prefix.mantissa, prefix.exponent - vector.exponent)
            exact = scaled(matrices)
            if functions is not None:
                exact = numbers.einsum("bm,mkj->bkj", scaled(functions), scaled(self.matrices))
            return numbers.einsum("bk,bkj->bj", relative, exact).normalised()

        # A term is a product of one number of each kind, so it is no deeper than their sum.
        following = jax.lax.cond(depth < -jnp.finfo(symbols.dtype).minexp, plainly, term_by_term)
        leading = following.shared(_UNITS)
        mass = _squares(leading.mantissa).sum(1)
        total = (matmul(vector.mantissa, self.gram) * vector.mantissa.conj()).real.sum(1)
        logs = log_mass(mass / total, leading.exponent[:, 0] + exponent)
        following = Scaled(following.mantissa, following.exponent - leading.exponent)
        has_ended = jnp.isnan(symbols)
        return numbers.where(has_ended | (mass == 0), prefix, following), jnp.where(
            has_ended, 0, logs
        )


def _depth(number: Scaled, exponent: Array | int) -> Array:
    """By how many bits, at most, an entry that is not zero lies below 2^exponent."""
    return jnp.where(number.mantissa == 0, 0, exponent - number.exponent + 1).max(initial=0)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_bounded_gradient(clip: float, taken: tuple[Scaled, Array]) -> tuple[Scaled, Array]:
    """The results of a step as they are, but the vector passes on a gradient of bounded length.

    If log p has the cotangent c, then its own term gives a unit vector v the gradient 2c along v.
    That is all that the last position gets. Later terms do not depend on the length of v, so their
    gradient is orthogonal to it. Cutting that to 2c √(clip² − 1) bounds the whole by clip · 2c.
    """
    return taken


def _bound_gradient(clip: float, prefix: Scaled, cotangents: tuple[Scaled, Array]) -> tuple:
    by_prefix, by_logs = cotangents
    gradient = numbers.times_power_of_two(by_prefix.mantissa, -prefix.exponent)
    length = jnp.sqrt(_squares(gradient).sum(1) * _squares(prefix.plain()).sum(1))
    most = 2 * jnp.abs(by_logs) * math.sqrt(clip**2 - 1)
    factor = jnp.where(length > most, most / length, 1)[:, None].astype(gradient.dtype)
    return ((by_prefix._replace(mantissa=by_prefix.mantissa * factor), by_logs),)


_with_bounded_gradient.defvjp(lambda clip, taken: (taken, taken[0]), _bound_gradient)


def _squares(amplitudes: Array) -> Array:
    return jnp.square(amplitudes.real) + jnp.square(amplitudes.imag)
