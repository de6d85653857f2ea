"""The update of `landing_pc` as one operation, which a CPU runs natively, matrix by matrix."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, ShapeDtypeStruct

from squnitary._compiler.primitive import Operation
from squnitary._compiler.program import BackEnd
from squnitary._jax import Tree
from squnitary.optim.matrixwise import LeafUpdate, apply_rule
from squnitary.optim.parts import (
    LandState,
    RmsState,
    Setting,
    as_real,
    land,
    newest_share,
    scale_by_matrix_rms,
    tangent,
)

PART_BYTES = 1 << 27  # of the weights that an accelerator updates at once

State = tuple[optax.EmaState, optax.EmptyState, RmsState, LandState]  # of the chain of parts


class Settings(NamedTuple):
    rate: Setting
    momentum: Setting
    decay: Setting
    attraction: Setting
    epsilon: Setting


def update(settings: Settings, gradient: Array, state: State, weight: Array) -> tuple[Array, State]:
    """One leaf's update and state."""
    weight = jnp.asarray(weight)
    if callable(settings.rate):
        settings = settings._replace(rate=settings.rate(state[-1].steps))
    real = jnp.finfo(weight.dtype).dtype
    settings = Settings(*(jnp.asarray(as_real(setting), real) for setting in settings))
    step, *leaves = _LandingStep()(settings, jnp.asarray(gradient, weight.dtype), state, weight)
    return step, jax.tree.structure(state).unflatten(leaves)


@dataclass(frozen=True)
class _LandingStep(Operation):
    is_vectorised = True

    def shapes(
        self, _: Settings, gradient: Tree, state: State, weight: Tree
    ) -> list[ShapeDtypeStruct]:
        return [weight, *jax.tree.leaves(state)]

    def portable(
        self, back_end: BackEnd, settings: Settings, gradient: Array, state: State, weight: Array
    ) -> list[Array]:
        rule = optax.chain(
            optax.ema(settings.momentum, debias=False),
            tangent(exact=False),
            scale_by_matrix_rms(settings.decay),
            land(settings.rate, attraction=settings.attraction, epsilon=settings.epsilon),
        )
        parts = math.ceil(weight.nbytes / PART_BYTES) if weight.ndim > 2 else 1
        # XLA would gather a stack that is divided among devices, in order to slice it.
        if parts <= 1 or back_end.is_divided:
            return jax.tree.leaves(apply_rule(rule, gradient, state, weight))
        size = math.ceil(len(weight) / parts)
        return jax.tree.leaves(_in_parts(partial(apply_rule, rule), size, gradient, state, weight))

    def can_be_native(self, settings: Settings, _: Array, state: Tree, weight: Array) -> bool:
        return jnp.finfo(weight.dtype).bits >= 32 and state[0].ema.dtype == settings.rate.dtype

    def native(self, instances: int, *arguments: Tree) -> list[Array]:
        settings, gradient, state, weight = jax.tree.map(
            lambda leaf: jnp.broadcast_to(leaf, (instances, *leaf.shape[1:])), arguments
        )
        mean, nothing, scale, landed = state
        rows, columns = mean.ema.shape[-2:]
        is_tall = weight.ndim > 2 and weight.shape[-2] > weight.shape[-1]

        def as_stack(leaf: Array) -> Array:
            return (leaf.mT if is_tall else leaf).reshape(instances, -1, rows, columns)

        steps = optax.safe_increment(scale.steps)
        newest = newest_share(settings.decay, jnp.asarray(steps), settings.decay.dtype)
        squares = scale.squares.reshape(instances, -1)
        by_matrix = jnp.stack(settings._replace(decay=newest), 1)[:, None].repeat(
            squares.shape[1], 1
        )
        # Both come in the shapes that they had before, or XLA would copy them to keep those.
        momentum = mean.ema.reshape(mean.ema.shape[1:]) if instances == 1 else mean.ema
        arrays = as_stack(gradient), momentum, squares
        shapes = [ShapeDtypeStruct(array.shape, array.dtype) for array in (*arrays, squares)]
        # The update takes the gradient's memory, and the momentum stays where it is.
        call = jax.ffi.ffi_call("squnitary_landing", shapes, input_output_aliases={1: 0, 2: 1})
        step, ema, squares, distance = call(as_stack(weight), *arrays, by_matrix)
        state = (
            optax.EmaState(optax.safe_increment(mean.count), ema.reshape(mean.ema.shape)),
            nothing,
            RmsState(jnp.asarray(steps), squares.reshape(scale.squares.shape)),
            LandState(optax.safe_increment(landed.steps), distance.reshape(scale.squares.shape)),
        )
        return [(step.mT if is_tall else step).reshape(weight.shape), *jax.tree.leaves(state)]


def _in_parts(
    update_leaf: LeafUpdate, size: int, gradient: Array, state: State, weight: Array
) -> tuple[Array, State]:
    """Update `size` matrices at a time, in the memory of the gradient and of the state.

    A whole stack at once would need several temporary copies of it. The state's arrays have an
    entry for each matrix, but for its counts of steps, which every part reads as they were.
    """

    def update_part(number: Array, done: tuple[Array, State]) -> tuple[Array, State]:
        start = jnp.minimum(number * size, len(weight) - size)  # the last part overlaps another
        is_new = start + jnp.arange(size, dtype=start.dtype) >= number * size

        def read(array: Array, original: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(array, start, size) if array.ndim else original

        def write(array: Array, old: Array, new: Array) -> Array:
            if not array.ndim:
                return new
            new = jnp.where(is_new.reshape(size, *[1] * (new.ndim - 1)), new, old)
            return jax.lax.dynamic_update_slice_in_dim(array, new, start, 0)

        part = jax.tree.map(read, done, (gradient, state))
        return jax.tree.map(write, done, part, update_leaf(part[0], part[1], read(weight, weight)))

    numbers = jnp.arange(math.ceil(len(weight) / size), dtype=jnp.int32)
    return jax.lax.scan(lambda done, n: (update_part(n, done), None), (gradient, state), numbers)[0]
