"""The jitted side of each query: ask every component, and mix the answers."""

from functools import partial
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.queries import environments, likelihood, marginal, sampling
from squnitary._compiler.queries.cross_terms import answerable
from squnitary._compiler.queries.posterior import Posterior
from squnitary._compiler.queries.program import log_sum
from squnitary.models.request import Request, to_evidence

if TYPE_CHECKING:
    from squnitary.models.distribution import Distribution


@partial(jax.jit, static_argnames=("observed", "clip"))
def log_marginal(
    model: "Distribution", part: Request, observed: tuple[bool, ...] | None, clip: float | None
) -> Array:
    evidence, _, valid = _evidence(model, part)
    return jnp.where(valid, _log_evidence(model, evidence, observed, clip), jnp.nan)


@jax.jit
def log_amplitude(model: "Distribution", part: Request) -> Array:
    evidence, _, valid = _evidence(model, part)
    [(_, logs)] = model._each(lambda program: likelihood.log_amplitude(program, evidence))
    return jnp.where(valid, logs[0], complex(jnp.nan, jnp.nan))


@jax.jit
def log_norm(model: "Distribution") -> Array:
    return log_sum(jnp.concatenate([w + logs for w, logs in model._each(likelihood.log_norm)]))


@partial(jax.jit, static_argnames="count")
def sample(model: "Distribution", key: Array, count: int) -> Array:
    choice, key = jax.random.split(key)
    found = jax.lax.stop_gradient(model)._each(lambda program: sampling.sample(program, key, count))
    logs = jnp.concatenate([w for w, _ in found])[:, None]
    return _choose(choice, logs, jnp.concatenate([rows for _, rows in found]))


@jax.jit
def complete(model: "Distribution", key: Array, part: Request) -> tuple[Array, Array]:
    model, (choice, key) = jax.lax.stop_gradient(model), jax.random.split(key)
    evidence, free, valid = _evidence(model, jax.lax.stop_gradient(part))
    found = model._each(lambda program: sampling.complete(program, key, evidence, free))
    logs = jnp.concatenate([w[:, None] + logs for w, (_, logs) in found])
    rows = _choose(choice, logs, jnp.concatenate([rows for _, (rows, _) in found]))
    log_evidence = jnp.where(valid, log_sum(logs), jnp.nan)
    rows = jnp.where((log_evidence > -jnp.inf)[:, None], rows, jnp.nan)
    rows = jnp.where(jnp.isnan(evidence.values.T), rows, part.x)  # x may be the more precise
    return jnp.where(valid[:, None], rows, jnp.nan), log_evidence


@jax.jit
def posterior(model: "Distribution", part: Request) -> Posterior:
    evidence, free, valid = _evidence(model, part)
    found = model._each(lambda program: environments.environments(program, evidence))
    joints = [w[:, None] + part.log_evidence for w, part in found]
    total = jnp.where(valid, log_sum(jnp.concatenate(joints)), jnp.nan)
    parts = [(jnp.exp(j - total), part) for j, (_, part) in zip(joints, found, strict=True)]
    evidence = evidence._replace(values=jnp.where(total > -jnp.inf, evidence.values, jnp.nan))
    return Posterior(total, evidence, free, parts, _Marginal(model))


@jax.jit
def inside(part: Request) -> Array:
    """For each row, whether its observed values lie within the bounds and sets."""
    fits = jnp.ones(part.x.shape, bool)
    if part.lower is not None:
        fits &= (part.x >= part.lower) & (part.x <= part.upper)
    if part.allowed is not None:
        states = jnp.clip(part.x.astype(jnp.int32), 0, part.allowed.shape[1] - 1)
        fits &= part.allowed[jnp.arange(len(part.allowed)), states]
    return (fits | (jnp.isnan(part.x) if part.observed is None else ~part.observed)).all(1)


class _Marginal(eqx.Module):
    model: "Distribution"

    def __call__(self, evidence: Evidence, free: Array) -> Array:
        logs = _log_evidence(self.model, evidence, None)
        return jnp.where(answerable(self.model._circuits, evidence, free), logs, jnp.nan)


def _evidence(model: "Distribution", part: Request) -> tuple[Evidence, Array, Array]:
    return to_evidence(model._circuits, part, jnp.finfo(model.dtype).dtype)


def _log_evidence(
    model: "Distribution",
    evidence: Evidence,
    observed: tuple[bool, ...] | None,
    clip: float | None = None,
) -> Array:
    found = model._each(lambda program: marginal.log_marginal(program, evidence, observed, clip))
    return log_sum(jnp.concatenate([w[:, None] + logs for w, logs in found]))


def _choose(key: Array, logs: Array, rows: Array) -> Array:
    """For each row of (components, rows, variables), one component's, with odds exp(logs)."""
    if len(rows) == 1:
        return rows[0]
    chosen = jax.random.categorical(key, logs, axis=0, shape=rows.shape[1:2])
    return rows[chosen, jnp.arange(len(chosen))]
