"""A shallow binary tree of regions, learned from pairwise mutual information."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from squnitary.regions.graph import RegionGraph
from squnitary.regions.information import mutual_information
from squnitary.regions.unfold import from_nested

Nested = int | tuple["Nested", "Nested"]


def chow_liu(data: Any, *, categorical: Collection[int] = (), seed: int = 0) -> RegionGraph:
    """A binary tree over the columns of `data` that keeps dependent variables together.

    `data` is a (rows, variables) array or data frame, with NaN for missing values. Columns of
    text, and those numbered in `categorical`, are unordered. `seed` picks the rows that are read
    from a large table.

    A layer of width K passes at most 2 log K nats between a region and the rest. So each region is
    cut where least information crosses: the search starts from the cuts of the region's Chow-Liu
    tree, and then weighs every pair, not just the tree's edges. The depth is at most ⌈log₂ n⌉ + 1.
    """
    # Weak dependence is mostly an echo of strong dependence nearby, and squaring discounts it.
    weights = mutual_information(data, categorical, seed) ** 2 + np.float32(1e-12)
    np.fill_diagonal(weights, 0)
    count = len(weights)
    return from_nested(_split(weights, np.arange(count), math.ceil(math.log2(count)) + 1))


def _split(weights: np.ndarray, scope: np.ndarray, depth: int) -> Nested:
    """Recurses `depth` deep at most, which is logarithmic in the number of variables."""
    count = len(scope)
    if count <= 2:
        return int(scope[0]) if count == 1 else (int(scope[0]), int(scope[1]))
    least = max(count // 3, count - 2 ** (depth - 1))
    side = _improve(weights, _best_prefix(weights, _tree_order(weights), least), least)
    if 2 * side.sum() < count:  # the larger part first, so that equal shapes fold together
        side = ~side
    left, right = (_split(weights[s][:, s], scope[s], depth - 1) for s in (side, ~side))
    return left, right


def _ratio(crossing: Any, size: Any, count: int) -> Any:
    """The weight that crosses a cut, per pair. A slight tilt settles ties by balance."""
    return crossing / (size * (count - size)) ** 1.01


def _tree_order(weights: np.ndarray) -> np.ndarray:
    """A depth-first walk of the maximum spanning tree, from a leaf, short branches first."""
    count = len(weights)
    last = _prim(weights, 0)[0][-1]
    joined, parents = _prim(weights, last)
    sizes = np.ones(count, int)
    children: list[list[int]] = [[] for _ in range(count)]
    for v in reversed(joined[1:]):
        sizes[parents[v]] += sizes[v]
        children[parents[v]].append(v)
    order, pending = [], [last]
    while pending:
        order.append(pending.pop())
        pending += sorted(children[order[-1]], key=lambda v: -sizes[v])
    return np.array(order)


def _prim(weights: np.ndarray, root: int) -> tuple[list[int], np.ndarray]:
    """The variables as they join the maximum spanning tree, and the parent of each."""
    count = len(weights)
    joined, parents = [root], np.full(count, root)
    best, outside = weights[root].copy(), np.arange(count) != root
    for _ in range(count - 1):
        v = int(np.where(outside, best, -1).argmax())
        joined.append(v)
        outside[v] = False
        closer = outside & (weights[v] > best)
        best[closer], parents[closer] = weights[v, closer], v
    return joined, parents


def _best_prefix(weights: np.ndarray, order: np.ndarray, least: int) -> np.ndarray:
    count = len(order)
    ordered = weights[order][:, order]
    crossing = np.cumsum(ordered.sum(1, dtype=float) - 2 * np.tril(ordered).sum(1, dtype=float))
    sizes = np.arange(least, count - least + 1)
    size = sizes[_ratio(crossing[sizes - 1], sizes, count).argmin()]
    return np.isin(np.arange(count), order[:size])


def _improve(weights: np.ndarray, side: np.ndarray, least: int) -> np.ndarray:
    """Move each variable once, cheapest first, and keep the best cut met (Fiduccia-Mattheyses)."""
    count = len(side)
    signs = np.where(side, 1.0, -1.0)
    pull = weights @ signs
    crossing, size = float(weights[side][:, ~side].sum(dtype=float)), int(side.sum())
    best, free = _ratio(crossing, size, count), np.ones(count, bool)
    slack = max(least - 1, 1)  # one past the limit, so that two moves can make a swap
    while (movable := free & (size - signs >= slack) & (size - signs <= count - slack)).any():
        v = np.where(movable, signs * pull, np.inf).argmin()
        crossing, size = crossing + signs[v] * pull[v], size - int(signs[v])
        pull -= 2 * signs[v] * weights[v]
        signs[v], free[v] = -signs[v], False
        if least <= size <= count - least and _ratio(crossing, size, count) < best:
            best, side = _ratio(crossing, size, count), signs > 0
    return side
