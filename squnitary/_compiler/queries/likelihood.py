"""Amplitudes and probabilities of complete rows, and the normalising constant."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit import planar
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.slots import Slots, read
from squnitary._compiler.lower.schedule import Sweep
from squnitary._compiler.queries.program import (
    Program,
    by_blocks,
    evaluate,
    folded_weights,
    log_mass,
    plan,
    root_mass,
)


def log_amplitude(program: Program, evidence: Evidence) -> Array:
    """log ψ(x), complex also for a real model, whose ψ may be negative."""
    lowered, weights = plan(program, "log_prob", evidence.values.shape[1]), folded_weights(program)

    def block(part: Evidence) -> Array:
        of, slots = evaluate(lowered.vectors, weights, part)
        value, exponent = read(of, slots, [of.folded.root])
        mantissa = planar.join(value)[0, 0]
        phase = jnp.angle(jnp.where(mantissa == 0, 1, mantissa))
        size = log_mass(jnp.square(value[0, :, 0]).sum(0), exponent[0]) / 2
        return jax.lax.complex(size, phase)

    return by_blocks(block, lowered.rows, evidence)


def gram(program: Program) -> tuple[Sweep, Slots]:
    """Every node's Gram matrix ∫ ℓℓ†, as a sweep of one row with nothing observed."""
    real = jnp.finfo(program.weights[0].dtype).dtype
    nothing = Evidence(jnp.full((program.circuit.num_variables, 1), math.nan, real))
    return evaluate(plan(program, "log_norm", 1).densities, folded_weights(program), nothing)


def log_norm(program: Program) -> Array:
    return log_mass(*root_mass(*gram(program)))[0]
