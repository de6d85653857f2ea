"""Marginals whose backward pass finds each input's environment.

The marginal is linear in an input node's matrix. Its gradient G by that matrix, the environment,
gives the marginal for any other treatment of the variable: a value, an interval, or none at all.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit import matrices, row_classes
from squnitary._compiler.emit.arithmetic import Backward, Given
from squnitary._compiler.emit.grams import Grams
from squnitary._compiler.emit.marginals import (
    Marginals,
    blank_matrices,
    result_cotangent,
    root_place,
)
from squnitary._compiler.emit.operands import MarginalSlots, read_operand, read_operands
from squnitary._compiler.emit.row_classes import RowClass
from squnitary._compiler.emit.scaled import Scaled
from squnitary._compiler.emit.steps import Lanes, Step, take, with_values
from squnitary._compiler.emit.tiles import Tile, for_tiles
from squnitary._compiler.lower.nodes import InputShape, Shape
from squnitary._compiler.lower.schedule import Sweep
from squnitary._compiler.lower.status import PURE


@dataclass(frozen=True)
class Environments(Marginals):
    """The backward pass goes down to the missing variables, and with `to_observed` to all.

    Every cotangent is a matrix, whatever the node's status. No weight gets a gradient.
    """

    to_observed: bool = False

    def slot_size(self, shape: Shape) -> int:
        return super().slot_size(shape) + Grams().slot_size(shape)

    def needed_steps(self, lanes: Lanes, slots: MarginalSlots, backward: bool) -> Array:
        if not backward:
            return super().needed_steps(lanes, slots, backward)
        is_needed = (slots.status != PURE).any(1) | self.to_observed
        return is_needed[lanes.result.node].any(1)

    def seed(
        self,
        sweep: Sweep,
        given: Given,
        slots: MarginalSlots,
        to_root: Scaled,
        to_given: Given | None,
    ) -> Backward:
        tile, width, address = root_place(sweep, after=to_root.value)
        tables = blank_matrices(sweep.slots.counts, sweep.rows, to_root.value.dtype)
        seeded = tile.put(tables[width].value, address.slot, to_root.value)
        cotangents = MarginalSlots({}, with_values(tables, width, seeded), slots.status)
        return Backward(slots, cotangents, None, None)

    def backward_step(
        self, step: Step, weight: Array, given: Given, state: Backward
    ) -> tuple[Array, Backward]:
        if not isinstance(step.stage.shape, InputShape):
            for row_class in self._classify(step, state.slots.status):
                body = partial(_backward_tile, step, row_class, weight, given)
                state = for_tiles(row_class.selected, row_class.tile, body, state)
        return jnp.zeros_like(weight), state

    def _classify(self, step: Step, status: Array) -> list[RowClass]:
        is_pure = take(status, step.lanes.result.node) == PURE
        if not self.to_observed:
            return row_classes.classify(step, status, ~is_pure)
        everywhere = jnp.ones_like(is_pure)
        if not row_classes.has_one_sided_rows(step.sweep, step.stage):
            return [row_classes.general_class(step, everywhere)]
        # Beside a pure sibling, an operand's environment is one-sided. A pure sum has two such.
        return [
            row_classes.one_sided_class(step, is_pure, everywhere),
            row_classes.one_sided_class(step, is_pure, ~everywhere),
            row_classes.general_class(step, ~is_pure),
        ]


def _backward_tile(
    step: Step, row_class: RowClass, weight: Array, given: Given, state: Backward, tile: Tile
) -> Backward:
    sweep, stage, lanes = step
    operands = read_operands(step, tile, given, state.slots)
    address = tile.of_lanes(lanes.result)
    exponent = read_operand(sweep, tile, stage.shape.width, address, given, state.slots).exponent

    def value(expanded: list[Array]) -> Array:
        terms = row_class.terms_of_matrices(tile, tile.of_lanes(weight), operands, expanded)
        return matrices.SCALING.sum_at(terms, exponent)

    _, pull_back = jax.vjp(value, [operand.as_matrix() for operand in operands])
    [to_operands] = pull_back(result_cotangent(step, tile, state))
    tables = state.cotangents.matrices
    for (width, address), cotangent in zip(step.operands, to_operands, strict=True):
        values = tile.add(tables[width].value, tile.of_lanes(address.slot), cotangent)
        tables = with_values(tables, width, values)
    return state._replace(cotangents=state.cotangents._replace(matrices=tables))
