"""Integrals over one variable: a quadrature of what its evidence allows, its CDF and quantiles.

A discrete variable's nodes are its states. A continuous one's domain is cut into panels, each with
a Gauss-Legendre rule. Within a panel the masses at the nodes fix a polynomial, whose integral gives
the distribution function between the nodes.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import chebyshev

from squnitary import _planar
from squnitary._compiler.evidence import Evidence, fitted
from squnitary._compiler.numbers import power_of_two
from squnitary._jax import Tree, standard_promotion
from squnitary.bases import Basis, Continuous
from squnitary.bases.base import PANEL_NODES, PANEL_WEIGHTS, panel_rule

_BRANCHES = 16  # of each step of a search
_TAIL = 1 / 8  # of a basis's panels, at each infinite end
_FIRST_TAIL_PANEL = 2.0**-14  # as a part of all a tail's panels

# Maps one panel's masses to the Chebyshev series of the integral of their interpolant.
_INTEGRAL = chebyshev.chebint(
    chebyshev.chebfit(PANEL_NODES, np.diag(1 / PANEL_WEIGHTS), len(PANEL_NODES) - 1), lbnd=-1
)


class Grid(NamedTuple):
    """A quadrature over what the evidence allows. Leading axes have size 1 where rows agree."""

    nodes: Array  # (…, rows, points)
    weights: Array  # (…, rows, points)
    edges: Array | None  # (…, rows, panels + 1), for a continuous basis


class Panels(NamedTuple):
    """A density in each row, which need be known at the nodes of only one panel."""

    edges: Array  # (rows or 1, panels + 1)
    masses: Array  # (panels, rows)
    within: Callable[[Array], Array]  # from a panel for each row to its nodes' masses (rows, nodes)

    @classmethod
    def of_nodes(cls, edges: Array, masses: Array) -> "Panels":
        """From the masses at all nodes, (points, rows)."""
        panels = masses.reshape(-1, len(PANEL_NODES), masses.shape[1])
        return cls(edges, panels.sum(1), lambda index: panels[index, :, jnp.arange(len(index))])

    def quantile(self, level: Array) -> Array:
        """The value below which lies `level` (rows,) of the mass."""
        index, rest = pick(self.masses, level)
        series, low, high = self._panel(index)
        value = low + (high - low) * (_solve(series, rest) + 1) / 2
        return jnp.where(value > high, high, value)  # by rounding

    def cumulative(self, value: Array) -> Array:
        """The mass at or below `value` (rows,)."""
        index = (value >= self.edges[:, 1:-1].T).sum(0)
        series, low, high = self._panel(index)
        inside = jnp.where(value < low, low, jnp.where(value > high, high, value))
        point = 2 * (inside - low) / jnp.where(high > low, high - low, 1) - 1
        before = jnp.where(jnp.arange(len(self.masses))[:, None] < index, self.masses, 0).sum(0)
        return before + _evaluate(series, point)

    def ends(self, index: Array) -> Array:
        """(rows, 2): the edges of a panel for each row."""
        edges = jnp.broadcast_to(self.edges, (len(index), self.edges.shape[1]))
        return jnp.take_along_axis(edges, index[:, None] + jnp.arange(2), 1, mode="clip")

    def _panel(self, index: Array) -> tuple[Array, Array, Array]:
        """The series (terms, rows) of the mass below a point of [−1, 1], and the panel's edges."""
        integral = jnp.asarray(_INTEGRAL, self.masses.dtype)
        low, high = self.ends(index).T
        return _planar.einsum("nq,bq->nb", integral, self.within(index)), low, high


def grid(basis: Basis, evidence: Evidence) -> Grid:
    """The nodes and weights for evidence about variables of one basis."""
    values, lower, upper, allowed, *_ = evidence
    leading = (1,) * values.ndim
    if isinstance(basis, Continuous):
        edges = jnp.asarray(basis.edges(), values.dtype).reshape(*leading, -1)
        if lower is not None and upper is not None:
            edges = _within(basis, edges, lower[..., None], upper[..., None])
        return Grid(*panel_rule(edges), edges)
    nodes = jnp.asarray(np.reshape(basis.quadrature()[0], (*leading, -1)), values.dtype)
    weights = jnp.ones_like(nodes)
    if lower is not None and upper is not None:
        weights *= (nodes >= lower[..., None]) & (nodes <= upper[..., None])
    if allowed is not None:
        weights *= fitted(allowed.mT, nodes.shape[-1], 1)
    return Grid(nodes, weights, None)


