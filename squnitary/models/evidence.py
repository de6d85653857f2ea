"""A query's evidence, checked and put into one `Request`: values, masks, bounds and soft evidence.

Whatever is concrete and wrong raises a ValueError that names its place. Under a trace the same
tests mark the row, whose answer is then NaN.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from squnitary import _planar
from squnitary._compiler.blocks import count_rows
from squnitary._compiler.lower.nodes import is_one_hot
from squnitary._compiler.numbers import Array, constant, exponent_of, namespace, times_power_of_two
from squnitary._compiler.queries import request as requests
from squnitary._compiler.queries.request import Request, domains, missing_and_free
from squnitary._compiler.rows import by_rows, is_concrete, is_on_host, runs
from squnitary._jax import factorised
from squnitary.bases import Discrete
from squnitary.circuit.ir import Circuit
from squnitary.circuit.properties import witnesses
from squnitary.models.arguments import ArrayLike, as_mask, as_numpy, as_rows, common_rows

Sets = Mapping[int, Iterable[int]]
Likelihoods = Mapping[int, ArrayLike]

_ROUNDING = 1e-5  # of a matrix's size, by which it may miss being Hermitian and positive
_NEGLIGIBLE = 1e-6  # change in the logarithm of an interval's width
_LEAST_WIDTH = 2.0**-80  # below it, a quadrature's weights would underflow
_NO_EXPONENT = -(2**20)


def checked_request(
    circuits: Iterable[Circuit],
    x: ArrayLike,
    observed: ArrayLike,
    lower: ArrayLike = None,
    upper: ArrayLike = None,
    sets: Sets | None = None,
    likelihoods: Likelihoods | None = None,
) -> Request:
    """The arguments of `log_marginal` as a request. `observed=True` observes every variable.

    Raises:
        ValueError: for a wrong shape or type, and for whatever is concrete and wrong.
    """
    circuits = tuple(circuits)
    count = circuits[0].num_variables
    if observed is True:
        observed = np.ones(count, bool)
    if lower is not None or upper is not None:
        lower = as_rows("lower", -np.inf if lower is None else lower, count, allow_scalar=True)
        upper = as_rows("upper", np.inf if upper is None else upper, count, allow_scalar=True)
    x = as_rows("x", x, count)
    observed = None if observed is None else as_mask("observed", observed, count)
    soft = _checked_soft_evidence(circuits[0], sets, likelihoods)
    length = common_rows(x, observed, lower, upper, *soft.values())
    if length != x.shape[0]:
        xp = jnp if jax.export.is_symbolic_dim(length) else namespace(x)
        x = xp.broadcast_to(x, (length, count))
    request = _with_tables(Request(x, observed, lower, upper), soft)
    if is_concrete(request) and not all(map(is_on_host, request)):
        # The device checks its own rows. They come to the host only to name a bad one.
        is_valid = by_rows(lambda _, piece: requests.valid_rows(circuits, piece), None, request)
        if is_concrete(is_valid) and is_valid.all():
            return request
    readable = jax.tree.map(lambda a: np.asarray(a) if is_concrete(a) else a, request)
    for first_row, part in runs(readable) if is_concrete(request) else [(0, readable)]:
        _require_valid(circuits, part, first_row)
    return request


def is_complete(request: Request) -> bool:
    """Whether every value is known to be observed."""
    if request.observed is None and not jnp.issubdtype(request.x.dtype, jnp.floating):
        return True
    if not is_concrete(request.x if request.observed is None else request.observed):
        return False
    with jax.ensure_compile_time_eval():
        if request.observed is not None:
            return bool(request.observed.all())
        if isinstance(request.x, np.ndarray):  # its maximum needs no array as large as x
            return not np.isnan(request.x.max(initial=0))
        return not jnp.isnan(request.x).any()


def with_exact_widths(circuit: Circuit, dtype: np.dtype, request: Request) -> Request:
    """Allow for intervals so thin that rounding their ends to `dtype` would change their width.

    Such an interval is rounded here, and the ratio of its two widths joins the row's factor. The
    density is all but constant over the distance that an end moves.
    """
    low, high, states = map(np.array, domains(circuit))  # copies, as in `missing_and_free`
    real = np.finfo(dtype).dtype
    xp = namespace(request.lower, request.upper)
    if request.lower is None or states.all():
        return request
    wide = (
        np.result_type(request.lower.dtype, request.upper.dtype) if xp is jnp else np.dtype(float)
    )
    if xp is jnp and (wide.kind != "f" or wide.itemsize <= real.itemsize):  # nothing is rounded
        return request
    lower = xp.maximum(request.lower.astype(wide), low)
    upper = xp.minimum(request.upper.astype(wide), high)
    is_interval = xp.isfinite(lower) & xp.isfinite(upper) & (lower < upper) & (states == 0)
    lower = xp.where(is_interval, lower, 0)
    upper = xp.where(is_interval, upper, 1)
    with np.errstate(all="ignore"):  # of ends beyond the floats, which stay as they are
        start = lower.astype(real)
        least = xp.maximum(abs(start) * np.finfo(real).eps, real.type(_LEAST_WIDTH))
        stop = xp.minimum(xp.maximum(upper.astype(real), start + least), high.astype(real))
        start = xp.minimum(start, stop - least)
        logs = xp.log((upper - lower) / (stop.astype(wide) - start))
    is_thin = is_interval & xp.isfinite(logs) & (abs(logs) > _NEGLIGIBLE)
    if xp is np and not is_thin.any():
        return request
    is_counted = request.missing & is_thin
    log_factor = namespace(is_counted).where(is_counted, logs, 0).sum(1)
    return request._replace(
        lower=xp.where(is_thin, start.astype(wide), request.lower),
        upper=xp.where(is_thin, stop.astype(wide), request.upper),
        log_factor=log_factor + (0 if request.log_factor is None else request.log_factor),
    )


def _require_valid(circuits: tuple[Circuit, ...], part: Request, first_row: int) -> None:
    if part.lower is not None and is_concrete((part.lower, part.upper)):
        lower, upper = np.broadcast_arrays(part.lower, part.upper)
        for row, column in np.argwhere(~(lower <= upper))[:1]:
            raise ValueError(
                f"Column {column} has the bounds {lower[row, column]} and {upper[row, column]} in "
                f"row {first_row + row}. They must be numbers with lower ≤ upper."
            )
    if is_concrete((part.x, part.observed)):
        is_bad = requests.bad_values(circuits[0], part.x, part.observed)
        if is_bad.any():
            row, column = np.argwhere(is_bad)[0]
            fault = (
                f"but its values are the integers 0 to {domains(circuits[0]).states[column] - 1}"
            )
            if np.isnan(part.x[row, column]):
                fault = "where it should be observed. For missing values use log_marginal"
            raise ValueError(
                f"Column {column} holds {part.x[row, column]} in row {first_row + row}, {fault}."
            )
    if not is_concrete(part.pattern):
        return
    if part.operators is not None:
        for row, variable in np.argwhere(requests.bad_measurements(circuits[0], part.pattern))[:1]:
            raise ValueError(
                f"Variable {variable} has a likelihood matrix, which measures it in another basis. "
                f"So it can have no value and no bounds, but row {first_row + row} gives it some."
            )
    for circuit in filter(witnesses, circuits):
        masks = missing_and_free(circuit, part.pattern)
        requests.forks(circuit).require_answerable(*masks, first_row)


def _checked_soft_evidence(
    circuit: Circuit, sets: Sets | None, likelihoods: Likelihoods | None
) -> dict[int, Array]:
    """For each variable a vector (rows or 1, states), or a matrix (rows or 1, size, size)."""
    for name, given in (("sets", sets), ("likelihoods", likelihoods)):
        if given is not None and not isinstance(given, Mapping):
            raise ValueError(f"{name} must be a dictionary from variables, not {given!r}.")
    arrays = {}
    for variable, value in (likelihoods or {}).items():
        array = _checked_likelihood(circuit, variable, value)
        arrays[int(variable)] = array
    for variable, categories in (sets or {}).items():
        members = _members(circuit, variable, categories)
        if members.all():  # then it restricts nothing, and the variable may be a witness
            continue
        before = arrays.get(int(variable), np.ones(members.shape))
        if before.ndim == 3:
            raise ValueError(f"Variable {variable} has a likelihood matrix, so it takes no set.")
        arrays[int(variable)] = namespace(before).where(members, before, 0)
    return arrays


def _checked_likelihood(circuit: Circuit, variable: int, value: ArrayLike) -> Array:
    if isinstance(variable, bool) or variable not in range(circuit.num_variables):
        raise ValueError(
            f"likelihoods names variable {variable!r}, but the model has the variables 0 to "
            f"{circuit.num_variables - 1}."
        )
    basis = circuit.bases[int(variable)]
    subject = f"The likelihood of variable {variable}"
    array = as_numpy(subject, value) if is_concrete(value) else jnp.asarray(value)
    states = domains(circuit).states[int(variable)]
    is_vector = states and array.ndim in (1, 2) and array.shape[-1] == states
    if not is_vector and array.shape[1:] != (basis.size, basis.size):
        vectors = f"({states},), (rows, {states}) or " if states else ""
        raise ValueError(
            f"{subject} has shape {array.shape}. For {basis!r} it must be {vectors}"
            f"(rows, {basis.size}, {basis.size}), where rows may be 1."
        )
    if array.dtype.kind not in ("biufV" if is_vector else "biufcV"):
        hint = " Give a matrix a leading axis, of rows or of 1." if array.ndim == 2 else ""
        raise ValueError(f"{subject} must hold real numbers, not {array.dtype}.{hint}")
    array = array[None] if array.ndim == 1 else array
    array = array.astype(complex if array.dtype.kind == "c" else float)
    for row in np.flatnonzero(~_is_positive(array))[:1] if is_concrete(array) else ():
        if not np.isfinite(array[row]).all():
            raise ValueError(f"{subject} holds NaN or infinity in row {row}.")
        if is_vector:
            raise ValueError(f"{subject} is negative in row {row}.")
        raise ValueError(
            f"{subject} is not a positive Hermitian matrix in row {row}. model.expectation takes "
            "other operators."
        )
    if not is_vector and is_one_hot(basis) and is_concrete(array):
        # A matrix has one scale. A diagonal one whose range is too wide for that is a vector.
        diagonal = np.real(array.diagonal(0, 1, 2))
        is_tiny = (diagonal > 0) & (diagonal < _ROUNDING * diagonal.max(1, keepdims=True))
        if is_tiny.any() and np.count_nonzero(array) == np.count_nonzero(diagonal):
            return diagonal
    return array


def _members(circuit: Circuit, variable: int, categories: Iterable[int]) -> np.ndarray:
    """(1, states): which belong to the set."""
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
    return np.isin(np.arange(basis.states), categories)[None]


def _is_positive(array: Array) -> Array:
    """(rows,): whether a vector is finite and not negative, or a matrix Hermitian and positive."""
    xp = namespace(array)
    if array.ndim == 2:
        return (xp.isfinite(array) & (array >= 0)).all(1)
    is_finite = xp.isfinite(array).all((1, 2))
    array = xp.where(is_finite[:, None, None], array, 0)
    eigenvalues = np.linalg.eigvalsh if xp is np else partial(factorised, jnp.linalg.eigvalsh)
    values = eigenvalues(constant(array))
    slack = _ROUNDING * abs(values).max(1)
    is_hermitian = abs(array - array.conj().mT).max((1, 2)) <= slack
    return is_finite & is_hermitian & (values[:, 0] >= -slack)


def _with_tables(request: Request, arrays: dict[int, Array]) -> Request:
    """The request with soft evidence. Only the variables that have any take room in its tables.

    Each likelihood is divided by a power of two near its largest entry, which joins the row's
    `log_factor`. A vector's entries also get exponents of their own: the model may rule out the
    states that it favours, and then one that is smaller by any factor decides the answer.
    """
    variables = request.x.shape[1]
    vectors = {variable: array for variable, array in arrays.items() if array.ndim == 2}
    matrices = {variable: array for variable, array in arrays.items() if array.ndim == 3}
    factors = []
    if vectors:
        table, places = _table(variables, vectors, np.ones)
        mantissas, exponents, largest = _split_weights(table)
        request = request._replace(
            allowed=mantissas, allowed_exponents=exponents, allowed_at=places
        )
        factors.append(_log_factor(table, largest))
    if matrices:
        table, places = _table(variables, matrices, lambda shape: np.eye(shape[0]))
        largest = exponent_of(table.real.diagonal(0, 2, 3).max(2)) - 1
        operators = _planar.split(times_power_of_two(table, -largest[..., None, None]))
        request = request._replace(operators=operators, operators_at=places)
        factors.append(_log_factor(table, largest))
    return request._replace(log_factor=sum(factors)) if factors else request


def _table(
    variables: int, arrays: dict[int, Array], neutral: Callable[[tuple[int, ...]], np.ndarray]
) -> tuple[Array, np.ndarray]:
    """(rows or 1, entries, …), and each variable's entry, (1, variables). Entry 0 says nothing."""
    xp = namespace(*arrays.values())
    rows = count_rows(arrays, 0)
    shape = max(array.shape[1:] for array in arrays.values())
    entries = [neutral(shape)]
    for array in arrays.values():
        extra = [(0, size - length) for size, length in zip(shape, array.shape[1:], strict=True)]
        entries.append(xp.pad(array, [(0, 0), *extra]))
    if rows == 1:  # similar counts then share a compilation
        entries += entries[:1] * ((1 << len(arrays).bit_length()) - len(entries))
    places = np.zeros((1, variables), np.int32)
    places[0, list(arrays)] = 1 + np.arange(len(arrays))
    return xp.stack([xp.broadcast_to(entry, (rows, *shape)) for entry in entries], 1), places


