"""Exact samples, with or without evidence, in one walk over the circuit."""

import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.sampler import run_tape
from squnitary._compiler.queries.likelihood import gram
from squnitary._compiler.queries.program import (
    Program,
    by_blocks,
    evaluate,
    folded_weights,
    log_mass,
    plan,
    root_mass,
)


def sample(program: Program, key: Array, count: int) -> Array:
    """(count, variables). Free weights are drawn through their canonical form: the tape factors
    each Gram matrix as LL† as it goes, and L is what canonicalising moves into the parent."""
    lowered, weights = plan(program, "sample", count), folded_weights(program)
    assert lowered.tape is not None
    noises, real = lowered.tape.noises, jnp.finfo(weights[0].dtype).dtype
    grams = None if program.unitary else gram(program)
    nothing = Evidence(jnp.full((program.circuit.num_variables, lowered.rows), jnp.nan, real))
    free = jnp.isnan(nothing.values)

    def block(key: Array) -> Array:
        noise = jax.random.uniform(key, (noises, lowered.rows), real)
        return run_tape(lowered, weights, nothing, free, grams, noise).T

    blocks = jax.lax.map(block, jax.random.split(key, -(-count // lowered.rows)))
    return blocks.reshape(-1, program.circuit.num_variables)[:count]


def complete(program: Program, key: Array, evidence: Evidence, free: Array) -> tuple[Array, Array]:
    """(rows, variables) with what was missing drawn, and the log evidence, unnormalised."""
    batch = evidence.values.shape[1]
    lowered, weights = plan(program, "complete", batch), folded_weights(program)
    assert lowered.tape is not None
    noises = lowered.tape.noises

    def block(part: Evidence, free: Array, numbers: Array) -> tuple[Array, Array]:
        integrals = evaluate(lowered.densities, weights, part)
        shape, real = (noises, lowered.rows), part.values.dtype
        noise = jax.random.uniform(jax.random.fold_in(key, numbers[0, 0]), shape, real)
        drawn = run_tape(lowered, weights, part, free, integrals, noise)
        return drawn.T, log_mass(*root_mass(*integrals))

    return by_blocks(block, lowered.rows, evidence, free, jnp.arange(batch)[None])
