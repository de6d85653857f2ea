"""The arithmetic of operators: a node has a matrix ∫ ℓ O ℓ′† for each of its channels.

`lower/channels.py` says what the channels are. This serves expectations, where ℓ and ℓ′ belong to
one model, and overlaps of two models. Values are (nodes, channels, width, width).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from squnitary._compiler.lower.channels import IDENTITY, Mixes, Table
from squnitary._compiler.lower.folds import Folded
from squnitary._compiler.lower.nodes import InputShape
from squnitary._compiler.lower.schedule import Schedule, schedule
from squnitary._compiler.numbers import Scaled, scaled
from squnitary._compiler.portable.contractions import Addend, Contraction, Factor, Scaling
from squnitary._compiler.portable.sweep import Arithmetic, Step, Sweep, by_term, lost_rows
from squnitary._jax import Tree, standard_promotion

# From the root's channels and an exponent: the answer, and its derivatives by those channels.
Finish = Callable[[Scaled, Array], tuple[Array, Scaled]]


class Multiplicands(NamedTuple):
    """What the root's channels are holomorphic in. All have one dtype."""

    kets: list[Array]  # for each fold (weights, width, columns)
    bras: list[Array]  # likewise, and conjugated
    coefficients: Array  # as `with_constants` gives them
    matrices: Array  # (matrices, size, size), each transposed, so that its rows meet the ket


@dataclass(frozen=True)
class _Channels(Arithmetic):
    """In subscripts, c counts channels, p products, and d and e the operands' channels."""

    parameters: tuple[Array, Array]  # the coefficients and the matrices
    channels: int
    tables: list[list[Table]]  # by fold and term
    folded: Folded

    def one(self) -> Scaled:
        return self.scaling.constant(self._identity()[None, :, None, None], 1)

    def addends(self, step: Step, operands: list[Scaled]) -> list[Addend]:
        fold = [fold.shape for fold in self.folded.folds].index(step.shape)
        positions = jnp.asarray(self.folded.positions)[step.nodes]
        tables = jax.tree.map(lambda array: array[positions], self.tables[fold])
        if not isinstance(step.shape, InputShape):
            addends = []
            kets, bras = (by_term(step.shape, weight) for weight in step.weight)
            for number, table in enumerate(tables):
                term, ket = kets[number]
                pair = zip("de", term.kind.ports[1:], operands[2 * number :], strict=False)
                read = [Factor(f"n{c}{a}{a.upper()}", x, is_operand=True) for c, a, x in pair]
                weights = self._weights(step, term.kind.axes, ket, bras[number][1])
                addends.append(self._mixed(table, read, weights))
            return addends
        ket, bra = self._weights(step, "km", *step.weight)
        identity = Factor("c", self.scaling.constant(self._identity(), 0))
        bra = Factor("nKm", bra.number, bra.source)
        addends: list[Addend] = [Contraction("nckK", [ket, bra, identity], self.scaling)]
        for table in tables:
            # What is cut off is padding, or belongs to the larger bases of another fold.
            size = min(step.shape.columns, self.parameters[1].shape[-1])
            matrices = self.parameters[1][:, :size, :size]
            weights = self._weights(step, "km", *(weight[..., :size] for weight in step.weight))
            read = [Factor("dmM", self.scaling.of(matrices, 0), matrices)]
            addends.append(self._mixed(table, read, weights))
        return addends

    def _identity(self) -> Array:
        return jax.nn.one_hot(IDENTITY, self.channels, dtype=self.dtype)

    def _weights(self, step: Step, axes: str, ket: Array, bra: Array) -> list[Factor]:
        sides = (axes, ket), (axes.upper(), bra)
        return [
            Factor(f"n{side}", self.scaling.weight(weight, step.watch), weight)
            for side, weight in sides
        ]

    def _mixed(self, table: Table, operands: list[Factor], weights: list[Factor]) -> Addend:
        """Each product reads a mix of each operand's channels, and adds to one of the node's."""
        results = jax.nn.one_hot(table.results, self.channels, dtype=self.dtype)
        factors = [*operands, *weights, Factor("npc", self.scaling.constant(results, 1))]
        for mixes, operand in zip(table.mixes, operands, strict=True):
            mix = self._as_matrix(mixes, results.shape[1], operand.number.mantissa.shape[-3])
            factors.append(Factor(f"np{operand.axes[-3]}", self.scaling.of(mix, 1), mix))
        return Contraction("nckK", factors, self.scaling)

    def _as_matrix(self, mixes: Mixes, products: int, channels: int) -> Array:
        """(nodes, products, channels). The entries that pad a table lie outside it."""
        nodes = jnp.arange(len(mixes.products), dtype=jnp.int32)[:, None]
        at = jnp.zeros((len(nodes), products, channels), self.dtype).at
        coefficients = self.parameters[0][mixes.coefficients]
        return at[nodes, mixes.products, mixes.channels].add(coefficients, mode="drop")


