"""What `SequenceModel.constrain` gives. A tied chain needs no product with its constraint.

Let the constraint be an automaton with the moves δₜ at position t. Given its state s and the
chain's vector v there, the probability that the rest satisfies it is v Rₜ[s] v† / vv†, where

    Rₜ[s] = Σₓ Aₓ Rₜ₊₁[δₜ(s, x)] Aₓ†,   and R is I at the end.

These *futures* are computed once, on the host. By Bayes' rule, a prefix's probability is then the
chain's own times that ratio, over the probability of the constraint.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from squnitary._checks import require_integer, require_room
from squnitary._compiler.chains.operation import advance
from squnitary._compiler.chains.portable import UNITS, Chain, lengths_of, squares
from squnitary._compiler.inputs import NO_EXPONENT
from squnitary._compiler.numbers import (
    Array,
    Scaled,
    exponent_of,
    log_mass,
    log_sum,
    times_power_of_two,
)
from squnitary._compiler.quadrature import pick
from squnitary._compiler.queries.sampling import uniform_noise
from squnitary._compiler.rows import by_rows, is_concrete, to_device
from squnitary._planar import einsum
from squnitary.bases import Basis, Discrete
from squnitary.constraints.base import REJECTED, Shape, tables_on
from squnitary.models.arguments import query, require_possible, require_possible_event
from squnitary.models.ragged import Ragged, Sequences, finish_sequences

_PIECE_NUMBERS = 1 << 24  # in the largest array of a step


class Futures(NamedTuple):
    """Rₜ[s] is matrices[t, s, k, l] · 2^(exponents[t, s, k] + exponents[t, s, l])."""

    moves: Array  # (length, states, symbols). The last state, −1, has rejected
    matrices: Array  # (length + 1, states, width, width)
    exponents: Array  # (length + 1, states, width)
    log_probability: Array  # of the constraint


class ConstrainedSequences(eqx.Module):
    """A `SequenceModel`'s sequences of one length, given that they satisfy a constraint.

    Its methods take sequences as the model's do, with no gaps, and work under `jit`.

    Example:
        >>> chain = sq.SequenceModel(sq.Categorical(3), width=4)
        >>> ends_in_c, log_p = chain.constrain(sq.constraints.regex(".*c", "abc"), length=5)
        >>> ends_in_c.sample(jax.random.key(0), 2)[:, -1].tolist()
        [2, 2]
    """

    _model: Any
    _futures: Futures

    @property
    def length(self) -> int:
        """The number of symbols in a sequence."""
        return len(self._futures.moves)

    @query
    def log_prob(self, x: Sequences) -> Array:
        """(batch,): log p of each sequence, which is −inf if it breaks the constraint.

        For a shorter one it is the probability of beginning so.

        Raises:
            ValueError: for a bad symbol, a gap, or a sequence that is too long.
        """
        _, prefix, logs = self._model._read(x)
        per_row = prefix, self._table(x, self.length), logs
        return finish_sequences(by_rows(_log_prob, self._futures, per_row, self._most_rows), x)

    @query
    def log_next(self, x: Sequences) -> Array:
        """(batch, states): log p(next symbol | x, and that the whole satisfies the constraint).

        Raises:
            ValueError: as `log_prob` does, and for a prefix that is complete or impossible.
        """
        chain, prefix, logs = self._model._read(x)
        per_row = prefix, self._table(x, self.length - 1), logs
        answer, log_prefix = by_rows(_log_next, (chain, self._futures), per_row, self._most_rows)
        require_possible(log_prefix)
        return finish_sequences(answer, x)

    @query
    def sample(self, key: Array, n: int) -> Array:
        """(n, length): exact samples, as integers. Each satisfies the constraint."""
        numbers = np.arange(require_integer("n", n, 0), dtype=np.uint32)
        shared = *self._model._begin(), self._futures, key
        return to_device(by_rows(_sample, shared, numbers, self._most_rows))

    @property
    def _most_rows(self) -> int:
        _, states, width, _ = self._futures.matrices.shape
        return max(_PIECE_NUMBERS // (states * width * max(width, self._futures.moves.shape[2])), 1)

    def _table(self, x: Sequences, most: int) -> Array:
        if not is_concrete(x):
            return jnp.atleast_2d(jnp.asarray(x))
        rows = Ragged.of("x", x)
        for row in np.flatnonzero(rows.lengths > most)[:1]:
            raise ValueError(
                f"Row {row} has {rows.lengths[row]} symbols, and may have {most}: the constrained "
                f"sequences have the length {self.length}."
            )
        return rows.window(slice(None), 0, self.length)  # pyright: ignore[reportReturnType]


def futures_of(
    basis: Basis, start: np.ndarray, matrices: np.ndarray, constraint: object, length: int
) -> Futures:
    """For a unitary chain's v (width,) and matrices (basis size, width, width), in their dtype.

    Raises:
        ValueError: as `SequenceModel.constrain` describes.
    """
    if not isinstance(basis, Discrete):
        raise ValueError(f"A constraint needs discrete symbols, and {basis!r} is continuous.")
    width = len(start)
    require_room(length * width**2, "The constraint's tables", "Lower the length.")
    tables = tables_on(constraint, Shape.chain([basis.states] * length))
    # With one more column, a value that its leaf rejects finds −1 by that index.
    pairs = zip(tables[1::2], tables[2::2], strict=True)
    layers = [
        tables[0][None],
        *(np.c_[inner, inner[:, 0] * 0 + REJECTED][:, leaf] for leaf, inner in pairs),
    ]
    states = max(map(len, layers)) + 1
    remedy = "The constraint has too many states for a chain of this width."
    require_room((length + 1) * states * width**2, "The constraint's tables", remedy)
    futures = Futures(
        np.full((length, states, basis.states), REJECTED, np.int32),
        np.zeros((length + 1, states, width, width), matrices.dtype),
        np.full((length + 1, states, width), NO_EXPONENT, np.int32),
        None,
    )
    functions = basis.functions(np.arange(float(basis.states)))
    by_symbol = np.tensordot(functions, matrices, 1)
    future = np.eye(width, dtype=by_symbol.dtype)[None]
    exponents = np.zeros(1, int)  # each state's R is its `future` times 4 to this power
    for position in reversed(range(length + 1)):
        if position < length:
            futures.moves[position, : len(layers[position])] = layers[position]
            future, exponents = _step_back(by_symbol, layers[position], future, exponents)
        diagonal = np.real(np.diagonal(future, axis1=1, axis2=2))
        shifts = exponent_of(diagonal) >> 1
        factors = np.ldexp(1.0, -shifts)
        futures.matrices[position, : len(future)] = future * factors[:, :, None] * factors[:, None]
        by_unit = np.where(diagonal > 0, exponents[:, None] + shifts, NO_EXPONENT)
        futures.exponents[position, : len(future)] = by_unit
    mass = (start @ future[0] @ start.conj()).real / np.square(np.abs(start)).sum()
    log_probability = math.log(mass) + exponents[0] * math.log(4) if mass > 0 else -math.inf
    require_possible_event(log_probability)
    real = np.finfo(matrices.dtype).dtype
    return to_device(futures._replace(log_probability=real.type(min(log_probability, 0))))


def _step_back(
    by_symbol: np.ndarray, moves: np.ndarray, future: np.ndarray, exponents: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rₜ from Rₜ₊₁. States that a symbol takes to one place share that term."""
    states, symbols = np.nonzero(moves != REJECTED)
    pairs, terms = np.unique(moves[states, symbols] * len(by_symbol) + symbols, return_inverse=True)
    following, of_term = np.divmod(pairs, len(by_symbol))
    products = by_symbol[of_term] @ future[following] @ by_symbol.conj().mT[of_term]
    traces = np.trace(products, axis1=1, axis2=2).real
    sizes = np.where(traces > 0, exponents[following] + (exponent_of(traces) >> 1), NO_EXPONENT)
    largest = np.full(len(moves), NO_EXPONENT)
    np.maximum.at(largest, states, sizes[terms])
    factors = np.zeros((len(moves), len(pairs)))
    shifts = 2 * (exponents[following[terms]] - largest[states])
    factors[states, terms] = times_power_of_two(1.0 * (traces[terms] > 0), shifts)
    # Real factors multiply both parts alike, in a real product.
    total = factors @ products.reshape(len(pairs), -1).view(float)
    return total.view(products.dtype).reshape(-1, *future.shape[1:]), largest


