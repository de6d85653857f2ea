"""A shallow binary tree of regions, learned from pairwise mutual information."""

import math
from collections.abc import Collection
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from squnitary.images import flattened
from squnitary.regions.graph import RegionGraph
from squnitary.regions.unfold import from_nested

MAX_VARIABLES = 10_000
_MAX_CATEGORIES = 16  # rarer categories share the last bin
_MAX_MULTIPLY_ADDS = 6e10  # for the pair counts; past it, a random sample of the rows is read
_BLOCK = 1 << 22  # pair counts held at a time

Nested = list[int] | tuple["Nested", "Nested"]


def chow_liu(data: ArrayLike, *, categorical: Collection[int] = (), seed: int = 0) -> RegionGraph:
    """A binary tree over the columns of `data` that keeps dependent variables together.

    A layer of width K passes at most 2 log K nats between a region and the rest. So each region is
    cut where least information crosses: the search starts from the cuts of the region's Chow-Liu
    tree, and then weighs every pair, not just the tree's edges. The depth is at most ⌈log₂ n⌉ + 1.

    Args:
        data: An array or data frame, (rows, variables), or images, with NaN for missing values.
        categorical: The numbers of the columns whose values have no order. Text never has one.
        seed: Picks the rows that are read from a large table.

    Raises:
        ValueError: `data` has another shape or more than 10,000 columns, or `categorical` names a
            column that it lacks.

    Example:
        >>> a, b = np.random.default_rng(0).normal(size=(2, 500))
        >>> graph = sq.regions.chow_liu(np.stack([a, b, -a, b**3], axis=1))
        >>> sorted(graph.scope(half) for half in graph.parts[graph.root])
        [(0, 2), (1, 3)]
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
    if count <= 2:
        return scope.tolist()
    # Each part gets a third at least, and neither gets more than the remaining depth can hold.
    min_size = max(count // 3, count - 2 ** (depth - 1))
    is_left = _best_prefix(weights, _tree_order(weights), min_size)
    is_left = _refine_cut(weights, is_left, min_size)
    if 2 * is_left.sum() < count:  # the larger part first, so that equal shapes fold together
        is_left = ~is_left
    left = _split(weights[is_left][:, is_left], scope[is_left], depth - 1)
    right = _split(weights[~is_left][:, ~is_left], scope[~is_left], depth - 1)
    return left, right


def _cut_cost(crossing: np.ndarray | float, size: np.ndarray | int, count: int) -> np.ndarray:
    """The weight that crosses a cut of `size` variables from `count`, for each crossing pair."""
    return np.divide(crossing, (size * (count - size)) ** 1.01)  # above 1, so ties cut evenly


def _tree_order(weights: np.ndarray) -> np.ndarray:
    """A depth-first walk of the maximum spanning tree, from a leaf, short branches first."""
    count = len(weights)
    leaf = _spanning_tree(weights, 0)[0][-1]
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


def mutual_information(
    data: ArrayLike, categorical: Collection[int] = (), seed: int = 0
) -> np.ndarray:
    """(rows, variables) -> (variables, variables) in nats, with a zero diagonal.

    Ordered columns are cut at quantiles. Each pair is counted over the rows that hold both, and
    the Miller-Madow term is taken off, so that columns with many values do not look dependent.
    """
    data = _as_table(data, categorical)
    rows, variables = data.shape
    # Aim at 20 rows in each cell of a pair's table, with fewer cells where there are many pairs.
    bins = int(np.clip(np.sqrt(rows / 20), 2, 8 if variables <= 200 else 4))
    max_rows = max(2000, int(_MAX_MULTIPLY_ADDS / (bins * variables) ** 2))
    if rows > max_rows:
        data = data[np.random.default_rng(seed).choice(rows, max_rows, replace=False)]
    columns = [_indicators(data[:, v], bins, v in categorical) for v in range(variables)]
    edges = np.cumsum([0, *(column.shape[1] for column in columns)])
    indicators = np.concatenate(columns, axis=1).astype(np.float32)
    information = np.zeros((variables, variables), np.float32)
    step = max(1, _BLOCK * variables // int(edges[-1]) ** 2)
    for first in range(0, variables, step):
        # One product counts every pair of bins, for `step` variables against all later ones.
        down = edges[first : first + step + 1]
        across = edges[first:]
        counts = indicators[:, down[0] : down[-1]].T @ indicators[:, across[0] :]
        block = _from_counts(counts.astype(float), down[:-1] - down[0], across[:-1] - across[0])
        information[first : first + step, first:] = block / len(data)
    information = np.triu(information, 1)
    return information + information.T


def _as_table(data: ArrayLike, categorical: Collection[int]) -> np.ndarray:
    data = np.asarray(data)
    data = np.asarray(flattened("data", data)) if data.ndim > 2 else data
    if data.ndim != 2 or 0 in data.shape:
        raise ValueError(
            f"The data must have shape (rows, variables), with at least one of each, not "
            f"{data.shape}."
        )
    if data.shape[1] > MAX_VARIABLES:
        raise ValueError(
            f"The data has {data.shape[1]:,} variables, and comparing every pair is limited to "
            f"{MAX_VARIABLES:,}. Use a fixed graph, such as balanced_tree or quad_tree."
        )
    for column in categorical:
        if column not in range(data.shape[1]):
            raise ValueError(
                f"categorical lists {column!r}, but the columns are 0-{data.shape[1] - 1}."
            )
    return data


def _indicators(values: np.ndarray, bins: int, categorical: bool) -> np.ndarray:
    """One boolean column per bin. A missing value is in none."""
    if values.dtype.kind not in "biuf":
        values, categorical = _as_numbers(values, categorical)
    present = ~np.isnan(values)
    _, codes, counts = np.unique(values[present], return_inverse=True, return_counts=True)
    if categorical:
        ranks = np.argsort(np.argsort(-counts, kind="stable"))
        codes = np.minimum(ranks, _MAX_CATEGORIES - 1)[codes]
    elif len(counts) > bins:
        quantiles = (np.cumsum(counts) - counts / 2) / counts.sum()
        # A frequent value can leave bins empty, so number those that are used.
        _, bin_of_value = np.unique((quantiles * bins).astype(int), return_inverse=True)
        codes = bin_of_value[codes]
    indicators = np.zeros((len(values), codes.max(initial=0) + 1), bool)
    indicators[present, codes] = True
    return indicators


def _as_numbers(values: np.ndarray, categorical: bool) -> tuple[np.ndarray, bool]:
    """Numbers for a column of Python objects, and whether they are unordered."""
    import pandas as pd

    text = pd.api.types.infer_dtype(values) in ("string", "bytes", "mixed", "mixed-integer")
    codes, _ = pd.factorize(values.astype(str) if text else values, sort=True)
    return np.where(pd.isna(values), np.nan, codes), categorical or text


def _from_counts(counts: np.ndarray, down: np.ndarray, across: np.ndarray) -> np.ndarray:
    """Rows × mutual information, for each of the contingency tables that tile `counts`.

    The tables start at the rows `down` and the columns `across`. For a table of counts nᵢⱼ with the
    total n, n · I = Σ nᵢⱼ log nᵢⱼ + n log n − Σ nᵢ log nᵢ − Σ nⱼ log nⱼ. For independent columns
    this is on average half the table's degrees of freedom, which is the Miller-Madow term.
    """
    row_totals = partial(np.add.reduceat, indices=across, axis=1)
    column_totals = partial(np.add.reduceat, indices=down, axis=0)

    def xlogx(x: np.ndarray) -> np.ndarray:
        return x * np.log(np.maximum(x, 1))

    left = row_totals(counts)
    right = column_totals(counts)
    total = column_totals(left)
    joint = column_totals(row_totals(xlogx(counts))) + xlogx(total)
    margins = column_totals(xlogx(left)) + row_totals(xlogx(right))
    degrees_of_freedom = (column_totals(np.sign(left)) - 1) * (row_totals(np.sign(right)) - 1)
    return np.maximum(joint - margins - degrees_of_freedom / 2, 0)
