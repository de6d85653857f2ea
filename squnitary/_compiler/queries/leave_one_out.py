"""Each value's probability given the rest of its row, from one pass up and one down.

It is the row's probability over the marginal without that value. All those marginals come from
the derivatives at the input layers: vectors in a complete row, and matrices in a row with holes.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from squnitary import _planar
from squnitary._compiler import backend, inputs
from squnitary._compiler.blocks import by_blocks
from squnitary._compiler.evidence import Given
from squnitary._compiler.numbers import log_mass, log_square
from squnitary._compiler.program import Program
from squnitary._compiler.queries.components import Components
from squnitary._compiler.queries.likelihood import relative_log_norm
from squnitary._compiler.queries.request import Request, forks, to_given
from squnitary.circuit.properties import witnesses

_BLOCK_SIZE = 1 << 24  # entries of the input layers' matrices, over all components
_LEAST_ROWS = 32

# The log mass of each row (rows,), and that with each variable integrated out (rows, variables).
Masses = tuple[Array, Array]


@partial(jax.jit, static_argnames="may_have_holes")
def leave_one_out(components: Components, request: Request, may_have_holes: bool) -> Array:
    """(rows, variables): log p(xᵢ | the other observed values), and NaN at holes."""
    if components.has_drifted is not None:  # `_gram` lies outside the back end's own branch
        ratios = partial(leave_one_out, request=request, may_have_holes=may_have_holes)
        unitary = replace(components, has_drifted=None)
        return jax.lax.cond(
            components.has_drifted[0], lambda c: ratios(c.as_free()), ratios, unitary
        )
    given, is_valid = to_given(components, request)
    missing = request.missing
    logs = _ratios(components, given, _complete_rows)

    def with_holes() -> Array:
        ratios = _ratios(components, given, _incomplete_rows)
        for circuit in filter(witnesses, components.circuits):
            ratios = jnp.where(forks(circuit).blocked_when_left_out(missing), jnp.nan, ratios)
        return jnp.where(missing.any(1, keepdims=True), ratios, logs)

    if may_have_holes:
        logs = jax.lax.cond(missing.any(), with_holes, lambda: logs)
    return jnp.where(is_valid[:, None] & ~missing, logs, jnp.nan)


def _ratios(
    components: Components, given: Given, masses: Callable[[Given, Program], Masses]
) -> Array:
    size = components.count * max(map(inputs.count_entries, components.circuits))
    rows = max(1 << (_BLOCK_SIZE // size).bit_length(), _LEAST_ROWS)

    def of_component(part: Given, program: Program) -> Masses:
        log_norm = relative_log_norm(components, program)
        return jax.tree.map(lambda logs: logs - log_norm, masses(part, program))

    whole, without = by_blocks(lambda p: components.log_mix(partial(of_component, p)), rows, given)
    return whole[:, None] - without


def _complete_rows(given: Given, program: Program) -> Masses:
    """With ψ = gᵀEφ(x) for a variable's input layers, ∫ |ψ|² over that variable is gᵀ EE† ḡ."""
    root = backend.slopes(program, given)
    logs = []
    for stack in inputs.input_stacks(program.circuit):
        slopes = stack.units(root.slopes)
        gram, row_exponents = _gram(program, stack)
        exponents = stack.units(root.exponents) + row_exponents
        factors, exponent = inputs.on_one_scale(jnp.abs(slopes), exponents)
        slopes *= factors
        weighted = slopes if gram is None else _planar.einsum("bvk,vkl->bvl", slopes, gram)
        logs.append(log_mass((weighted * slopes.conj()).real.sum(2), exponent))
    return log_square(root.value, root.exponent), inputs.by_variable(program.circuit, logs)


def _incomplete_rows(given: Given, program: Program) -> Masses:
    """The marginal is linear in an input layer's matrix, so put EE† in its place."""
    root = backend.environments(program, given, to_observed=True)
    logs = []
    for stack in inputs.input_stacks(program.circuit):
        environments = inputs.block_diagonal(stack.entries(root.matrices), stack.widths)
        gram, row_exponents = _gram(program, stack)
        exponents = stack.units(root.exponents) + row_exponents
        factors, exponent = inputs.on_one_scale(inputs.diagonal_sizes(environments), exponents)
        if gram is None:
            weighted = jnp.diagonal(environments, axis1=2, axis2=3) * factors
        else:
            weighted = (environments * (gram.real + gram.imag) * factors[:, :, None]).sum(3)
        logs.append(log_mass((weighted * factors).sum(2), exponent))
    return log_mass(root.value, root.exponent), inputs.by_variable(program.circuit, logs)


def _gram(program: Program, stack: inputs.InputStack) -> tuple[Array | None, Array | int]:
    """EE† (members, units, units) or None for I, and an exponent for each unit beside it."""
    if program.unitary:
        return None, 0
    weight, exponents = inputs.unit_rows(program.stacks[stack.number][: len(stack.variables)])
    return _planar.matmul(weight, weight.conj().mT), exponents
