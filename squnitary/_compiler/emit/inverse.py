"""Distribution functions and their inverses, from the masses at a quadrature's nodes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import chebyshev

from squnitary import _planar
from squnitary._compiler.emit.evidence import Grid
from squnitary.bases.base import PANEL_NODES, PANEL_WEIGHTS

# Maps one panel's masses to the Chebyshev series of the integral of their interpolant.
_INTEGRAL = chebyshev.chebint(
    chebyshev.chebfit(PANEL_NODES, np.diag(1 / PANEL_WEIGHTS), len(PANEL_NODES) - 1), lbnd=-1
)


class _Panel(NamedTuple):
    """One panel for each row."""

    series: Array  # (terms, rows): the mass below a point of [−1, 1]
    low: Array
    high: Array


def pick(masses: Array, level: Array) -> tuple[Array, Array]:
    """The first index whose running sum reaches `level` of the total, and how far into it that is.

    `masses` is (choices, rows). The search descends a tree of partial sums, and never ends on a
    zero mass unless all are zero.
    """
    spare = (1 << (len(masses) - 1).bit_length()) - len(masses)
    sums = [jnp.pad(masses, ((0, spare), (0, 0)))]
    while len(sums[-1]) > 1:
        sums.append(sums[-1][::2] + sums[-1][1::2])
    rest = level * sums.pop()[0]
    index = jnp.zeros(rest.shape, jnp.int32)
    rows = jnp.arange(masses.shape[1])
    for finer in reversed(sums):
        left = finer.at[2 * index, rows].get(mode="promise_in_bounds")
        right = finer.at[2 * index + 1, rows].get(mode="promise_in_bounds")
        goes_right = ((rest > left) | (left == 0)) & (right > 0)
        index = 2 * index + goes_right
        rest -= jnp.where(goes_right, left, 0)
    return index, rest


def quantile(grid: Grid, masses: Array, level: Array) -> Array:
    """The value below which lies `level` (rows,) of `masses` (points, rows)."""
    if grid.edges is None:
        return pick(masses, level)[0].astype(masses.dtype)
    panels = masses.reshape(-1, len(PANEL_NODES), masses.shape[1])
    index, rest = pick(panels.sum(1), level)
    series, low, high = _panel(grid.edges, panels, index)

    def bisect(step: Array, point: Array) -> Array:
        direction = jnp.where(_evaluate(series, point) < rest, 1, -1).astype(point.dtype)
        return point + direction * jnp.exp2(-1 - step.astype(point.dtype))

    point = jax.lax.fori_loop(0, jnp.finfo(rest.dtype).nmant, bisect, jnp.zeros_like(rest))
    return jnp.clip(low + (high - low) * (point + 1) / 2, low, high)


def cumulative(grid: Grid, masses: Array, value: Array) -> Array:
    """The part of `masses` (points, rows) at or below `value` (rows,)."""
    if grid.edges is None:
        return jnp.where(value >= grid.nodes.T, masses, 0).sum(0)
    panels = masses.reshape(-1, len(PANEL_NODES), masses.shape[1])
    index = (value >= grid.edges[:, 1:-1].T).sum(0)
    series, low, high = _panel(grid.edges, panels, index)
    point = 2 * (jnp.clip(value, low, high) - low) / jnp.where(high > low, high - low, 1) - 1
    before = jnp.where(jnp.arange(len(panels))[:, None] < index, panels.sum(1), 0).sum(0)
    return before + _evaluate(series, point)


def _panel(edges: Array, panels: Array, index: Array) -> _Panel:
    rows = jnp.arange(len(index))
    integral = jnp.asarray(_INTEGRAL, panels.dtype)
    series = _planar.einsum("nq,bq->nb", integral, panels[index, :, rows])
    edges = jnp.broadcast_to(edges, (len(index), edges.shape[1]))
    return _Panel(series, edges[rows, index], edges[rows, index + 1])


def _evaluate(series: Array, point: Array) -> Array:
    """A Chebyshev series, by Clenshaw's recurrence."""
    later = current = jnp.zeros_like(point)
    for degree in range(len(series) - 1, 0, -1):
        earlier = series[degree] + 2 * point * current - later
        later = current
        current = earlier
    return series[0] + point * current - later
