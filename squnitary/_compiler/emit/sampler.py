"""Run the instruction tape: one `scan`, with a branch for each operation and shape."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.emit import draws, vectors
from squnitary._compiler.emit.densities import Density
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.planar import exponent_of, power_of_two
from squnitary._compiler.emit.redraw import redraw
from squnitary._compiler.emit.slots import Slots, take
from squnitary._compiler.emit.weights import split_terms
from squnitary._compiler.lower.nodes import InputShape
from squnitary._compiler.lower.plans import Plan
from squnitary._compiler.lower.schedule import Sweep
from squnitary._compiler.lower.tape import UNIT


class _Code(NamedTuple):
    """An instruction, as numbers."""

    branch: Any
    node: Any
    weight: Any
    variable: Any
    term: Any
    noise: Any
    reads: Any
    writes: Any


class _Context(NamedTuple):
    plan: Plan
    weights: list[Array]
    evidence: Evidence
    free: Array  # (variables, rows): missing and unrestricted, so able to serve as a witness
    integrals: tuple[Sweep, Slots] | None


_Result = tuple[Array, Array, Array]  # a register's new contents; and per row a variable, its value
_Branch = Callable[[_Code, list[Array], Array, Array], _Result]


def run_tape(
    plan: Plan,
    weights: list[Array],
    evidence: Evidence,
    free: Array,
    integrals: tuple[Sweep, Slots] | None,
    noise: Array,
) -> Array:
    """Draw what is missing in `evidence`, as (variables, rows), using up uniform `noise`.

    `integrals` holds every node's R under the evidence. None means that each is the identity.
    """
    assert plan.tape is not None
    context = _Context(plan, weights, evidence, free, integrals)
    kinds, codes = _assemble(plan)
    branches: list[_Branch] = [partial(_execute, context, *kind) for kind in kinds]
    rows = jnp.arange(plan.rows)

    def step(state: tuple[Array, Array], code: _Code) -> tuple[tuple[Array, Array], None]:
        registers, drawn = state
        operands = [take(registers, code.reads[n : n + 1]) for n in range(3)]
        result, variable, value = jax.lax.switch(
            code.branch, branches, code, operands, drawn, noise[code.noise]
        )
        registers = jax.lax.dynamic_update_index_in_dim(registers, result, code.writes, 0)
        return (registers, drawn.at[variable, rows].set(value, mode="drop")), None

    shape = plan.tape.registers, max(plan.folded.widths), plan.rows
    registers = vectors.blank(*shape, weights[0].dtype).at[UNIT, 0, 0].set(1)
    (_, drawn), _ = jax.lax.scan(step, (registers, evidence.values), codes)
    return drawn


def _assemble(plan: Plan) -> tuple[list[tuple[str, int]], _Code]:
    assert plan.tape is not None
    kinds: dict[tuple[str, int], int] = {}
    table = []
    for operation, node, reads, writes, term, noise in plan.tape.instructions:
        fold, weight = plan.folded.places[node]
        branch = kinds.setdefault((operation, 0 if operation == "redraw" else fold), len(kinds))
        variable = plan.folded.nodes[node].variable or 0
        table.append((branch, node, weight, variable, term, noise, reads, writes))
    return list(kinds), _Code(*(np.array(column, np.int32) for column in zip(*table, strict=True)))


def _execute(
    context: _Context,
    operation: str,
    fold: int,
    code: _Code,
    operands: list[Array],
    drawn: Array,
    share: Array,
) -> _Result:
    plan, weights, evidence, free, _ = context
    nowhere = jnp.full(plan.rows, len(drawn), jnp.int32)
    variable, value, changed = code.variable, jnp.zeros_like(share), jnp.zeros(plan.rows, bool)
    shape, weight = plan.folded.folds[fold].shape, take(weights[fold], code.weight[None])
    v = operands[0][:, :, : shape.width]
    if operation == "redraw":
        result, variable, value, changed = redraw(
            plan, weights, code.node, operands[0], drawn, free, share
        )
    elif isinstance(shape, InputShape):
        known = jax.tree.map(lambda array: array[variable], evidence)
        value, possible = draws.value(shape.basis, draws.pull(weight, v), known, share)
        changed = possible & jnp.isnan(known.values)
        current = jnp.where(changed, value, known.values)
        result, _ = vectors.leaf(shape.basis, vectors.prepare(weight), Evidence(current[None]))
    elif operation == "up":
        product, left, right = shape.terms[0]
        a, b = operands[0][:, :, :left], operands[1][:, :, :right]
        result = vectors.term(product, vectors.prepare(weight), a, b)
    else:
        terms = list(zip(shape.terms, split_terms(weight, shape), strict=True))
        if operation == "down":
            results = draws.down(terms, v, _operand_integrals(context, fold, code.node), share)
        else:
            chosen = (operands[2] != 0).any((1, 2))
            results = [draws.across(*term, v, operands[1]) * chosen for term in terms]
        result = jax.lax.select_n(code.term, *(_fit(r, operands[0]) for r in results))
    size = exponent_of(vectors.magnitude(result))
    result = vectors.scale(result, power_of_two(-size, result.dtype))
    return _fit(result, operands[0]), jnp.where(changed, variable, nowhere), value


def _operand_integrals(
    context: _Context, fold: int, node: Array
) -> list[tuple[Density, Array]] | None:
    """R and its exponent for each operand of the node, left and right in turn."""
    if context.integrals is None:
        return None
    densities, slots = context.integrals
    folded = context.plan.folded
    members = [n for source in folded.folds[fold].sources for n in source.nodes]
    table = np.zeros((len(folded.nodes), len(folded.nodes[members[0]].operands)), np.int32)
    table[members] = [[densities.slots[o] for o in folded.nodes[n].operands] for n in members]
    widths = [folded.widths[operand] for operand in folded.nodes[members[0]].operands]
    return [
        take((slots.values[width], slots.exponents[width]), jnp.asarray(table)[node, n])
        for n, width in enumerate(widths)
    ]


def _fit(vector: Array, register: Array) -> Array:
    return jnp.pad(vector, ((0, 0), (0, 0), (0, register.shape[2] - vector.shape[2]), (0, 0)))
