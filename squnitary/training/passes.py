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

from squnitary.emit import vectors
from squnitary.emit.evidence import Evidence
from squnitary.emit.slots import Slots, after, put, read, take, write
from squnitary.emit.steps import Step, advance, fetch, operand_widths, recompute, steps_of
from squnitary.lower.schedule import Stage, Sweep
from squnitary.queries.program import log_mass, mass
from squnitary.training.shares import rule_of
from squnitary.training.steps import Stepper, mean_loss


class Route(NamedTuple):
    """A share's steps through one stage. Idle steps follow the first `length`."""

    steps: Step
    length: Any


def routes_of(sweep: Sweep) -> list[Route]:
    tables = [steps_of(sweep, stage) for stage in sweep.stages]
    return [Route(steps, np.int32(np.count_nonzero(steps.result[:, 0]))) for steps in tables]


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def forward(
    sweep: Sweep, slots: Slots, weights: list[Array], routes: list[Route], x: Array
) -> Slots:
    def body(stage: Stage, slots: Slots, step: Step) -> Slots:
        fetched = fetch(stage, step, weights[stage.fold], Evidence(x), slots)
        return advance(sweep, stage, step, slots, *fetched)

    for stage, route in zip(sweep.stages, routes, strict=True):
        slots = _loop(partial(body, stage), slots, route)
    return slots


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def turn(sweep: Sweep, slots: Slots, counted: Array) -> tuple[Slots, Array, tuple[Array, Array]]:
    """Replace the root by its cotangent. Also returns that, and what `mean_loss` gives."""
    root = [sweep.folded.root]
    value, exponent = read(sweep, slots, root)
    loss, seed = jax.value_and_grad(
        lambda value: mean_loss([(log_mass(*mass(value, exponent)), counted)]), has_aux=True
    )(value)
    return write(sweep, slots, root, seed, exponent), seed, loss


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def backward(
    sweep: Sweep,
    stage: Stage,
    stepper: Stepper,
    state: tuple[Array, Any, Slots],
    route: Route,
    x: Array,
    rate: Array,
    seed: Array,
) -> tuple[Array, Any, Slots]:
    """Update a fold's weights and moments, and leave each operand's cotangent in its slot.

    One stage is one program: the compiler's memory follows the largest program, and stays taken.
    """
    rule, bound = rule_of(stepper, rate), vectors.bound(stepper.clip, seed)
    assert rule is not None

    def retreat(state: tuple[Array, Any, Slots], step: Step) -> tuple[Array, Any, Slots]:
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

    return _loop(retreat, state, route, reverse=True)


@partial(jax.jit, donate_argnums=0)
def with_border(slots: Slots, border: Slots) -> Slots:
    overwrite = partial(jax.lax.dynamic_update_slice_in_dim, start_index=0, axis=0)
    return jax.tree.map(overwrite, slots, border)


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
