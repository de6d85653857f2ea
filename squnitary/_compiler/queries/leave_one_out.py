"""Each value's probability given the rest of its row, from one sweep up and one down.

It is the row's probability over the marginal without that value. All those marginals come from
the derivatives at the input nodes: vectors in a complete row, and matrices in a row with holes.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary import _planar
from squnitary._compiler.emit import doubt, matrices, slopes, sweep
from squnitary._compiler.emit.arithmetic import Given
from squnitary._compiler.emit.environments import Environments
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.scaled import Scaled, Scaling, log_mass, log_sum
from squnitary._compiler.emit.steps import Tables, take
from squnitary._compiler.emit.vectors import Vectors
from squnitary._compiler.lower.plans import Plan, sweep_loops
from squnitary._compiler.queries import norm, rescue
from squnitary._compiler.queries.blocks import by_blocks
from squnitary._compiler.queries.cross_terms import blocked_when_left_out
from squnitary._compiler.queries.program import Components, Program
from squnitary._compiler.queries.request import Request, to_given
from squnitary.circuit.properties import witnesses

# The log mass of each row (rows,), and that with each variable integrated out (rows, variables).
Masses = tuple[Array, Array]


@partial(jax.jit, static_argnames="may_have_holes")
def leave_one_out(components: Components, request: Request, may_have_holes: bool) -> Array:
    """(rows, variables): log p(xᵢ | the other observed values), and NaN at holes."""
    given, is_valid = to_given(components, request)
    missing = jnp.isnan(given.evidence.values)
    whole, without = components.log_mix(lambda program: _complete_rows(program, given))
    logs = whole[:, None] - without

    def with_holes() -> Array:
        whole, without = components.log_mix(lambda program: _incomplete_rows(program, given))
        by_matrices = whole[:, None] - without
        for circuit in filter(witnesses, components.circuits):
            by_matrices = jnp.where(blocked_when_left_out(circuit, missing).T, jnp.nan, by_matrices)
        return jnp.where(missing.any(0)[:, None], by_matrices, logs)

    if may_have_holes:
        logs = jax.lax.cond(missing.any(), with_holes, lambda: logs)
    return jnp.where(is_valid[:, None] & ~missing.T, logs, jnp.nan)


@partial(jax.jit, static_argnames="may_have_holes")
def log_masses(components: Components, request: Request, may_have_holes: bool) -> Array:
    """(rows, 1 + variables): the log probability of the row, and then that without each value.

    Unlike their ratios, these add up over the components of a mixture. All circuits are trees.
    """
    given, _ = to_given(components, request)
    masses = _incomplete_rows if may_have_holes else _complete_rows
    return jnp.column_stack(components.log_mix(lambda program: masses(program, given)))


def plan(program: Program, batch: int) -> Plan:
    """For complete rows."""
    vectors = program.schedule(Vectors(), batch)
    loops = sweep_loops("vectors", vectors, batch) + sweep_loops("backward", vectors, batch)[::-1]
    return program.plan("leave_one_out", batch, vectors, loops)


def _complete_rows(program: Program, given: Given) -> Masses:
    """With ψ = gᵀEφ(x) for an input node, ∫ |ψ|² over its variable is gᵀ EE† ḡ."""
    vectors = program.schedule(Vectors(), given.evidence.values.shape[1])
    weights = program.fold_weights()

    def block(part: Given) -> Masses:
        root, cotangents = slopes.amplitude_and_cotangents(vectors, weights, part)
        logs = []
        for fold in slopes.input_folds(vectors):
            slope = slopes.slopes(fold, cotangents, ...)
            weighted = slope.value
            if not program.unitary:
                weighted = _planar.product(_input_grams(fold, weights), slope.value)
            mass = (slope.value * weighted).reshape(len(weighted), -1, vectors.rows).sum(1)
            logs.append(log_mass(mass, slope.exponent + root.exponent))
        masses = Vectors().log_mass(root), _sum_by_variable(logs, program)
        return _rescued(program, Vectors.scaling, masses, root, cotangents, part)

    return by_blocks(block, vectors.rows, Given(given.evidence))


def _incomplete_rows(program: Program, given: Given) -> Masses:
    """The marginal is linear in an input node's matrix, so put EE† in its place."""
    arithmetic = Environments(to_observed=True)
    schedule = program.schedule(arithmetic, given.evidence.values.shape[1])
    weights = program.fold_weights()
    grams, _ = norm.grams_of(program)

    def block(part: Given) -> Masses:
        part = part._replace(grams=grams)
        slots = sweep.forward(schedule, weights, part)
        root = arithmetic.root(schedule, part, slots)
        to_root = root._replace(value=jnp.ones_like(root.value))
        state = arithmetic.seed(schedule, part, slots, to_root, None)
        cotangents = sweep.cotangents(schedule, weights, part, state).matrices
        logs = []
        for fold in slopes.input_folds(schedule):
            index = fold.slots.ravel()
            environments = take(cotangents[fold.shape.width].value, index)
            packed = matrices.pack(_input_grams(fold, weights))
            mass = _planar.einsum("nbkm,nkm->nb", environments, packed) * (index > 0)[:, None]
            exponent = take(slots.vectors[fold.shape.width].exponent, index)
            logs.append(log_mass(mass, root.exponent - exponent))
        masses = arithmetic.log_mass(root), _sum_by_variable(logs, program)
        return _rescued(program, matrices.SCALING, masses, root, cotangents, part)

    return by_blocks(block, schedule.rows, given)


def _rescued(
    program: Program,
    scaling: Scaling,
    masses: Masses,
    root: Scaled,
    cotangents: Tables,
    given: Given,
) -> Masses:
    """The masses, from a marginal for each variable in the rows where a unit may have been lost."""
    if not program.watched:
        return masses
    doubted = doubt.is_doubted(root, masses[0]) | ~(masses[1] < jnp.inf).all(1)
    # A unit that this row's values rule out is zero on the way up, and may trail on the way down.
    least = 2.0 ** (doubt.least_safe_exponent(program.real_dtype) / (1 + scaling.degree / 2))
    for table in cotangents.values():
        units = scaling.units(table.value[1:])
        doubted |= ((units > 0) & (units < least)).any((0, 1))

    def redo(program: Program, row: Evidence) -> Masses:
        def without(variable: Array) -> Array:
            values = row.values.at[variable].set(jnp.nan, mode="drop")
            return rescue.log_mass_by_units(program, True, Given(Evidence(values)))

        logs = jax.lax.map(without, jnp.arange(len(row.values) + 1))  # the last leaves all in
        return logs[-1], logs[:-1].T

    return rescue.redo_without_gradient(masses, doubted, redo, program, given.evidence)


def _input_grams(fold: slopes.InputFold, weights: list[Array]) -> Array:
    weight = _planar.split(weights[fold.number][np.ravel(fold.weights)])
    return _planar.gram(weight, weight)


def _sum_by_variable(logs: list[Array], program: Program) -> Array:
    """From (variables · nodes of a variable, rows) by fold to (rows, variables).

    By U1 a variable's input nodes do not interfere once it is integrated out.
    """
    shape = program.circuit.num_variables, -1, logs[0].shape[1]
    return log_sum(jnp.concatenate([each.reshape(shape) for each in logs], axis=1).swapaxes(0, 1)).T
