"""From a rule for single planar matrices to an optimiser for any pytree of them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from squnitary import _planar, _xla
from squnitary.optim.stiefel import from_wide, to_wide

CHUNK_SIZE = 1 << 15  # entries that a CPU updates at once, so that they stay in cache


class Matrixwise(optax.GradientTransformationExtraArgs):
    """Exposes the per-matrix transformation, for fused updates."""

    rule: optax.GradientTransformation


class MatrixwiseState(NamedTuple):
    by_leaf: list[Any]  # the rule's state for each leaf of the weights


def matrixwise(rule: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """An optimiser that applies `rule` to each leaf of the weights.

    Args:
        rule: sees real arrays (…, parts, rows, columns) with rows ≤ columns, whose parts are real
            and imaginary. The output of `jax.grad` is conjugated on the way in, so it sees the
            direction of steepest ascent. It must treat each matrix on its own, as `tangent`,
            `scale_by_matrix_rms`, `land` and optax's elementwise transformations do.

    Its `init` raises ValueError for a leaf that is no real or complex matrix. Its `update` needs
    the weights, and ignores extra arguments.
    """

    def init(params: Any) -> MatrixwiseState:
        leaves = jax.tree.leaves(params)
        return MatrixwiseState([rule.init(to_wide(_require_matrix(leaf))) for leaf in leaves])

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, Any]:
        if params is None:
            raise ValueError("Landing needs the weights: call update(grads, state, params).")
        gradients, structure = jax.tree.flatten(updates)
        leaves = zip(gradients, state.by_leaf, jax.tree.leaves(params), strict=True)
        results = [_in_chunks(rule, *leaf) for leaf in leaves]
        new_state = MatrixwiseState([own for _, own in results])
        return structure.unflatten([own for own, _ in results]), new_state

    optimizer = Matrixwise(init, update)
    optimizer.rule = rule
    return optimizer


def _apply(rule: optax.GradientTransformation, gradient: Array, state: Any, weight: Array) -> Any:
    update, state = rule.update(_planar.conjugate(to_wide(gradient)), state, to_wide(weight))
    return from_wide(jnp.asarray(update), weight), state


def _in_chunks(
    rule: optax.GradientTransformation, gradient: Array, state: Any, weight: Array
) -> Any:
    if weight.ndim < 3 or weight.size <= 2 * CHUNK_SIZE or not _xla.runs_on_cpu():
        return _apply(rule, gradient, state, weight)
    steps = -(-len(weight) // max(2, CHUNK_SIZE // weight[0].size))
    size = -(-len(weight) // steps)

    def update_chunk(whole: Any, index: Array) -> tuple[Any, None]:
        """`whole` is the gradient and the state. Each chunk of the gradient becomes its update."""

        def take(array: Array, before: Array) -> Array:
            # A scalar, such as a count, starts afresh for each chunk, so that it advances once.
            return jnp.asarray(array).at[index].get(mode="clip") if array.ndim else before

        def put(array: Array, chunk: Array) -> Array:
            return array.at[index].set(chunk, mode="drop") if array.ndim else chunk

        own_gradient, own_state = jax.tree.map(take, whole, (gradient, state))
        chunk = _apply(rule, own_gradient, own_state, take(weight, weight))
        return jax.tree.map(put, whole, chunk), None

    indices = jnp.arange(steps * size).reshape(steps, size)
    return jax.lax.scan(update_chunk, (gradient, state), indices)[0]


def _require_matrix(leaf: Any) -> Array:
    leaf = jnp.asarray(leaf)
    if not leaf.ndim or not jnp.issubdtype(leaf.dtype, jnp.inexact):
        raise ValueError(
            f"A leaf of shape {leaf.shape} and type {leaf.dtype} is not a real or complex matrix. "
            "Give it another optimiser with optax.partition."
        )
    return leaf
