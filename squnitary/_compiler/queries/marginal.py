"""The probability of evidence: complete rows, one shared mask, or a mask and events per row."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit import densities, sweep
from squnitary._compiler.emit.densities import Density
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.slots import Slots, read, start, write
from squnitary._compiler.lower.nodes import ONE
from squnitary._compiler.lower.plans import Plan
from squnitary._compiler.lower.schedule import Sweep
from squnitary._compiler.queries.likelihood import gram
from squnitary._compiler.queries.program import (
    Program,
    by_blocks,
    folded_weights,
    log_mass,
    mass,
    plan,
    root_mass,
)


def log_marginal(
    program: Program,
    evidence: Evidence,
    observed: tuple[bool, ...] | None,
    clip: float | None = None,
) -> Array:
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
            only = replace(lowered.vectors, clip=clip) if lowered.vectors else lowered.densities
            found: Any = sweep.results(only, ((lowered.folded.root,),), weights, part)
            return log_mass(*mass(*found[0]))
        given = _boundary(lowered, weights, part, grams)
        slots: Any = sweep.run(lowered.densities, weights, part, given)
        return log_mass(*root_mass(lowered.densities, slots))

    logs = by_blocks(block, lowered.rows, evidence)
    return logs if grams is None else logs - log_mass(*root_mass(*grams))


def _boundary(
    lowered: Plan, weights: list[Array], evidence: Evidence, grams: tuple[Sweep, Slots] | None
) -> Slots:
    """What the mixed nodes read: rr† of a pure node; of a pruned one I, or its Gram matrix."""
    vectors, mixed, dtype = lowered.vectors, lowered.densities, weights[0].dtype
    assert vectors is not None and mixed is not None
    pure: dict[int, tuple[int, ...]] = defaultdict(tuple)  # by width
    pruned: dict[int, tuple[int, ...]] = defaultdict(tuple)
    for node in mixed.given:
        if node != ONE:
            (pure if node in vectors.slots else pruned)[lowered.folded.widths[node]] += (node,)
    slots, groups = start(mixed, dtype), tuple(pure.values())
    found: Any = sweep.results(vectors, groups, weights, evidence)
    for nodes, (value, exponent) in zip(groups, found, strict=True):
        slots = write(mixed, slots, nodes, densities.from_planar(value), exponent)
    for width, nodes in pruned.items():
        identity = Density(jnp.eye(width, dtype=dtype), jnp.zeros(width, dtype)), 0
        slots = write(mixed, slots, nodes, *(read(*grams, nodes) if grams else identity))
    return slots
