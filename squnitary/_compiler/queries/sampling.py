"""Exact samples, with or without evidence.

A row's draw depends only on the key and the row's number, not on how the batch is divided.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler import backend
from squnitary._compiler.blocks import by_blocks
from squnitary._compiler.evidence import Evidence, Given
from squnitary._compiler.lower.tape import noise_count
from squnitary._compiler.numbers import log_mass, log_sum
from squnitary._compiler.queries.components import Components
from squnitary._compiler.queries.likelihood import log_marginal_of
from squnitary._compiler.queries.request import Request, to_given

_BLOCK_SIZE = 1 << 24  # uniform numbers at a time
_BLOCK_ROWS = 64, 8192  # the fewest and the most
_ROUNDS = 4

Source = tuple[Components, Array]  # a model and a key


@jax.jit
def sample(source: Source, numbers: Array) -> Array:
    """(rows, variables), as floats, for the rows' numbers. NaN if there is no distribution."""
    components, key = jax.lax.stop_gradient(source)
    variables = components.circuits[0].num_variables
    logs = jnp.concatenate([components.log_probabilities(group) for group in components.groups])

    def block(numbers: Array) -> Array:
        values = jnp.full((variables, numbers.shape[0]), jnp.nan, components.real_dtype)
        given = Given(Evidence(values), jnp.ones((variables, 1), bool), components.has_drifted)
        drawn, log_norm = _draw(components, given, logs[:, None], key, numbers, unconditional=True)
        return jnp.where(jnp.isfinite(log_norm + logs.max())[:, None], drawn, jnp.nan)

    return by_blocks(block, _block_rows(components), numbers)


@jax.jit
def complete(source: Source, rows: tuple[Request, Array]) -> tuple[Array, Array]:
    """(rows, variables) with what was missing drawn, and the log evidence up to a constant."""
    components, key = jax.lax.stop_gradient(source)
    request, numbers = rows
    given, is_valid = to_given(components, jax.lax.stop_gradient(request))

    def block(arguments: tuple[Given, Array]) -> tuple[Array, Array]:
        evidence, numbers = arguments
        if components.count == 1:  # the draw itself gives the mass of the evidence
            drawn, logs = _draw(components, evidence, components.log_shares[:, None], key, numbers)
            return drawn, logs + components.log_shares
        logs = components.log_terms(lambda program: log_marginal_of(program, evidence))
        return _draw(components, evidence, logs, key, numbers)[0], log_sum(logs)

    drawn, log_evidence = by_blocks(block, _block_rows(components), (given, numbers))
    log_evidence = jnp.where(is_valid, request.with_factor(log_evidence), jnp.nan)
    drawn = jnp.where(jnp.isfinite(log_evidence)[:, None], drawn, jnp.nan)
    drawn = jnp.where(request.missing, drawn, request.x)  # x may be more precise
    return jnp.where(is_valid[:, None], drawn, jnp.nan), log_evidence


def uniform_noise(key: Array, numbers: Array, count: int, dtype: jnp.dtype) -> Array:
    """(count, rows), strictly between 0 and 1: a level of 0 would draw a state of any mass.

    JAX's generator would need a key for each row, and XLA takes half a second to compile that on a
    CPU. This is a Feistel network, which permutes the pairs of a row's number and a place in it.
    """
    round_keys = jnp.arange(1, _ROUNDS + 1, dtype=jnp.uint32)
    for word in jax.random.key_data(key).astype(jnp.uint32):
        round_keys = _mixed(_mixed(round_keys) ^ word)
    left = jnp.arange(count, dtype=jnp.uint32)[:, None]
    right = numbers.astype(jnp.uint32)[None]
    for round_key in round_keys:
        left, right = right, left ^ _mixed(right ^ round_key)
    if jnp.finfo(dtype).bits == 32:
        return ((right >> 9).astype(dtype) + 0.5) * 2.0**-23
    return (right.astype(dtype) + ((left >> 12).astype(dtype) + 0.5) * 2.0**-20) * 2.0**-32


def _mixed(word: Array) -> Array:
    """A bijection in which every bit changes every other, with MurmurHash3's multipliers."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def _draw(
    components: Components,
    given: Given,
    logs: Array,
    key: Array,
    numbers: Array,
    unconditional: bool = False,
) -> tuple[Array, Array]:
    """Each row from one component, and that one's log mass. The components' odds are exp(logs)."""
    counts = [noise_count(circuit) for circuit in components.circuits]
    noise = uniform_noise(key, numbers, max(counts) + 1, components.real_dtype)
    below = jnp.cumsum(jnp.exp(logs - logs.max(0)), 0)
    # The level is positive, so a component of probability zero is never chosen.
    choices = (below < noise[-1] * below[-1]).sum(0, dtype=jnp.int32)
    values = masses = None
    for group, count in zip(components.groups, counts, strict=True):
        stacks = tuple(jax.lax.collapse(stack, 0, 2) for stack in group.stacked().stacks)
        program = replace(group.program, stacks=stacks)  # without a mesh's spare matrices
        drawn = backend.draw(program, given, choices, noise[:count], unconditional=unconditional)
        mass = log_mass(drawn.value, drawn.exponent)
        # The rows of earlier groups have negative choices by now.
        values = drawn.values if values is None else jnp.where(choices >= 0, drawn.values, values)
        masses = mass if masses is None else jnp.where(choices >= 0, mass, masses)
        choices -= len(group.numbers)
    assert values is not None and masses is not None
    return values.T, masses


def _block_rows(components: Components) -> int:
    noises = max(map(noise_count, components.circuits))
    return int(np.clip(1 << (_BLOCK_SIZE // noises).bit_length() >> 1, *_BLOCK_ROWS))
