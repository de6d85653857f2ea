"""Answering again, with an exponent for each unit, the rows that a watched sweep left in doubt."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from squnitary._compiler.emit import doubt, sweep
from squnitary._compiler.emit.arithmetic import Given
from squnitary._compiler.emit.scaled import Scaled
from squnitary._compiler.emit.unit_scaled import UnitScaled
from squnitary._compiler.emit.varying import varying_like
from squnitary._compiler.lower.schedule import Sweep, schedule
from squnitary._compiler.queries.blocks import rows_of
from squnitary._compiler.queries.program import Program


def log_masses(program: Program, arithmetic: Any, root: Scaled, given: Given) -> Array:
    """`arithmetic.log_mass(root)`, right in every row."""
    logs = arithmetic.log_mass(root)
    if not program.watched:
        return logs
    has_matrices = arithmetic.scaling.degree == 2
    redo = partial(log_mass_by_units, program, has_matrices)
    return redo_rows(logs, doubt.is_doubted(root, logs), redo, Given(given.evidence))


def sweep_by_units(program: Program, has_matrices: bool) -> Sweep:
    return schedule(program.folded, UnitScaled(has_matrices), 1, program.target)


def root_by_units(program: Program, has_matrices: bool, row: Given) -> Scaled:
    return sweep.root(sweep_by_units(program, has_matrices), program.fold_weights(), row)


def log_mass_by_units(program: Program, has_matrices: bool, row: Given) -> Array:
    """(1,), not normalised."""
    return UnitScaled(has_matrices).log_mass(root_by_units(program, has_matrices, row))


def redo_rows(answer: Any, doubted: Array, redo: Callable[[Any], Any], arguments: Any) -> Any:
    """`answer`, with `redo(one row of arguments)` in the rows that are `doubted`.

    The arguments have their rows on the last axis, or one for all, and answers on the first.
    """

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def one_row(own: tuple[Array, Any, Array]) -> Any:
        number, old, is_doubted = own

        def replaced() -> Any:
            new = redo(rows_of(arguments, number[None]))
            return jax.tree.map(lambda new, old: jnp.where(is_doubted, new[0], old), new, old)

        return _if_anywhere(is_doubted, replaced, old)

    def every_row() -> Any:
        numbers = varying_like(jnp.arange(len(doubted)), doubted)
        return jax.lax.map(one_row, (numbers, answer, doubted))

    return _if_anywhere(doubted, every_row, answer)


def redo_without_gradient(
    answer: Any, doubted: Array, redo: Callable[[Program, Any], Any], program: Program, given: Any
) -> Any:
    """As `redo_rows` for `redo(program, row)`. If a row is in doubt, the gradient is NaN.

    A `redo` that takes a backward pass itself would need many times the compilation for its own.
    """
    program, given, constant = jax.lax.stop_gradient((program, given, answer))
    redone = redo_rows(constant, doubted, partial(redo, program), given)

    def with_slope(new: Array, old: Array) -> Array:
        slope = jnp.where(doubted, jnp.nan, 1).astype(old.dtype)
        return _value_with_slope(new, old, slope.reshape(-1, *[1] * (old.ndim - 1)))

    return jax.tree.map(with_slope, redone, answer)


@jax.custom_jvp
def _value_with_slope(value: Array, varying: Array, slope: Array) -> Array:
    return value


@_value_with_slope.defjvp
def _slope(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return _value_with_slope(*primals), primals[2] * tangents[1]


def _if_anywhere(condition: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`compute()` if any entry of `condition` holds, in any instance of a `vmap`."""
    return jax.lax.cond(_anywhere(condition), compute, lambda: otherwise)


# A branch whose condition is batched would become a select, and compute both sides.
@custom_vmap
def _anywhere(condition: Array) -> Array:
    return condition.any()


@_anywhere.def_vmap
def _anywhere_in_batch(size: int, is_batched: Any, condition: Array) -> tuple[Array, bool]:
    return _anywhere(condition), False
