"""Pairs of columns of which one is at most the other, such as a start and an end.

Bins that are weeks wide cannot show that an end follows its start by days. So the gap between the
two becomes one more column of the model. It is worked out from the table, and never written.
"""

from collections.abc import Collection, Sequence
from graphlib import CycleError, TopologicalSorter

import numpy as np
import pandas as pd
from msgspec.structs import replace

from squnitary.tables.columns.cells import SECONDS
from squnitary.tables.columns.grids import fit_grid
from squnitary.tables.columns.kinds import Column, Numbers
from squnitary.tables.columns.names import require_column
from squnitary.tables.columns.ordered import describe_values
from squnitary.tables.notes import first_cell

Pair = tuple[str, str]  # the lower column and the higher one

_LEAST_ROWS = 30  # with both cells, to find a pair by itself
_LEAST_VALUES = 20  # in each column. The circuits learn the order of fewer as it is
_SCREENED_ROWS = 100  # rule out nearly every pair, before all the rows are compared
_MOST_EXCEPTIONS = 0.01  # the fraction of rows that may break the order of two dates
# The order says something only if unrelated rows would often break it. Dates are nearly always
# meant to be compared, so they need less of that than numbers do.
_LEAST_OVERLAP_OF_DATES = 0.01
_LEAST_OVERLAP_OF_NUMBERS = 0.25


def with_pairs(
    columns: Sequence[Column], frame: pd.DataFrame, declared: Collection[Pair]
) -> tuple[Column, ...]:
    """The columns with their order recorded, and after them a column for each gap.

    Args:
        columns: The descriptions of the frame's columns.
        frame: The training rows.
        declared: (a, b) where the user says that a is at most b.

    Raises:
        ValueError: A declared pair cannot be compared, a row breaks it, or the pairs form a circle.
    """
    ordered = {column.name: column for column in columns if isinstance(column, Numbers)}
    for pair in declared:
        _require_comparable(pair, ordered, [column.name for column in columns])
    if len(ordered) < 2:
        return tuple(columns)
    values = {name: _ordinary_values(column, frame) for name, column in ordered.items()}
    for low, high in declared:
        broken = values[low] > values[high]
        if broken.any():
            raise ValueError(
                f"{first_cell(frame.loc[:, low], broken)} is more than {high!r}. "
                "Correct it, or mark one of the two as missing."
            )
    candidates = [(low, high) for low, high in declared]
    if _has_circle(candidates):
        raise ValueError("The columns that are at most each other form a circle. Leave one out.")
    for pair in _find_pairs(ordered, values):
        if pair not in candidates and not _has_circle([*candidates, pair]):
            candidates.append(pair)

    gaps = []
    names = {column.name for column in columns}
    closest = _closest_pairs(candidates, ordered, values)
    for low, high in closest:
        gap = _fit_gap(ordered[low], ordered[high], frame, names)
        names.add(gap.name)
        gaps.append(gap)
    # Only gaps and the user's word bind new rows. Other orders that hold here may be accidents.
    for low, high in dict.fromkeys([*candidates[: len(declared)], *closest]):
        if not np.any(values[low] > values[high]):
            ordered[low] = replace(ordered[low], at_most=(*ordered[low].at_most, high))
    return (*(ordered.get(column.name, column) for column in columns), *gaps)


def gap_columns(columns: Sequence[Column]) -> list[tuple[Numbers, Numbers, Numbers]]:
    """Each gap, with the lower and the higher column of its pair."""
    ordered = {column.name: column for column in columns if isinstance(column, Numbers)}
    return [
        (gap, ordered[gap.gap_of[0]], ordered[gap.gap_of[1]])
        for gap in ordered.values()
        if gap.gap_of
    ]


def with_gaps(columns: Sequence[Column], frame: pd.DataFrame) -> pd.DataFrame:
    """The frame with each gap whose pair it has. A hole or a sentinel leaves a hole in the gap."""
    gaps = {
        gap.name: _gap_values(low, high, frame)
        for gap, low, high in gap_columns(columns)
        if low.name in frame.columns and high.name in frame.columns
    }
    return frame.assign(**gaps) if gaps else frame


def require_sound_pairs(columns: Sequence[Column]) -> None:
    """Raise a ValueError unless stored pairs name ordered columns, and form no circle."""
    ordered = {column.name: column for column in columns if isinstance(column, Numbers)}
    pairs = [(column.name, high) for column in ordered.values() for high in column.at_most]
    pairs += [column.gap_of for column in ordered.values() if column.gap_of]
    if any(name not in ordered for pair in pairs for name in pair) or _has_circle(pairs):
        raise ValueError("Its pairs of columns are inconsistent")


