"""Reading a node's value in a tile of a marginal, whichever form each row has it in."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.emit import matrices
from squnitary._compiler.emit.arithmetic import Backward, Given
from squnitary._compiler.emit.steps import Address, Step, Tables, add, take, with_values
from squnitary._compiler.emit.tiles import Tile
from squnitary._compiler.lower.schedule import Sweep
from squnitary._compiler.lower.slots import separate_slots
from squnitary._compiler.lower.status import PRUNED, PURE


class MarginalSlots(NamedTuple):
    """In each row, a node's status says which of its two slots holds its value, if any."""

    vectors: Tables
    matrices: Tables  # packed. They end after the sums, unless inputs can be mixed
    status: Array  # (nodes, rows)


class Stored(NamedTuple):
    vector: Array  # (lanes, rows, parts, width): the value where the node is pure
    matrix: Array  # (lanes, rows, width, width): the value elsewhere


class Operand(NamedTuple):
    stored: Stored
    status: Array  # (lanes, rows)
    exponent: Array  # (lanes, rows)

    def as_matrix(self) -> Array:
        is_pure = (self.status == PURE)[..., None, None]
        return jnp.where(is_pure, matrices.outer(self.stored.vector), self.stored.matrix)

    def units(self) -> Array:
        """(lanes, width, rows): near the size of each."""
        if_pure = jnp.abs(self.stored.vector).max(2).mT
        if_not = matrices.SCALING.units(self.stored.matrix)
        return jnp.where((self.status == PURE)[:, None], if_pure, if_not)


def read_operands(step: Step, tile: Tile, given: Given, slots: MarginalSlots) -> list[Operand]:
    return [
        read_operand(step.sweep, tile, width, tile.of_lanes(address), given, slots)
        for width, address in step.operands
    ]


def read_operand(
    sweep: Sweep, tile: Tile, width: int, address: Address, given: Given, slots: MarginalSlots
) -> Operand:
    """`address` has a node for each of the tile's lanes."""
    status = tile.take(slots.status, address.node)
    # Whole slots come first: to gather along the last axis, XLA would transpose the whole table.
    vector = tile.take(jnp.moveaxis(take(slots.vectors[width].value, address.slot), -1, 1))
    vector_exponent = tile.take(slots.vectors[width].exponent, address.slot)
    matrix = tile.take(slots.matrices[width].value, address.slot)
    exponent = tile.take(slots.matrices[width].exponent, address.slot)
    if given.grams is None:
        gram = jnp.eye(width, dtype=matrix.dtype)
        gram_exponent = 0
    else:
        gram, gram_exponent = take(given.grams[width], _gram_slot(sweep, address))
    is_pruned = status == PRUNED
    matrix = jnp.where(is_pruned[..., None, None], gram, matrix)
    exponent = jnp.where(is_pruned, gram_exponent, exponent)
    exponent = jnp.where(status == PURE, vector_exponent, exponent)
    return Operand(Stored(vector, matrix), status, exponent)


def add_cotangent(
    sweep: Sweep, tile: Tile, width: int, address: Address, cotangent: Operand, state: Backward
) -> Backward:
    """The transpose of `read_operand`."""
    to_vector, to_matrix = cotangent.stored
    vectors, matrix_tables, status = state.cotangents
    whole_slots = jnp.zeros((len(to_vector), sweep.rows, *to_vector.shape[2:]), to_vector.dtype)
    whole_slots = jnp.moveaxis(tile.add(whole_slots, None, to_vector), 1, -1)
    vectors = with_values(vectors, width, add(vectors[width].value, address.slot, whole_slots))
    table = tile.add(matrix_tables[width].value, address.slot, to_matrix)
    matrix_tables = with_values(matrix_tables, width, table)
    state = state._replace(cotangents=MarginalSlots(vectors, matrix_tables, status))
    if state.to_given is None or state.to_given.grams is None:
        return state
    is_pruned = (cotangent.status == PRUNED)[..., None, None]
    to_gram = jnp.where(is_pruned, to_matrix, 0).sum(1, keepdims=True)
    grams = state.to_given.grams
    grams = with_values(grams, width, add(grams[width].value, _gram_slot(sweep, address), to_gram))
    return state._replace(to_given=state.to_given._replace(grams=grams))


def _gram_slot(sweep: Sweep, address: Address) -> Array:
    """The Gram matrices have a slot each, even where this sweep reuses its own."""
    slot_of = separate_slots(sweep.folded).of_node
    table = np.array([slot_of.get(node, 0) for node in range(len(sweep.folded.nodes))], np.int32)
    return jnp.where(address.slot > 0, jnp.asarray(table)[address.node], 0)
