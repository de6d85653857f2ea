"""A model as a NumPyro distribution. NumPyro is optional, and only this file imports it."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import distributions
from numpyro.distributions import constraints
from numpyro.distributions.util import validate_sample

from squnitary._compiler.queries.request import domains
from squnitary.circuit.ir import Circuit
from squnitary.models.distribution import Distribution


class SquaredCircuit(distributions.Distribution):
    """What `to_numpyro` gives."""

    pytree_data_fields = ("model",)

    def __init__(self, model: Distribution, *, validate_args: bool | None = None) -> None:
        self.model = model
        batch_shape = jax.tree.leaves(model)[0].shape[:-3]
        super().__init__(batch_shape, (model.num_variables,), validate_args=validate_args)

    @constraints.dependent_property(event_dim=1)  # pyright: ignore[reportArgumentType]
    def support(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride, reportIncompatibleVariableOverride]
        return _support(self.model._circuits[0])

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        models = self._listed(jax.lax.stop_gradient(self.model))
        keys = jax.random.split(key, math.prod(self.batch_shape))
        rows = jax.vmap(lambda m, key: m.sample(key, math.prod(sample_shape)), out_axes=1)
        return rows(models, keys).reshape(self.shape(sample_shape))

    @validate_sample
    def log_prob(self, value: Any) -> Array:  # pyright: ignore[reportIncompatibleMethodOverride]
        shape = jnp.broadcast_shapes(jnp.shape(value)[:-1], self.batch_shape)
        value = jnp.broadcast_to(value, (*shape, *self.event_shape))
        support: Any = self.support
        is_inside = support(value)
        value = jnp.where(is_inside[..., None], value, support.feasible_like(value))
        if not self.batch_shape:
            logs = self.model.log_prob(value.reshape(-1, *self.event_shape))
        else:
            models = self._listed(self.model, shape[-len(self.batch_shape) :])
            rows = value.reshape(-1, len(jax.tree.leaves(models)[0]), *self.event_shape)
            logs = jax.vmap(lambda model, x: model.log_prob(x), (0, 1), 1)(models, rows)
        return jnp.where(is_inside, logs.reshape(shape), -jnp.inf)

    def _listed(self, model: Distribution, shape: tuple[int, ...] | None = None) -> Distribution:
        """With one leading axis in place of the batch's, which is first broadcast to `shape`."""

        def listed(array: Array) -> Array:
            own = array.shape[len(self.batch_shape) :]
            return jnp.broadcast_to(array, (*(shape or self.batch_shape), *own)).reshape(-1, *own)

        return jax.tree.map(listed, model)


def _support(circuit: Circuit) -> Any:
    """One constraint for each run of variables whose domains are of one kind."""
    low, high, states = domains(circuit)
    kinds = list(zip(states > 0, np.isfinite(low), np.isfinite(high), strict=True))
    parts, lengths = [], []
    for kind, run in itertools.groupby(range(len(kinds)), kinds.__getitem__):
        own = list(run)
        match tuple(map(bool, kind)):
            case True, _, _:
                parts.append(constraints.integer_interval(0, states[own] - 1))
            case _, True, True:
                parts.append(constraints.interval(low[own], high[own]))
            case _, True, False:
                parts.append(constraints.greater_than_eq(low[own]))
            case _, False, True:
                parts.append(constraints.less_than_eq(high[own]))
            case _:
                parts.append(constraints.real)
        lengths.append(len(own))
    joined = parts[0] if len(parts) == 1 else constraints.cat(parts, -1, lengths)
    return constraints.independent(joined, 1 - joined.event_dim)
