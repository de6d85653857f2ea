"""The distribution of one variable in each row: its masses, moments and quantiles.

All come from its log density, which is read at a quadrature's nodes or at given values. A mean, and
the mass of a panel, are linear in the variable's environment, so they usually need no such reading.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from squnitary import _planar
from squnitary._compiler import inputs
from squnitary._compiler.blocks import by_blocks
from squnitary._compiler.evidence import Evidence, features, is_state, square_roots, transformed
from squnitary._compiler.lower.nodes import is_one_hot
from squnitary._compiler.numbers import exponent_of, log_mass, log_sum, times_power_of_two
from squnitary._compiler.quadrature import Grid, Panels, grid, quantile
from squnitary._compiler.queries.components import Components
from squnitary._compiler.queries.likelihood import log_marginal
from squnitary._compiler.queries.posterior import GroupPosterior, on_one_scale, packed_products
from squnitary._compiler.queries.request import Request, log_weights
from squnitary._jax import Tree
from squnitary.bases import Basis, Continuous
from squnitary.bases.base import PANEL_NODES, panel_rule

_BLOCK_SIZE = 1 << 20  # numbers in the largest array of a block


class Known(NamedTuple):
    """The fields of a `Request` that are about one variable. All have the rows first."""

    values: Array  # (rows,): NaN where missing
    lower: Array | None = None
    upper: Array | None = None
    weights: tuple[Array, Array] | None = None  # mantissas and exponents, (rows, states)
    operator: Array | None = None  # (rows, parts, size, size)


class FromEnvironments(eqx.Module):
    """A log density from the environments of the variable's input layers, in each group."""

    basis: Basis = eqx.field(static=True)
    widths: tuple[tuple[int, ...], ...] = eqx.field(static=True)  # of those layers
    weights: tuple[Array, ...]  # their E, one above the other: (components, units, basis size)

    @property
    def point_size(self) -> int:
        """The numbers that one point of one row needs."""
        functions = 0 if is_one_hot(self.basis) else self.basis.size
        return functions + sum(weight[:, :, 0].size for weight in self.weights)

    def __call__(self, per_row: list[GroupPosterior], root: Array | None, at: Array) -> Array:
        """(rows, points), at (rows or 1, points). `per_row` is about this variable alone."""
        logs = []
        for widths, weight, group in zip(self.widths, self.weights, per_row, strict=True):
            weight, row_exponents = inputs.unit_rows(weight)
            values, basis_exponent = self._units_at(weight, root, at)
            environment = inputs.block_diagonal(group.environments, widths)
            # Each point has a scale of its own, since another unit may lead there.
            sizes = inputs.diagonal_sizes(environment)
            shifts = exponent_of(sizes)
            environment = times_power_of_two(environment, -shifts[..., None] - shifts[..., None, :])
            exponents = (group.exponents + shifts + row_exponents)[:, :, None]
            is_read = (sizes > 0)[:, :, None]
            factors, exponent = inputs.on_one_scale(jnp.abs(values) * is_read, exponents)
            values *= factors
            form = (_planar.matmul(values, environment.astype(values.dtype)) * values.conj()).sum(3)
            masses = log_mass(form.real + form.imag, exponent + basis_exponent)
            logs.append(masses + group.log_scales[..., None])
        return log_sum(jnp.concatenate(logs, 1).swapaxes(0, 1))

    def integrals(self, per_row: list[GroupPosterior], factors: np.ndarray) -> Array:
        """Σ factors · density over the nodes of each panel of a continuous basis.

        The density is Σ G · (Re + Im)(f f†), so such a sum is G times a table that all rows share.

        Args:
            per_row: as for the density.
            factors: (sums, nodes in a sum), for all the quadrature's nodes in order.

        Returns:
            (rows, sums).
        """
        functions = self.basis.functions(self.basis.quadrature()[0]).T
        total = 0
        for widths, weight, group in zip(self.widths, self.weights, per_row, strict=True):
            weight, row_exponents = inputs.unit_rows(weight)
            values = _planar.matmul(weight, jnp.asarray(functions, weight.dtype))
            products = packed_products(values).reshape(-1, *factors.shape)
            table = (products * factors.astype(products.dtype)).sum(2)
            environment = inputs.block_diagonal(group.environments, widths)
            plain = on_one_scale(environment, group.exponents + row_exponents, group.log_scales)
            total += _planar.matmul(plain, table)
        return jnp.asarray(total)

    def _units_at(self, weight: Array, root: Array | None, at: Array) -> tuple[Array, Array | int]:
        """E φ as (rows, components, points, units), and an exponent (rows, 1, points)."""
        if is_one_hot(self.basis) and root is None:  # φ at all states would be a square matrix
            columns = jnp.take(weight, at.astype(jnp.int32), 2, mode="clip")
            return columns.transpose(2, 0, 3, 1), 0
        functions, exponent = _measured_features(self.basis, root, at)
        values = _planar.einsum("ckm,bgm->bcgk", weight, functions.astype(weight.dtype))
        return values, exponent[:, None]


