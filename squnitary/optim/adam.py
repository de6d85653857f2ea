"""Adam on real and imaginary planes. XLA is several times slower on complex numbers."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from squnitary._jax import Tree
from squnitary._planar import PARTS_AXIS
from squnitary.optim.matrixwise import matrixwise
from squnitary.optim.parts import as_real

# The defaults of `optax.adam`.
_MEAN_DECAY = 0.9
_SQUARE_DECAY = 0.999
_EPSILON = 1e-8


class AdamState(NamedTuple):
    steps: Array
    mean: Array
    squares: Array  # of the moduli, so with one part


def adam(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformationExtraArgs:
    """For free weights: the steps of `optax.chain(conjugate(), optax.adam(learning_rate))`.

    It takes the output of `jax.grad` as it is, and is far quicker on complex weights.

    Args:
        learning_rate: a number or a schedule.

    Example:
        >>> optimizer = sq.optim.adam(0.01)
        >>> updates, state = optimizer.update(gradient, optimizer.init(model), model)
    """

    def init(params: Tree) -> AdamState:
        # Two arrays even for real weights, or a step could not be given the state's memory.
        squares = jnp.zeros_like(params[..., :1, :, :])
        return AdamState(jnp.zeros((), jnp.int32), jnp.zeros_like(params), squares)

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, AdamState]:
        steps = optax.safe_increment(state.steps)
        squared = sum(
            jnp.square(part) for part in jnp.split(updates, updates.shape[-3], PARTS_AXIS)
        )
        mean = _MEAN_DECAY * state.mean + (1 - _MEAN_DECAY) * updates
        squares = _SQUARE_DECAY * state.squares + (1 - _SQUARE_DECAY) * squared
        rate = learning_rate(state.steps) if callable(learning_rate) else as_real(learning_rate)
        rate = rate / (1 - _MEAN_DECAY**steps)
        correction = jnp.asarray(1 / (1 - _SQUARE_DECAY**steps), mean.dtype)
        step = jnp.asarray(-rate, mean.dtype) * mean / (jnp.sqrt(squares * correction) + _EPSILON)
        return step, AdamState(steps, mean, squares)

    return matrixwise(optax.GradientTransformation(init, update))
