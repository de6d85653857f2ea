"""A query's rows: the evidence that they stand for, and whether a circuit can answer them.

Everything but `to_given` works in NumPy and in JAX. So the same tests name the bad value of a
direct call, and mark its row as invalid under a trace.

A *fork* is a sum with several inputs. Its cross terms vanish if one of its witnesses is integrated
out in full, and are computed if its whole scope is observed. Anything between is refused.
"""

from functools import lru_cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from squnitary import _planar
from squnitary._compiler.evidence import Evidence, Given
from squnitary._compiler.numbers import Array, log_mass, namespace
from squnitary._compiler.queries.components import Components
from squnitary.bases import Continuous, Discrete
from squnitary.circuit.ir import Circuit
from squnitary.circuit.properties import witnesses

_LISTED_WITNESSES = 8


class Request(NamedTuple):
    """Arrays of shape (rows, variables). All but `x` may have one row, which all rows share."""

    x: Array
    observed: Array  # None: wherever x is not NaN
    lower: Array = None
    upper: Array = None
    # Soft evidence, as in `Evidence`, but with the rows first.
    allowed: Array = None  # (rows, entries, states)
    allowed_exponents: Array = None
    allowed_at: Array = None
    operators: Array = None  # (rows, entries, parts, size, size)
    operators_at: Array = None
    log_factor: Array = None  # (rows,): what the evidence adds beside those tables

    @property
    def restricts(self) -> bool:
        """Whether there is other evidence than values."""
        return self.lower is not None or self.log_factor is not None

    @property
    def missing(self) -> Array:
        """(rows or 1, variables)."""
        return namespace(self.x).isnan(self.x) if self.observed is None else ~self.observed

    @property
    def pattern(self) -> "Request":
        """What decides which variables are missing or free. The rest may be traced."""
        x = self.x if self.observed is None else None
        return self._replace(
            x=x, allowed=None, allowed_exponents=None, operators=None, log_factor=None
        )

    def with_factor(self, logs: Array) -> Array:
        """Log masses (…, rows) with what no sweep sees: `log_factor`, and observed weights."""
        if self.allowed is not None:
            rows = jnp.arange(len(self.allowed))[:, None]
            states = jnp.where(self.missing, 0, self.x).astype(np.int32)
            place = rows, self.allowed_at, states.clip(0, self.allowed.shape[2] - 1)
            weights = log_weights(self.allowed[place], self.allowed_exponents[place])
            logs += jnp.where(self.missing, 0, weights).sum(1).astype(logs.dtype)
        return logs if self.log_factor is None else logs + self.log_factor.astype(logs.dtype)


class Domains(NamedTuple):
    """For each variable."""

    low: np.ndarray
    high: np.ndarray
    states: np.ndarray  # 0 for a continuous variable


class Forks(NamedTuple):
    """A circuit's sums with several inputs. Masks here are (rows, variables)."""

    layers: list[int]
    scopes: np.ndarray  # (variables, forks)
    witnesses: np.ndarray  # (variables, forks)

    def blocked(self, missing: Array, free: Array) -> Array:
        """(rows, forks): where cross terms would be needed."""
        return _meets(missing, self.scopes) & ~_meets(free, self.witnesses)

    def blocked_when_left_out(self, free: Array) -> Array:
        """(rows, variables): where integrating out that variable too would need cross terms."""
        return _meets(~_meets(free, self.witnesses), (self.scopes & ~self.witnesses).T)

    def require_answerable(self, missing: Array, free: Array, first_row: int = 0) -> None:
        """Raise a ValueError for the first row that needs cross terms."""
        for row, number in np.argwhere(self.blocked(missing, free))[:1]:
            variables = np.flatnonzero(self.witnesses[:, number])
            listed = ", ".join(map(str, variables[:_LISTED_WITNESSES]))
            listed += ", …" if len(variables) > _LISTED_WITNESSES else ""
            raise ValueError(
                f"The cross terms of sum layer {self.layers[number]} do not vanish in row "
                f"{first_row + row}: part of its scope is integrated, but none of its witnesses "
                f"(variables {listed}) is integrated out in full. Leave a witness unobserved and "
                'unbounded, or use a circuit with more witnesses: witnesses="all", a tree, or a '
                "mixture of trees."
            )

    def require_answerable_when_left_out(self, missing: Array) -> None:
        """Raise a ValueError if an observed value of a row with holes cannot be integrated out."""
        is_blocked = self.blocked_when_left_out(missing) & ~missing & missing.any(1, keepdims=True)
        for row, variable in np.argwhere(is_blocked)[:1]:
            without = missing[row, None] | (np.arange(missing.shape[1]) == variable)
            self.require_answerable(without, without, row)

    def is_last_witness(self, missing: Array, free: Array, variable: int) -> bool:
        """Whether fixing a missing `variable` leaves a fork above it no witness to integrate out.

        Raises:
            ValueError: if that fork would then need its cross terms.
        """
        in_rows = missing[:, variable, None]
        others = np.arange(missing.shape[1]) != variable
        self.require_answerable(missing & in_rows & others, free & others)
        return bool(
            (in_rows & self.scopes[variable] & ~_meets(free & others, self.witnesses)).any()
        )


