"""The probability of evidence: complete rows, one shared mask, or a mask and events per row."""

from collections import defaultdict

import jax.numpy as jnp
from jax import Array

from squnitary.emit import densities, sweep
from squnitary.emit.densities import Density
from squnitary.emit.evidence import Evidence
from squnitary.emit.sweep import Slots
from squnitary.lower.nodes import ONE
from squnitary.lower.plans import Plan
from squnitary.lower.schedule import Sweep
from squnitary.queries.likelihood import gram
from squnitary.queries.program import (
    Program,
    by_blocks,
    evaluate,
    folded_weights,
    log_mass,
    plan,
    root_mass,
)


def log_marginal(program: Program, evidence: Evidence, observed: tuple[bool, ...] | None) -> Array:
    """`observed` is the mask if it is shared and known now. Otherwise NaN marks what is missing."""
    batch = evidence.values.shape[1]
    if observed is not None and not any(observed):
        return jnp.zeros(batch, evidence.values.dtype)
    if observed is not None and all(observed):
        lowered = plan(program, "log_prob", batch)
    else:
        lowered = plan(program, "log_marginal", batch, observed)
    weights = folded_weights(program)
    grams = None if program.unitary else gram(program)

    def block(part: Evidence) -> Array:
        if lowered.vectors is None or lowered.densities is None:
            result = evaluate(lowered.vectors or lowered.densities, weights, part)
        else:
            pure = evaluate(lowered.vectors, weights, part)
            given = _boundary(lowered, pure, grams, weights[0].dtype)
            result = lowered.densities, sweep.run(lowered.densities, weights, part, given)
        return log_mass(*root_mass(*result))

    logs = by_blocks(block, lowered.rows, evidence)
    return logs if grams is None else logs - log_mass(*root_mass(*grams))


def _boundary(
    lowered: Plan, pure: tuple[Sweep, Slots], grams: tuple[Sweep, Slots] | None, dtype: jnp.dtype
) -> Slots:
    """What the mixed nodes read: rr† of a pure node; of a pruned one I, or its Gram matrix."""
    mixed = lowered.densities
    assert mixed is not None
    groups = defaultdict(list)
    for node in mixed.given:
        if node != ONE:
            groups[lowered.folded.widths[node], node in pure[0].slots].append(node)
    slots = sweep.start(mixed, dtype)
    for (width, is_pure), nodes in groups.items():
        if is_pure:
            value, exponent = sweep.read(*pure, nodes)
            value = densities.from_planar(value)
        elif grams is not None:
            value, exponent = sweep.read(*grams, nodes)
        else:
            value, exponent = Density(jnp.eye(width, dtype=dtype), jnp.zeros(width, dtype)), 0
        slots = sweep.write(mixed, slots, nodes, value, exponent)
    return slots
