"""Ordered columns: numbers, dates, times and durations, with a state for each bin."""

from functools import cached_property
from typing import Any, Literal

import msgspec
import numpy as np
import pandas as pd

from squnitary.tables.columns.cdf import Cdf
from squnitary.tables.columns.cells import SECONDS, as_numbers
from squnitary.tables.columns.column import (
    Column,
    Condition,
    Encoded,
    as_cell,
    is_several,
    stand_in_below,
)
from squnitary.tables.columns.grids import Grid
from squnitary.tables.columns.times import (
    Clock,
    Zone,
    as_clock_seconds,
    as_compact,
    as_durations,
    as_times,
    compact_digits,
    fit_clock,
)
from squnitary.tables.notes import first_cell, note

AMOUNTS = ("integer", "continuous")
FRACTIONAL = ("continuous", "duration")  # the kinds that do not come in whole units
EXAMPLES = {
    **dict.fromkeys(SECONDS, "a date such as 2024-01-31"),
    "duration": "a time such as 08:30 or 0:47:50",
}
ANY_VALUE = np.array([-np.inf, np.inf])
_NARROWEST_RANGE = 1e-8  # a range with less probability than this counts as a point
_LEAST_TAIL = 1e-16  # a level cannot come nearer to 1


class Form(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a column holds its dates, times or durations.

    Attributes:
        zone: The clock by which dates and times are counted. None is UTC.
        compact: The number of digits of dates that are written like 20240131, or else 0.
        clock: How durations are written.
    """

    zone: Zone | None = None
    compact: Literal[0, 6, 8, 12, 14] = 0
    clock: Clock | None = None


class Numbers(Column, frozen=True, tag="numbers"):
    """An ordered column. A date is a whole number of days. Times and durations are in seconds.

    The circuit sees which bin a value is in. Within a bin, the column follows its `cdf`.

    Attributes:
        cdf: The column's distribution function, with nothing else known.
        edges: The levels of `cdf` at which the bins meet, from 0 to 1.
        bounds: New values stay within them. None is no bound.
        declared: Whether the user gave each bound.
        grid: New values are rounded to it.
        support: If training has shown all the values that occur, those. New values are among them.
        is_coarse: Whether its steps are so large that a mean is not rounded to them.
        form: How its cells are written.
    """

    kind: Literal["integer", "continuous", "date", "time", "duration"]
    cdf: Cdf
    edges: tuple[float, ...]
    bounds: tuple[float | None, float | None] = (None, None)
    declared: tuple[bool, bool] = (False, False)
    grid: Grid | None = None
    support: tuple[float, ...] = ()
    is_coarse: bool = False
    form: Form = Form()

    def __post_init__(self) -> None:
        if self.edges[:1] + self.edges[-1:] != (0, 1) or np.any(np.diff(self.edges) <= 0):
            raise ValueError(f"Column {self.name!r} needs edges that rise from 0 to 1")
        if np.any(np.diff(self.support) <= 0):
            raise ValueError(f"The values of {self.name!r} must rise")

    @cached_property
    def masses(self) -> np.ndarray:  # pyright: ignore[reportIncompatibleMethodOverride]
        return np.diff(self.edges)

    @property
    def stand_in(self) -> float | None:
        if self.kind not in AMOUNTS and not self.form.compact:
            return None
        taken = [*self.cdf.training_range, *self.cdf.sentinel_values]
        return -1.0 if self.form.compact else stand_in_below(round(min(taken), 9), max(taken))

    @property
    def is_whole(self) -> bool:
        """Whether each value has a probability, and not a density."""
        return self.kind in ("integer", "date")

    @property
    def is_code(self) -> bool:
        """Whether it holds a few scattered numbers of one length, such as 200, 301 and 404."""
        if self.kind != "integer" or not self.support or self.support[0] < 100:
            return False
        first, last = self.support[0], self.support[-1]
        is_sparse = 4 * len(self.support) * self.step < last - first
        is_long = first >= 10_000 and self.step == 1  # such as a year and its week
        return (is_sparse or is_long) and len(str(int(first))) == len(str(int(last)))

    @property
    def steps(self) -> Grid | None:
        """The evenly spaced values that new cells may have, or None for any."""
        return self.grid or (None if self.kind in FRACTIONAL else Grid())

    @property
    def step(self) -> float:
        """The distance between those, or 0."""
        return 0 if self.steps is None else self.steps.spacing

    @property
    def ordinary_bins(self) -> np.ndarray:
        """(states,) false for the bin of a sentinel."""
        middles = np.array(self.edges[:-1]) + self.masses / 2
        first, last = self.cdf.ordinary_levels
        return (first < middles) & (middles < last)

    def parse(self, cells: pd.Series) -> np.ndarray:
        return parse_ordered(cells, self.kind, self.form.zone)

    def read(self, cells: pd.Series) -> np.ndarray:
        values = self.parse(cells)
        if self.kind == "integer" and np.any(values % 1 > 0):
            cell = first_cell(cells, values % 1 > 0)
            note(f"{cell} is not an integer; it counts as the nearest one.")
        return values

    def ordinary(self, values: np.ndarray) -> np.ndarray:
        """The values, with NaN in place of a sentinel."""
        return np.where(self.cdf.is_sentinel(values), np.nan, values)

    def encode(self, values: np.ndarray) -> Encoded:
        if self.is_whole:
            values = np.floor(values) if self.kind == "date" else np.round(values)
        states = np.searchsorted(self.edges[1:-1], self.cdf.level(values))
        log_factor = self.cdf.log_density(values) - np.log(self.masses)[states]
        holes = np.isnan(values)
        return Encoded(np.where(holes, np.nan, states), np.where(holes, 0, log_factor))

    def limits(self, condition: Condition = None, firm: bool = False) -> np.ndarray:
        """Where new values may lie: within the bounds, unless the condition is wholly beyond.

        The `firm` bounds are only those that the user gave, and the sign of a positive column.
        """
        condition = ANY_VALUE if condition is None else condition
        bounds = np.array(self.bounds, float)
        if firm:
            # Files of version 2 do not say which were given, but the others end the training range.
            given = self.declared | ~np.isclose(bounds, self.cdf.training_range, 1e-6, 1e-6)
            sign = 0 if bounds[0] >= 0 and self.kind not in SECONDS else np.nan
            bounds = np.where(given, bounds, [sign, np.nan])
        limits = np.array([np.fmax(condition[0], bounds[0]), np.fmin(condition[1], bounds[1])])
        return limits if limits[0] <= limits[1] else condition

    def bin_levels(self, condition: Condition = None) -> tuple[np.ndarray, np.ndarray]:
        """(states,) the first and the last level of each bin that new values may have."""
        limited = np.clip(self.edges, *self._levels_of(self.limits(condition)))
        for_sentinels = np.clip(self.edges, *self._levels_of(condition))
        ordinary = self.ordinary_bins
        lower = np.where(ordinary, limited[:-1], for_sentinels[:-1])
        upper = np.where(ordinary, limited[1:], for_sentinels[1:])
        return lower, upper

    def draw(
        self, states: np.ndarray, uniforms: np.ndarray, condition: Condition = None
    ) -> np.ndarray:
        lower, upper = self.bin_levels(condition)
        bins = states.astype(int)
        values = self.cdf.inverse(lower[bins] + uniforms * (upper - lower)[bins])
        values = values if condition is None else np.clip(values, *condition)
        return self.rounded(values, *self.limits(condition))

    def on_steps(self, values: np.ndarray) -> np.ndarray:
        """The values rounded to the column's step, if it has one."""
        return values if self.steps is None else self.steps.round(values)

    def on_support(self, values: np.ndarray) -> np.ndarray:
        """The nearest value that occurs, where those are known. One beyond them all stays."""
        if not self.support:
            return values
        support = np.array(self.support)
        nearest = support[np.searchsorted((support[1:] + support[:-1]) / 2, values)]
        return np.where((support[0] < values) & (values < support[-1]), nearest, values)

    def rounded(
        self, values: np.ndarray, low: float, high: float, is_mean: bool = False
    ) -> np.ndarray:
        """(rows,) values as the column would hold them, from `low` to `high`. Sentinels stay.

        A mean may lie between the values that occur, but still on the column's steps.
        """
        grid = self.steps
        if grid is None:
            result = np.clip(self._without_idle_digits(values), low, high)
        else:
            first = grid.ceil(low)
            last = grid.floor(high)
            on_grid = np.clip(grid.round(values), first, last)
            # A range between two steps holds no value of the grid.
            result = np.where(first <= last, on_grid, np.clip(values, low, high))
        if not is_mean or self.kind not in AMOUNTS:
            nearest = self.on_support(values.clip(low, high))
            fits = np.isin(nearest, self.support) & (low <= nearest) & (nearest <= high)
            result = np.where(fits, nearest, result)
        if self.cdf.cycle is not None:
            result = self.cdf.cycle.on_open_days(result, low, high)
        return np.where(self.cdf.is_sentinel(values), values, result)

    def decode(self, values: np.ndarray, like: pd.Series | None = None) -> pd.Series:
        like = like if like is not None and like.count() else None
        if self.form.clock is not None:
            return (self.form.clock if like is None else fit_clock(like)).write(values)
        if self.kind not in SECONDS:
            are_integers = self.kind == "integer" and not np.any(values % 1)
            return pd.Series(values.astype(np.int64) if are_integers else values)
        times = as_times(np.round(values) * SECONDS[self.kind])
        digits = self.form.compact if like is None else compact_digits(like)
        if digits:
            return as_compact(times, digits)
        return times if self.form.zone is None else self.form.zone.localize(times)

    def log_tail(self, values: np.ndarray) -> np.ndarray:
        levels = self.cdf.level(values)
        first, last = self.cdf.ordinary_levels
        tails = 2 * np.maximum(np.minimum(levels - first, last - levels), _LEAST_TAIL)
        of_sentinels = self.masses[np.searchsorted(self.edges[1:-1], levels)]
        return np.nan_to_num(np.log(np.where(self.cdf.is_sentinel(values), of_sentinels, tails)))

    def parse_condition(self, given: Any) -> np.ndarray:
        """A value is a range with equal ends. An end that is None is open."""
        ends = list(given) if is_several(given) else [given, given]
        if len(ends) != 2 or isinstance(given, set | frozenset):
            raise ValueError(f"A range for {self.name!r} is (low, high), not {given!r}.")
        low, high = (
            far if end is None or end == far else self.parse(as_cell(self.name, end))[0]
            for end, far in zip(ends, ANY_VALUE.tolist(), strict=True)
        )
        if self.is_whole and not is_several(given):
            if self.kind == "integer" and low % 1:
                raise ValueError(f"Column {self.name!r} holds integers, and {given} is not one.")
            low = high = np.floor(low)
        if self.is_whole:
            low = np.ceil(low)
            high = np.floor(high)
        if not low <= high:
            raise ValueError(f"No value of {self.name!r} lies from {ends[0]} to {ends[1]}.")
        return np.array([low, high])

    def only_value(self, condition: np.ndarray) -> float:
        return condition[0] if condition[0] == condition[1] else np.nan

    def is_point(self, condition: np.ndarray) -> bool:
        """Whether a range is too narrow to tell one part of it from another."""
        return bool(np.ptp(self._levels_of(condition)) <= _NARROWEST_RANGE)

    def meets(self, values: np.ndarray, condition: np.ndarray) -> np.ndarray:
        return (condition[0] <= values) & (values <= condition[1])

    def fractions(self, condition: np.ndarray) -> np.ndarray:
        lower, upper = self._levels_of(condition)
        if self.is_point(condition):
            return np.arange(self.states) == np.searchsorted(self.edges[1:-1], lower)
        return np.diff(np.clip(self.edges, lower, upper)) / self.masses

    def describe(self) -> str:
        """The range of the training values, and whatever else was found out about them."""
        ends = self.rounded(self.cdf.training_range, *self.limits())
        parts = [" to ".join(self.texts(ends))]
        if self.grid is not None and self.grid.months:
            parts.append(f"in steps of {self.grid.step} months")
        elif self.grid is not None:
            unit = {"date": " days", "time": " s", "duration": " s"}.get(self.kind, "")
            parts.append(f"in steps of {self.grid.spacing:.12g}{unit}")
        if self.support:
            parts.append(f"only {len(self.support):,} values")
        if len(self.cdf.spikes):
            parts.append("spikes at " + ", ".join(self.texts(self.cdf.spikes)))
        if self.cdf.sentinels:
            parts.append("sentinels " + ", ".join(self.texts(self.cdf.sentinel_values)))
        if self.cdf.cycle is not None:
            parts.append("with a daily or weekly pattern")
        return ", ".join(parts)

    def texts(self, values: np.ndarray) -> list[str]:
        """Values, for a message."""
        return self.decode(values).astype(str).tolist()

    def _levels_of(self, condition: Condition) -> np.ndarray:
        """The two levels of `cdf` between which a range lies."""
        if condition is None or np.isinf(condition).all():
            return np.array([0.0, 1.0])
        return np.clip(self.cdf.interval(condition[:1], condition[1:]), 0, 1)[:, 0]

    def _without_idle_digits(self, values: np.ndarray) -> np.ndarray:
        """Drop the digits that are worth less than a millionth of the column's probability."""
        digits = np.ceil(6 + self.cdf.log_density(values) / np.log(10))
        scale = 10.0 ** np.clip(digits, 0, 20)
        exact = (digits > 20) | np.isin(values, self.cdf.spikes)
        return np.where(exact, values, np.round(values * scale) / scale)


def parse_ordered(cells: pd.Series, kind: str, zone: Zone | None = None) -> np.ndarray:
    """(rows,) cells as numbers in the unit of `kind`, by the clock of `zone`. NaN for a hole.

    Raises:
        ValueError: A cell is not a finite number, or not a date. The message names it.
    """
    if kind in SECONDS:
        values = as_clock_seconds(cells, zone) / SECONDS[kind]
    else:
        values = as_durations(cells) if kind == "duration" else as_numbers(cells)
    unreadable = ~np.isfinite(values) & cells.notna().to_numpy()
    if unreadable.any():
        raise ValueError(
            f"{first_cell(cells, unreadable)} is not {EXAMPLES.get(kind, 'a finite number')}. "
            "Correct it, mark it as missing, or make the column categorical."
        )
    return values
