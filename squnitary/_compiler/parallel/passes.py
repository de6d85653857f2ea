"""The loops that train one worker's share of a divided tree.

Every worker runs the same passes, and which nodes they evaluate is an argument. The backward loop
updates a matrix as soon as it has its gradient, while both are in cache, so no gradient is stored.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from squnitary import _xla
from squnitary._compiler.emit import sweep
from squnitary._compiler.emit.arithmetic import Backward, Given
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.steps import Route, Step, Tables, take, whole_route
from squnitary._compiler.emit.sweep import Store
from squnitary._compiler.lower.division import Division
from squnitary._compiler.lower.schedule import Stage, Sweep


@dataclass(frozen=True)
class Tree:
    """What the passes are compiled for."""

    division: Division
    rule_at: Callable[[Any], optax.GradientTransformation]  # by learning rate; must be hashable
    row_axes: tuple[str, ...] = ()  # of a mesh, under `shard_map`

    @property
    def sweep(self) -> Sweep:
        return self.division.top

    @property
    def stages(self) -> tuple[Stage, ...]:
        """All but the root's."""
        return self.sweep.stages[:-1]

    @property
    def root_stage(self) -> Stage:
        return self.sweep.stages[-1]

    def sum_over_rows(self, arrays: Any) -> Any:
        return jax.lax.psum(arrays, self.row_axes) if self.row_axes else arrays


class StepRows(NamedTuple):
    x: Array  # (variables, rows)
    counted: Array  # (rows,)
    rate: Array

    @property
    def given(self) -> Given:
        return Given(Evidence(self.x))


def routes_of(schedule: Sweep) -> list[Route]:
    """For each stage but the root's, with the idle steps at its end left out."""
    tables = [whole_route(schedule, stage).lanes for stage in schedule.stages[:-1]]
    return [Route(lanes, np.int32(np.count_nonzero(lanes.result.slot[:, 0]))) for lanes in tables]


def blank_slots(tree: Tree, dtype: Any) -> tuple[Any, Any]:
    """A worker's slots, and every worker's border, before the first step."""
    schedule = tree.sweep
    x = jnp.zeros((schedule.folded.circuit.num_variables, schedule.rows), jnp.finfo(dtype).dtype)
    slots = schedule.arithmetic.start(schedule, Given(Evidence(x)), dtype)
    workers = len(tree.division.forests)
    return slots, jax.tree.map(lambda own: jnp.stack([own] * workers), _border(tree, slots))


def forward(
    tree: Tree, slots: Any, borders: Any, weights: list[Array], routes: list[Route], rows: StepRows
) -> tuple[Any, Any]:
    """Take each border slot from its owner, and evaluate every stage but the root's."""

    def with_border(width: int, table: Array, by_worker: Array) -> Array:
        owners = tree.division.border[width]
        border = by_worker[np.array(owners), np.arange(len(owners))]
        return jax.lax.dynamic_update_slice_in_dim(table, border, 0, axis=0)

    slots = _map_tables(with_border, slots, borders)
    slots = tree.sweep.arithmetic.restart(tree.sweep, rows.given, slots)
    for stage, route in zip(tree.stages, routes, strict=True):
        own = weights[stage.fold]
        slots = sweep.forward_stage(tree.sweep, stage, route, own, rows.given, slots)
    return slots, _border(tree, slots)


def backward(
    tree: Tree, stage: Stage, store: Store, state: Backward, route: Route, rows: StepRows
) -> tuple[Store, Backward]:
    """Update a fold's weights, and pass on each operand's cotangent."""
    hook = partial(_update, tree, tree.rule_at(rows.rate))
    return sweep.backward_stage(tree.sweep, stage, route, hook, store, rows.given, state)


def _update(
    tree: Tree,
    rule: optax.GradientTransformation,
    step: Step,
    weight: Array,
    gradient: Array,
    state: Backward,
    store: Store,
) -> Store:
    index = step.lanes.weight
    is_tall = weight.shape[-2] > weight.shape[-1]  # only free weights are; a rule takes wide ones

    def orient(matrices: Any) -> Array:
        return matrices.mT if is_tall else matrices

    def own_state(stored: Array, like: Any) -> Array:
        """Each matrix has its own copy of a scalar, such as a count, so that it advances once."""
        return take(stored, index if like.ndim else index[0])

    moments = jax.tree.map(own_state, store[1], jax.eval_shape(rule.init, orient(weight)))
    gradient = tree.sum_over_rows(gradient)
    update, moments = rule.update(orient(gradient), moments, orient(weight))
    # The operands' cotangents read the old weight, so it is overwritten after them.
    wait = _xla.zero_depending_on(state.cotangents, step.on_cpu) if step.operands else 0
    index = jnp.where(step.lanes.result.slot > 0, index + wait, len(store[0]))  # idle lanes drop

    def write(stored: Array, own: Array) -> Array:
        return stored.at[index].set(own, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(write, store, (weight + orient(update), moments))


def _border(tree: Tree, slots: Any) -> Any:
    return _map_tables(lambda width, table: table[: len(tree.division.border[width])], slots)


def _map_tables(function: Callable[..., Array], slots: Any, *others: Any) -> Any:
    """`function(width, array, *other arrays)` for every array in the tables of some slots."""

    def by_width(tables: Tables, *rest: Tables) -> Tables:
        if not isinstance(tables, dict):  # such as a marginal's statuses, which every worker finds
            return tables
        return {
            width: jax.tree.map(partial(function, width), tables[width], *(r[width] for r in rest))
            for width in tables
        }

    return jax.tree.map(by_width, slots, *others, is_leaf=lambda node: isinstance(node, dict))
