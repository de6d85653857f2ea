"""From a rule for single matrices in real form to an optimiser for any pytree of them."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from squnitary.optim.stiefel import conjugate, from_wide, to_wide

CHUNK_SIZE = 1 << 15  # entries that a CPU updates at once, so that they stay in cache


class Matrixwise(optax.GradientTransformation):
    """Keeps its rule in view, so that training can apply it to each matrix in passing."""

    rule: optax.GradientTransformation


def matrixwise(rule: optax.GradientTransformation) -> optax.GradientTransformation:
    """Apply `rule` to each leaf, as real arrays (…, parts, rows, columns) with rows ≤ columns.

    The parts are real and imaginary. The output of `jax.grad` is conjugated on the way in, so the
    rule sees the direction of steepest ascent. It must treat each matrix on its own, as `tangent`,
    `scale_by_matrix_rms`, `land` and optax's elementwise transformations do.
    """

    def init(params: Any) -> Any:
        return [rule.init(to_wide(_require_matrix(leaf))) for leaf in jax.tree.leaves(params)]

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("Landing needs the weights: call update(grads, state, params).")
        gradients, tree = jax.tree.flatten(updates)
        leaves = zip(gradients, state, jax.tree.leaves(params), strict=True)
        results = [_in_chunks(rule, *leaf) for leaf in leaves]
        return tree.unflatten([update for update, _ in results]), [state for _, state in results]

    optimizer = Matrixwise(init, update)
    optimizer.rule = rule
    return optimizer


def _apply(rule: optax.GradientTransformation, gradient: Array, state: Any, weight: Array) -> Any:
    update, state = rule.update(conjugate(to_wide(gradient)), state, to_wide(weight))
    return from_wide(jnp.asarray(update), weight), state


def _in_chunks(
    rule: optax.GradientTransformation, gradient: Array, state: Any, weight: Array
) -> Any:
    if weight.ndim < 3 or weight.size <= 2 * CHUNK_SIZE or jax.default_backend() != "cpu":
        return _apply(rule, gradient, state, weight)
    steps = -(-len(weight) // max(2, CHUNK_SIZE // weight[0].size))
    size = -(-len(weight) // steps)

    def advance(whole: Any, index: Array) -> tuple[Any, None]:
        def take(array: Array, before: Array) -> Array:  # scalars, such as counts, advance once
            return jnp.asarray(array).at[index].get(mode="clip") if array.ndim else before

        def put(array: Array, part: Array) -> Array:
            return array.at[index].set(part, mode="drop") if array.ndim else part

        g, moments = jax.tree.map(take, whole, (gradient, state))
        return jax.tree.map(put, whole, _apply(rule, g, moments, take(weight, weight))), None

    return jax.lax.scan(advance, (gradient, state), jnp.arange(steps * size).reshape(-1, size))[0]


def _require_matrix(leaf: Any) -> Array:
    leaf = jnp.asarray(leaf)
    if not leaf.ndim or not jnp.issubdtype(leaf.dtype, jnp.inexact):
        raise ValueError(
            f"A leaf of shape {leaf.shape} and type {leaf.dtype} is not a real or complex matrix. "
            "Give it another optimiser with optax.partition."
        )
    return leaf
