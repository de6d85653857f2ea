"""The tables in which a sweep keeps its values.

A slot holds a value near unit scale and an integer exponent: the true vector is value · 2^exponent.
Powers of two rescale exactly, so a chain of any length loses nothing to its scale.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.emit import densities, vectors
from squnitary._compiler.lower.nodes import ONE
from squnitary._compiler.lower.schedule import Sweep

Value = Any  # a planar vector or a Density, with a leading axis of lanes or slots

_IN_BOUNDS = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Slots(NamedTuple):
    values: dict[int, Value]  # by width
    exponents: dict[int, Array]  # by width: (slots, rows)


def algebra_of(sweep: Sweep) -> ModuleType:
    return vectors if sweep.algebra == "vectors" else densities


def start(sweep: Sweep, dtype: jnp.dtype) -> Slots:
    """Empty slots, but for the constant `ONE`."""
    algebra = algebra_of(sweep)
    slots = Slots(
        {w: algebra.blank(count, w, sweep.rows, dtype) for w, count in sweep.counts.items()},
        {w: jnp.zeros((count, sweep.rows), jnp.int32) for w, count in sweep.counts.items()},
    )
    if ONE not in sweep.given:
        return slots
    one = vectors.blank(1, sweep.folded.widths[ONE], 1, dtype).at[:, 0, 0].set(1)
    return write(sweep, slots, [ONE], one if algebra is vectors else densities.from_planar(one), 0)


def read(sweep: Sweep, slots: Slots, nodes: Sequence[int]) -> tuple[Value, Array]:
    """The values and exponents of nodes of one width."""
    width, index = sweep.folded.widths[nodes[0]], np.array([sweep.slots[n] for n in nodes])
    return take((slots.values[width], slots.exponents[width]), index)


def write(
    sweep: Sweep, slots: Slots, nodes: Sequence[int], value: Value, exponent: Array | int
) -> Slots:
    width, index = sweep.folded.widths[nodes[0]], np.array([sweep.slots[n] for n in nodes])
    return store(slots, width, index, value, exponent)


def store(slots: Slots, width: int, index: Any, value: Value, exponent: Array | int) -> Slots:
    return Slots(
        slots.values | {width: put(slots.values[width], index, value)},
        slots.exponents | {width: put(slots.exponents[width], index, exponent)},
    )


def take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array.at[index].get(**_IN_BOUNDS), tree)


def put(tree: Any, index: Any, update: Any) -> Any:
    return jax.tree.map(lambda t, u: t.at[index].set(u, **_IN_BOUNDS), tree, update)


def add(tree: Any, index: Array, update: Any) -> Any:
    return jax.tree.map(lambda t, u: t.at[index].add(u, **_IN_BOUNDS), tree, update)


def apart(lanes: Any, slots: Slots) -> Any:
    """What was gathered, computed before its readers.

    A gather of one lane is a slice, which XLA would fuse into its readers. On a CPU that triples
    the time of a product, and forces copies of the table. A branch that is always taken stops it.
    """
    if len(jax.tree.leaves(lanes)[0]) > 1:
        return lanes
    always = next(iter(slots.exponents.values()))[-1, 0] < jnp.iinfo(jnp.int32).max
    return jax.lax.cond(always, lambda: lanes, lambda: jax.tree.map(jnp.zeros_like, lanes))


def after(tree: Any) -> Array:
    """Zero, once `tree` is computed. Added to an index, it makes a write to a table wait for the
    reads that `tree` needs. Without that order XLA copies the table."""
    return (0 * jax.tree.leaves(tree)[0].ravel()[0].real).astype(jnp.int32)
