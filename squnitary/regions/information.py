"""The mutual information of every pair of columns, for mixed types and missing values."""

from collections.abc import Collection
from typing import Any

import numpy as np

MAX_VARIABLES = 10_000
_MAX_CATEGORIES = 16  # rarer categories share the last bin
_MAX_MULTIPLY_ADDS = 6e10  # for the pair counts; past it, a random sample of the rows is read
_BLOCK = 1 << 22  # pair counts held at a time


def mutual_information(data: Any, categorical: Collection[int] = (), seed: int = 0) -> np.ndarray:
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


def _as_table(data: Any, categorical: Collection[int]) -> np.ndarray:
    data = np.asarray(data)
    if data.ndim != 2 or 0 in data.shape:
        raise ValueError(
            f"The data must have shape (rows, variables), with at least one of each, not "
            f"{data.shape}. Flatten images with data.reshape(len(data), -1)."
        )
    if data.shape[1] > MAX_VARIABLES:
        raise ValueError(
            f"The data has {data.shape[1]:,} variables, and comparing every pair is limited to "
            f"{MAX_VARIABLES:,}. Use a fixed graph, such as balanced_tree or quad_tree."
        )
    outside = [column for column in categorical if column not in range(data.shape[1])]
    if outside:
        raise ValueError(
            f"categorical lists {outside[0]!r}, but the columns are 0-{data.shape[1] - 1}."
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

    The tables start at the rows `down` and the columns `across`.
    """

    def row_totals(x: np.ndarray) -> np.ndarray:
        return np.add.reduceat(x, across, axis=1)

    def column_totals(x: np.ndarray) -> np.ndarray:
        return np.add.reduceat(x, down, axis=0)

    def xlogx(x: np.ndarray) -> np.ndarray:
        return x * np.log(np.maximum(x, 1))

    left = row_totals(counts)
    right = column_totals(counts)
    total = column_totals(left)
    joint = column_totals(row_totals(xlogx(counts))) + xlogx(total)
    margins = column_totals(xlogx(left)) + row_totals(xlogx(right))
    degrees_of_freedom = (column_totals(np.sign(left)) - 1) * (row_totals(np.sign(right)) - 1)
    return np.maximum(joint - margins - degrees_of_freedom / 2, 0)
