"""The distribution of one variable given the evidence, for each row."""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from squnitary._compiler.emit import inverse
from squnitary._compiler.emit.evidence import Evidence, Grid, grid, is_state
from squnitary._compiler.queries.cross_terms import is_concrete
from squnitary.bases import Basis, Continuous


class Conditional(eqx.Module):
    """What `model.posterior(x, observed)[variable]` gives.

    Arguments are scalars or have one entry per row; further leading axes map over the rows again.
    In a row that observes the variable, all the mass sits on the observed value.
    """

    basis: Basis = eqx.field(static=True)
    known: Evidence  # of this variable alone: (rows,)
    log_density: Callable[[Array], Array]  # (rows or 1, points) -> (rows, points)
    points: Grid
    missing_masses: Array  # (rows, points), as if no row observed the variable

    @property
    def nodes(self) -> Array:
        """(rows, points): values at which `masses` gives expectations of smooth functions."""
        if not isinstance(self.basis, Continuous):
            return jnp.broadcast_to(self.points.nodes, self.missing_masses.shape)
        values = self.known.values[:, None]
        return jnp.where(jnp.isnan(values), self.points.nodes, values)

    @property
    def masses(self) -> Array:
        """(rows, points): the probability of each of `nodes`."""
        values = self.known.values[:, None]
        at = self.nodes == values
        return jnp.where(jnp.isnan(values), self.missing_masses, at / at.sum(1, keepdims=True))

    @property
    def probs(self) -> Array:
        """(rows, states), for a discrete variable."""
        if isinstance(self.basis, Continuous):
            raise ValueError(
                f"{self.basis} is continuous, so it has no probs. Use log_prob or cdf."
            )
        return self.masses

    def mean(self) -> Array:
        return self._unless_observed((self.masses * self.nodes).sum(1), self.known.values)

    def variance(self) -> Array:
        return (self.masses * jnp.square(self.nodes - self.mean()[:, None])).sum(1)

    def log_prob(self, value: ArrayLike) -> Array:
        """The log probability or log density of `value`; −inf where it is impossible."""
        return self._per_row(_log_prob, value)

    def cdf(self, value: ArrayLike) -> Array:
        """The probability of being at most `value`."""
        return self._per_row(_cdf, value)

    def quantile(self, q: ArrayLike) -> Array:
        """The least value whose cdf reaches `q`."""
        if is_concrete(q) and not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)):
            raise ValueError(f"A quantile must lie between 0 and 1, not {q}.")
        return self._per_row(_quantile, q)

    def _per_row(self, query: Callable[["Conditional", Array], Array], value: ArrayLike) -> Array:
        value, rows = jnp.asarray(value, self.known.values.dtype), len(self.known.values)
        if value.ndim and value.shape[-1] not in (1, rows) and rows > 1:
            raise ValueError(
                f"Expected a scalar or one value for each of {rows} rows, not shape {value.shape}. "
                "To try several values on every row, pass them as a column: values[:, None]."
            )
        value = value * jnp.ones(rows, value.dtype)
        return query(self, value) if value.size else value

    def _unless_observed(self, missing: Array, observed: Array) -> Array:
        return jnp.where(jnp.isnan(self.known.values), missing, observed)


@partial(jax.jit, static_argnames="basis")
def conditional(
    basis: Basis, known: Evidence, log_density: Callable[[Array], Array]
) -> Conditional:
    points = grid(basis, known)
    masses = jnp.exp(log_density(points.nodes)) * points.weights
    total = masses.sum(1, keepdims=True)
    total = jnp.where(jnp.isnan(known.values)[:, None], total, 1)
    return Conditional(basis, known, log_density, points, masses / total)


@jax.jit
def _log_prob(of: Conditional, value: Array) -> Array:
    logs = of.log_density(value.reshape(-1, len(of.known.values)).T).T.reshape(value.shape)
    possible = True if isinstance(of.basis, Continuous) else is_state(of.basis, value)
    if of.known.lower is not None and of.known.upper is not None:
        possible &= (value >= of.known.lower) & (value <= of.known.upper)
    logs = of._unless_observed(
        jnp.where(possible, logs, -jnp.inf), jnp.log(value == of.known.values)
    )
    return jnp.where(jnp.isnan(value), jnp.nan, logs)


@jax.jit
def _cdf(of: Conditional, value: Array) -> Array:
    below = jnp.clip(_each(inverse.cumulative, of, value), 0, 1)
    return jnp.where(
        jnp.isnan(value), jnp.nan, of._unless_observed(below, value >= of.known.values)
    )


@jax.jit
def _quantile(of: Conditional, q: Array) -> Array:
    defined = (q >= 0) & (q <= 1) & ~jnp.isnan(of.masses[:, 0])
    found = _each(_invert if isinstance(of.basis, Continuous) else inverse.quantile, of, q)
    return jnp.where(defined, of._unless_observed(found, of.known.values), jnp.nan)


@jax.custom_jvp
def _invert(points: Grid, masses: Array, q: Array) -> Array:
    return inverse.quantile(points, masses, q)


@_invert.defjvp
def _invert_derivative(
    primals: tuple[Grid, Array, Array], tangents: tuple[Grid, Array, Array]
) -> tuple[Array, Array]:
    """Bisection has no slope of its own, so differentiate cdf(t) = q."""
    (points, masses, _), t = primals, _invert(*primals)
    _, shift = jax.jvp(partial(inverse.cumulative, value=t), (points, masses), tangents[:2])
    _, density = jax.jvp(partial(inverse.cumulative, points, masses), (t,), (jnp.ones_like(t),))
    return t, (tangents[2] - shift) / jnp.where(density > 0, density, jnp.inf)


def _each(function: Callable[[Grid, Array, Array], Array], of: Conditional, values: Array) -> Array:
    flat = values.reshape(-1, len(of.known.values))
    return jax.vmap(lambda row: function(of.points, of.missing_masses.T, row))(flat).reshape(
        values.shape
    )