def _split_weights(table: Array) -> tuple[Array, Array, Array]:
    """Mantissas m, exponents e ≤ 1, and f for each vector, with table = m · 2^(e + f)."""
    xp = namespace(table)
    shifts = 0
    if xp is jnp:  # XLA reads a subnormal number as zero, but its bits are its value as an integer
        info = jnp.finfo(table.dtype)
        bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(table), f"int{info.bits}")
        is_subnormal = (bits > 0) & (bits < 1 << info.nmant)
        table = jnp.where(is_subnormal, bits.astype(table.dtype), table)
        shifts = jnp.where(is_subnormal, info.minexp - info.nmant, 0)
    exponents = exponent_of(table) + shifts
    largest = xp.where(table > 0, exponents, _NO_EXPONENT).max(2, keepdims=True) - 1
    largest = xp.where((table > 0).any(2, keepdims=True), largest, 0)
    exponents = xp.where(table > 0, exponents, largest)  # the scale of the derivative by a zero
    mantissas = times_power_of_two(table, shifts - exponents)
    return mantissas, (exponents - largest).astype(np.int32), largest[..., 0]


def _log_factor(table: Array, exponents: Array) -> Array:
    """(rows,): that of the exponents (rows, entries), or NaN where a traced likelihood is bad."""
    logs = exponents.sum(1) * float(np.log(2))
    if is_concrete(table):
        return logs
    is_positive = _is_positive(jax.lax.collapse(table, 0, 2)).reshape(exponents.shape)
    return jnp.where(is_positive.all(1), logs, jnp.nan)
