"""One training step of a divided tree, as each worker takes it.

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
from squnitary._compiler.queries.loss import LossSums, loss_sums


@dataclass(frozen=True)
class Setup:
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
    def root_fold(self) -> int:
        return self.sweep.stages[-1].fold

    def sum_over_rows(self, tree: Any) -> Any:
        return jax.lax.psum(tree, self.row_axes) if self.row_axes else tree


class StepRows(NamedTuple):
    x: Array  # (variables, rows)
    counted: Array  # (rows,)
    rate: Array


class Passes(NamedTuple):
    """`forward`, `root_step`, and `backward` for each stage, without their static arguments."""

    forward: Callable[..., Any]
    root_step: Callable[..., Any]
    backward_steps: list[Callable[..., Any]]

    @classmethod
    def of(cls, setup: Setup) -> "Passes":
        backward_steps = [partial(backward, setup, stage) for stage in setup.stages]
        return cls(partial(forward, setup), partial(root_step, setup), backward_steps)


class Worker(NamedTuple):
    """One worker's state in a step."""

    stores: list[Store]  # by fold: planar weights, and the rule's state for each matrix
    slots: Any
    borders: Any  # the leading slots of every worker, on a further first axis


def train_step(
    setup: Setup,
    passes: Passes,
    all_gather: Callable[[Any], Any],
    routes: tuple[list[Route], list[Route]],
    worker: Worker,
    rows: StepRows,
) -> tuple[Worker, LossSums]:
    """`routes` are those of the worker's forest and of the top. `all_gather` is the one meeting."""
    forest, top = routes
    stores = list(worker.stores)
    weights = [store[0] for store in stores]
    # The forest reads nothing from the border. It takes the old one so as to share a program.
    slots, border = passes.forward(worker.slots, worker.borders, weights, forest, rows.x)
    borders = all_gather(border)
    slots, _ = passes.forward(slots, borders, weights, top, rows.x)
    (stores[setup.root_fold], state), sums = passes.root_step(stores[setup.root_fold], slots, rows)
    for own in (top, forest):
        for stage, step, route in reversed(
            [*zip(setup.stages, passes.backward_steps, own, strict=True)]
        ):
            stores[stage.fold], state = step(stores[stage.fold], state, route, rows)
    return Worker(stores, state.cotangents, borders), sums


def routes_of(schedule: Sweep) -> list[Route]:
    """For each stage but the root's, with the idle steps at its end left out."""
    tables = [whole_route(schedule, stage).lanes for stage in schedule.stages[:-1]]
    return [Route(lanes, np.int32(np.count_nonzero(lanes.result.slot[:, 0]))) for lanes in tables]


def blank_slots(setup: Setup, dtype: Any) -> tuple[Any, Any]:
    """A worker's slots and borders, before its first step."""
    slots = setup.sweep.arithmetic.start(setup.sweep, None, dtype)
    workers = len(setup.division.forests)
    return slots, jax.tree.map(lambda own: jnp.stack([own] * workers), _border(setup, slots))


def forward(
    setup: Setup, slots: Any, borders: Any, weights: list[Array], routes: list[Route], x: Array
) -> tuple[Any, Any]:
    """Take each border slot from its owner, and evaluate every stage but the root's."""

    def with_border(width: int, table: Array, by_worker: Array) -> Array:
        owners = setup.division.border[width]
        border = by_worker[np.array(owners), np.arange(len(owners))]
        return jax.lax.dynamic_update_slice_in_dim(table, border, 0, axis=0)

    slots = _map_tables(with_border, slots, borders)
    given = Given(Evidence(x))
    for stage, route in zip(setup.stages, routes, strict=True):
        slots = sweep.forward_stage(setup.sweep, stage, route, weights[stage.fold], given, slots)
    return slots, _border(setup, slots)


def root_step(
    setup: Setup, store: Store, slots: Any, rows: StepRows
) -> tuple[tuple[Store, Backward], LossSums]:
    """Go up to the root, find the loss, and take the first step back."""
    schedule = setup.sweep
    arithmetic = schedule.arithmetic
    stage = schedule.stages[-1]
    route = whole_route(schedule, stage)
    given = Given(Evidence(rows.x))
    slots = sweep.forward_stage(schedule, stage, route, store[0], given, slots)

    def total(root: Any) -> tuple[Array, LossSums]:
        sums = loss_sums(arithmetic.log_mass(root), rows.counted)
        return sums.total, sums

    _, pull_back, sums = jax.vjp(total, arithmetic.root(schedule, given, slots), has_aux=True)
    sums = setup.sum_over_rows(sums)
    [to_root] = pull_back(sums.row_weight)
    state = arithmetic.seed(schedule, given, slots, to_root, None)
    return backward(setup, stage, store, state, route, rows), sums


def backward(
    setup: Setup, stage: Stage, store: Store, state: Backward, route: Route, rows: StepRows
) -> tuple[Store, Backward]:
    """Update a fold's weights, and leave each operand's cotangent in its slot."""
    hook = partial(_update, setup, setup.rule_at(rows.rate))
    return sweep.backward_stage(
        setup.sweep, stage, route, hook, store, Given(Evidence(rows.x)), state
    )


def _update(
    setup: Setup,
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
    gradient = setup.sum_over_rows(gradient)
    update, moments = rule.update(orient(gradient), moments, orient(weight))
    # The operands' cotangents read the old weight, so it is overwritten after them.
    wait = _xla.zero_depending_on(state.cotangents, step.on_cpu) if step.operands else 0
    index = jnp.where(step.lanes.result.slot > 0, index + wait, len(store[0]))  # idle lanes drop

    def write(stored: Array, own: Array) -> Array:
        return stored.at[index].set(own, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(write, store, (weight + orient(update), moments))


def _border(setup: Setup, slots: Any) -> Any:
    return _map_tables(lambda width, table: table[: len(setup.division.border[width])], slots)


def _map_tables(function: Callable[..., Array], slots: Any, *others: Any) -> Any:
    """`function(width, array, *other arrays)` for every array of an arithmetic's slots."""

    def by_width(tables: Tables, *rest: Tables) -> Tables:
        return {
            width: jax.tree.map(partial(function, width), tables[width], *(r[width] for r in rest))
            for width in tables
        }

    return jax.tree.map(by_width, slots, *others, is_leaf=lambda node: isinstance(node, dict))
