"""The steps of a tied chain as a JAX program, for any basis and any device."""

import math
from functools import partial
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler import numbers
from squnitary._compiler.blocks import by_blocks
from squnitary._compiler.evidence import features
from squnitary._compiler.inputs import NO_EXPONENT
from squnitary._compiler.lower.nodes import is_one_hot
from squnitary._compiler.numbers import Scaled, log_mass, scaled
from squnitary._jax import Tree, varying_like
from squnitary._planar import einsum, join, matmul, split
from squnitary._planar import gram as planar_gram
from squnitary.bases import Basis

UNITS = (1,)  # the axis of a prefix's units
_MIXED_ROWS = 16  # that carry a matrix at once


class Chain(eqx.Module):
    """What all positions share. A common factor of the matrices cancels, so their largest is 1."""

    matrices: Array  # (basis size, width, width)
    gram: Array | None  # G, or None if it counts as I
    depth: Array  # of the matrices
    basis: Basis = eqx.field(static=True)

    @classmethod
    def of(cls, basis: Basis, transition: Array, on_manifold: bool = False) -> Self:
        """From the matrices side by side, (width, basis size × width)."""
        width = len(transition)
        gram = None
        if not on_manifold:
            transition = scaled(transition, (0, 1)).mantissa
            gram = join(planar_gram(split(transition), split(transition)))
        matrices = transition.reshape(width, -1, width).swapaxes(0, 1)
        return cls(matrices, gram, _depth(scaled(transition), 0), basis)

    @property
    def real_dtype(self) -> jnp.dtype:
        return jnp.finfo(self.matrices.dtype).dtype

    def take(self, prefix: Scaled, symbols: Array) -> tuple[Scaled, Array]:
        """The next prefixes, and log p(symbol | prefix). A row that ends or is impossible stays."""
        vector = prefix.shared(UNITS)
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
        leading = following.shared(UNITS)
        mass = squares(leading.mantissa).sum(1)
        total = (self.weighted(vector.mantissa) * vector.mantissa.conj()).real.sum(1)
        logs = log_mass(mass / total, leading.exponent[:, 0] + exponent)
        following = Scaled(following.mantissa, following.exponent - leading.exponent)
        has_ended = jnp.isnan(symbols)
        stays = has_ended | (mass == 0)
        return numbers.where(stays, prefix, following), jnp.where(has_ended, 0, logs)

    def weighted(self, vectors: Array) -> Array:
        """Rows times G."""
        return vectors if self.gram is None else matmul(vectors, self.gram)