def _log_future(futures: Futures, position: Array, states: Array, prefix: Scaled) -> Array:
    """(rows,): log (v R v† / vv†), for rows at one position."""
    units = Scaled(prefix.mantissa, prefix.exponent + futures.exponents[position, states])
    vectors, exponent, _ = units.shared(UNITS)
    # A product with every state's matrix is far quicker than a matrix for each row.
    by_state = einsum("bk,skl->bsl", vectors, futures.matrices[position])
    own = by_state[jnp.arange(len(states)), states]
    leading = prefix.shared(UNITS)
    mass = (own * vectors.conj()).real.sum(1) / squares(leading.mantissa).sum(1)
    return log_mass(mass, (exponent - leading.exponent)[:, 0])


def _places(futures: Futures, table: Array) -> tuple[Array, Array]:
    """Each row's length, and the automaton's state there."""

    def move(states: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        moves, symbols = step
        index = jnp.nan_to_num(symbols).astype(int)
        return jnp.where(jnp.isnan(symbols), states, moves[states, index]), None

    length = min(len(futures.moves), table.shape[1])
    steps = futures.moves[:length], table.T[:length]
    return lengths_of(table), jax.lax.scan(move, jnp.zeros(len(table), np.int32), steps)[0]


@jax.jit
def _log_prob(futures: Futures, per_row: tuple[Scaled, Array, Array]) -> Array:
    prefix, table, logs = per_row
    lengths, states = _places(futures, table)
    each_alone = states[:, None], prefix.map(lambda array: array[:, None])
    ratios = jax.vmap(partial(_log_future, futures))(lengths, *each_alone)[:, 0]
    return (
        jnp.where(lengths <= len(futures.moves), logs + ratios, jnp.nan) - futures.log_probability
    )


def _extended(chain: Chain, prefix: Scaled, symbols: int) -> tuple[Scaled, Array]:
    """Each row with each next symbol, (rows × symbols, width), and their log probabilities."""
    rows = len(prefix.mantissa)
    every = prefix.map(lambda array: array.repeat(symbols, 0)), jnp.tile(jnp.arange(symbols), rows)
    following, logs = advance(chain, (every[0], every[1][:, None]))
    return following, logs.reshape(rows, symbols)


@jax.jit
def _log_next(shared: tuple[Chain, Futures], per_row: tuple[Scaled, Array, Array]) -> Any:
    """The answer, and a number that is −inf for an impossible prefix."""
    chain, futures = shared
    prefix, table, log_prefix = per_row
    lengths, states = _places(futures, table)
    following, logs = _extended(chain, prefix, futures.moves.shape[2])
    following = following.map(lambda array: array.reshape(*logs.shape, -1))
    logs += jax.vmap(partial(_log_future, futures))(
        lengths + 1, futures.moves[lengths, states], following
    )
    total = log_sum(logs.T)
    is_valid = (lengths < len(futures.moves)) & jnp.isfinite(log_prefix)
    return jnp.where(is_valid[:, None], logs - total[:, None], jnp.nan), log_prefix + total


@jax.jit
def _sample(shared: tuple[Chain, Scaled, Futures, Array], numbers: Array) -> Array:
    chain, start, futures, key = shared
    length, _, symbols = futures.moves.shape

    def draw(state: tuple[Scaled, Array], step: tuple[Array, Array]) -> Any:
        (prefix, states), (position, level) = state, step
        following, logs = _extended(chain, prefix, symbols)
        moves = futures.moves[position, states].ravel()
        logs += _log_future(futures, position + 1, moves, following).reshape(logs.shape)
        drawn = pick(jnp.exp(logs - logs.max(1, keepdims=True)).T, level)[0]
        chosen = jnp.arange(len(numbers)) * symbols + drawn
        return jax.tree.map(lambda array: array[chosen], (following, moves)), drawn

    first = (
        start.map(lambda array: array.repeat(len(numbers), 0)),
        jnp.zeros_like(numbers, np.int32),
    )
    steps = jnp.arange(length), uniform_noise(key, numbers, length, chain.real_dtype)
    return jax.lax.scan(draw, first, steps)[1].T