class FromMarginals(eqx.Module):
    """One marginal for each point. Input layers interfere once a fork's last witness is fixed."""

    basis: Basis = eqx.field(static=True)
    components: Components
    variable: ArrayLike  # so that all variables share compilations

    point_size = 1

    def __call__(self, per_row: tuple[Request, Array], root: Array | None, at: Array) -> Array:
        """As `FromEnvironments`. `per_row` is the posterior's request and its log evidence."""
        request, log_evidence = per_row
        is_variable = jnp.arange(request.x.shape[1]) == self.variable
        if request.allowed is not None:  # `Block` applies the variable's own weights
            request = request._replace(allowed_at=jnp.where(is_variable, 0, request.allowed_at))

        def at_value(value: Array) -> Array:
            # `Block` rules out a value that is no state, which here would make its row invalid.
            is_valid = isinstance(self.basis, Continuous) or is_state(self.basis, value)
            x = jnp.where(is_variable, jnp.where(is_valid, value, 0)[:, None], request.x)
            fixed = request._replace(x=x, observed=is_variable | ~request.missing)
            return log_marginal(self.components, fixed)

        def measured(value: Array) -> Array:
            # The operator √O |t⟩⟨t| √O measures O and then finds the value t.
            functions, exponent = _measured_features(self.basis, root, value[:, None])
            operator = _planar.split(functions.conj().mT * functions)
            _, parts, size, _ = operator.shape
            _, entries, given_parts, *sizes = request.operators.shape
            shape = len(request.x), entries, max(parts, given_parts), *sizes
            table = jnp.zeros(shape, value.dtype).at[:, :, :given_parts].set(request.operators)
            entry = request.operators_at[0, self.variable]
            table = table.at[:, entry, :parts, :size, :size].set(operator)
            logs = log_marginal(self.components, request._replace(operators=table))
            return logs + log_mass(jnp.ones_like(value), exponent[:, 0])

        log_joints = jax.lax.map(at_value if root is None else measured, at.T)
        return (log_joints - log_evidence).T


def _measured_features(basis: Basis, root: Array | None, at: Array) -> tuple[Array, Array]:
    """`features`, as √Oᵀ φ for a variable with the operator O."""
    functions, exponent = features(basis, at)
    return (functions if root is None else transformed(functions, root[:, None])), exponent


