"""Fitting the description of an ordered column: numbers, dates or times."""

from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from squnitary.tables.columns.cdf import Cdf, Sentinel, fit_sentinels
from squnitary.tables.columns.cells import SECONDS
from squnitary.tables.columns.column import as_cell
from squnitary.tables.columns.cycles import fit_cycle
from squnitary.tables.columns.grids import Grid, fit_grid, fit_months
from squnitary.tables.columns.numbers import (
    AMOUNTS,
    EXAMPLES,
    FRACTIONAL,
    Form,
    Numbers,
    parse_ordered,
)
from squnitary.tables.columns.times import Zone, compact_digits, fit_clock, fit_zone
from squnitary.tables.columns.transforms import fit_transform, gaps_between_groups
from squnitary.tables.notes import first_cell

LARGEST_INTEGER = 2.0**51  # past it, doubles cannot hold the halves between integers
_MAX_BINS = 128
_BINS_PER_ROOT = 2
_MOST_NEW = 0.03  # the chance of a new value, up to which a column is taken to have no others
_MOST_VALUES = 1024
_LEAST_REPEATS = 4  # rows for each value, on average
_FEW_STEPS = 8  # between the quartiles. With fewer, rounding would move the mean of filled cells


def fit_ordered(
    name: str, cells: pd.Series, kind: Any, bounds: Any = None, rounded: bool = True
) -> Numbers | None:
    """Describe a column, or return None if it holds only one value.

    Args:
        name: The column's name.
        cells: Its cells, without holes.
        kind: "integer", "continuous", "duration" or "date". Dates with a clock become times.
        bounds: The declared (low, high), if any. An end that is None follows the data.
        rounded: Whether new values are rounded to the step that the cells have.

    Raises:
        ValueError: A cell is not of this kind or lies outside the bounds, or they are no range.
    """
    zone = fit_zone(cells) if kind == "date" else None
    values = parse_ordered(cells, kind, zone)
    if kind == "date" and np.any(values % 1):
        kind = "time"
        values = parse_ordered(cells, kind, zone)
    not_integers = (values % 1 > 0) | (np.abs(values) > LARGEST_INTEGER)
    if kind == "integer" and not_integers.any():
        raise ValueError(
            f"{first_cell(cells, not_integers)} is not an integer of at most 15 digits. "
            "Make the column continuous."
        )
    single_precision = str(cells.dtype).lower().startswith(("float32", "float["))
    declared = _parse_bounds(name, bounds, kind, zone)
    _require_within(cells, values, declared, single_precision)
    if values.min() == values.max():
        return None

    sentinels = fit_sentinels(values, kind)
    ordinary = values[~np.isin(values, [sentinel.value for sentinel in sentinels])]
    grid = fit_grid(ordinary, single_precision) if rounded else None
    if kind == "date":
        grid = fit_months(ordinary) or grid
    ends = np.array([ordinary.min(), ordinary.max()])
    if grid is not None:
        # This removes the error of single precision. A stray end stays where it is.
        ends = np.where(np.isclose(grid.round(ends), ends, 2e-7, 0), grid.round(ends), ends)
    ends = np.where(np.isnan(declared), ends, declared)
    quartiles = np.quantile(ordinary, [0.25, 0.75])
    is_coarse = grid and kind in AMOUNTS and np.ptp(quartiles) < _FEW_STEPS * grid.spacing
    digits: Any = compact_digits(cells) if kind in SECONDS else 0
    return replace(
        describe_values(name, kind, ordinary, grid, ends, sentinels),
        declared=tuple((~np.isnan(declared)).tolist()),
        is_coarse=bool(is_coarse),
        support=_support(ordinary, grid) if rounded else (),
        form=Form(zone, digits, fit_clock(cells) if kind == "duration" else None),
    )