def scaled_quadrature(basis: Basis, points: Grid) -> tuple[Array, Array, Array]:
    """Functions f, weights w and an exponent e, with ∫ φφ† = 4^e Σ w f f† even in a far tail."""
    functions, exponents = basis.scaled_functions(points.nodes)
    counted = jnp.where(points.weights > 0, exponents, exponents.min())
    exponent = counted.max(-1)
    differences = jnp.minimum(exponents - exponent[..., None], 0)
    return functions, points.weights * power_of_two(2 * differences, points.weights.dtype), exponent


def pick(masses: Array, level: Array) -> tuple[Array, Array]:
    """The first index whose running sum reaches `level` of the total, and how far into it that is.

    `masses` is (choices, rows). The search narrows by a fixed factor at a time. It ends on a zero
    mass only if all are zero.
    """
    rows = masses.shape[1]
    index = jnp.zeros(rows, jnp.int32)
    rest = None
    while rest is None or len(masses) > 1:
        size = -(-len(masses) // _BRANCHES)
        blocks = jnp.pad(masses, [(0, -len(masses) % size), (0, 0)]).reshape(-1, size, rows)
        # Each running sum adds the same terms in the same order, some replaced by zeros. So unlike
        # those of `cumsum` they never fall, and a zero mass changes none.
        below = jnp.where(jnp.tri(len(blocks), dtype=bool)[..., None], blocks.sum(1), 0).sum(1)
        rest = level * below[-1] if rest is None else jnp.minimum(rest, below[-1])
        block = (below[:-1] < jnp.maximum(rest, jnp.finfo(rest.dtype).tiny)).sum(0, dtype=jnp.int32)
        before = jnp.take_along_axis(below, block[None] - 1, 0, mode="clip")[0]
        rest -= jnp.where(block > 0, before, 0)
        index += block * size
        masses = jnp.take_along_axis(blocks, block[None, None], 0, mode="clip")[0]
    return index, rest


def quantile(grid: Grid, masses: Array, level: Array) -> Array:
    """The value below which lies `level` (rows,) of `masses` (points, rows)."""
    if grid.edges is None:
        return pick(masses, level)[0].astype(masses.dtype)
    return Panels.of_nodes(grid.edges, masses).quantile(level)


def _within(basis: Continuous, edges: Array, lower: Array, upper: Array) -> Array:
    """The edges between two bounds. Panels outside shrink to nothing, so their number is fixed.

    An interval far out in an infinite domain gets panels of its own. They widen from its inner end,
    since nearly all of its mass lies there, at whatever rate the density falls.
    """
    whole = basis.edges()
    length = whole[-1] - whole[0]
    offsets = np.append(0, np.geomspace(_FIRST_TAIL_PANEL, 1, len(whole) - 1)) * length / 2
    offsets = offsets.astype(edges.dtype)
    if np.isinf(basis.high):
        is_far = jnp.isfinite(lower) & (lower > float(whole[-1] - _TAIL * length))
        edges = jnp.where(is_far, jnp.where(is_far, lower, 0) + offsets, edges)
    if np.isinf(basis.low):
        is_far = jnp.isfinite(upper) & (upper < float(whole[0] + _TAIL * length))
        edges = jnp.where(is_far, jnp.where(is_far, upper, 0) - offsets[::-1], edges)
    start = jnp.clip(lower, edges[..., :1], edges[..., -1:])
    return jnp.maximum(jnp.minimum(edges, upper), start)


@jax.custom_jvp
def _solve(series: Array, rest: Array) -> Array:
    """The point of [−1, 1] at which a rising series reaches `rest`, by bisection."""

    def bisect(step: Array, point: Array) -> Array:
        direction = jnp.where(_evaluate(series, point) < rest, 1, -1).astype(point.dtype)
        return point + direction * jnp.exp2(-1 - step.astype(point.dtype))

    return jax.lax.fori_loop(0, jnp.finfo(rest.dtype).nmant, bisect, jnp.zeros_like(rest))


@_solve.defjvp
@standard_promotion
def _solve_derivative(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    """Bisection has no slope, so differentiate F(point) = rest: dF + F′ · dpoint = drest."""
    point = _solve(*primals)
    _, slope = jax.jvp(partial(_evaluate, primals[0]), (point,), (jnp.ones_like(point),))
    shift = _evaluate(tangents[0], point)  # F is linear in its series
    return point, (tangents[1] - shift) / jnp.where(slope > 0, slope, jnp.inf)


def _evaluate(series: Array, point: Array) -> Array:
    """A Chebyshev series, by Clenshaw's recurrence."""
    later = current = jnp.zeros_like(point)
    for degree in range(len(series) - 1, 0, -1):
        earlier = series[degree] + 2 * point * current - later
        later = current
        current = earlier
    return series[0] + point * current - later
