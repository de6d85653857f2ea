"""The arithmetic for a row in doubt: each unit has an exponent of its own, so none is ever lost.

The operands' exponents move into the columns of the weight, and each of its rows is then scaled so
that its largest term is near 1. So the weights depend on the row, and a sweep takes only one.

A value is (lanes, 2, width) for the two parts of a vector, with `width` more rows for a packed
matrix if there are missing variables. A pure node has a zero matrix, and any other a zero vector.
Nothing is pruned, so unitary and free weights are alike. Exponents are (lanes, width).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from squnitary import _planar
from squnitary._compiler.emit import matrices
from squnitary._compiler.emit.arithmetic import Given, NodeArithmetic, split_terms
from squnitary._compiler.emit.evidence import Evidence, features, integral, integral_diagonal
from squnitary._compiler.emit.grams import Grams
from squnitary._compiler.emit.scaled import Scaled, Scaling, exponent_of, log_mass, power_of_two
from squnitary._compiler.emit.steps import Step, Tables, lanes_of, take
from squnitary._compiler.emit.vectors import Vectors
from squnitary._compiler.lower.nodes import InputShape, Shape, SumShape, Term
from squnitary._compiler.lower.schedule import Stage, Sweep
from squnitary.bases import Basis

_NO_TERM = -(2**30)
# A column of zeros may have any exponent. Its weights stay below this power of two, since they add
# nothing to the value, but they stay, since the gradient passes through them.
_LARGEST_IDLE_WEIGHT = 20


def _magnitude(value: Array) -> Array:
    size = jnp.abs(value[:, :2]).max(1)
    if value.shape[1] == 2:
        return size
    return size + jnp.sqrt(jnp.abs(jnp.diagonal(value[:, 2:], axis1=1, axis2=2)))


def _scale(value: Array, factor: Array) -> Array:
    by_row = jnp.concatenate([jnp.ones_like(value[:, :2, 0]), factor], 1)[:, : value.shape[1]]
    return value * factor[:, None] * by_row[:, :, None]


class _Columns(NamedTuple):
    """What a weight's columns multiply: (lanes, columns)."""

    exponent: Array  # that is to move into the weight
    size: Array  # an exponent that the values themselves still hold
    is_zero: Array


@dataclass(frozen=True)
class UnitScaled(NodeArithmetic):
    has_matrices: bool

    scaling = Scaling(_magnitude, _scale, _magnitude, 1)

    def slot_size(self, shape: Shape) -> int:
        return shape.width * (1 + self.has_matrices * shape.width)

    def flops(self, shape: Shape) -> int:
        return Vectors().flops(shape) + self.has_matrices * Grams().flops(shape)

    def scratch(self, shape: Shape) -> int:
        return Grams().scratch(shape) if self.has_matrices else 4 * shape.width * shape.columns

    def blank(self, slots: int, width: int, rows: int, dtype: jnp.dtype) -> Scaled:
        value = jnp.zeros((slots, 2 + self.has_matrices * width, width), jnp.finfo(dtype).dtype)
        return Scaled(value, jnp.zeros((slots, width), jnp.int32))

    def one(self, dtype: jnp.dtype) -> Array:
        return jnp.eye(2 + self.has_matrices, 1, dtype=jnp.finfo(dtype).dtype)

    def input(self, basis: Basis, weight: Array, evidence: Evidence) -> Scaled:
        columns = self._input_columns(basis, evidence)
        exponent = _row_exponents(weight, columns)
        weight = _rescaled(weight, columns, exponent)
        vector, shared_exponent = Vectors().input(basis, weight, evidence)
        if not self.has_matrices:
            return Scaled(_join(vector, None), exponent + shared_exponent)
        if evidence.restricts:
            matrix, matrix_exponent = integral(basis, _planar.join(weight), evidence)
            matrix = _planar.split(matrix[:, 0])
        else:
            matrix = _planar.gram(weight, weight)
            matrix_exponent = 0
        is_missing = jnp.isnan(evidence.values)
        matrix = jnp.where(is_missing[..., None], matrices.pack(matrix), 0)
        exponent += jnp.where(is_missing, matrix_exponent, shared_exponent)
        return Scaled(_join(vector, matrix), exponent)

    def term(self, term: Term, weight: Array, a: Array, b: Array, on_cpu: bool) -> Array:
        """The term's vector beside its matrix, whether or not it is pure."""
        parts = weight.shape[1]
        vector = Vectors().term(term, weight, a[:, :parts, :, None], b[:, :parts, :, None], on_cpu)
        if not self.has_matrices:
            return _join(vector, None)
        return _join(vector, matrices.general(term, weight, as_matrix(a), as_matrix(b))[:, 0])

    def terms(self, step: Step, slots: Tables, weight: Array, operands: Any) -> list[Scaled]:
        shape = step.stage.shape
        if isinstance(shape, InputShape):
            return [self.input(shape.basis, weight, operands)]
        columns = _sum_columns(step, slots, operands)
        exponent = _row_exponents(weight, columns)
        value: Any = 0
        parts = split_terms(_rescaled(weight, columns, exponent), shape)
        for (term, part), a, b in zip(parts, operands[::2], operands[1::2], strict=True):
            value += self.term(term, part, a, b, step.on_cpu)
        # The terms of a pure sum interfere, so it keeps its vector alone.
        is_mixed = jnp.stack([(matrix_part(each) != 0).any((1, 2)) for each in operands]).any(0)
        is_kept = (jnp.arange(value.shape[1]) < 2) | is_mixed[:, None]
        return [Scaled(jnp.where(is_kept[..., None], value, 0), exponent)]

    def log_mass(self, root: Scaled) -> Array:
        mass = jnp.square(root.value[:, :2, 0]).sum(1) + matrix_part(root.value).sum((1, 2))
        return log_mass(mass, root.exponent[0])

    def row_weights(
        self, sweep: Sweep, weights: list[Array], given: Given, slots: Tables
    ) -> list[Array]:
        """For each fold, a weight for each of its nodes, that gives the values with no exponents.

        They describe the same conditional distribution as the model's own, for this row.
        """
        arrays = []
        for number, fold in enumerate(sweep.folded.folds):
            shape = fold.shape
            one_step = lanes_of(sweep, [fold.nodes], len(shape.operand_widths))
            lanes = jax.tree.map(lambda table: table[0], one_step)
            step = Step(sweep, Stage(number, shape, (tuple(fold.nodes),)), lanes)
            weight = _planar.split(take(weights[number], lanes.weight))
            result = take(slots[shape.width], lanes.result.slot)
            if isinstance(shape, InputShape):
                evidence = given.evidence.of(lanes.variable)
                columns = self._input_columns(shape.basis, evidence)
                # The basis's own exponent is left out. It is common to the variable's nodes.
                own = self.input(shape.basis, weight, evidence).exponent
                exponent = result.exponent - own + _row_exponents(weight, columns)
            else:
                operands = [take(slots[width].value, place.slot) for width, place in step.operands]
                columns = _sum_columns(step, slots, operands)
                exponent = result.exponent
            is_used = (_magnitude(result.value) > 0)[:, :, None] & ~columns.is_zero[:, None]
            weight = jnp.where(is_used[:, None], _rescaled(weight, columns, exponent), 0)
            arrays.append(_planar.join(weight))
        return arrays

    def _input_columns(self, basis: Basis, evidence: Evidence) -> _Columns:
        sizes = jnp.abs(features(basis, evidence.values[:, 0])[0])
        if self.has_matrices:
            if_missing = jnp.sqrt(integral_diagonal(basis, evidence)) if evidence.restricts else 1
            sizes = jnp.where(jnp.isnan(evidence.values), if_missing, sizes)
        return _Columns(jnp.zeros(sizes.shape, jnp.int32), exponent_of(sizes), sizes == 0)


