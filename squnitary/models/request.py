"""A query's arguments: checked on the host where they are concrete, and inside the trace always."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.queries.cross_terms import answerable, is_concrete, require_answerable
from squnitary.bases import Continuous, Discrete
from squnitary.circuit.ir import Circuit
from squnitary.circuit.properties import witnesses

CHUNK_VALUES = 1 << 22  # a larger concrete batch is checked and sent to the device piece by piece

Sets = Mapping[int, Iterable[int]]


class Request(NamedTuple):
    """Arrays of shape (rows, variables), with one row where all rows agree."""

    x: Any
    observed: Any  # None: wherever x is not NaN
    lower: Any = None
    upper: Any = None
    allowed: Any = None  # (variables, states)


def request(
    circuit: Circuit,
    x: Any,
    observed: Any,
    lower: Any = None,
    upper: Any = None,
    sets: Sets | None = None,
) -> Request:
    """Bring the arguments to their shapes. `observed=True` observes every variable."""
    count = circuit.num_variables
    if observed is True:
        observed = np.ones(count, bool)
    if lower is not None or upper is not None:
        lower = _table("lower", -np.inf if lower is None else lower, count, scalar=True)
        upper = _table("upper", np.inf if upper is None else upper, count, scalar=True)
    x = _table("x", x, count)
    observed = None if observed is None else mask("observed", observed, count)
    if (rows := common_rows(x, observed, lower, upper)) != len(x):
        x = _namespace(x).broadcast_to(x, (rows, count))
    return Request(x, observed, lower, upper, _allowed(circuit, sets) if sets else None)


def mask(name: str, value: Any, count: int) -> Any:
    value = _table(name, value, count)
    if value.dtype != bool:
        raise ValueError(f"{name} must be a boolean mask over the variables, not {value.dtype}.")
    return value


def common_rows(*arrays: Any) -> int:
    lengths = {len(array) for array in arrays if array is not None} - {1}
    if len(lengths) > 1:
        raise ValueError(f"The arguments have different numbers of rows: {sorted(lengths)}.")
    return lengths.pop() if lengths else 1


def rank(value: Any) -> int:
    """`np.ndim`, also for lists that hold tracers."""
    return 1 + rank(value[0]) if isinstance(value, list | tuple) and value else np.ndim(value)


def is_floating(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)  # NumPy does not count bfloat16


def chunks(whole: Request) -> Iterator[tuple[int, Request]]:
    """The request in runs of rows, each with the number of its first."""
    rows, count = whole.x.shape
    size = max(256, CHUNK_VALUES // count // 256 * 256)
    if rows <= size or not is_concrete(whole):
        yield 0, whole
        return
    for start in range(0, rows, size):
        yield start, rows_of(whole, start, size)


def rows_of(whole: Request, start: int, size: int) -> Request:
    with jax.ensure_compile_time_eval():  # a slice stays concrete under someone's trace
        cut = [a if a is None or len(a) == 1 else a[start : start + size] for a in whole[:4]]
    return Request(*cut, whole.allowed)  # pyright: ignore[reportCallIssue]


def validate(circuits: Sequence[Circuit], part: Request, first_row: int = 0) -> None:
    """Raise for whatever is concrete and wrong."""
    if is_concrete((part.lower, part.upper)) and part.lower is not None:
        lower, upper = np.broadcast_arrays(part.lower, part.upper)
        for row, column in np.argwhere(~(lower <= upper))[:1]:
            raise ValueError(
                f"Column {column} has the bounds {lower[row, column]} and {upper[row, column]} in "
                f"row {first_row + row}. They must be numbers with lower ≤ upper."
            )
    if is_concrete((part.x, part.observed)):
        x, observed = jax.tree.map(np.asarray, (part.x, part.observed))
        bad = _bad_values(circuits[0], x, observed)
        if bad.any():
            row, column = np.argwhere(bad)[0]
            raise ValueError(_explain(circuits[0], x[row, column], first_row + row, column))
    pattern = part if part.observed is None else part._replace(x=np.zeros((1, 1)))
    for circuit in circuits:
        if witnesses(circuit) and is_concrete(pattern):
            missing, free = _masks(circuit, jax.tree.map(np.asarray, pattern))
            require_answerable(circuit, missing.T, free.T, first_row)


def to_evidence(
    circuits: Sequence[Circuit], part: Request, dtype: jnp.dtype
) -> tuple[Evidence, Array, Array]:
    """The evidence, which variables are free (variables, rows), and which rows are valid."""
    x = part.x.astype(dtype)
    missing, free = (
        jnp.broadcast_to(m, x.shape).T for m in _masks(circuits[0], part._replace(x=x))
    )
    bad = _bad_values(circuits[0], x, part.observed).any(1)
    bounds = None, None
    if part.lower is not None:
        bad |= ~(part.lower <= part.upper).all(1)
        bounds = part.lower.astype(dtype).T, part.upper.astype(dtype).T
    allowed = None if part.allowed is None else part.allowed.astype(dtype)
    evidence = Evidence(jnp.where(missing, jnp.nan, x.T), *bounds, allowed)
    return evidence, free, ~bad & answerable(circuits, evidence, free)


def _namespace(*arrays: Any) -> Any:
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def _table(name: str, value: Any, count: int, scalar: bool = False) -> Any:
    if np.ma.is_masked(value):
        raise ValueError(f"{name} is a masked array. Fill it first: NaN marks a missing value.")
    if not isinstance(value, jax.Array):
        value = np.asarray(value) if is_concrete(value) else jnp.asarray(value)
    elif value.ndim < 2 and is_concrete(value):
        value = np.asarray(value)  # reshaping it under someone's trace would make it a tracer
    if value.dtype.kind in "cOSUmM":
        raise ValueError(f"{name} must hold real numbers, not {value.dtype}.")
    if scalar and value.ndim == 0:
        value = _namespace(value).broadcast_to(value, (count,))
    if value.ndim not in (1, 2) or value.shape[-1] != count:
        raise ValueError(
            f"{name} has shape {value.shape}, but the model has {count} variables: expected "
            f"(rows, {count}) or ({count},), with one column per variable."
        )
    return value if value.ndim == 2 else value[None]


def _allowed(circuit: Circuit, sets: Sets) -> np.ndarray:
    allowed = np.ones((circuit.num_variables, max(1, int(_domains(circuit)[2].max()))), bool)
    for variable, categories in sets.items():
        basis = circuit.bases[int(variable)] if variable in range(circuit.num_variables) else None
        if not isinstance(basis, Discrete):
            raise ValueError(f"sets names variable {variable!r}, which is not a discrete variable.")
        if not isinstance(categories, Iterable):
            raise ValueError(f"The set for column {variable} must list categories: [{categories}].")
        categories = list(categories)
        for category in categories:
            if isinstance(category, bool | np.bool) or category not in range(basis.states):
                raise ValueError(
                    f"The set for column {variable} holds {category}, but its values are the "
                    f"integers 0 to {basis.states - 1}."
                )
        allowed[int(variable), : basis.states] = np.isin(np.arange(basis.states), categories)
    return allowed


@lru_cache(maxsize=64)
def _domains(circuit: Circuit) -> np.ndarray:
    """(3, variables): the least value, the greatest, and the number of states or 0."""
    rows = [
        (basis.low, basis.high, 0)
        if isinstance(basis, Continuous)
        else (0, basis.states - 1, basis.states)  # type: ignore
        for basis in circuit.bases
    ]
    return np.array(rows, float).T


def _bad_values(circuit: Circuit, x: Any, observed: Any) -> Any:
    xp, states = _namespace(x, observed), _domains(circuit)[2].astype(np.int32)
    wrong = (x < 0) | (x >= states)
    if not is_floating(x):
        return wrong & (states > 0) & (True if observed is None else observed)
    wrong = xp.isnan(x) | ((wrong | (x != xp.floor(x))) & (states > 0))
    return wrong & (~xp.isnan(x) if observed is None else observed)


def _explain(circuit: Circuit, value: Any, row: int, column: int) -> str:
    place = f"Column {column} holds {value} in row {row}"
    if np.isnan(value):
        return f"{place}, where it should be observed. For missing values use log_marginal."
    return f"{place}, but its values are the integers 0 to {int(_domains(circuit)[1, column])}."


def _masks(circuit: Circuit, part: Request) -> tuple[Any, Any]:
    """Which variables are missing, and which of those are integrated out in full."""
    xp = _namespace(*part)
    missing = free = xp.isnan(part.x) if part.observed is None else ~part.observed
    if part.lower is not None:
        low, high, _ = _domains(circuit)
        free = free & (part.lower <= low) & (part.upper >= high)
    if part.allowed is not None:
        free = free & part.allowed.all(1)
    return xp.broadcast_to(missing, free.shape), free
