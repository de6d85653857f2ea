"""The probability of complete rows: one sweep of vectors."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit import sweep
from squnitary._compiler.emit.arithmetic import Given
from squnitary._compiler.emit.vectors import Vectors
from squnitary._compiler.lower.plans import Plan, sweep_loops
from squnitary._compiler.queries import norm, rescue
from squnitary._compiler.queries.blocks import by_blocks
from squnitary._compiler.queries.program import Components, Program
from squnitary._compiler.queries.request import Request, to_given


@partial(jax.jit, static_argnames="clip")
def log_prob(components: Components, request: Request, clip: float | None = None) -> Array:
    """(rows,): log p(x), and NaN for a bad row."""
    given, is_valid = to_given(components, request)
    logs = components.log_mix(lambda program: _log_prob(program, given, clip))
    return jnp.where(is_valid, logs, jnp.nan)


def plan(program: Program, batch: int) -> Plan:
    vectors = program.schedule(Vectors(), batch)
    return program.plan("log_prob", batch, vectors, sweep_loops("vectors", vectors, batch))


def _log_prob(program: Program, given: Given, clip: float | None) -> Array:
    arithmetic = Vectors(clip)
    vectors = program.schedule(arithmetic, given.evidence.values.shape[1])
    weights = program.fold_weights()

    def block(part: Given) -> Array:
        return rescue.log_masses(program, arithmetic, sweep.root(vectors, weights, part), part)

    logs = by_blocks(block, vectors.rows, Given(given.evidence))
    return logs if program.unitary else logs - norm.log_norm_of(program)
