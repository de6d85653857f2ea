"""An optimiser for semi-unitary matrices that were padded with rows and columns of zeros."""

import optax
from jax import Array

from squnitary._planar import product
from squnitary.optim.matrixwise import matrixwise
from squnitary.optim.parts import Direction, scale_by_matrix_rms, tangent, with_rate
from squnitary.optim.stiefel import excess, norm

_MOMENTUM = 0.9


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
    return matrixwise(optax.chain(*direction, with_rate(learning_rate, step)))