class _Task(NamedTuple):
    """What is static in a contraction."""

    schedule: Schedule
    channels: int
    finish: Finish
    is_bounded: bool


def contract(
    folded: Folded,
    channels: int,
    tables: list[list[Table]],
    factors: Multiplicands,
    finish: Finish,
    exponent: Array | int = 0,
    is_bounded: bool = False,
) -> Array:
    """What `finish` makes of the root's channels.

    `is_bounded` promises unitary weights, and terms whose matrices have a product of norms near 1.
    No entry of a value or of an environment is then large, so what underflows could not have added
    to the answer or to its gradient, and no exponents are needed.
    """
    # A product of matrices takes as much memory as a product of vectors for `width` rows.
    planned = schedule(folded, by_levels=False, rows=channels * max(folded.widths))
    task = _Task(planned, channels, finish, is_bounded)
    return _answer(task, factors, tables, jnp.asarray(exponent, jnp.int32))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _answer(task: _Task, *arguments: Tree) -> Array:
    return _evaluate(task, False, *arguments)[0]


@partial(_answer.defjvp, symbolic_zeros=True)
@standard_promotion
def _answer_and_tangent(task: _Task, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The answer is holomorphic, so its tangent is Σ slope · tangent over all entries."""
    answer, slopes = _evaluate(task, True, *primals)
    pairs = zip(jax.tree.leaves(slopes), jax.tree.leaves(tangents[0]), strict=True)
    parts = [(slope * d).sum() for slope, d in pairs if not isinstance(d, SymbolicZero)]
    return answer, sum(parts, jnp.zeros_like(answer))


@standard_promotion
def _evaluate(
    task: _Task, with_slopes: bool, factors: Multiplicands, tables: Tree, exponent: Array
) -> tuple[Array, Multiplicands | None]:
    parameters = factors.coefficients, factors.matrices
    weights = list(zip(factors.kets, factors.bras, strict=True))

    def attempt(scaling: Scaling) -> tuple[tuple[Array, Multiplicands | None], Array]:
        dtype = factors.coefficients.dtype
        arithmetic = _Channels(
            scaling, dtype, parameters, task.channels, tables, task.schedule.folded
        )
        sweep = Sweep(task.schedule, arithmetic, weights)
        store = sweep.up()
        root = sweep.root(store)
        by_channel = scaled(root.mantissa.ravel(), exponent=root.exponent.ravel())
        answer, to_root = task.finish(by_channel, exponent)
        if not with_slopes:
            return (answer, None), lost_rows(root).any()
        to_root = scaling.converted(to_root.map(lambda array: array[None, :, None, None]), 1)
        store = sweep.down(store, to_root)
        zeros = jax.tree.map(jnp.zeros_like, (weights, parameters))
        by_fold, by_parameters = sweep.gradient(store, jnp.ones(1, bool), zeros)
        kets, bras = map(list, zip(*by_fold, strict=True))
        return (answer, Multiplicands(kets, bras, *by_parameters)), lost_rows(store).any()

    if task.is_bounded:
        return attempt(Scaling.NONE)[0]
    result, is_lost = attempt(Scaling.SHARED)
    return jax.lax.cond(is_lost, lambda: attempt(Scaling.ENTRYWISE)[0], lambda: result)
