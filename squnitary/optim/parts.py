"""The steps of Landing, as optax transformations to chain inside `matrixwise`.

Each treats every matrix on its own, and sees it planar, (…, parts, rows, columns). The order is:
any elementwise transformations, `tangent`, perhaps `scale_by_matrix_rms`, and `land`.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from squnitary import _orthonormal
from squnitary._checks import require_choice
from squnitary._jax import Tree
from squnitary._planar import dagger, excess, gram, inner, join, norm, product, split

Pull = Literal["after", "before"]
Setting = Any  # a number, a schedule, or an array that stands for one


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

    Args:
        exact: False gives ½ (G − XG† (2I − XX†) X), which is the same on the manifold, tangent up
            to ‖XX† − I‖² near it, and saves two of a step's five large products.
    """

    def exact_direction(gradient: Array, x: Array) -> Direction:
        overlap = gram(x, gradient)
        formed = (gradient + product(excess(x), gradient) - product(overlap, x)) / 2
        return Direction(formed, jnp.zeros_like(overlap), norm(formed))

    def near_direction(gradient: Array, x: Array) -> Direction:
        overlap = gram(x, gradient)
        drift = excess(x)
        mix = overlap - product(overlap, drift)
        # ‖G − mix · X‖², from small matrices alone. Where G is nearly normal it cancels, down to
        # what rounding leaves.
        whole = inner(gradient, gradient)
        squared = whole + inner(mix, mix + product(mix, drift) - 2 * dagger(overlap))
        squared = jnp.maximum(squared, 16 * jnp.finfo(x.dtype).eps * whole)
        length = jnp.sqrt(jnp.where(jnp.isnan(squared), jnp.inf, squared))  # NaN is an overflow
        return Direction(gradient / 2, -mix / 2, length / 2)

    direction: Any = exact_direction if exact else near_direction
    return optax.stateless(direction)


def scale_by_matrix_rms(decay: float = 0.99) -> optax.GradientTransformation:
    """Divide each matrix's tangent direction by the running root mean square of its length.

    One number per matrix keeps a tangent direction tangent, which Adam's scale per entry does not.

    Args:
        decay: the memory of the running mean.
    """
    decay = as_real(decay)

    def init(params: Tree) -> RmsState:
        return RmsState(jnp.zeros((), jnp.int32), _zero_for_each_matrix(params))

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, RmsState]:
        free, mix, length = updates
        steps = optax.safe_increment(state.steps)
        info = jnp.finfo(length.dtype)
        newest = newest_share(decay, steps, length.dtype)
        squares = state.squares + newest * (jnp.minimum(length**2, info.max / 2) - state.squares)
        factor = jax.lax.rsqrt(jnp.maximum(squares, info.tiny))
        scaled = Direction(_as_matrix(factor) * free, _as_matrix(factor) * mix, factor * length)
        return scaled, RmsState(steps, squares)

    return optax.GradientTransformation(init, update)


def newest_share(decay: Setting, steps: Array, dtype: jnp.dtype) -> Array:
    """With this weight for the newest value, a running mean has no bias towards its start at 0."""
    decay = jnp.asarray(decay, dtype)
    return (1 - decay) / (1 - decay ** steps.astype(dtype))


def land(
    learning_rate: optax.ScalarOrSchedule,
    *,
    attraction: float = 1.0,
    epsilon: float = 0.5,
    project: bool = True,
    pull: Pull = "after",
) -> optax.GradientTransformation:
    """A step along a tangent T, with η cut to the safe step, and a pull towards the manifold.

    Args:
        learning_rate: η.
        attraction: λ. The safe step is at most 1 / 2λ.
        epsilon: the safe step keeps d = ‖XX† − I‖ below this. With a T that is only nearly
            tangent, it may overshoot.
        project: a matrix that starts further away ignores T, and is projected. With False it only
            moves towards the manifold.
        pull: "after" takes M = X − ηT back to the manifold with a series for (MM†)^(−1/2), so
            the weights stay semi-unitary. "before" is the plain step −η (T + λ (XX† − I) X),
            which leaves them about η² away.

    Raises:
        ValueError: unless attraction > 0 and 0 < epsilon < 1.
    """
    require_choice("pull", pull, ("after", "before"))
    attraction = checked("attraction", attraction, lambda value: value > 0, "positive")
    epsilon = checked("epsilon", epsilon, lambda value: 0 < value < 1, "between 0 and 1")

    def step(direction: Direction, x: Array, rate: Array) -> tuple[Array, Array]:
        drift = excess(x)
        d = norm(drift)
        safe_rate = _safe_rate(direction.length, d, attraction, epsilon)
        rate = _as_matrix(jnp.minimum(rate, safe_rate).astype(x.dtype))
        # A safe step may end on the boundary, give or take rounding.
        is_far = _as_matrix(~(d <= epsilon * 1.001))
        mix = rate * (direction.mix if pull == "after" else direction.mix + attraction * drift)
        mix = jnp.where(is_far, drift / _as_matrix(2 + 2 * d), mix).astype(x.dtype)
        update = product(-mix, x) - jnp.where(is_far, 0, rate) * direction.free
        if pull == "after":
            correction = jnp.where(is_far, 0, _correction(excess(x + update)))
            update += product(correction, x + update)
        if not project:
            return update, d

        def with_projections() -> Array:
            return jnp.where(is_far, _projected(x) - x, update)

        return jax.lax.cond(is_far.any(), with_projections, lambda: update), d

    return with_rate(learning_rate, step)


