"""A query's rows, and the evidence that they stand for. The masks work in NumPy and in JAX."""

from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.emit.arithmetic import Given
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.queries.cross_terms import answerable
from squnitary._compiler.queries.program import Components
from squnitary.bases import Continuous
from squnitary.circuit.ir import Circuit


class Request(NamedTuple):
    """Arrays of shape (rows, variables). All but `x` may have one row, which all rows share."""

    x: Any
    observed: Any  # None: wherever x is not NaN
    lower: Any = None
    upper: Any = None
    # Soft evidence, as in `Evidence`, but with the rows first.
    allowed: Any = None  # (rows, entries, states)
    allowed_at: Any = None
    operators: Any = None  # (rows, entries, parts, size, size)
    operators_at: Any = None
    log_factor: Any = None  # (rows,): what the soft evidence adds beside its tables

    @property
    def restricts(self) -> bool:
        return self.lower is not None or self.log_factor is not None

    @property
    def pattern(self) -> "Request":
        """What decides which variables are missing or free. The rest may be traced."""
        x = self.x if self.observed is None else None
        return self._replace(x=x, allowed=None, operators=None, log_factor=None)

    def with_factor(self, logs: Array) -> Array:
        return logs if self.log_factor is None else logs + self.log_factor.astype(logs.dtype)


class Domains(NamedTuple):
    """For each variable."""

    low: np.ndarray
    high: np.ndarray
    states: np.ndarray  # 0 for a continuous variable


def to_given(components: Components, request: Request) -> tuple[Given, Array]:
    """The evidence, and which rows are valid. Under a trace a bad row cannot raise."""
    dtype = components.real_dtype
    circuit = components.circuits[0]
    x = request.x.astype(dtype)
    missing, free = missing_and_free(circuit, request._replace(x=x))
    missing = jnp.broadcast_to(missing, x.shape).T
    free = jnp.asarray(free).T
    is_valid = ~bad_values(circuit, x, request.observed).any(1)
    evidence = Evidence(jnp.where(missing, jnp.nan, x.T))
    if request.lower is not None:
        is_valid &= (request.lower <= request.upper).all(1)
        lower, upper = jnp.broadcast_arrays(request.lower, request.upper)
        evidence = evidence._replace(lower=lower.astype(dtype).T, upper=upper.astype(dtype).T)
    if request.allowed is not None:
        allowed = jnp.moveaxis(request.allowed.astype(dtype), 0, -1)
        evidence = evidence._replace(allowed=allowed, allowed_at=request.allowed_at.T)
    if request.operators is not None:
        operators = jnp.moveaxis(request.operators.astype(dtype), 0, -1)
        evidence = evidence._replace(operators=operators, operators_at=request.operators_at.T)
    return Given(evidence, free), is_valid & answerable(components.circuits, missing, free)


def missing_and_free(circuit: Circuit, request: Request) -> tuple[Any, Any]:
    """Which variables are missing, and which of those are integrated out in full."""
    xp = namespace(*request)
    missing = xp.isnan(request.x) if request.observed is None else ~request.observed
    free = missing
    if request.lower is not None:
        low, high, _ = domains(circuit)
        free = free & (request.lower <= low) & (request.upper >= high)
    for places in (request.allowed_at, request.operators_at):
        free = free if places is None else free & (places == 0)
    return xp.broadcast_to(missing, free.shape), free


def bad_values(circuit: Circuit, x: Any, observed: Any) -> Any:
    """Where an observed value is NaN, or is no category of its variable."""
    xp = namespace(x, observed)
    states = domains(circuit).states
    is_no_state = (x < 0) | (x >= states)
    if not is_floating(x):
        return is_no_state & (states > 0) & (True if observed is None else observed)
    is_bad = xp.isnan(x) | ((is_no_state | (x != xp.floor(x))) & (states > 0))
    return is_bad & (~xp.isnan(x) if observed is None else observed)


@lru_cache(maxsize=64)
def domains(circuit: Circuit) -> Domains:
    bases: Any = circuit.bases
    rows = [
        (basis.low, basis.high, 0)
        if isinstance(basis, Continuous)
        else (0, basis.states - 1, basis.states)
        for basis in bases
    ]
    low, high, states = np.array(rows, float).T
    return Domains(low, high, states.astype(np.int32))


def is_floating(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)  # NumPy does not count bfloat16


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, and NumPy otherwise."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np
