"""The steps of Landing, as optax transformations to chain inside `matrixwise`.

Each treats every matrix on its own, and sees it in the real form (…, parts, rows, columns).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from squnitary.optim.stiefel import excess, gram, norm, project_wide, times


class RmsState(NamedTuple):
    steps: Array
    squares: Any  # for each matrix, the running mean of its squared norm


class LandState(NamedTuple):
    steps: Array
    distance: Any  # for each matrix, ‖XX† − I‖ before the last step


def tangent() -> optax.GradientTransformation:
    """G ↦ ½ (XX†G − XG†X), the part of a direction that leaves XX† unchanged to first order."""

    def along(g: Array, x: Array) -> Array:
        return times(gram(x, x) / 2, g) - times(gram(x, g) / 2, x)

    return optax.stateless(lambda updates, params: jax.tree.map(along, updates, params))


def scale_by_matrix_rms(decay: float = 0.99) -> optax.GradientTransformation:
    """Divide each matrix by the running root mean square of its Frobenius norm.

    One number per matrix keeps a tangent direction tangent, which Adam's scale per entry does not.
    """

    def init(params: Any) -> RmsState:
        return RmsState(jnp.zeros((), jnp.int32), jax.tree.map(_per_matrix, params))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, RmsState]:
        count = optax.safe_increment(state.steps)

        def average(direction: Array, old: Array) -> Array:
            share = ((1 - decay) / (1 - decay**count)).astype(old.dtype)
            new = jnp.minimum(jnp.square(norm(direction)), jnp.finfo(old.dtype).max / 2)
            return old + share * (new - old)

        def scale(direction: Array, squares: Array) -> Array:
            factor = jax.lax.rsqrt(jnp.maximum(squares, jnp.finfo(squares.dtype).tiny))
            return direction * factor[..., None, None, None]

        squares = jax.tree.map(average, updates, state.squares)
        return jax.tree.map(scale, updates, squares), RmsState(count, squares)

    return optax.GradientTransformation(init, update)


def land(
    learning_rate: optax.ScalarOrSchedule,
    *,
    attraction: float = 1.0,
    epsilon: float = 0.5,
    project: bool = True,
) -> optax.GradientTransformation:
    """T ↦ −η (T + λ (XX† − I) X) for a tangent T, with η cut to the safe step.

    The safe step keeps d = ‖XX† − I‖ below `epsilon`. A matrix that starts further away ignores T:
    it is projected, or without `project` it only moves towards the manifold.
    """
    if not (attraction > 0 and 0 < epsilon < 1):
        raise ValueError(
            f"Landing needs attraction > 0 and 0 < epsilon < 1, not {attraction} and {epsilon}."
        )

    def step(direction: Array, x: Array, rate: Array) -> tuple[Array, Array]:
        d, normal = norm(excess(x)), times(excess(x), x)
        far = ~(d <= epsilon * 1.001)  # a safe step may end on the boundary, give or take rounding
        field = direction + attraction * normal
        g = jnp.maximum(norm(field), jnp.finfo(d.dtype).eps)
        slack = attraction * d * (1 - d) / g
        safe = (slack + jnp.sqrt(jnp.maximum(slack**2 + epsilon - d, 0))) / g
        rate = jnp.minimum(jnp.minimum(rate, 1 / (2 * attraction)), safe)
        update = -rate[..., None, None, None] * field

        def rescue() -> Array:
            home = -normal / (2 * (1 + d[..., None, None, None]))
            home = project_wide(x) - x if project else home
            return jnp.where(far[..., None, None, None], home, update)

        return jax.lax.cond(far.any(), rescue, lambda: update), d

    return _stepping(learning_rate, step)


def retract(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """T ↦ the update that takes X to the semi-unitary matrix nearest X − ηT."""

    def step(direction: Array, x: Array, rate: Array) -> tuple[Array, Array]:
        return project_wide(x - rate * direction) - x, norm(excess(x))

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
    step: Callable[[Array, Array, Array], tuple[Array, Array]],
) -> optax.GradientTransformation:
    def init(params: Any) -> LandState:
        return LandState(jnp.zeros((), jnp.int32), jax.tree.map(_per_matrix, params))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, LandState]:
        rate = learning_rate(state.steps) if callable(learning_rate) else learning_rate
        directions, tree = jax.tree.flatten(updates)
        results = [
            step(direction, weight, jnp.asarray(rate, weight.dtype))
            for direction, weight in zip(directions, jax.tree.leaves(params), strict=True)
        ]
        updates, distances = (tree.unflatten([pair[n] for pair in results]) for n in (0, 1))
        return updates, LandState(optax.safe_increment(state.steps), distances)

    return optax.GradientTransformation(init, update)


def _per_matrix(x: Array) -> Array:
    return jnp.zeros(x.shape[:-3], x.dtype)
