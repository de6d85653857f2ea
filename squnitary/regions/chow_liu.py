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

    A layer of width K passes at most 2 log K nats between a region and the rest. So each region is
    cut where least information crosses: the search starts from the cuts of the region's Chow-Liu
    tree, and then weighs every pair, not just the tree's edges. The depth is at most ⌈log₂ n⌉ + 1.

    Args:
        data: An array or data frame, (rows, variables), with NaN for missing values.
        categorical: The numbers of the columns whose values have no order. Text never has one.
        seed: Picks the rows that are read from a large table.

    Raises:
        ValueError: `data` has another shape or more than 10,000 columns, or `categorical` names a
            column that it lacks.
    """
    # Weak dependence mostly follows from strong dependence nearby, and squaring discounts it. The
    # small constant makes independent columns split evenly.
    weights = mutual_information(data, categorical, seed) ** 2 + np.float32(1e-12)
    np.fill_diagonal(weights, 0)
    count = len(weights)
    return from_nested(_split(weights, np.arange(count), math.ceil(math.log2(count)) + 1))


def _split(weights: np.ndarray, scope: np.ndarray, depth: int) -> Nested:
    """A tree over `scope`, at most `depth` deep. `weights` is (len(scope), len(scope))."""
    count = len(scope)
    if count == 1:
        return int(scope[0])
    if count == 2:
        return int(scope[0]), int(scope[1])
    # Each part gets a third at least, and neither gets more than the remaining depth can hold.
    min_size = max(count // 3, count - 2 ** (depth - 1))
    is_left = _best_prefix(weights, _tree_order(weights), min_size)
    is_left = _refine_cut(weights, is_left, min_size)
    if 2 * is_left.sum() < count:  # the larger part first, so that equal shapes fold together
        is_left = ~is_left
    left = _split(weights[is_left][:, is_left], scope[is_left], depth - 1)
    right = _split(weights[~is_left][:, ~is_left], scope[~is_left], depth - 1)
    return left, right


def _cut_cost(crossing: Any, size: Any, count: int) -> Any:
    """The weight that crosses a cut of `size` variables from `count`, for each crossing pair."""
    return crossing / (size * (count - size)) ** 1.01  # above 1, so ties go to the balanced cut


def _tree_order(weights: np.ndarray) -> np.ndarray:
    """A depth-first walk of the maximum spanning tree, from a leaf, short branches first."""
    count = len(weights)
    joined, _ = _spanning_tree(weights, 0)
    leaf = joined[-1]
    joined, parents = _spanning_tree(weights, leaf)
    sizes = np.ones(count, int)
    children: list[list[int]] = [[] for _ in range(count)]
    for variable in reversed(joined[1:]):
        sizes[parents[variable]] += sizes[variable]
        children[parents[variable]].append(variable)
    order = []
    pending = [leaf]
    while pending:
        variable = pending.pop()
        order.append(variable)
        pending += sorted(children[variable], key=lambda child: -sizes[child])
    return np.array(order)


def _spanning_tree(weights: np.ndarray, root: int) -> tuple[list[int], np.ndarray]:
    """The variables as they join the maximum spanning tree, and the parent of each (Prim)."""
    count = len(weights)
    joined = [root]
    parents = np.full(count, root)
    best_edge = weights[root].copy()
    outside = np.arange(count) != root
    for _ in range(count - 1):
        variable = int(np.where(outside, best_edge, -1).argmax())
        joined.append(variable)
        outside[variable] = False
        improved = outside & (weights[variable] > best_edge)
        best_edge[improved] = weights[variable, improved]
        parents[improved] = variable
    return joined, parents


def _best_prefix(weights: np.ndarray, order: np.ndarray, min_size: int) -> np.ndarray:
    """The mask of the prefix of `order` that is cheapest to cut off."""
    count = len(order)
    ordered = weights[order][:, order]
    # A variable that joins the prefix adds its edges to later ones, and removes those to earlier.
    crossing = np.cumsum(ordered.sum(1, dtype=float) - 2 * np.tril(ordered).sum(1, dtype=float))
    sizes = np.arange(min_size, count - min_size + 1)
    size = sizes[_cut_cost(crossing[sizes - 1], sizes, count).argmin()]
    return np.isin(np.arange(count), order[:size])


def _refine_cut(weights: np.ndarray, is_left: np.ndarray, min_size: int) -> np.ndarray:
    """Move each variable once, cheapest first, and keep the best cut met (Fiduccia-Mattheyses)."""
    count = len(is_left)
    signs = np.where(is_left, 1.0, -1.0)
    left_minus_right = weights @ signs  # of each variable's edges
    crossing = float(weights[is_left][:, ~is_left].sum(dtype=float))
    size = int(is_left.sum())
    best_cost = _cut_cost(crossing, size, count)
    unmoved = np.ones(count, bool)
    relaxed_size = max(min_size - 1, 1)  # one past the limit, so that two moves can make a swap
    while True:
        new_sizes = size - signs
        movable = unmoved & (new_sizes >= relaxed_size) & (new_sizes <= count - relaxed_size)
        if not movable.any():
            return is_left
        variable = np.where(movable, signs * left_minus_right, np.inf).argmin()
        crossing = crossing + signs[variable] * left_minus_right[variable]
        size -= int(signs[variable])
        left_minus_right -= 2 * signs[variable] * weights[variable]
        signs[variable] = -signs[variable]
        unmoved[variable] = False
        cost = _cut_cost(crossing, size, count)
        if min_size <= size <= count - min_size and cost < best_cost:
            best_cost = cost
            is_left = signs > 0
