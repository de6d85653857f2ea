"""A unitary chain with tied weights, for sequences of any length."""

import math
from functools import partial
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from squnitary import _planar
from squnitary._checks import require_integer, require_room
from squnitary._compiler.chains.operation import advance
from squnitary._compiler.chains.portable import Chain
from squnitary._compiler.numbers import Scaled, namespace
from squnitary._compiler.queries.request import bad_values
from squnitary._compiler.rows import by_rows, can_run_in_pieces, is_concrete, runs
from squnitary._orthonormal import orthonormalize
from squnitary.bases import Basis, Categorical, Discrete, check_orthonormal
from squnitary.circuit import Circuit, Input, Kronecker, Sum
from squnitary.constraints import Constraint
from squnitary.models import sequence_steps as steps
from squnitary.models.arguments import (
    query,
    require_possible,
    require_precision,
    require_resolution,
    require_untraced,
)
from squnitary.models.compiler import generator_of
from squnitary.models.constrained_sequence import ConstrainedSequences, futures_of
from squnitary.models.model import Model
from squnitary.models.protocol import FAR, CircuitWeights, Trainable, largest_drift
from squnitary.models.ragged import Ragged, Sequences, finish_sequences
from squnitary.models.sequence_steps import symbol_circuit
from squnitary.models.soundness import weight_dtype
from squnitary.models.start import markov_chain, noisy_transition, require_covered

Table = Array | np.ndarray

_BLOCK_ROWS = 256
_ROUNDING = 100  # machine epsilons, in an entry of WW† − I
_WINDOW = 128  # symbols of each row in one call, so that a new length compiles nothing


