"""The compiled programs that train one share of a divided tree: a forest, or the top.

Which nodes they evaluate is an argument, so each is compiled once. The backward loop updates a
matrix as soon as it has its gradient, while both are in cache, and no gradient is stored.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from squnitary._compiler.emit import vectors
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.slots import Slots, after, put, read, take, write
from squnitary._compiler.emit.steps import Step, advance, fetch, operand_widths, recompute, steps_of
from squnitary._compiler.lower.schedule import Stage, Sweep
from squnitary._compiler.queries.program import log_mass, mass
from squnitary.training.shares import Part, rule_of
from squnitary.training.steps import Stepper, mean_loss

# For a program of small arrays, where optimising the code would take longer than it ever saves.
_HASTY: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # halves the time again, but later releases refuse the option
    _HASTY["xla_cpu_use_fusion_emitters"] = False


class Route(NamedTuple):
    """A share's steps through one stage. Idle steps follow the first `length`."""

    steps: Step
    length: Any


def routes_of(sweep: Sweep) -> list[Route]:
    tables = [steps_of(sweep, stage) for stage in sweep.stages[:-1]]
    return [Route(steps, np.int32(np.count_nonzero(steps.result[:, 0]))) for steps in tables]


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def forward(
    sweep: Sweep, slots: Slots, weights: list[Array], routes: list[Route], x: Array
) -> Slots:
    """Evaluate every stage but the root's."""
    for stage, route in zip(sweep.stages[:-1], routes, strict=True):
        slots = _loop(partial(_advance, sweep, stage, weights[stage.fold], x), slots, route)
    return slots


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2, compiler_options=_HASTY)
def turn(
    sweep: Sweep, stepper: Stepper, state: Part, x: Array, counted: Array, rate: Array
) -> tuple[Part, Array, tuple[Array, Array]]:
    """Go up to the root and back. Also returns its cotangent, and what `mean_loss` gives."""
    (weights, moments, slots), stage, root = state, sweep.stages[-1], [sweep.folded.root]
    step = jax.tree.map(lambda table: table[0], steps_of(sweep, stage))
    slots = _advance(sweep, stage, weights, x, slots, step)
    value, exponent = read(sweep, slots, root)
    loss, seed = jax.value_and_grad(
        lambda value: mean_loss([(log_mass(*mass(value, exponent)), counted)]), has_aux=True
    )(value)
    state = weights, moments, write(sweep, slots, root, seed, exponent)
    return _retreat(sweep, stage, stepper, x, rate, seed, state, step), seed, loss


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def backward(
    sweep: Sweep,
    stage: Stage,
    stepper: Stepper,
    state: Part,
    route: Route,
    x: Array,
    rate: Array,
    seed: Array,
) -> Part:
    """Update a fold's weights and moments, and leave each operand's cotangent in its slot.

    One stage is one program: the compiler's memory follows the largest program, and stays taken.
    """
    retreat = partial(_retreat, sweep, stage, stepper, x, rate, seed)
    return _loop(retreat, state, route, reverse=True)


@partial(jax.jit, donate_argnums=0)
def with_border(slots: Slots, border: Slots) -> Slots:
    overwrite = partial(jax.lax.dynamic_update_slice_in_dim, start_index=0, axis=0)
    return jax.tree.map(overwrite, slots, border)


def _advance(
    sweep: Sweep, stage: Stage, weights: Array, x: Array, slots: Slots, step: Step
) -> Slots:
    return advance(sweep, stage, step, slots, *fetch(stage, step, weights, Evidence(x), slots))


def _retreat(
    sweep: Sweep,
    stage: Stage,
    stepper: Stepper,
    x: Array,
    rate: Array,
    seed: Array,
    state: Part,
    step: Step,
) -> Part:
    rule, bound = rule_of(stepper, rate), vectors.bound(stepper.clip, seed)
    assert rule is not None
    weights, moments, slots = state
    weight, operands = fetch(stage, step, weights, Evidence(x), slots)
    cotangent = bound(take(slots.values[stage.shape.width], step.result))
    _, pull_back = jax.vjp(partial(recompute, sweep, stage, step, slots), weight, operands)
    gradient, operands = pull_back(cotangent)
    values, index = dict(slots.values), step.weight
    if step.operands:
        wait, index = after(gradient), index + after(operands)
        writes = zip(operand_widths(stage), step.operands, operands, strict=True)
        for width, slot, operand in writes:
            values[width] = put(values[width], slot + wait, operand)
    index = jnp.where(step.result > 0, index, len(weights))  # idle lanes write nothing
    updated = _update(rule, gradient, weight, moments, step.weight)
    weights, moments = jax.tree.map(
        lambda stack, part: stack.at[index].set(part, mode="drop", wrap_negative_indices=False),
        (weights, moments),
        updated,
    )
    return weights, moments, slots._replace(values=values)


def _update(
    rule: optax.GradientTransformation, gradient: Array, weight: Array, moments: Any, index: Array
) -> tuple[Array, Any]:
    shapes = jax.eval_shape(rule.init, weight)
    state = jax.tree.map(lambda m, like: take(m, index if like.ndim else index[0]), moments, shapes)
    update, state = rule.update(gradient, state, weight)
    return weight + jnp.asarray(update), state


def _loop(body: Callable[[Any, Step], Any], carry: Any, route: Route, reverse: bool = False) -> Any:
    def run(number: Array, carry: Any) -> Any:
        return body(carry, take(route.steps, route.length - 1 - number if reverse else number))

    return jax.lax.fori_loop(0, route.length, run, carry)
