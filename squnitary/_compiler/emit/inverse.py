"""Distribution functions and their inverses, from the masses at a quadrature's nodes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import chebyshev

from squnitary._compiler.emit.evidence import Grid
from squnitary._compiler.emit.planar import einsum
from squnitary.bases.base import PANEL_NODES, PANEL_WEIGHTS

# Maps one panel's masses to the Chebyshev series of the integral of their interpolant.
_INTEGRAL = chebyshev.chebint(
    chebyshev.chebfit(PANEL_NODES, np.diag(1 / PANEL_WEIGHTS), len(PANEL_NODES) - 1), lbnd=-1
)


def pick(masses: Array, share: Array) -> tuple[Array, Array]:
    """The first index whose running sum reaches `share` of the total, and how far into it that is.

    `masses` is (choices, rows). The search descends a tree of partial sums, and never ends on a
    zero mass unless all are zero.
    """
    spare = (1 << (len(masses) - 1).bit_length()) - len(masses)
    levels = [jnp.pad(masses, ((0, spare), (0, 0)))]
    while len(levels[-1]) > 1:
        levels.append(levels[-1][::2] + levels[-1][1::2])
    rest = share * levels.pop()[0]
    index, rows = jnp.zeros(rest.shape, jnp.int32), jnp.arange(masses.shape[1])
    for level in reversed(levels):
        left, right = (level.at[2 * index + n, rows].get(mode="promise_in_bounds") for n in (0, 1))
        onward = ((rest > left) | (left == 0)) & (right > 0)
        index, rest = 2 * index + onward, rest - jnp.where(onward, left, 0)
    return index, rest


def quantile(grid: Grid, masses: Array, share: Array) -> Array:
    """The value below which lies `share` (rows,) of `masses` (points, rows)."""
    if grid.edges is None:
        return pick(masses, share)[0].astype(masses.dtype)
    panels = masses.reshape(-1, len(PANEL_NODES), masses.shape[1])
    index, rest = pick(panels.sum(1), share)
    series, low, high = _panel(grid.edges, panels, index)

    def halve(step: Array, point: Array) -> Array:
        direction = jnp.where(_evaluate(series, point) < rest, 1, -1).astype(point.dtype)
        return point + direction * jnp.exp2(-1 - step.astype(point.dtype))

    point = jax.lax.fori_loop(0, jnp.finfo(rest.dtype).nmant, halve, jnp.zeros_like(rest))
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


def _panel(edges: Array, panels: Array, index: Array) -> tuple[Array, Array, Array]:
    rows = jnp.arange(len(index))
    series = einsum("nq,bq->nb", jnp.asarray(_INTEGRAL, panels.dtype), panels[index, :, rows])
    edges = jnp.broadcast_to(edges, (len(index), edges.shape[1]))
    return series, edges[rows, index], edges[rows, index + 1]


def _evaluate(series: Array, point: Array) -> Array:
    later = current = jnp.zeros_like(point)
    for n in range(len(series) - 1, 0, -1):  # Clenshaw's recurrence
        later, current = current, series[n] + 2 * point * current - later
    return series[0] + point * current - later
