"""The steps of Landing, as optax transformations to chain inside `matrixwise`.

Each treats every matrix on its own, and sees it in the real form (…, parts, rows, columns). The
order is: any elementwise transformations, `tangent`, perhaps `scale_by_matrix_rms`, and `land`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from squnitary.optim.stiefel import dagger, excess, gram, inner, norm, project_wide, times


class RmsState(NamedTuple):
    steps: Array
    squares: Array  # for each matrix, the running mean of its squared norm


class LandState(NamedTuple):
    steps: Array
    distance: Array  # for each matrix, ‖XX† − I‖ before the last step


class Direction(NamedTuple):
    """free + mix · X. It stays unformed, so that `land` can add its own multiple of X for free."""

    free: Array
    mix: Array
    length: Array  # its Frobenius norm


def tangent(*, exact: bool = True) -> optax.GradientTransformation:
    """G ↦ ½ (XX†G − XG†X), the part of a direction that leaves XX† unchanged to first order.

    Without `exact` it is ½ (G − XG† (2I − XX†) X), which is the same on the manifold, tangent up
    to ‖XX† − I‖² near it, and saves two of a step's five large products.
    """

    def along(g: Array, x: Array) -> Direction:
        b, e = gram(x, g), excess(x)
        if exact:
            formed = (g + times(e, g) - times(b, x)) / 2
            return Direction(formed, jnp.zeros_like(b), norm(formed))
        c, whole = b - times(b, e), inner(g, g)
        squared = whole + inner(c, c + times(c, e) - 2 * dagger(b))
        squared = jnp.maximum(squared, 16 * jnp.finfo(g.dtype).eps * whole)  # what rounding leaves
        length = jnp.sqrt(jnp.where(jnp.isnan(squared), jnp.inf, squared))
        return Direction(g / 2, -c / 2, length / 2)

    return optax.stateless(along)  # pyright: ignore[reportArgumentType]


def scale_by_matrix_rms(decay: float = 0.99) -> optax.GradientTransformation:
    """Divide each matrix's tangent direction by the running root mean square of its length.

    One number per matrix keeps a tangent direction tangent, which Adam's scale per entry does not.
    """

    def init(params: Any) -> RmsState:
        return RmsState(jnp.zeros((), jnp.int32), _per_matrix(params))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, RmsState]:
        (free, mix, length), steps = updates, optax.safe_increment(state.steps)
        info = jnp.finfo(length.dtype)
        share = jnp.asarray((1 - decay) / (1 - decay**steps), length.dtype)
        squares = state.squares + share * (jnp.minimum(length**2, info.max / 2) - state.squares)
        factor = jax.lax.rsqrt(jnp.maximum(squares, info.tiny))
        scaled = Direction(_each(factor) * free, _each(factor) * mix, factor * length)
        return scaled, RmsState(steps, squares)

    return optax.GradientTransformation(init, update)


def land(
    learning_rate: optax.ScalarOrSchedule,
    *,
    attraction: float = 1.0,
    epsilon: float = 0.5,
    project: bool = True,
) -> optax.GradientTransformation:
    """T ↦ −η (T + λ (XX† − I) X) for a tangent T, with η cut to the safe step.

    The safe step keeps d = ‖XX† − I‖ below `epsilon`; with a T that is only nearly tangent, it may
    overshoot. A matrix that starts further away ignores T: it is projected, or without `project` it
    only moves towards the manifold.
    """
    if not (attraction > 0 and 0 < epsilon < 1):
        raise ValueError(
            f"Landing needs attraction > 0 and 0 < epsilon < 1, not {attraction} and {epsilon}."
        )

    def step(direction: Direction, x: Array, rate: Array) -> tuple[Array, Array]:
        free, mix, length = direction
        e = excess(x)
        d = norm(e)
        # The two terms are orthogonal, and the second is no longer than λd √(1 + d).
        g = jnp.sqrt(length**2 + (attraction * d) ** 2 * (1 + d) + jnp.finfo(d.dtype).tiny)
        slack = attraction * d * (1 - d) / g
        safe = (slack + jnp.sqrt(jnp.maximum(slack**2 + epsilon - d, 0))) / g
        rate = _each(jnp.minimum(jnp.minimum(rate, 1 / (2 * attraction)), safe))
        far = ~(d <= epsilon * 1.001)  # a safe step may end on the boundary, give or take rounding
        mix = jnp.where(_each(far), e / _each(2 + 2 * d), rate * (mix + attraction * e))
        update = times(-mix, x) - jnp.where(_each(far), 0, rate) * free
        if project:
            near = update
            update = jax.lax.cond(
                far.any(), lambda: jnp.where(_each(far), project_wide(x) - x, near), lambda: near
            )
        return update, d

    return _stepping(learning_rate, step)


def retract(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """T ↦ the update that takes X to the semi-unitary matrix nearest X − ηT."""

    def step(direction: Direction, x: Array, rate: Array) -> tuple[Array, Array]:
        moved = x - rate * (direction.free + times(direction.mix, x))
        return project_wide(moved) - x, norm(excess(x))

    return _stepping(learning_rate, step)


def distance(state: optax.OptState) -> Array:
    """The largest ‖XX† − I‖ that the last step saw, from any state that holds a Landing state."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, LandState))
    found = jax.tree.leaves([node.distance for node in nodes if isinstance(node, LandState)])
    if not found:
        raise ValueError("This state comes from no Landing optimiser, so it holds no distance.")
    return jnp.stack([distances.max() for distances in found]).max()


def _stepping(
    learning_rate: optax.ScalarOrSchedule,
    step: Callable[[Direction, Array, Array], tuple[Array, Array]],
) -> optax.GradientTransformation:
    def init(params: Any) -> LandState:
        return LandState(jnp.zeros((), jnp.int32), _per_matrix(params))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, LandState]:
        rate = learning_rate(state.steps) if callable(learning_rate) else learning_rate
        updates, d = step(updates, params, jnp.asarray(rate, params.dtype))
        return updates, LandState(optax.safe_increment(state.steps), d)

    return optax.GradientTransformation(init, update)


def _per_matrix(x: Array) -> Array:
    return jnp.zeros(x.shape[:-3], x.dtype)


def _each(numbers: Array) -> Array:
    return numbers[..., None, None, None]
