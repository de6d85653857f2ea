"""Coarse counts of a table's columns and pairs. A model keeps them, to compare its draws with.

The fields of these classes are stored in model files, so their names cannot change.
"""

import itertools

import msgspec
import numpy as np
import pandas as pd
from scipy.special import rel_entr

from squnitary.tables.columns.categories import Categories
from squnitary.tables.columns.column import Column, Described, modelled_columns
from squnitary.tables.columns.numbers import Numbers

GROUPS = 16  # the most for a column
MOST_COLUMNS = 60
MOST_PAIRS = 12
_TAIL = 0.005  # of the ordinary values at each end, which the outer groups take in


class ColumnTally(msgspec.Struct, frozen=True):
    """`cuts` are where an ordered column's groups meet. Labels are grouped by their position."""

    name: str
    cuts: tuple[float, ...]
    counts: tuple[int, ...]


class PairTally(msgspec.Struct, frozen=True):
    """`first` and `second` are places among the columns' tallies, and the axes of `counts`."""

    first: int
    second: int
    counts: tuple[tuple[int, ...], ...]


class Tallies(msgspec.Struct, frozen=True):
    """The first `MOST_COLUMNS` modelled columns, and the pairs that depend most on each other."""

    columns: tuple[ColumnTally, ...]
    pairs: tuple[PairTally, ...]


def tally(columns: Described, frame: pd.DataFrame, like: Tallies | None = None) -> Tallies:
    """Count the rows of `frame`, in the groups and pairs of `like` if that is given."""
    shown = shown_columns(columns)
    all_cuts = (
        [_cuts(column) for column in shown] if like is None else [c.cuts for c in like.columns]
    )
    groups = []
    tallies = []
    for column, cuts in zip(shown, all_cuts, strict=True):
        groups.append(_groups(column, cuts, frame.loc[:, column.name]))
        counts = np.bincount(groups[-1] + 1, minlength=_group_count(column, cuts) + 1)[1:]
        tallies.append(ColumnTally(column.name, cuts, tuple(counts.tolist())))

    def pair(first: int, second: int) -> PairTally:
        shape = len(tallies[first].counts) + 1, len(tallies[second].counts) + 1
        cells = np.ravel_multi_index((groups[first] + 1, groups[second] + 1), shape)
        counts = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)[1:, 1:]
        return PairTally(first, second, tuple(map(tuple, counts.tolist())))

    if like is not None:
        return Tallies(tuple(tallies), tuple(pair(each.first, each.second) for each in like.pairs))
    pairs = itertools.starmap(pair, itertools.combinations(range(len(shown)), 2))
    return Tallies(
        tuple(tallies), tuple(sorted(pairs, key=_information, reverse=True)[:MOST_PAIRS])
    )


def shown_columns(columns: Described) -> list[Column]:
    """The columns that are counted."""
    modelled = modelled_columns(columns).values()
    return [c for c in modelled if c.is_written and c.kind != "constant"][:MOST_COLUMNS]


def are_sound(tallies: Tallies, columns: Described) -> bool:
    """Whether stored tallies have the shapes that these columns give."""
    shown = shown_columns(columns)
    if [column.name for column in shown] != [each.name for each in tallies.columns]:
        return False
    sizes = {}
    for place, (column, each) in enumerate(zip(shown, tallies.columns, strict=True)):
        sizes[place] = _group_count(column, each.cuts)
        if len(each.counts) != sizes[place]:
            return False
    return all(
        [len(row) for row in pair.counts] == [sizes.get(pair.second)] * sizes.get(pair.first, 1)
        and pair.first in sizes
        for pair in tallies.pairs
    )


def _cuts(column: Column) -> tuple[float, ...]:
    """Equally far apart, and halfway between the values that the column's step allows."""
    if not isinstance(column, Numbers):
        return ()
    first, last = column.cdf.ordinary_levels
    low, high = column.cdf.inverse(first + (last - first) * np.array([_TAIL, 1 - _TAIL]))
    if low == high:
        low, high = column.cdf.training_range
    step = column.grid.spacing if column.grid else float(column.is_whole)
    if not step:
        return tuple(np.unique(np.linspace(low, high, GROUPS + 1)[1:-1]).tolist())
    low, high = column.rounded(np.array([low, high]), *column.limits(), is_mean=True)
    steps = max(round((high - low) / step), 1) + 1
    size = -(-steps // GROUPS)
    return tuple((low + step * (size * np.arange(1.0, -(-steps // size)) - 0.5)).tolist())


def _group_count(column: Column, cuts: tuple[float, ...]) -> int:
    return min(len(column.labels), GROUPS) if isinstance(column, Categories) else len(cuts) + 1


def _groups(column: Column, cuts: tuple[float, ...], cells: pd.Series) -> np.ndarray:
    """(rows,) the group of each cell, and −1 for a hole or a new label."""
    values = column.parse(cells)
    is_labelled = isinstance(column, Categories)
    groups = np.minimum(values, GROUPS - 1) if is_labelled else np.searchsorted(cuts, values)
    return np.where(np.isnan(values), -1, groups).astype(np.int16)


def _information(pair: PairTally) -> float:
    """The mutual information, less what chance gives it (Miller and Madow, 1955)."""
    counts = np.array(pair.counts, float)
    rows = max(counts.sum(), 1)
    by_row = counts.sum(axis=1)
    by_column = counts.sum(axis=0)
    freedom = np.count_nonzero(counts) - np.count_nonzero(by_row) - np.count_nonzero(by_column) + 1
    return float(rel_entr(counts, np.outer(by_row, by_column) / rows).sum() - freedom / 2) / rows