class SequenceModel(Trainable):
    """p(x₁ … xₙ) = ‖v Aₓ₁ ⋯ Aₓₙ‖², for a unit row v and matrices with Σₓ AₓAₓ† = I.

    That is the probability that a sequence begins so, and it sums to 1 at every length. For a
    distribution over lengths too, end each sequence with a symbol of its own.

    Sequences are a list of any lengths, or a table (batch, length) in which NaN follows the end of
    a shorter one. NaN before a later symbol is a *gap*, which `log_prob` and training sum over. One
    sequence alone gives an unbatched answer. Concrete bad input raises ValueError. Under a trace
    its row gives NaN.

    Args:
        basis: of each symbol. A `Categorical` one costs width² for a symbol, and another its size
            times that.
        width: of the vector v.
        dtype: complex64, complex128, float32 or float64.
        key: seeds the weights; by default `jax.random.key(0)`.

    Attributes:
        start: v, (1, width).
        transition: the matrices side by side, (width, basis size × width), with orthonormal rows.

    Raises:
        ValueError: past 2²⁹ parameters, or if a basis of your own is not orthonormal.

    Example:
        >>> chain = sq.SequenceModel(sq.Categorical(3), width=4)
        >>> chain.log_prob([[0, 2, 1], [1]]).shape
        (2,)
    """

    start: Array
    transition: Array
    basis: Basis = eqx.field(static=True)

    unitary_fields = ("start", "transition")
    takes_sequences = True

    def __init__(
        self,
        basis: Basis,
        *,
        width: int,
        dtype: DTypeLike = jnp.complex64,
        key: Array | None = None,
    ) -> None:
        if not isinstance(basis, Basis):
            raise TypeError(f"SequenceModel needs a basis such as Categorical(27), not {basis!r}.")
        if not type(basis).__module__.startswith("squnitary.bases."):
            check_orthonormal(basis, tolerance=1e-6)
        width = require_integer("width", width)
        require_room(basis.size * width**2, "The chain", "Lower the width.")
        dtype = weight_dtype(symbol_circuit(basis), dtype)
        generator = generator_of(key)

        def random_rows(rows: int, columns: int) -> Array:
            shape = 1, rows, columns * _planar.count_parts(dtype)
            noise = generator.standard_normal(shape, np.finfo(dtype).dtype).view(dtype)
            return jnp.asarray(orthonormalize(noise)[0])

        self.start = random_rows(1, width)
        self.transition = random_rows(width, basis.size * width)
        self.basis = basis

    @classmethod
    def from_weights(
        cls, basis: Basis, start: ArrayLike, matrices: ArrayLike, *, dtype: DTypeLike | None = None
    ) -> Self:
        """A model with the given weights. This works under `jit`, `vmap` and `grad`.

        Args:
            basis: of each symbol.
            start: v, (width,).
            matrices: (basis size, width, width). Aₓ is Σₘ φₘ(x) matrices[m].
            dtype: of the model; by default that of the weights.

        Raises:
            ValueError: for a wrong shape, or concrete weights that are far from unitary.
        """
        xp = np if is_concrete((start, matrices)) else jnp
        vector = xp.asarray(start)
        stack = xp.asarray(matrices)
        width = vector.size
        if vector.ndim != 1 or not width or stack.shape != (basis.size, width, width):
            raise ValueError(
                f"start must be (width,) and matrices ({basis.size}, width, width), not "
                f"{vector.shape} and {stack.shape}."
            )
        natural = np.result_type(np.float32, vector.dtype, stack.dtype)
        dtype = np.dtype(dtype or jax.dtypes.canonicalize_dtype(natural))
        if natural.kind == "c" and dtype.kind != "c":
            raise ValueError(f"Complex weights do not fit the real dtype {dtype}.")
        model = cls._of(basis, vector, stack.swapaxes(0, 1), dtype)
        if xp is np and not largest_drift(model) <= FAR:
            raise ValueError("start must have the length 1, and the matrices Σ AA† = I.")
        return model

    @classmethod
    def _of(cls, basis: Basis, start: Table, transition: Table, dtype: np.dtype) -> Self:
        """With any weights, which may be far from unitary."""
        with jax.ensure_compile_time_eval():  # the smallest model checks the basis and the dtype
            structure = jax.tree.structure(cls(basis, width=1, dtype=dtype))
            weights = start[None], transition.reshape(len(start), -1)
            return structure.unflatten([jnp.asarray(weight.astype(dtype)) for weight in weights])

    @property
    def matrices(self) -> Array:
        """(basis size, width, width), as `from_weights` takes them."""
        return self.transition.reshape(self.width, -1, self.width).swapaxes(0, 1)

    @property
    def width(self) -> int:
        return self.start.shape[-1]

    @property
    def dtype(self) -> jnp.dtype:
        """Of the weights."""
        return self.start.dtype

    @property
    def unitary(self) -> bool:
        """Always true."""
        return True

    @property
    def num_parameters(self) -> int:
        """Entries in all weights. A complex entry counts once."""
        return self.width + self.basis.size * self.width**2

    @query
    def log_prob(self, x: Sequences, *, clip: float | None = None) -> Array:
        """log p of each sequence in nats, (batch,). An impossible one gives −inf.

        Args:
            x: the sequences. In one with a gap, each symbol costs width³ and not width².
            clip: changes only the gradient, for training. With it, no position gets more than that
                multiple of what the last one gets from the sequence. Rows with gaps are left exact.

        Raises:
            ValueError: for a bad symbol, with its row and position, or a `clip` below 1.
        """
        if clip is not None and not clip >= 1:
            raise ValueError(f"clip must be a number of at least 1, or None, not {clip}.")
        return finish_sequences(self._read(x, clip, with_prefix=False)[2], x)

    @query
    def log_next(self, x: Sequences) -> Array:
        """log p(next symbol | x), (batch, states).

        Raises:
            ValueError: for a continuous basis, a gap, or a sequence of probability zero.
        """
        if not isinstance(self.basis, Discrete):
            raise ValueError(
                f"{self.basis} is continuous, so it has no states to list. The density of a next "
                "value is the difference of log_prob with it and without it."
            )
        chain, prefix, logs = self._read(x)
        require_possible(logs)
        return finish_sequences(_unless_bad(logs, by_rows(steps.log_next, chain, prefix)), x)

    @query
    def sample(self, key: Array, n: int, length: int) -> Array:
        """(n, length) exact samples: integers for a discrete basis, else floats."""
        return self.extend(key, np.zeros((require_integer("n", n, 0), 0)), length)

    @query
    def extend(self, key: Array, x: Sequences, length: int) -> Array:
        """(batch, length): exact draws of the symbols that follow each sequence.

        With the same key, a longer continuation begins with the shorter one.

        Raises:
            ValueError: for a gap, or a sequence of probability zero. Under a trace its draws are
                NaN, or −1 for a discrete basis.
        """
        length = require_integer("length", length, 0)
        chain, prefix, logs = self._read(x)
        require_possible(logs)
        numbers = np.arange(len(logs), dtype=np.uint32)
        in_windows = can_run_in_pieces((key, prefix))
        size = steps.DRAWN_AT_ONCE if in_windows else max(length, 1)
        windows = []
        for first in range(0, max(length, 1), size):
            shared = chain, key, first + np.arange(size, dtype=np.uint32)
            prefix, window = by_rows(steps.draw, shared, (prefix, numbers))
            windows.append(window)
        xp = namespace(*windows)
        symbols = _unless_bad(logs, xp.concatenate(windows, axis=1)[:, :length])
        if isinstance(self.basis, Discrete):
            symbols = xp.nan_to_num(symbols, nan=-1).astype(np.int32)
        return finish_sequences(symbols, x)

    def constrain(self, constraint: Constraint, length: int) -> tuple[ConstrainedSequences, Array]:
        """The sequences of one length given that a constraint holds, and the chance that it does.

        It takes about length × the constraint's states × the symbols × width³ operations.

        Args:
            constraint: from `sq.constraints`, over `length` variables.
            length: the number of symbols.

        Returns:
            An object with `sample`, `log_prob` and `log_next`, and log P(constraint).

        Raises:
            ValueError: if the symbols are continuous; if the constraint does not fit them, has
                probability zero or has too many states; or for weights as in `unroll`.
            TypeError: under a trace.

        Example:
            >>> has_ab, log_p = chain.constrain(sq.constraints.regex(".*ab.*", "abc"), length=10)
        """
        require_untraced("constrain", self)
        unitary = self._nearly_as_it_is()
        [start], transition = np.asarray(unitary.start), np.asarray(unitary.transition)
        matrices = transition.reshape(self.width, -1, self.width).swapaxes(0, 1)
        length = require_integer("length", length)
        futures = futures_of(self.basis, start, matrices, constraint, length)
        return ConstrainedSequences(unitary, futures), futures.log_probability

    def unroll(self, length: int) -> Model:
        """The first `length` symbols as a `Model`, which answers every other query.

        It has one more variable, the last, for the bond that the chain leaves open. Leave that one
        missing. Weights that have drifted a little from the manifold are projected.

        Raises:
            ValueError: past 2²⁹ parameters. Each position has its own copy of the weights. Also
                for weights far from the manifold, which under a trace give NaN.
        """
        length = require_integer("length", length)
        entries = length * (self.num_parameters + self.basis.size**2)
        require_room(entries, "The unrolled model", "Unroll fewer symbols.")
        unitary = self._nearly_as_it_is()
        xp = np if is_concrete(unitary) else jnp
        transition = xp.asarray(unitary.transition)
        layers: list = [Input(length, self.width)]
        weights: dict[int, Any] = {0: np.eye(self.width, dtype=self.dtype)}
        for position in reversed(range(length)):
            below = len(layers) - 1
            layers.append(Input(position, self.basis.size))
            layers.append(Kronecker((below + 1, below)))
            layers.append(Sum((below + 2,), self.width if position else 1))
            weights[below + 1] = np.eye(self.basis.size, dtype=self.dtype)
            weights[below + 3] = transition
        weights[len(layers) - 1] = (xp.asarray(unitary.start).T * transition).sum(0, keepdims=True)
        circuit = Circuit(layers, [self.basis] * length + [Categorical(self.width)])
        return Model.from_layer_weights(circuit, weights, dtype=self.dtype)

    def project(self) -> Self:
        """The nearest exactly unitary model."""
        require_precision(self.dtype)
        return _project(self)

    def start_from(self, rows: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Self:
        """The Markov model of the commonest contexts. `sq.initialize` calls this."""
        start, matrices = markov_chain(self.basis, self.width, rows, weights, rng)
        return self._of(self.basis, start, noisy_transition(matrices, self.dtype, rng), self.dtype)

    def record(self) -> CircuitWeights:
        """What `sq.save` stores."""
        vector = np.concatenate([np.ravel(np.asarray(w)) for w in (self.start, self.matrices)])
        return CircuitWeights(self._circuits, [vector], True, sequence_width=self.width)

    @classmethod
    def from_record(cls, record: CircuitWeights) -> Self:
        """Undo `record`."""
        [basis] = record.circuits[0].bases
        start, matrices = np.split(record.vectors[0], [record.sequence_width or 0])
        transition = matrices.reshape(basis.size, len(start), -1).swapaxes(0, 1)
        return cls._of(basis, start, transition, start.dtype)

    def validate(self, x: Sequences) -> None:
        """Raise as a query would for these sequences, without running one."""
        self._checked(x)

    def __repr__(self) -> str:
        # A gradient or an optimiser's state is a SequenceModel too, and may hold anything.
        return f"SequenceModel({self.basis!r}, transition: {eqx.tree_pformat(self.transition)})"

    @query
    def _log_likelihood(
        self, rows: Array, *, complete: bool, clip: float | None, on_manifold: bool
    ) -> Array:
        return jnp.asarray(self._read(rows, clip, with_prefix=False, on_manifold=on_manifold)[2])

    @property
    def _circuits(self) -> list[Circuit]:
        return [symbol_circuit(self.basis)]

    def _stored_circuits(self) -> list[tuple[Circuit, int]]:
        return [(symbol_circuit(self.basis), self.num_parameters)]

    def _require_learnable(self, rows: np.ndarray) -> None:
        if len(rows) > 1 and np.isnan(rows[:, 1:]).all():
            raise ValueError(
                "Every training sequence has one symbol, so nothing can be learned of what follows "
                "what. Each row is one sequence: cut a series of shape (T, 1) into rows, as with "
                "np.array_split(series.ravel(), len(series) // 128)."
            )
        require_covered([self.basis], rows.reshape(-1, 1))

    def _learning_rate(self, optimizer: str) -> float | None:
        """It has one matrix in place of hundreds, so a step's length follows that one's norm."""
        if optimizer in ("landing", "landing_plain"):  # whose steps grow with the rows' length
            return 0.05
        return min(round(0.08 * math.sqrt(self.width), 3), 0.5)

    def _nearly_as_it_is(self) -> Self:
        """The unitary model with this distribution. Weights far from the manifold have none."""
        if not is_concrete(self):
            grams = [_planar.matmul(w, w.conj().T) for w in (self.start, self.transition)]
            drift = jnp.stack([abs(gram - jnp.eye(len(gram))).max() for gram in grams]).max()
            return jax.tree.map(lambda w: jnp.where(drift <= FAR, w, jnp.nan), self.project())
        drift = largest_drift(self)
        if not drift <= FAR:
            raise ValueError(
                f"An entry of WW† − I is {drift:.2g}, so no unitary model has this distribution. "
                "Train with sq.fit or sq.landing_pc, or unroll .project(), which is another one."
            )
        return self if drift <= _ROUNDING * np.finfo(self.dtype).eps else self.project()

    def _begin(self, on_manifold: bool = False) -> tuple[Chain, Scaled]:
        require_precision(self.dtype)
        require_resolution(symbol_circuit(self.basis), self.dtype)
        return steps.begin(self.basis, self.start, self.transition, on_manifold)

    def _checked(self, x: Sequences) -> Ragged:
        rows = Ragged.of("x", x)
        is_bad = bad_values(symbol_circuit(self.basis), rows.symbols[:, None], None)
        for index in np.flatnonzero(is_bad)[:1]:
            row, position = rows.place(int(index))
            raise ValueError(
                f"Position {position} holds {rows.symbols[index]:g} in row {row}, but the symbols "
                f"are the integers 0 to {len(self.basis.quadrature()[0]) - 1}."
            )
        return rows

    def _read(
        self,
        x: Sequences,
        clip: float | None = None,
        with_prefix: bool = True,
        on_manifold: bool = False,
    ) -> tuple[Chain, Any, Table]:
        """The chain, each sequence as a prefix if that is wanted, and its log probability."""
        chain, start = self._begin(on_manifold)
        read = partial(advance, clip=clip, with_prefix=with_prefix)
        if not is_concrete(x):
            table = jnp.atleast_2d(jnp.asarray(x))
            if table.ndim != 2:
                raise ValueError(f"x has shape {table.shape}, but it must be (batch, length).")
            return chain, *by_rows(
                partial(read, may_have_gaps=not with_prefix), chain, (start, table)
            )
        rows = self._checked(x)
        for row in np.flatnonzero(rows.has_gap & with_prefix)[:1]:
            raise ValueError(
                f"Row {row} of x has a gap, which only log_prob takes. The model of "
                "unroll(length) answers every query with gaps."
            )
        if not can_run_in_pieces((chain, rows.lengths)):
            read = partial(read, may_have_gaps=bool(rows.has_gap.any()))
            return chain, *by_rows(read, chain, (start, rows[:]))
        # Rows of like length share a block, which then ends with the longest of them.
        order = np.lexsort((rows.lengths, rows.has_gap))
        blocks = [block for _, block in runs(order, _BLOCK_ROWS)]
        answers = [_read_in_windows(chain, start, rows, block, with_prefix) for block in blocks]
        return chain, *jax.tree.map(lambda *p: np.concatenate(p)[np.argsort(order)], *answers)


_project = jax.jit(Trainable.project)


def _read_in_windows(
    chain: Chain, start: Scaled, rows: Ragged, block: np.ndarray, with_prefix: bool
) -> tuple[Scaled | None, np.ndarray]:
    prefix = start.map(lambda array: np.repeat(np.asarray(array), len(block), 0))
    if rows.has_gap[block].any():  # no prefix stands for such a row, so it is read in one call
        read = partial(advance, may_have_gaps=True, with_prefix=False)
        return by_rows(read, chain, (prefix, rows[block]))
    total = np.zeros(len(block))  # in double precision, since it may have millions of terms
    for first in range(0, rows.lengths[block].max(), _WINDOW):
        prefix, logs = by_rows(advance, chain, (prefix, rows.window(block, first, _WINDOW)))
        total += logs
    return prefix if with_prefix else None, total.astype(chain.real_dtype)


def _unless_bad(logs: Table, answer: Table) -> Table:
    """NaN in the rows for which a concrete query would have raised."""
    xp = namespace(logs, answer)
    return xp.where(xp.isfinite(logs)[:, None], answer, np.nan)
