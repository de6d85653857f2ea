"""What `model.tilt` gives: an output head for a network that predicts many labels together.

In each row it is p(y) exp Σᵥ zᵥ[yᵥ] / Z(z). The factors exp z are soft evidence on every variable,
so Z(z) is a marginal, and its derivative by zᵥ is the distribution of variable v.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.numbers import constant, log_ratio, namespace
from squnitary._compiler.queries import likelihood
from squnitary._compiler.queries.components import Components, most_rows
from squnitary._compiler.queries.request import Request, domains
from squnitary._compiler.rows import by_rows, is_concrete, is_on_host
from squnitary.circuit.ir import Circuit
from squnitary.circuit.properties import witnesses
from squnitary.models.arguments import (
    ArrayLike,
    as_numpy,
    common_rows,
    finish,
    query,
    require_possible,
)

_LEAST_EXPONENT = -(2**20)  # of a state's weight beside its variable's largest. Below, it is zero


class Head(eqx.Module):
    """One distribution over the model's variables for each row of logits.

    If the logits rule out all that the model allows in a row, a direct call raises a ValueError,
    and a traced one gives NaN, or −1 among integers.

    Example:
        >>> labels = sq.compile(sq.regions.chain(4), sq.Categorical(2), width=2)
        >>> def loss(labels, logits, y):
        ...     return -labels.tilt(logits).log_prob(y).mean()
        >>> gradients = jax.grad(loss, (0, 1))(labels, np.zeros((5, 4, 2)), np.ones((5, 4)))
    """

    _model: Any
    _logits: Array  # (rows, variables, most states), at most 0, and −inf past a variable's states
    _is_batch: bool = eqx.field(static=True)

    def __init__(self, model: Any, logits: ArrayLike) -> None:
        states = _states(model._circuits)
        if is_concrete(logits) and is_on_host(logits):
            logits = as_numpy("logits", logits)
        xp = namespace(logits) if is_concrete(logits) else jnp
        logits = xp.asarray(logits)
        shape = len(states), states.max()
        if (
            logits.ndim not in (2, 3)
            or logits.shape[-2:] != shape
            or logits.dtype.kind not in "iufV"
        ):
            raise ValueError(
                f"logits must be real and shaped (rows, {shape[0]}, {shape[1]}), with one for each "
                f"state of each variable, not {logits.dtype} of shape {logits.shape}. For the "
                "logits z of sigmoids, pass jnp.stack([0 * z, z], -1)."
            )
        self._model = model
        self._is_batch = logits.ndim == 3
        logits = logits.reshape(-1, *shape).astype(np.finfo(model.dtype).dtype)
        logits = xp.where(np.arange(shape[1]) < states[:, None], logits, -np.inf)
        for row, variable, _ in np.argwhere(~(logits < np.inf))[:1] if is_concrete(logits) else ():
            raise ValueError(f"logits holds NaN or +inf for variable {variable} in row {row}.")
        # A variable's logits may all move together, so their largest is made 0.
        largest = constant(logits).max(2, keepdims=True)
        self._logits = logits - xp.where(largest == -np.inf, 0, largest)

    @query
    def log_prob(self, y: ArrayLike) -> Array:
        """(rows,): log p(y | logits), for labels y (rows, variables).

        NaN marks a label that is not known, which is summed over. A single row of labels, or of
        logits, serves all rows of the other.

        Raises:
            ValueError: for a value that is no state, or a wrong shape.
        """
        labels = self._model._request(y, None).x
        rows = common_rows(labels, self._logits)
        request = _request(self._logits)
        log_norm = self._model._log_marginal(request)
        require_possible(log_norm)
        labels = namespace(labels).broadcast_to(labels, (rows, labels.shape[1]))
        logs = self._model._log_marginal(request._replace(x=labels.astype(request.x.dtype)))
        return self._finish(log_ratio(logs, log_norm), y)

    @property
    def probs(self) -> Array:
        """(rows, variables, most states): each variable's distribution, filled up with zeros."""
        components = self._model._normalised()
        most = most_rows(components, 1, True, 2)
        probs, log_norm = by_rows(_probs, components, self._logits, most)
        require_possible(log_norm)
        return self._finish(probs)

    @query
    def sample(self, key: Array) -> Array:
        """(rows, variables): one exact sample for each row, as integers."""
        rows, log_norm = self._model._complete(key, _request(self._logits))
        require_possible(log_norm)
        return self._finish(_as_integers(rows))

    @query
    def mode(self, *, key: Array | None = None, starts: int = 16) -> Array:
        """(rows, variables): the likeliest labels that `Model.mode` finds, as integers.

        It is the best of the local maxima above `starts` exact samples, so the model allows it.
        """
        rows = self._model._mode(_request(self._logits), key, starts, self._logits)
        return self._finish(_as_integers(rows))

    def _finish(self, answer: Array, *arguments: ArrayLike) -> Array:
        return finish(answer, np.empty((0,) * (1 + self._is_batch)), *arguments)


def _states(circuits: list[Circuit]) -> np.ndarray:
    """Of each variable. Raises a ValueError if the circuits cannot be tilted."""
    states = domains(circuits[0]).states
    for variable in np.flatnonzero(states == 0)[:1]:
        raise ValueError(f"Variable {variable} is continuous, so it has no states to take logits.")
    for layer in (layer for circuit in circuits for layer in witnesses(circuit)):
        raise ValueError(
            f"Sum layer {layer} has several inputs, whose cross terms do not vanish under logits. "
            "Tilt a tree, or a mixture of trees."
        )
    return states


def _request(logits: Array) -> Request:
    """Nothing is observed, and each variable has the soft evidence exp(logits)."""
    xp = namespace(logits)
    rows, variables, _ = logits.shape
    logits = xp.pad(logits, [(0, 0), (1, 0), (0, 0)])  # entry 0 allows everything
    exponents = xp.ceil(constant(logits) / math.log(2))
    exponents = xp.where(exponents > _LEAST_EXPONENT, exponents, 0)
    return Request(
        np.full((rows, variables), np.nan, logits.dtype),
        None,
        allowed=xp.exp(logits - exponents * math.log(2)),
        allowed_exponents=exponents.astype(np.int32),
        allowed_at=np.arange(1, variables + 1, dtype=np.int32)[None],
        log_factor=xp.where(xp.isnan(logits).any((1, 2)), np.nan, 0).astype(logits.dtype),
    )


@jax.jit
def _probs(components: Components, logits: Array) -> tuple[Array, Array]:
    """The derivative of log Z by the logits, and log Z."""
    log_norm, pull_back = jax.vjp(
        lambda z: likelihood.log_marginal(components, _request(z)), logits
    )
    [probs] = pull_back(jnp.ones_like(log_norm))
    is_possible = jnp.isfinite(log_norm)[:, None, None]
    return jnp.where(is_possible, jnp.where(probs < 0, 0, probs), jnp.nan), log_norm


def _as_integers(rows: Array) -> Array:
    return namespace(rows).fmax(rows, -1).astype(np.int32)