def matrix_part(value: Array) -> Array:
    return value[:, 2:]


def as_matrix(value: Array) -> Array:
    """(lanes, 1, width, width), packed."""
    return (matrix_part(value) + matrices.outer(value[:, :2]))[:, None]


def _join(vector: Array, matrix: Array | None) -> Array:
    """A value from a vector (lanes, parts, width, 1), and a packed matrix."""
    value = jnp.pad(vector[..., 0], ((0, 0), (0, 2 - vector.shape[1]), (0, 0)))
    return value if matrix is None else jnp.concatenate([value, matrix], 1)


def _sum_columns(step: Step, slots: Tables, operands: list[Array]) -> _Columns:
    shape = step.stage.shape
    assert isinstance(shape, SumShape)
    exponents = [take(slots[width].exponent, address.slot) for width, address in step.operands]

    def by_column(by_operand: list[Array]) -> Array:
        """For each column, the sum over its two factors."""
        pieces = []
        for term, a, b in zip(shape.terms, by_operand[::2], by_operand[1::2], strict=True):
            piece = a + b if term.product == "hadamard" else a[:, :, None] + b[:, None]
            pieces.append(piece.reshape(len(a), -1))
        return jnp.concatenate(pieces, 1)

    zeros = by_column([(_magnitude(each) == 0).astype(jnp.int32) for each in operands])
    return _Columns(by_column(exponents), jnp.zeros_like(zeros), zeros > 0)


def _row_exponents(weight: Array, columns: _Columns) -> Array:
    """(lanes, width): that of each row's largest term. Zeros count only if there is no other."""
    sizes = jnp.abs(weight).max(1)
    of_columns = (columns.exponent + columns.size)[:, None]
    of_terms = jnp.where(sizes > 0, exponent_of(sizes) + of_columns, _NO_TERM)
    exponent = jnp.where(columns.is_zero[:, None], _NO_TERM, of_terms).max(2)
    for fallback in (of_terms.max(2), of_columns.max(2)):
        exponent = jnp.where(exponent == _NO_TERM, fallback, exponent)
    return exponent


def _rescaled(weight: Array, columns: _Columns, row_exponents: Array) -> Array:
    shift = columns.exponent[:, None] - row_exponents[:, :, None]
    most = _LARGEST_IDLE_WEIGHT - exponent_of(jnp.abs(weight).max(1))
    shift = jnp.where(columns.is_zero[:, None], jnp.minimum(shift, most), shift)
    return weight * power_of_two(shift, weight.dtype)[:, None]
