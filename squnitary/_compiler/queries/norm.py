"""The normalising constant Z, from one sweep of Gram matrices."""

import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit import sweep
from squnitary._compiler.emit.arithmetic import Given
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.grams import Grams
from squnitary._compiler.emit.steps import Tables
from squnitary._compiler.emit.varying import varying_like
from squnitary._compiler.lower.plans import Plan, sweep_loops
from squnitary._compiler.lower.schedule import Sweep
from squnitary._compiler.queries import rescue
from squnitary._compiler.queries.program import Components, Program


@jax.jit
def log_norm(components: Components) -> Array:
    return components.log_mix(log_norm_of)


def plan(program: Program, batch: int) -> Plan:
    grams = gram_sweep(program)
    return program.plan("log_norm", 1, grams, sweep_loops("grams", grams, 1))


def gram_sweep(program: Program) -> Sweep:
    return program.schedule(Grams(), 1)


def log_norm_of(program: Program) -> Array:
    given = nothing_given(program)
    root = sweep.root(gram_sweep(program), program.fold_weights(), given)
    return rescue.log_masses(program, Grams(), root, given)[0]


def grams_of(program: Program) -> tuple[Tables | None, Array | float]:
    """Every node's Gram matrix, and log Z. A unitary model needs neither: it gives None and 0."""
    if program.unitary:
        return None, 0.0
    schedule = gram_sweep(program)
    given = nothing_given(program)
    grams = sweep.all_slots(schedule, program.fold_weights(), given)
    root = Grams().root(schedule, given, grams)
    return grams, rescue.log_masses(program, Grams(), root, given)[0]


def nothing_given(program: Program) -> Given:
    shape = program.circuit.num_variables, 1
    return varying_like(Given(Evidence(jnp.full(shape, jnp.nan, program.real_dtype))), program)
