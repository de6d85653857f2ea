"""Run a transformation on a few matrices at a time, so that its intermediates stay in cache."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

CHUNK_SIZE = 1 << 16  # entries


def in_chunks(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """`inner`, with the same results, provided that it treats every matrix on its own.

    The state holds one state of `inner` for each leaf. Accelerators take whole stacks.
    """

    def init(params: Any) -> Any:
        return [inner.init(weight) for weight in jax.tree.leaves(params)]

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("Landing needs the weights: call update(grads, state, params).")
        directions, tree = jax.tree.flatten(updates)
        leaves = zip(directions, state, jax.tree.leaves(params), strict=True)
        results = [_update(inner, *leaf) for leaf in leaves]
        return tree.unflatten([update for update, _ in results]), [state for _, state in results]

    return optax.GradientTransformation(init, update)


def _update(
    inner: optax.GradientTransformation, direction: Array, state: Any, weight: Array
) -> Any:
    if weight.ndim < 3 or weight.size <= 2 * CHUNK_SIZE or jax.default_backend() != "cpu":
        return inner.update(direction, state, weight)
    steps = -(-len(weight) // max(2, CHUNK_SIZE // weight[0].size))
    size = -(-len(weight) // steps)

    def advance(whole: Any, index: Array) -> tuple[Any, None]:
        def take(array: Array, before: Array) -> Array:  # scalars, such as counts, advance once
            return array.at[index].get(mode="clip") if array.ndim else before

        def put(array: Array, part: Array) -> Array:
            return array.at[index].set(part, mode="drop") if array.ndim else part

        part = jax.tree.map(take, whole, (direction, state))
        return jax.tree.map(put, whole, inner.update(*part, take(weight, weight))), None

    return jax.lax.scan(advance, (direction, state), jnp.arange(steps * size).reshape(-1, size))[0]