def _require_comparable(pair: Pair, ordered: dict[str, Numbers], names: list[str]) -> None:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(f"at_most holds pairs of columns, such as ('start', 'end'), not {pair!r}.")
    for name in pair:
        require_column(name, names)
        if name not in ordered:
            raise ValueError(
                f"Column {name!r} cannot be compared: it is not modelled as numbers or dates."
            )
    low, high = pair
    if _unit(ordered[low]) != _unit(ordered[high]):
        raise ValueError(
            f"Columns {low!r} and {high!r} cannot be compared. Both must hold numbers, both dates, "
            "or both times, and in one time zone."
        )


def _unit(column: Numbers) -> tuple[int, str | None]:
    return SECONDS.get(column.kind, 0), column.zone.name if column.zone else None


def _ordinary_values(column: Numbers, frame: pd.DataFrame) -> np.ndarray:
    values = column.parse(frame.loc[:, column.name])
    return np.where(column.cdf.is_sentinel(values), np.nan, values)


def _gap_values(low: Numbers, high: Numbers, frame: pd.DataFrame) -> np.ndarray:
    gaps = _ordinary_values(high, frame) - _ordinary_values(low, frame)
    if high.transform.integer:
        return gaps.round()
    # Equal gaps must be equal floats to form a spike, and 0.3 − 0.1 is not 0.4 − 0.2.
    if low.grid and high.grid:
        return gaps.round(max(low.grid.decimals, high.grid.decimals))
    return gaps


def _has_circle(pairs: Collection[Pair]) -> bool:
    graph = TopologicalSorter()
    for low, high in pairs:
        graph.add(high, low)
    try:
        graph.prepare()
    except CycleError:
        return True
    return False


def _find_pairs(ordered: dict[str, Numbers], values: dict[str, np.ndarray]) -> list[Pair]:
    """The pairs of one kind whose order holds in the rows, and not just from their ranges."""
    names = [name for name in ordered if len(pd.unique(values[name])) > _LEAST_VALUES]
    first_rows = np.array([values[name][:_SCREENED_ROWS] for name in names])
    lowest_tenth = np.array([np.nanquantile(values[name], 0.1) for name in names])
    pairs = []
    for low, own_rows in zip(names, first_rows, strict=True):
        possible = np.sum(own_rows > first_rows, axis=1) <= _SCREENED_ROWS / 10
        if ordered[low].kind not in SECONDS:
            # Columns that overlap only in their outer tenths overlap too little.
            possible &= np.nanquantile(values[low], 0.9) > lowest_tenth
        for high in (names[i] for i in np.flatnonzero(possible)):
            alike = ordered[low].kind == ordered[high].kind
            if low == high or not alike or _unit(ordered[low]) != _unit(ordered[high]):
                continue
            if _is_ordered(values[low], values[high], dates=ordered[low].kind in SECONDS):
                pairs.append((low, high))
    return pairs


def _is_ordered(low: np.ndarray, high: np.ndarray, dates: bool) -> bool:
    complete = ~np.isnan(low + high)
    if complete.sum() < _LEAST_ROWS:
        return False
    low = low[complete]
    high = high[complete]
    exceptions = np.mean(low > high)
    if exceptions > (_MOST_EXCEPTIONS if dates else 0):
        return False
    # The chance that the lower cell of one row exceeds the higher cell of another.
    overlap = np.searchsorted(np.sort(high), low).mean() / len(high)
    return overlap - exceptions >= (_LEAST_OVERLAP_OF_DATES if dates else _LEAST_OVERLAP_OF_NUMBERS)


def _closest_pairs(
    pairs: list[Pair], ordered: dict[str, Numbers], values: dict[str, np.ndarray]
) -> list[Pair]:
    """For each higher column, the pair whose gap varies least.

    A column is scored through its gap, so it can have only one. An integer and a continuous column
    have none, since the gap's density would stand in for a probability.
    """
    closest: dict[str, tuple[float, str]] = {}
    for low, high in pairs:
        gaps = values[high] - values[low]
        gaps = gaps[~np.isnan(gaps)]
        if ordered[low].kind == ordered[high].kind and len(gaps) > 1:
            closest[high] = min(closest.get(high, (np.inf, "")), (float(gaps.std()), low))
    return [(low, high) for high, (_, low) in closest.items()]


def _fit_gap(low: Numbers, high: Numbers, frame: pd.DataFrame, taken: Collection[str]) -> Numbers:
    name = f"{high.name} - {low.name}"
    while name in taken:
        name += "'"
    gaps = _gap_values(low, high, frame)
    gaps = gaps[~np.isnan(gaps)]
    grid = fit_grid(gaps)
    ends = np.array([gaps.min(), gaps.max()])
    if ends[0] == ends[1]:
        # A transform needs two values. The bounds keep the made-up one out of every draw.
        gaps = np.append(gaps, ends[1] + 1)
    kind = "integer" if high.transform.integer else "continuous"
    return describe_values(name, kind, gaps, grid, ends, gap_of=(low.name, high.name))