def to_given(components: Components, request: Request) -> tuple[Given, Array]:
    """The evidence as a back end takes it, and which rows are valid, (rows,)."""
    missing, free = missing_and_free(components.circuits[0], request)
    fields = request._asdict() | {"values": jnp.where(missing, jnp.nan, request.x)}
    if request.lower is not None:
        fields["lower"], fields["upper"] = jnp.broadcast_arrays(request.lower, request.upper)
    evidence = {}
    for name in Evidence._fields:
        if fields.get(name) is not None:
            dtype = np.int32 if name.endswith(("_at", "_exponents")) else components.real_dtype
            evidence[name] = jnp.moveaxis(fields[name].astype(dtype), 0, -1)
    given = Given(Evidence(**evidence), free.T, components.has_drifted)
    return given, valid_rows(components.circuits, request)


@partial(jax.jit, static_argnums=0)
def valid_rows(circuits: tuple[Circuit, ...], request: Request) -> Array:
    """(rows,): where a direct call would not raise."""
    is_valid = ~bad_values(circuits[0], request.x, request.observed).any(1)
    if request.lower is not None:
        is_valid &= (request.lower <= request.upper).all(1)
    if request.operators is not None:
        is_valid &= ~bad_measurements(circuits[0], request).any(1)
    for circuit in filter(witnesses, circuits):
        is_valid &= ~forks(circuit).blocked(*missing_and_free(circuit, request)).any(1)
    return is_valid


def missing_and_free(circuit: Circuit, request: Request) -> tuple[Array, Array]:
    """Which variables are missing, and which of those are integrated out in full."""
    free = missing = request.missing
    if request.lower is not None:
        # A copy, since JAX remembers how it rounded an array, even once 64-bit mode has changed.
        low, high = np.array(domains(circuit)[:2])
        free = free & (request.lower <= low) & (request.upper >= high)
    for places in (request.allowed_at, request.operators_at):
        free = free if places is None else free & (places == 0)
    return namespace(free).broadcast_to(missing, free.shape), free


def bad_values(circuit: Circuit, x: Array, observed: Array) -> Array:
    """Where an observed value is NaN, or is no category of its variable."""
    xp = namespace(x, observed)
    states = domains(circuit).states
    is_no_state = (x < 0) | (x >= states)
    if not jnp.issubdtype(x.dtype, jnp.floating):  # NumPy does not count bfloat16
        return is_no_state & (states > 0) & (True if observed is None else observed)
    is_bad = xp.isnan(x) | ((is_no_state | (x != xp.floor(x))) & (states > 0))
    return is_bad & (~xp.isnan(x) if observed is None else observed)


def bad_measurements(circuit: Circuit, request: Request) -> Array:
    """Where a variable has a likelihood matrix, and also a value or bounds."""
    _, free = missing_and_free(circuit, request._replace(operators_at=None))
    return ~free & (request.operators_at > 0)


def log_weights(mantissas: Array, exponents: Array) -> Array:
    """The logarithms of entries of `Request.allowed`."""
    return log_mass(mantissas) + exponents.astype(mantissas.dtype) * float(np.log(2))


@lru_cache(maxsize=64)
def domains(circuit: Circuit) -> Domains:
    """The ends of each variable's domain, and its number of states."""
    states = np.array([b.states if isinstance(b, Discrete) else 0 for b in circuit.bases], np.int32)
    low = np.array([b.low if isinstance(b, Continuous) else 0 for b in circuit.bases], float)
    high = np.array([b.high if isinstance(b, Continuous) else 0 for b in circuit.bases], float)
    return Domains(low, np.where(states > 0, states - 1, high), states)


@lru_cache(maxsize=64)
def forks(circuit: Circuit) -> Forks:
    """Those of a circuit. A tree has none."""
    by_layer = witnesses(circuit)
    scopes, can_witness = np.zeros((2, circuit.num_variables, len(by_layer)), bool)
    for number, (layer, variables) in enumerate(by_layer.items()):
        scopes[list(circuit.scope(layer)), number] = True
        can_witness[list(variables), number] = True
    return Forks(list(by_layer), scopes, can_witness)


def _meets(mask: Array, sets: np.ndarray) -> Array:
    """For each row and set, whether the mask holds a member."""
    xp = namespace(mask)
    product = np.matmul if xp is np else _planar.matmul
    return product(mask.astype(np.float32), xp.asarray(sets, np.float32)) > 0
