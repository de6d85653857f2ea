"""Landing for semi-unitary matrices that were padded with rows and columns of zeros."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from squnitary.optim.matrixwise import Matrixwise, matrixwise


def keeping_zero_rows(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """One of our optimisers, taking the steps that it would take without the padding.

    It would otherwise take a row of zeros for a distance to be closed. So each such row gets a
    one in a further column of its own, which makes the matrix semi-unitary. Those columns have no
    gradient, and so the row never moves.
    """
    assert isinstance(optimizer, Matrixwise)
    rule = optimizer.rule

    def init(params: Any) -> Any:
        return rule.init(_completed(params))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        rows, columns = params.shape[-2:]
        gradient = jnp.pad(updates, [(0, 0)] * (params.ndim - 1) + [(0, rows)])
        step, state = rule.update(gradient, state, _completed(params))
        return jnp.where(_is_zero_row(params), 0, jnp.asarray(step)[..., :columns]), state

    return matrixwise(optax.GradientTransformation(init, update))


def _is_zero_row(x: Array) -> Array:
    return (x == 0).all((-3, -1), keepdims=True)


def _completed(x: Array) -> Array:
    parts, rows, _ = x.shape[-3:]
    identity = jnp.eye(parts * rows, rows, dtype=x.dtype).reshape(parts, rows, rows)
    return jnp.concatenate([x, identity * _is_zero_row(x)], axis=-1)
