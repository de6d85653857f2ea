"""The foreign calls of a circuit's operations. kernels/call.cc reads their arrays in this order.

Every array here starts with an axis of instances, which has length 1 if all of them share it.
Bases stay in Python: the kernels get tables of their functions.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from squnitary._compiler.blocks import by_blocks, count_rows, rows_of, sum_by_blocks
from squnitary._compiler.evidence import Evidence, Given, features, with_roots
from squnitary._compiler.native.plan import plan_of
from squnitary._compiler.numbers import times_power_of_two
from squnitary._compiler.program import Program
from squnitary._compiler.quadrature import grid, scaled_quadrature
from squnitary.bases import Basis, Continuous
from squnitary.bases.base import PANEL_NODES, PANEL_WEIGHTS

TICKET = ShapeDtypeStruct((2,), np.int32)

_TABLE_SIZE = 1 << 23  # numbers in the tables of one call; more rows take several calls
_ABSENT = np.zeros((), bool)

# The functions and their exponents; then those of a grid, with its weights, exponents and edges.
Table = tuple[Any, Any, Any, Any, Any, Any]


class Goal(IntEnum):
    ROOTS = 0
    GRADIENT = 1
    SLOPES = 2
    ENVIRONMENTS = 3
    CHANGE = 4
    CLIMB = 5
    DRAWS = 6


class Options(NamedTuple):
    goal: Goal
    instances: int
    components: int = 1
    to_observed: bool = False
    clip: float | None = None


def roots(options: Options, program: Program, given: Given) -> list[Array]:
    """The value, the exponent and log Z."""
    return _forward(options, program, given, [], [])


def saving_roots(options: Options, program: Program, given: Given) -> list[Array]:
    """As `roots`, and then the ticket for what its gradient can reuse: see kernels/saved.h."""
    tickets = ShapeDtypeStruct((options.instances, *TICKET.shape), TICKET.dtype)
    if count_rows(given) > _rows_of_a_call(program, given):
        return [*roots(options, program, given), jnp.zeros(tickets.shape, tickets.dtype)]
    return _call(options, program, given, [], [*_root_shapes(options, program, given), tickets])


def at_inputs(options: Options, program: Program, given: Given) -> list[Array]:
    """As `roots`, and then the slopes or the environments, with their exponents."""
    plan = plan_of(program.circuit)
    derivatives = plan.input_squares, program.real_dtype
    if options.goal == Goal.SLOPES:
        derivatives = plan.input_units, program.dtype
    return _forward(options, program, given, [], [derivatives, (plan.input_units, np.int32)])


def draws(
    options: Options, program: Program, given: Given, choices: Array, noise: Array
) -> list[Array]:
    """As `roots`, and then the values, (instances, variables, rows)."""
    given = given._replace(evidence=with_roots(given.evidence))
    values = program.circuit.num_variables, program.real_dtype
    return _forward(options, program, given, [choices, noise], [values])


def climb(
    options: Options, program: Program, given: Given, may_change: Array, logits: Array | None
) -> list[Array]:
    """As `draws`, for complete rows that climb to a local maximum. See kernels/climber.h."""
    arguments: list[Any] = [may_change, _ABSENT if logits is None else logits]
    values = program.circuit.num_variables, program.real_dtype
    return _forward(options, replace(program, unitary=True), given, arguments, [values])


def gradient(
    options: Options,
    program: Program,
    given: Given,
    exponent: Array,
    tickets: Any,
    to_value: Array,
    to_log_norm: Array,
    *,
    by_allowed: bool = False,
) -> list[Array]:
    """The cotangent of each stack, and then with `by_allowed` that of the soft evidence."""
    allowed: Any = given.evidence.allowed
    rows = count_rows(given)
    size = _rows_of_a_call(program, given)

    def shapes(rows: int) -> list[ShapeDtypeStruct]:
        like = [(stack.shape[1:], stack.dtype) for stack in program.stacks]
        like += [((*allowed.shape[1:3], rows), allowed.dtype)] if by_allowed else []
        return [ShapeDtypeStruct((options.instances, *shape), dtype) for shape, dtype in like]

    def add_block(totals: list[Array], tile: Array) -> list[Array]:
        part, to_part, part_exponent = rows_of((given, to_value, exponent), tile)
        to_part = jnp.where(tile[None] < rows, to_part, 0)
        arguments = [to_part, part_exponent, jnp.where(tile[0] == 0, to_log_norm, 0), _ABSENT]
        found = _call(options, program, part, arguments, shapes(size))
        by_rows = [totals[-1].at[..., tile].set(found.pop(), mode="drop")] if by_allowed else []
        return [*map(jnp.add, totals, found), *by_rows]

    if rows <= size:
        arguments = [to_value, exponent, to_log_norm, tickets]
        pulled = _call(options, program, given, arguments, shapes(rows))
    else:
        zeros = [jnp.zeros(shape.shape, shape.dtype) for shape in shapes(rows)]
        pulled = sum_by_blocks(add_block, size, rows, zeros)
    if by_allowed and allowed.shape[3] == 1:  # all rows share it
        pulled[-1] = pulled[-1].sum(3, keepdims=True)
    return pulled


def change(
    options: Options, program: Program, given: Given, exponent: Array, tangents: Sequence[Array]
) -> list[Array]:
    """Of complete rows: the tangents of the value beside `exponent`, and of log Z."""
    rows = Given(given.evidence)
    by_nodes = plan_of(program.circuit).nodes, program.dtype
    without_grams = replace(program, unitary=True)  # complete rows read none
    _, found, zero, parts = _forward(options, without_grams, rows, [], [by_nodes], tangents)
    to_value = times_power_of_two(parts.sum(1), found - exponent)

    def of_log_norm() -> Array:
        """Z is one number, so its gradient is as cheap. One row, which counts for nothing, asks."""
        first, first_exponent = rows_of((rows, exponent), jnp.zeros(1, jnp.int32))
        cotangents = jnp.zeros_like(to_value[:, :1]), jnp.ones_like(zero)
        free = replace(program, unitary=False)
        asked = options._replace(goal=Goal.GRADIENT)
        pulled = gradient(asked, free, first, first_exponent, _ABSENT, *cotangents)
        products = [(a * b).real.sum((1, 2, 3)) for a, b in zip(pulled, tangents, strict=True)]
        return sum(products, zero)

    if not program.unitary or given.has_drifted is None:
        return [to_value, zero if program.unitary else of_log_norm()]
    return [to_value, jax.lax.cond(given.has_drifted.any(), of_log_norm, lambda: zero)]


def _forward(
    options: Options,
    program: Program,
    given: Given,
    arguments: list[Array],
    by_row: list[tuple[int, Any]],
    shared: Sequence[Array] = (),
) -> list[Array]:
    """`by_row` has the length and the type of each result beside the root's.

    The further `arguments` have the rows last, and those that are `shared` have none.
    """
    rows_axis = 2 if options.goal in (Goal.CHANGE, Goal.CLIMB, Goal.DRAWS) else 1

    def call(part: Given, part_arguments: list[Array]) -> list[Array]:
        shapes = _root_shapes(options, program, part)
        for length, dtype in by_row:
            shape = [options.instances, length]
            shape.insert(rows_axis, count_rows(part))
            shapes.append(ShapeDtypeStruct(shape, dtype))
        if options.goal == Goal.ROOTS:
            return _call(options, program, part, [], [*shapes, ShapeDtypeStruct((), bool)])[:-1]
        return _call(options, program, part, [*part_arguments, *shared], shapes)

    size = _rows_of_a_call(program, given)
    if count_rows(given) <= size:
        return call(given, arguments)
    axes = [1, 1, 1] + [rows_axis] * len(by_row)

    def with_rows_first(part: tuple[Given, list[Array]]) -> list[Array]:
        results = call(*part)
        results[2] = jnp.broadcast_to(results[2][:, None], results[0].shape)
        return [jnp.moveaxis(result, axis, 0) for result, axis in zip(results, axes, strict=True)]

    joined = by_blocks(with_rows_first, size, (given, arguments), interleaved=False)
    results = [jnp.moveaxis(result, 0, axis) for result, axis in zip(joined, axes, strict=True)]
    results[2] = results[2][:, 0]
    return results


def _root_shapes(options: Options, program: Program, given: Given) -> list[ShapeDtypeStruct]:
    shape = options.instances, count_rows(given)
    return [
        ShapeDtypeStruct(shape, program.dtype if given.free is None else program.real_dtype),
        ShapeDtypeStruct(shape, np.int32),
        ShapeDtypeStruct(shape[:1], program.real_dtype),
    ]


def _call(
    options: Options,
    program: Program,
    given: Given,
    arguments: list[Any],
    results: list[ShapeDtypeStruct],
) -> list[Array]:
    plan = plan_of(program.circuit)
    evidence = given.evidence
    arrays = [evidence.values, given.free, evidence.lower, evidence.upper]
    arrays += [evidence.allowed, _integers(evidence.allowed_at)]
    if evidence.allowed_exponents is not None:  # the kernels know this one by its type
        arrays.append(_integers(evidence.allowed_exponents))
    arrays += [evidence.operators, _integers(evidence.operators_at), evidence.roots]
    has_grid = options.goal == Goal.DRAWS or evidence.restricts
    for basis, variables in plan.tables.items():
        table = _table(basis, np.array(variables), evidence, np.dtype(program.dtype), has_grid)
        arrays += table if has_grid else [*table[:2], None, None, None, None]
    arrays = [_ABSENT if array is None else array for array in [*arrays, given.has_drifted]]
    counts = [options.goal, options.instances, count_rows(given), options.components]
    answers = jax.ffi.ffi_call("squnitary_sweep", results)(
        *program.stacks,
        *arrays,
        *arguments,
        plan=plan.numbers,
        counts=np.array(counts, np.int64),
        unitary=program.unitary,
        to_observed=options.to_observed,
        clip=np.float64(options.clip or 0),
        panel_nodes=PANEL_NODES,
        panel_weights=PANEL_WEIGHTS,
    )
    return list(answers)


def _integers(places: Array | None) -> Array | None:
    return None if places is None else places.astype(np.int32)


def _table(
    basis: Basis, variables: np.ndarray, evidence: Evidence, dtype: np.dtype, has_grid: bool
) -> Table:
    if not isinstance(basis, Continuous):
        return _whole_domain(basis, dtype)
    values = evidence.values[:, variables]
    functions, exponents = features(basis, values)
    observed = functions.astype(dtype), exponents.astype(np.int32)
    if not has_grid or evidence.lower is None or evidence.upper is None:
        return *observed, *_whole_domain(basis, dtype)[2:]
    points = grid(
        basis, Evidence(values, evidence.lower[:, variables], evidence.upper[:, variables])
    )
    on_grid, weights, exponent = scaled_quadrature(basis, points)
    return *observed, on_grid.astype(dtype), weights, exponent.astype(np.int32), points.edges


@lru_cache(maxsize=256)
def _whole_domain(basis: Basis, dtype: np.dtype) -> Table:
    """The table at the basis's own quadrature, from NumPy, which compiles nothing."""
    real = np.finfo(dtype).dtype
    nodes, weights = basis.quadrature()
    functions, exponents = basis.scaled_functions(nodes)
    functions = np.asarray(functions, dtype)[None, None]
    exponents = np.asarray(exponents, np.int32)[None, None]
    largest = exponents.max(-1, keepdims=True)
    weights = np.ldexp(weights, 2 * (exponents - largest)).astype(real)
    edges = basis.edges().astype(real)[None, None, None] if isinstance(basis, Continuous) else None
    return functions, exponents, functions[None], weights[None], largest, edges


def _rows_of_a_call(program: Program, given: Given) -> int:
    """The most rows whose tables of continuous functions are held at once."""
    bounds = given.evidence.lower
    has_own_grids = bounds is not None and bounds.shape[-1] > 1
    size = 0
    for basis, variables in plan_of(program.circuit).tables.items():
        if isinstance(basis, Continuous):
            points = len(basis.quadrature()[0]) if has_own_grids else 1
            size += len(variables) * basis.size * points
    return max(_TABLE_SIZE // size, 1) if size else count_rows(given)