def describe_values(
    name: str,
    kind: Any,
    ordinary: np.ndarray,
    grid: Grid | None,
    ends: np.ndarray,
    sentinels: tuple[Sentinel, ...] = (),
    **shape: Any,
) -> Numbers:
    """Fit the distribution and the bins of a column.

    Args:
        name: The column's name.
        kind: Its kind.
        ordinary: (rows,) its values but for the sentinels. At least two differ.
        grid: What they are rounded to.
        ends: (2,) the bounds of new values, which may be infinite.
        sentinels: The column's sentinels.
        shape: Further arguments of `fit_transform`.
    """
    if kind not in FRACTIONAL and grid is not None and grid.spacing <= 1:
        grid = None  # the other kinds come back in whole units as it is
    cycle = fit_cycle(ordinary, kind, grid.spacing if grid else 1)
    step = grid.spacing if grid is not None and kind in FRACTIONAL else 0
    if cycle is None:
        transform = fit_transform(ordinary, kind in ("integer", "date"), step, **shape)
    else:
        if cycle.of_dates:  # a busy date keeps its rows within the shortest stretched day
            step = 7 * np.delete(cycle.masses, cycle.closed).min()
        transform = fit_transform(cycle.stretch(ordinary), False, step)
    cdf = Cdf(transform, cycle, sentinels)
    bins = int(np.clip(_BINS_PER_ROOT * np.sqrt(len(ordinary)), 4, _MAX_BINS - len(sentinels)))
    low, high = (None if np.isinf(end) else end for end in ends.tolist())  # JSON has no infinity
    edges = cdf.edges(bins, None if cycle else grid, gaps_between_groups(cdf.stretch(ordinary)))
    # A bin that held only a tail would have no rows, and the fit would leave it next to no mass.
    below, above = 2 * np.array(shape.get("tails", (0, 0)))
    edges = (0.0, *(edge for edge in edges[1:-1] if below < edge < 1 - above), 1.0)
    return Numbers(name, kind, cdf, edges, bounds=(low, high), grid=grid)


def _support(values: np.ndarray, grid: Grid | None) -> tuple[float, ...]:
    """The values that occur, if they leave out steps and a new one is hardly to be expected.

    The share of values that were seen once is Good and Turing's estimate of that chance.
    """
    distinct, counts = np.unique(values if grid is None else grid.round(values), return_counts=True)
    is_closed = np.sum(counts == 1) <= _MOST_NEW * len(values) and len(distinct) <= _MOST_VALUES
    is_full = grid is not None and len(distinct) > np.ptp(distinct) / grid.spacing + 0.5
    repeats = len(values) >= _LEAST_REPEATS * len(distinct)
    return tuple(distinct.tolist()) if is_closed and repeats and not is_full else ()


def _parse_bounds(name: str, bounds: Any, kind: str, zone: Zone | None) -> np.ndarray:
    """(2,) in the column's unit, with NaN for an end that is not declared."""
    if bounds is None:
        return np.full(2, np.nan)
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(f"The bounds of {name!r} are (low, high), not {bounds!r}.")
    ends = []
    for end in bounds:
        if str(end) in ("inf", "-inf"):
            ends.append(float(end))
            continue
        try:
            ends.append(parse_ordered(as_cell(name, end), kind, zone)[0])
        except ValueError as error:
            wanted = EXAMPLES.get(kind, "a number")
            raise ValueError(f"The bound {end!r} of {name!r} is not {wanted}.") from error
    if ends[0] > ends[1]:
        raise ValueError(f"No value of {name!r} lies from {bounds[0]} to {bounds[1]}.")
    return np.array(ends)


def _require_within(
    cells: pd.Series, values: np.ndarray, declared: np.ndarray, single_precision: bool
) -> None:
    # In single precision, 0.1 is a little more than the bound 0.1.
    low, high = declared.astype(np.float32) if single_precision else declared
    outside = (values < low) | (values > high)
    if outside.any():
        raise ValueError(
            f"{first_cell(cells, outside)} lies outside the column's bounds. "
            "Correct it, mark it as missing, or widen the bounds."
        )
