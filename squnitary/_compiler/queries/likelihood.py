"""The queries that read only the root: probabilities, amplitudes and Z. Invalid rows give NaN."""

import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler import backend
from squnitary._compiler.evidence import Given, nothing_given
from squnitary._compiler.numbers import Scaled, log_mass, log_ratio, log_square, log_sum
from squnitary._compiler.program import Program
from squnitary._compiler.queries.components import Components
from squnitary._compiler.queries.drift import normalised
from squnitary._compiler.queries.request import Request, to_given


@partial(jax.jit, static_argnames="clip")
@normalised
def log_prob(components: Components, request: Request, clip: float | None = None) -> Array:
    """(rows,): log p(x) of complete rows."""
    given, is_valid = to_given(components, request)

    def of_component(program: Program) -> Array:
        root = backend.roots(program, given, complete=True, clip=clip)
        return log_ratio(log_square(root.value, root.exponent), root.log_norm)

    return jnp.where(is_valid, components.log_mix(of_component), jnp.nan)


@partial(jax.jit, static_argnames=("by_component", "is_event"))
@normalised
def log_marginal(
    components: Components, request: Request, by_component: bool = False, is_event: bool = False
) -> Array:
    """(rows,): the log probability of what is given.

    Args:
        components, request: the model and its evidence.
        by_component: give the terms of the mixture instead, (rows, components).
        is_event: the bounds hold for the observed values too.
    """
    given, is_valid = to_given(components, request)
    terms = components.log_terms(lambda program: log_marginal_of(program, given))
    order = np.argsort(np.concatenate([group.numbers for group in components.groups]))
    logs = terms[order] if by_component else log_sum(terms)
    if is_event and request.lower is not None:
        is_outside = (request.x < request.lower) | (request.x > request.upper)
        logs = jnp.where((is_outside & ~request.missing).any(1), -jnp.inf, logs)
    return jnp.where(is_valid, request.with_factor(logs), jnp.nan).T


@partial(jax.jit, static_argnames=("as_log", "over_norm"))
@normalised
def amplitude(components: Components, request: Request, as_log: bool, over_norm: bool) -> Array:
    """(rows,): ψ(x) of a single model or its logarithm, complex, and perhaps divided by √Z."""
    given, is_valid = to_given(components, request)
    value, exponent, log_z = backend.roots(components.groups[0].program, given, complete=True)
    log2_factor = (components.log_shares - (log_z if over_norm else 0)) / math.log(4)
    # Z may lie beyond the floats, so its whole powers of two join the exponent.
    whole = jnp.round(jax.lax.stop_gradient(log2_factor))
    psi = Scaled(value * jnp.exp2(log2_factor - whole), exponent + whole.astype(jnp.int32))
    answer = psi.log() if as_log else psi.plain().astype(jnp.result_type(value, jnp.complex64))
    return jnp.where(is_valid, answer, complex(math.nan, math.nan))


@jax.jit
def log_norm(components: Components) -> Array:
    """log Σᵢ πᵢ Zᵢ, a scalar."""
    return components.log_mix(log_norm_of)


def log_marginal_of(program: Program, given: Given) -> Array:
    """(rows,): of one component."""
    root = backend.roots(program, given, complete=False)
    return log_ratio(log_mass(root.value, root.exponent), root.log_norm)


def log_norm_of(program: Program) -> Array:
    """log Z of one component, computed from the weights even if they are meant to be unitary."""
    given = nothing_given(program)
    given = given._replace(free=jnp.isnan(given.evidence.values))
    return backend.roots(replace(program, unitary=False), given, complete=False).log_norm


def relative_log_norm(components: Components, program: Program) -> Array:
    """log Z of a component, for a ratio of probabilities. In that, a single model's Z cancels."""
    is_needed = components.count > 1 and not program.unitary
    return log_norm_of(program) if is_needed else jnp.zeros((), program.real_dtype)
