"""From a rule for single planar matrices to an optimiser for any pytree of them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from squnitary import _planar
from squnitary._jax import Tree

# From a leaf's gradient, state and weights to its update and its new state.
LeafUpdate = Callable[[Array, Tree, Array], tuple[Array, Tree]]


class MatrixwiseState(NamedTuple):
    by_leaf: list[Tree]  # the rule's state for each leaf of the weights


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
    return leafwise(rule.init, partial(apply_rule, rule))


def leafwise(
    init_leaf: Callable[[Array], Tree], update_leaf: LeafUpdate
) -> optax.GradientTransformationExtraArgs:
    """`init_leaf` sees a leaf as a rule does, and `update_leaf` as it is."""

    def init(params: Tree) -> MatrixwiseState:
        leaves = jax.tree.leaves(params)
        return MatrixwiseState([init_leaf(_to_wide(_require_matrix(leaf))) for leaf in leaves])

    def update(updates: Tree, state: Tree, params: Tree = None, **_: Tree) -> tuple[Tree, Tree]:
        if params is None:
            raise ValueError("Landing needs the weights: call update(grads, state, params).")
        gradients, structure = jax.tree.flatten(updates)
        leaves = zip(gradients, state.by_leaf, jax.tree.leaves(params), strict=True)
        results = [update_leaf(*leaf) for leaf in leaves]
        new_state = MatrixwiseState([state for _, state in results])
        return structure.unflatten([step for step, _ in results]), new_state

    return optax.GradientTransformationExtraArgs(init, update)


def apply_rule(
    rule: optax.GradientTransformation, gradient: Array, state: Tree, weight: Array
) -> tuple[Array, Tree]:
    """One leaf's update and state. JAX's gradient is the conjugate of the direction of ascent."""
    update, state = rule.update(_planar.conjugate(_to_wide(gradient)), state, _to_wide(weight))
    update = _planar.join(update)
    is_tall = weight.ndim > 1 and update.shape != weight.shape
    return update.mT if is_tall else update.reshape(weight.shape), state


def _to_wide(leaf: Array) -> Array:
    """Planar, with a vector as one row and a tall matrix transposed."""
    return _planar.as_wide(_planar.split(jnp.atleast_2d(leaf)))


def _require_matrix(leaf: Tree) -> Array:
    leaf = jnp.asarray(leaf)
    if not leaf.ndim or not jnp.issubdtype(leaf.dtype, jnp.inexact):
        raise ValueError(
            f"A leaf of shape {leaf.shape} and type {leaf.dtype} is not a real or complex matrix. "
            "Give it another optimiser with optax.partition."
        )
    return leaf