def read(
    chain: Chain, prefix: Scaled, x: Array, clip: float | None, may_have_gaps: bool
) -> tuple[Scaled, Array]:
    """The prefixes after the symbols x (rows, length), and the symbols' log probability, (rows,).

    NaN stands for a gap, or follows the end of a row. The prefix of a row with a gap means nothing.
    """

    # Without this the gradient would keep a matrix for each symbol, and not just a vector.
    @partial(jax.checkpoint, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    def unless_all_ended(prefix: Scaled, symbols: Array) -> tuple[Scaled, Array]:
        def idle(prefix: Scaled, symbols: Array) -> tuple[Scaled, Array]:
            return prefix, jnp.zeros_like(symbols)

        def take(prefix: Scaled, symbols: Array) -> tuple[Scaled, Array]:
            taken = chain.take(prefix, symbols)
            return taken if clip is None else _with_bounded_gradient(clip, taken)

        return jax.lax.cond(jnp.isnan(symbols).all(), idle, take, prefix, symbols)

    def if_any_gap(block: tuple[Scaled, Array]) -> Array:
        # Only the branch that runs then keeps its matrices for the gradient.
        mixed = jax.checkpoint(partial(_with_gaps, chain))  # pyright: ignore[reportPrivateImportUsage]
        return jax.lax.cond(
            has_gap(block[1]).any(), mixed, lambda _, x: jnp.zeros_like(x[:, 0]), *block
        )

    end, logs = jax.lax.scan(unless_all_ended, varying_like(prefix, x), x.T)
    logs = logs.sum(0)
    if may_have_gaps:
        mixed = by_blocks(if_any_gap, _MIXED_ROWS, (prefix, x), 0, interleaved=False)
        logs = jnp.where(has_gap(x), mixed, logs)
    return end, jnp.where(jnp.isinf(logs), -jnp.inf, logs)  # which has no gradient


def has_gap(x: Array) -> Array:
    """(rows,): whether a symbol follows a NaN."""
    is_missing = jnp.isnan(x)
    return (is_missing[:, :-1] & ~is_missing[:, 1:]).any(1)


def lengths_of(x: Array) -> Array:
    """(rows,): the positions up to each row's last symbol."""
    ends = jnp.arange(1, x.shape[1] + 1, dtype=jnp.int32)
    return jnp.where(jnp.isnan(x), 0, ends).max(1, initial=0)


def _with_gaps(chain: Chain, prefix: Scaled, x: Array) -> Array:
    """log p, from the matrix ρ = v†v. A symbol takes it to A†ρA, and a gap to the sum over all.

    The state is ρ with a diagonal near 1, and an exponent for each unit.
    """
    lengths = lengths_of(x)

    def step(state: Tree, place: tuple[Array, Array]) -> tuple[Tree, Array]:
        position, symbols = place
        is_inside = position < lengths
        is_gap = jnp.isnan(symbols) & is_inside
        functions, exponent = features(chain.basis, symbols)
        own = einsum("bm,mkj->bkj", functions.astype(chain.matrices.dtype), chain.matrices)
        times = partial(_congruence, state[0], state[1])
        following = times(own[:, None])
        summed = jax.lax.cond(is_gap.any(), lambda: times(chain.matrices[None]), lambda: following)
        density, exponents = numbers.where(is_gap, summed, following)
        largest = exponents.max(1)
        exponents -= largest[:, None]
        mass = jnp.trace(_plain(density, exponents), axis1=1, axis2=2).real
        total = jnp.trace(chain.weighted(_plain(*state)), axis1=1, axis2=2).real
        logs = log_mass(mass / total, largest + jnp.where(is_gap, 0, exponent))
        state = numbers.where(is_inside & (mass > 0), (density, exponents), state)
        return state, jnp.where(is_inside, logs, 0)

    vectors = prefix.mantissa
    exponents = jnp.where(vectors == 0, NO_EXPONENT, prefix.exponent)
    start = varying_like((vectors.conj()[:, :, None] * vectors[:, None], exponents), x)
    recomputed = jax.checkpoint(step, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    return jax.lax.scan(recomputed, start, (jnp.arange(x.shape[1]), x.T))[1].sum(0)


def _congruence(density: Array, exponents: Array, matrices: Array) -> Tree:
    """Σ A†ρA over matrices (rows or 1, terms, width, width), in the form of `_with_gaps`.

    The exponents move into the rows of each matrix, and from there into its columns.
    """
    incoming = exponents[:, None, :, None]
    sizes = numbers.size_of(matrices)
    outgoing = jnp.where(sizes > 0, incoming + numbers.exponent_of(sizes), NO_EXPONENT).max((1, 2))
    shifted = numbers.times_power_of_two(matrices, incoming - outgoing[:, None, None])
    density = einsum("bmki,bmkj->bij", shifted.conj(), matmul(density[:, None], shifted))
    diagonal = jnp.diagonal(density, axis1=1, axis2=2).real
    shifts = numbers.exponent_of(diagonal) >> 1
    is_held = (diagonal > 0) & (outgoing > NO_EXPONENT // 2)
    return _plain(density, -shifts), jnp.where(is_held, outgoing + shifts, NO_EXPONENT)


def _plain(density: Array, exponents: Array) -> Array:
    return numbers.times_power_of_two(density, exponents[:, :, None] + exponents[:, None])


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
    length = jnp.sqrt(squares(gradient).sum(1) * squares(prefix.plain()).sum(1))
    most = 2 * jnp.abs(by_logs) * math.sqrt(clip**2 - 1)
    factor = jnp.where(length > most, most / length, 1)[:, None].astype(gradient.dtype)
    return ((by_prefix._replace(mantissa=by_prefix.mantissa * factor), by_logs),)


_with_bounded_gradient.defvjp(lambda clip, taken: (taken, taken[0]), _bound_gradient)


def squares(amplitudes: Array) -> Array:
    return jnp.square(amplitudes.real) + jnp.square(amplitudes.imag)