@dataclass(frozen=True)
class Block:
    """Some rows' distributions. Where a row observes the variable, all mass is on its value.

    Its methods are those of `models.posterior.Conditional`. Arguments are (rows, values).
    """

    basis: Basis
    known: Known
    unweighted_density: Callable[[Array], Array]
    integrals: Callable[[np.ndarray], Array] | None  # as in `FromEnvironments`, if that serves

    @cached_property
    def points(self) -> Grid:
        return grid(self.basis, Evidence(*self.known[:3]))

    @cached_property
    def missing_masses(self) -> Array:
        """(rows, points), as if no row observed the variable."""
        # A state that the evidence excludes may have a density beyond the floats.
        masses = jnp.exp(self._log_density(self.points.nodes) + log_mass(self.points.weights))
        return masses / self._unless_observed(masses.sum(1, keepdims=True), 1)

    def nodes(self) -> Array:
        nodes = self.points.nodes
        return self._unless_observed(nodes, None if isinstance(self.basis, Continuous) else nodes)

    def masses(self) -> Array:
        is_value = self.nodes() == self.known.values[:, None]
        count = jnp.maximum(is_value.sum(1, keepdims=True), 1)
        return self._unless_observed(self.missing_masses, is_value / count)

    def mean(self) -> Array:
        if self.integrals is not None:
            nodes, weights = self.basis.quadrature()
            centre = np.median(nodes)  # so that no large terms cancel
            moment = self.integrals(((nodes - centre) * weights)[None])
            total = self._unless_observed(self.integrals(weights[None]), 1)
            return self._unless_observed(float(centre) + moment / total)[:, 0]
        return self._unless_observed((self.masses() * self.nodes()).sum(1, keepdims=True))[:, 0]

    def variance(self) -> Array:
        return (self.masses() * jnp.square(self.nodes() - self.mean()[:, None])).sum(1)

    def log_prob(self, values: Array) -> Array:
        is_possible = isinstance(self.basis, Continuous) or is_state(self.basis, values)
        if self.known.lower is not None and self.known.upper is not None:
            is_possible &= values >= self.known.lower[:, None]
            is_possible &= values <= self.known.upper[:, None]
        logs = jnp.where(is_possible, self._log_density(values), -jnp.inf)
        logs = self._unless_observed(logs, jnp.log(values == self.known.values[:, None]))
        return jnp.where(jnp.isnan(values), jnp.nan, logs)

    def cdf(self, values: Array) -> Array:
        if isinstance(self.basis, Continuous):
            below = jax.vmap(self._panels().cumulative, 1, 1)(values)
        else:
            is_below = values[:, :, None] >= self.points.nodes[:, None]
            below = jnp.where(is_below, self.missing_masses[:, None], 0).sum(2)
        below = self._unless_observed(jnp.clip(below, 0, 1), values >= self.known.values[:, None])
        return jnp.where(jnp.isnan(values), jnp.nan, below)

    def quantile(self, levels: Array) -> Array:
        if isinstance(self.basis, Continuous):
            panels = self._panels()
            masses, invert = panels.masses, panels.quantile
        else:
            masses = self.missing_masses.T
            invert = partial(quantile, self.points, masses)
        values = jnp.where(jnp.isnan(masses[0, :, None]), jnp.nan, jax.vmap(invert, 1, 1)(levels))
        return jnp.where((levels >= 0) & (levels <= 1), self._unless_observed(values), jnp.nan)

    def _panels(self) -> Panels:
        edges = self.points.edges
        assert edges is not None
        if self.integrals is None:
            return Panels.of_nodes(edges, self.missing_masses.T)
        masses = self.integrals(self.basis.quadrature()[1].reshape(edges.shape[1] - 1, -1))
        masses = jnp.maximum(masses, 0)
        total = self._unless_observed(masses.sum(1, keepdims=True), 1)

        def within(index: Array) -> Array:
            nodes, weights = panel_rule(panels.ends(index))
            return jnp.exp(self.unweighted_density(nodes)) * weights / total

        panels = Panels(edges, (masses / total).T, within)
        return panels

    def _log_density(self, values: Array) -> Array:
        logs = self.unweighted_density(values)
        if self.known.weights is None:
            return logs
        weights = log_weights(*self.known.weights)
        return logs + jnp.take_along_axis(weights, values.astype(jnp.int32), 1, mode="clip")

    def _unless_observed(self, if_missing: Array, if_observed: Array | int | None = None) -> Array:
        """Row by row. By default an observed row gets its value."""
        values = self.known.values[:, None]
        if_observed = values if if_observed is None else if_observed
        return jnp.where(jnp.isnan(values), if_missing, if_observed)


Density = FromEnvironments | FromMarginals
# What is known of the variable, the density's first argument, and the arguments of a method.
VariableRows = tuple[Known, Tree, tuple[Array, ...]]


@partial(jax.jit, static_argnames="method")
def answer(density: Density, rows: VariableRows, method: Callable[..., Array]) -> Array:
    """A method of `Block` for all rows. The masses at a quadrature's nodes are never all held."""
    basis = density.basis
    dtype = rows[0].values.dtype

    def block(part: VariableRows) -> Array:
        known, per_row, arguments = part
        known = jax.tree.map(lambda array: array.astype(dtype), known)
        root = None
        if known.operator is not None:
            root = square_roots(_planar.join(known.operator)[:, : basis.size, : basis.size])
        integrals = partial(density.integrals, per_row) if is_linear else None  # pyright: ignore
        return method(Block(basis, known, partial(density, per_row, root), integrals), *arguments)

    # With bounds or an operator each row has a table of its own, whose mass may lie far in a tail.
    has_one_table = rows[0].lower is None and rows[0].operator is None
    is_linear = isinstance(basis, Continuous) and isinstance(density, FromEnvironments)
    is_linear &= has_one_table
    points = len(basis.quadrature()[0])
    values = sum(argument.shape[1] for argument in rows[2])
    if is_linear and method in (Block.mean, Block.cdf, Block.quantile):
        points = len(PANEL_NODES) * values + basis.size  # an environment takes as much as those
    size = max(_BLOCK_SIZE // ((points + values) * density.point_size), 8)
    return by_blocks(block, size, rows, axis=0, interleaved=False)