def retract(learning_rate: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """T ↦ the update that takes X to the semi-unitary matrix nearest X − ηT."""

    def step(direction: Direction, x: Array, rate: Array) -> tuple[Array, Array]:
        moved = x - rate * (direction.free + product(direction.mix, x))
        return _projected(moved) - x, norm(excess(x))

    return with_rate(learning_rate, step)


def distance(state: optax.OptState) -> Array:
    """The largest ‖XX† − I‖ that the last step saw, a scalar.

    Args:
        state: any optax state that holds one of Landing's. Otherwise this raises ValueError.
    """
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, LandState))
    distances = jax.tree.leaves([node.distance for node in nodes if isinstance(node, LandState)])
    if not distances:
        raise ValueError("This state comes from no Landing optimiser, so it holds no distance.")
    return jnp.stack([by_matrix.max() for by_matrix in distances]).max()


def _correction(error: Array) -> Array:
    """(I + E)^(−1/2) − I: its series to the second order, and that again on what is left.

    A tangent step D adds DD† to XX†. That is positive, so the errors of all layers would add up in
    log Z. What remains after this is of the order ‖D‖¹⁸, and it takes only small products.
    """
    square = product(error, error)
    first = -error / 2 + 3 / 8 * square
    cube = product(square, error)
    rest = 5 / 8 * cube + product(cube, -15 / 64 * error + 9 / 64 * square)
    second = -rest / 2 + 3 / 8 * product(rest, rest)
    return first + second + product(second, first)


def _safe_rate(length: Array, d: Array, attraction: Setting, epsilon: Setting) -> Array:
    """The largest η that keeps a matrix at distance d within `epsilon` of the manifold."""
    # The field's two terms are orthogonal, and the second is no longer than λd √(1 + d).
    field = jnp.sqrt(length**2 + (attraction * d) ** 2 * (1 + d) + jnp.finfo(d.dtype).tiny)
    slack = attraction * d * (1 - d) / field
    rate = (slack + jnp.sqrt(jnp.maximum(slack**2 + epsilon - d, 0))) / field
    return jnp.minimum(rate, 1 / (2 * attraction))


def with_rate(
    learning_rate: optax.ScalarOrSchedule,
    step: Callable[[Direction, Array, Array], tuple[Array, Array]],
) -> optax.GradientTransformation:
    """`step(direction, x, rate)` gives the update and the distance."""

    def init(params: Tree) -> LandState:
        return LandState(jnp.zeros((), jnp.int32), _zero_for_each_matrix(params))

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, LandState]:
        rate = learning_rate(state.steps) if callable(learning_rate) else learning_rate
        updates, d = step(updates, params, jnp.asarray(as_real(rate), params.dtype))
        return updates, LandState(optax.safe_increment(state.steps), d)

    return optax.GradientTransformation(init, update)


def as_real(value: Setting) -> Setting:
    """A number or a schedule as it is, and an array without its imaginary part.

    `optax.inject_hyperparams` turns settings into arrays, which are traced and may be complex.
    """
    return value if isinstance(value, Real) or callable(value) else jnp.real(value)


def checked(
    name: str, value: Setting, holds: Callable[[Setting], bool], requirement: str
) -> Setting:
    """`as_real(value)`. Raises a ValueError if it can be read now, and `holds` is false."""
    is_traced = isinstance(value, jax.core.Tracer)  # pyright: ignore[reportAttributeAccessIssue]
    if not is_traced and not holds(np.real(np.asarray(value))):
        raise ValueError(f"{name} must be {requirement}, not {value}.")
    return as_real(value)


def _projected(x: Array) -> Array:
    return split(_orthonormal.project(join(x)))


def _zero_for_each_matrix(x: Array) -> Array:
    return jnp.zeros(x.shape[:-3], x.dtype)


def _as_matrix(numbers: Array) -> Array:
    """One number for each matrix, ready to broadcast against them."""
    return numbers[..., None, None, None]
