"""An optimiser for semi-unitary matrices that were padded with rows and columns of zeros."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from squnitary._planar import product
from squnitary.optim.matrixwise import matrixwise
from squnitary.optim.parts import Direction, scale_by_matrix_rms, tangent, with_rate
from squnitary.optim.stiefel import excess, norm

_MOMENTUM = 0.9
_LARGEST_ENTRY = 1e3  # of a gradient


def padded_landing(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """The direction of `landing_pc`, and a Newton-Schulz step back to the manifold.

    Both leave a row of zeros alone, if it has no gradient. Landing's safe step would take such a
    row for a distance to be closed.
    """

    def step(direction: Direction, x: Array, rate: Array) -> tuple[Array, Array]:
        moved = x - rate * (direction.free + product(direction.mix, x))
        drift = excess(moved)
        return moved - product(drift, moved) / 2 - x, norm(drift)

    direction = optax.ema(_MOMENTUM, debias=False), tangent(), scale_by_matrix_rms()
    rule = optax.chain(optax.stateless(_bounded), *direction, with_rate(learning_rate, step))
    return matrixwise(rule)


def _bounded(gradient: Any, _: Any) -> Array:
    """A state of probability 1e-50 has the gradient 1e25, whose square would overflow."""
    return jnp.nan_to_num(gradient).clip(-_LARGEST_ENTRY, _LARGEST_ENTRY)
