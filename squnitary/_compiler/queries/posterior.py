"""Every missing variable's conditional distribution."""

import operator
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit.evidence import Evidence, features
from squnitary._compiler.emit.planar import einsum
from squnitary._compiler.queries.conditional import Conditional, conditional
from squnitary._compiler.queries.cross_terms import interferes
from squnitary._compiler.queries.environments import Environments
from squnitary._compiler.queries.program import log_mass
from squnitary.bases import Basis


class Posterior(eqx.Module):
    """What `model.posterior` gives. Index it by variable to get that variable's `Conditional`."""

    log_evidence: Array  # (rows,): the log marginal probability of what is given
    evidence: Evidence
    free: Array  # (variables, rows)
    parts: list[tuple[Array, Environments]]  # for each circuit, its components' shares of each row
    log_marginal: Callable[[Evidence, Array], Array]

    def __len__(self) -> int:
        return len(self.evidence.values)

    def __getitem__(self, variable: int) -> Conditional:
        variable = operator.index(variable)
        if not -len(self) <= variable < len(self):
            raise IndexError(f"There is no variable {variable}: the model has {len(self)}.")
        variable %= len(self)
        index = jnp.asarray(variable)  # as an array, so that all variables share compilations
        circuits = [environments.circuit for _, environments in self.parts]
        basis = circuits[0].bases[variable]
        # Every circuit is asked, since any of them may refuse.
        crossed = [interferes(c, self.evidence.values, self.free, variable) for c in circuits]
        if any(crossed):
            log_density = _FromMarginals(
                self.log_marginal, self.evidence, self.free, self.log_evidence, index
            )
        else:
            parts = [(shares, *pair) for shares, found in self.parts for pair in found.of(variable)]
            log_density = _FromEnvironments(basis, parts)
        known = jax.tree.map(lambda array: jnp.take(array, index, 0), self.evidence)
        return conditional(basis, known, log_density)


class _FromEnvironments(eqx.Module):
    """Σ share · f(t)ᵀ G f̄(t), over components c and input nodes n."""

    basis: Basis = eqx.field(static=True)
    parts: list[tuple[Array, Array, Array]]  # shares, G and E

    def __call__(self, at: Array) -> Array:
        functions, exponent = features(self.basis, at)
        total: Any = 0
        for shares, matrices, weights in self.parts:
            f = einsum("cnkm,bgm->cbngk", weights, functions.astype(weights.dtype))
            density = (jnp.matmul(f, matrices, precision="highest") * f.conj()).real.sum((2, 4))
            total += einsum("cb,cbg->bg", shares, density)
        return log_mass(total, exponent)


class _FromMarginals(eqx.Module):
    """One marginal for each point. Input nodes interfere once a sum's last witness is fixed."""

    log_marginal: Callable[[Evidence, Array], Array]
    evidence: Evidence
    free: Array
    log_evidence: Array
    variable: Array

    def __call__(self, at: Array) -> Array:
        free = self.free.at[self.variable].set(False)

        def one(value: Array) -> Array:
            values = self.evidence.values.at[self.variable].set(value)
            return self.log_marginal(self.evidence._replace(values=values), free)

        return (jax.lax.map(one, at.T) - self.log_evidence).T
