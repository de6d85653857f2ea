"""The probability of evidence: values, holes and events, which may differ from row to row."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.emit import sweep
from squnitary._compiler.emit.arithmetic import Given
from squnitary._compiler.emit.marginals import Marginals
from squnitary._compiler.lower.plans import Plan
from squnitary._compiler.queries import norm, rescue
from squnitary._compiler.queries.blocks import by_blocks
from squnitary._compiler.queries.masked_work import MaskedWork
from squnitary._compiler.queries.program import Components, Program
from squnitary._compiler.queries.request import Request, to_given


@jax.jit
def log_marginal(components: Components, request: Request) -> Array:
    """(rows,): the log probability of what is given, and NaN for a bad row."""
    given, is_valid = to_given(components, request)
    logs = components.log_mix(lambda program: log_marginal_of(program, given))
    return jnp.where(is_valid, request.with_factor(logs), jnp.nan)


@jax.jit
def is_inside(_: None, request: Request) -> Array:
    """(rows,): whether the observed values lie within the bounds."""
    x = request.x
    fits = jnp.ones(x.shape, bool)
    if request.lower is not None:
        fits &= (x >= request.lower) & (x <= request.upper)
    missing = jnp.isnan(x) if request.observed is None else ~request.observed
    return (fits | missing).all(1)


def plan(program: Program, batch: int, observed: np.ndarray | None = None) -> Plan:
    work = MaskedWork(program, program.schedule(Marginals(), batch), batch, observed)
    return work.plan("log_marginal", work.forward_loops())


def log_marginal_of(program: Program, given: Given) -> Array:
    arithmetic = Marginals(given.evidence.restricts)
    marginals = program.schedule(arithmetic, given.evidence.values.shape[1])
    weights = program.fold_weights()
    grams, log_norm = norm.grams_of(program)

    def block(part: Given) -> Array:
        root = sweep.root(marginals, weights, part._replace(grams=grams))
        return rescue.log_masses(program, arithmetic, root, part)

    return by_blocks(block, marginals.rows, given) - log_norm
