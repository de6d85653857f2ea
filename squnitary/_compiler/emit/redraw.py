"""Restore the interference between a sum's terms, by drawing one witness again.

With a witness integrated out the terms do not interfere, so the sampler picks one as in a mixture.
That gets every other variable right. Given those, vᵀℓ is linear in the witness's input functions,
and a backward sweep finds the coefficients.
"""

from collections import defaultdict
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary import _planar
from squnitary._compiler.emit import draws, slopes, sweep
from squnitary._compiler.emit.arithmetic import Backward, Given
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.steps import Tables
from squnitary._compiler.lower.schedule import Sweep
from squnitary.circuit.properties import witnesses


class Redrawn(NamedTuple):
    vector: Array  # the sum's new ℓ
    witness: Array  # (rows,)
    value: Array  # (rows,)
    changed: Array  # (rows,)


def redraw(
    vectors: Sweep,
    weights: list[Array],
    node: Array,
    v: Array,
    so_far: Given,
    level: Array,
) -> Redrawn:
    """At the sum `node`, where the evidence holds the values drawn so far."""
    drawn = so_far.evidence.values
    assert so_far.free is not None
    can_witness, slot, width = _describe_sum(vectors, node)
    candidates = can_witness[:, None] & jnp.broadcast_to(so_far.free, drawn.shape)
    witness = candidates.argmax(0).astype(jnp.int32)

    given = Given(so_far.evidence)
    slots = sweep.forward(vectors, weights, given)
    seeds = _seeds(slots, slot, width, _planar.conjugate(v)[0])
    cotangents = sweep.cotangents(vectors, weights, given, Backward(slots, seeds, None, None))
    cotangents = slopes.with_exponents(cotangents, slots)
    folds_by_basis = defaultdict(list)
    for fold in slopes.input_folds(vectors):
        folds_by_basis[fold.shape.basis].append(fold)
    value = jnp.zeros_like(level)
    changed = jnp.zeros(len(level), bool)
    for basis, folds in folds_by_basis.items():
        # In a row whose witness has another basis, the coefficients are zero.
        coefficients = slopes.coefficients_by_row(folds, weights, cotangents, witness)
        draw, is_possible = draws.value(basis, coefficients, Evidence(level), level)
        value = jnp.where(is_possible, draw, value)
        changed |= is_possible
    changed &= candidates.any(0)

    is_witness = jnp.arange(len(drawn))[:, None] == witness
    given = Given(so_far.evidence._replace(values=jnp.where(changed & is_witness, value, drawn)))
    vector = jnp.zeros_like(v)
    for size, table in sweep.forward(vectors, weights, given).items():
        vector = vector.at[0, :, :size].add(jnp.where(width == size, table.value[slot], 0))
    return Redrawn(vector, witness, value, changed)


def _describe_sum(vectors: Sweep, node: Array) -> tuple[Array, Array, Array]:
    """A mask of the sum's witnesses, its slot and its width. One program serves all such sums."""
    folded = vectors.folded
    by_layer = witnesses(folded.circuit)
    sums = {
        n: by_layer[each.layer] for n, each in enumerate(folded.nodes) if each.layer in by_layer
    }
    masks = np.zeros((len(sums), folded.circuit.num_variables), bool)
    for mask, variables in zip(masks, sums.values(), strict=True):
        mask[list(variables)] = True
    number = jnp.searchsorted(jnp.array(list(sums)), node)
    slots = jnp.array([vectors.slots.of_node[each] for each in sums])
    widths = jnp.array([folded.widths[each] for each in sums])
    return jnp.asarray(masks)[number], slots[number], widths[number]


def _seeds(slots: Tables, slot: Array, width: Array, seed: Array) -> Tables:
    """Cotangents that are zero but for one slot, whose table is known only at run time."""
    seeds = {}
    for size, table in slots.items():
        own = seed[:, :size] * (width == size)
        seeds[size] = table._replace(
            value=jnp.zeros_like(table.value).at[slot].set(own, mode="drop")
        )
    return seeds
