"""Every missing variable's environment, from one pass up and one down, and all their probabilities.

The marginal is linear in each input layer's matrix, and its derivative by that matrix is the
layer's *environment* G. Putting a value's own matrix f f† in its place gives the joint probability
with that value. `conditional.py` does so for one variable, and `all_probs` for all at once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary import _planar
from squnitary._compiler import backend, inputs
from squnitary._compiler.blocks import by_blocks
from squnitary._compiler.lower.nodes import is_one_hot
from squnitary._compiler.numbers import log_mass, log_sum, namespace
from squnitary._compiler.queries.components import Components, Group
from squnitary._compiler.queries.request import Request, domains, to_given

_BLOCK_SIZE = 1 << 22  # coefficients of the variables that `all_probs` takes at once


class GroupPosterior(NamedTuple):
    """What the components of one circuit say, about all variables or about some.

    A component adds exp(log_scale) · Σ G · (Re + Im)(f f†) to a missing variable's density at t,
    where f = 2^exponents · E φ(t).
    """

    log_scales: Array  # (rows, components)
    environments: Array  # (rows, components · Q): with a third axis, XLA would copy them
    exponents: Array  # (rows, components · U)

    def by_component(self) -> "GroupPosterior":
        """With an axis of components in every array."""
        rows, count = self.log_scales.shape
        split = [array.reshape(rows, count, array.shape[1] // count) for array in self[1:]]
        return GroupPosterior(self.log_scales, *split)


class PosteriorRows(NamedTuple):
    """The answer of `posterior`. Every number of an invalid or impossible row leads to NaN."""

    log_evidence: Array  # (rows,)
    values: Array  # (rows, variables): NaN where missing
    groups: list[GroupPosterior]


@jax.jit
def posterior(components: Components, request: Request) -> PosteriorRows:
    """The environments of all input layers, given the request."""
    given, is_valid = to_given(components, request)
    roots = [g.map(lambda program: backend.environments(program, given)) for g in components.groups]
    log_joints = [
        log_mass(root.value, root.exponent)
        + (components.log_probabilities(group) - root.log_norm)[:, None]
        for group, root in zip(components.groups, roots, strict=True)
    ]
    log_total = log_sum(jnp.concatenate(log_joints))
    log_evidence = jnp.where(is_valid, request.with_factor(log_total), jnp.nan)
    is_possible = jnp.isfinite(log_evidence)
    groups = []
    for log_joint, root in zip(log_joints, roots, strict=True):
        # The root's exponent is subtracted as an integer, so that no large logarithms cancel.
        log_scales = log_joint - log_total - jnp.log(jnp.where(root.value > 0, root.value, 1))
        log_scales = jnp.where(is_possible, log_scales, jnp.nan)
        by_component = log_scales, root.matrices, root.exponents - root.exponent[..., None]
        groups.append(GroupPosterior(*map(_rows_first, by_component)))
    values = jnp.where(is_possible, given.evidence.values, jnp.nan).T
    return PosteriorRows(log_evidence, values, groups)


@jax.jit
def all_probs(components: Components, rows: PosteriorRows) -> Array:
    """(rows, variables, most states), for discrete variables whose input layers do not interfere.

    A probability is linear in its variable's environment, with coefficients f f† that all rows
    share, so each variable is one matrix product. One scale serves all its states. So this is not
    for a variable whose own evidence rules out the likely ones.
    """
    states = np.arange(domains(components.circuits[0]).states.max())
    pairs = zip(components.groups, rows.groups, strict=True)
    parts = [_masses(group, answer.by_component(), len(states)) for group, answer in pairs]
    masses, totals = (sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True))
    is_missing = jnp.isnan(rows.values[..., None])
    probs = jnp.maximum(masses, 0) / jnp.where(is_missing, totals, 1)
    return jnp.where(is_missing, probs, rows.values[..., None] == states)


def on_one_scale(environments: Array, exponents: Array, log_scales: Array) -> Array:
    """One variable's fields of `GroupPosterior` as plain numbers, (rows, components · units²).

    Its input layers' weights must have rows near 1, with their own exponents among these.
    """
    factors, exponent = inputs.on_one_scale(inputs.diagonal_sizes(environments), exponents)
    scales = jnp.exp(log_mass(jnp.ones_like(log_scales), exponent) + log_scales)
    environments *= factors[..., None] * (factors * scales[..., None])[..., None, :]
    return jax.lax.collapse(environments, 1)


def packed_products(values: Array) -> Array:
    """(Re + Im)(f f†) as (components · units², points), from f (components, units, points)."""
    products = values[:, :, None] * values[:, None].conj()
    return (products.real + products.imag).reshape(-1, values.shape[2])


def _rows_first(array: Array) -> Array:
    """From (components, rows, …) to (rows, components · …)."""
    if len(array) == 1 and array.ndim == 3:
        return array[0]
    return jax.lax.collapse(array.swapaxes(0, 1), 1)


def _masses(group: Group, rows: GroupPosterior, states: int) -> tuple[Array, Array]:
    """A group's part in each probability, (rows, variables, states), and in their sum."""
    tables, entries, units = _padded_inputs(group, rows, states)
    if np.array_equal(entries.ravel(), np.arange(entries.size)):  # which spares a slow gather
        environments = rows.environments.reshape(*rows.log_scales.shape, *entries.shape)
    else:
        environments = jnp.where(entries >= 0, rows.environments[:, :, entries.clip(0)], 0)
    exponents = rows.exponents[:, :, units]

    def of_member(table: Array, member: Array) -> tuple[Array, Array]:
        table, unit_exponents = inputs.unit_rows(table)
        own_exponents = exponents[:, :, member] + unit_exponents
        plain = on_one_scale(environments[:, :, member], own_exponents, rows.log_scales)
        products = packed_products(table)
        return _planar.matmul(plain, products), _planar.matmul(
            plain, products.sum(1, keepdims=True)
        )

    # For each member: its products at all states, and its environments in all rows.
    numbers = tables[0].size * tables.shape[2] + 8 * environments[:, :, 0].size
    block = jax.vmap(lambda arrays: of_member(*arrays))
    members = tables, jnp.arange(len(tables))
    by_member = by_blocks(block, max(_BLOCK_SIZE // numbers, 1), members, 0, interleaved=False)
    order = inputs.variable_order(group.program.circuit)
    masses, totals = (array[order].swapaxes(0, 1) for array in by_member)
    return masses, totals


def _padded_inputs(
    group: Group, rows: GroupPosterior, states: int
) -> tuple[Array, np.ndarray, np.ndarray]:
    """All variables in one shape, or a table's columns would each be compiled apart.

    Returns:
        Each input unit at each state, (variables, components, units, states). Then where a
        variable's environment lies, (variables, units, units) with −1 for padding, and where its
        exponents do, (variables, units). The variables are in the order of the input stacks.
    """
    stacks = inputs.input_stacks(group.program.circuit)
    widest = max(stack.widths[0] for stack in stacks)
    parts = []
    for stack in stacks:
        [width] = stack.widths
        table = group.stacked().stacks[stack.number].swapaxes(0, 1)
        if not is_one_hot(stack.basis):
            functions = np.asarray(stack.basis.functions(stack.basis.quadrature()[0]), table.dtype)
            table = _planar.matmul(table, jnp.asarray(functions.T))
        extra = (0, widest - width)
        table = jnp.pad(table, [(0, 0), (0, 0), extra, (0, states - table.shape[3])])
        entries = stack.entries(np.arange(rows.environments.shape[2])).reshape(-1, width, width)
        entries = np.pad(entries, [(0, 0), extra, extra], constant_values=-1)
        units = np.pad(stack.units(np.arange(rows.exponents.shape[2])), [(0, 0), extra])
        parts.append((table, entries, units))
    return jax.tree.map(lambda *arrays: namespace(*arrays).concatenate(arrays), *parts)
