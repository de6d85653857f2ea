"""How each kind of column maps to one variable of a circuit, and back.

The fields of these classes are stored in model files, so their names and tags cannot change.
"""

from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from squnitary.tables.columns.cdf import Cdf
from squnitary.tables.columns.cells import (
    SECONDS,
    as_numbers,
    as_seconds,
    as_truths,
    label,
    map_labels,
)
from squnitary.tables.columns.daily import DailyPattern
from squnitary.tables.columns.grids import Grid
from squnitary.tables.columns.sentinels import Sentinel
from squnitary.tables.columns.times import Zone, as_clock_seconds, as_compact, as_times
from squnitary.tables.columns.transforms import Transform
from squnitary.tables.notes import first_cell, note

MAX_STATES = 1024
_BOOLEAN_NOVELTY = 1e-6  # the probability of a third value in a boolean column
_SHOWN_LABELS = 4

Range = tuple[float, float]  # in a column's unit, with both ends included
ANY_VALUE: Range = (-np.inf, np.inf)


class Encoded(NamedTuple):
    """A column in the circuit's terms.

    Attributes:
        states: (rows,) each cell's state of the circuit's variable. NaN for a hole.
        log_factor: (rows,) its log probability or density within that state. 0 for a hole.
    """

    states: np.ndarray
    log_factor: np.ndarray


class Ignored(msgspec.Struct, frozen=True, tag="ignored"):
    """A column that the model leaves out. `kind` is the reason."""

    name: str
    kind: Literal["empty", "identifier", "dropped"]

    def describe(self) -> str:
        """The reason, in words."""
        reasons = {
            "empty": "has no values",
            "identifier": "hardly any value repeats",
            "dropped": "on request",
        }
        return f"not modelled: {reasons[self.kind]}"


class Categories(msgspec.Struct, frozen=True, tag="categories", omit_defaults=True):
    """An unordered column.

    Attributes:
        labels: False then true in a boolean column, and otherwise the commonest first.
        counts: How often training saw each label.
        most_states: Past this many, the rarest labels share the last state. The default is that of
            the files of version 1.
    """

    name: str
    kind: Literal["categorical", "boolean", "constant"]
    labels: tuple[bool | int | float | str, ...]
    counts: tuple[int, ...]
    most_states: Annotated[int, msgspec.Meta(ge=2, le=MAX_STATES)] = 64

    def __post_init__(self) -> None:
        if len(self.labels) != len(self.counts) or min(self.counts, default=0) < 1:
            raise ValueError(f"Column {self.name!r} needs a positive count for each label")

    @property
    def states(self) -> int:
        """The number of states of the circuit's variable."""
        return min(len(self.labels), self.most_states)

    @property
    def masses(self) -> np.ndarray:
        """(states,) the probability of each state, with nothing else known."""
        return np.bincount(self.label_states, self.counts) / sum(self.counts)

    @property
    def novelty(self) -> float:
        """The probability that a cell holds a new label, by Good and Turing's estimate."""
        if self.kind == "boolean":
            return _BOOLEAN_NOVELTY
        return (self.counts.count(1) + 1) / (sum(self.counts) + 2)

    @property
    def label_states(self) -> np.ndarray:
        """(labels,) the state of each label."""
        return np.minimum(np.arange(len(self.labels)), self.most_states - 1)

    @property
    def label_fractions(self) -> np.ndarray:
        """(labels,) the probability of each label within its state."""
        states = self.label_states
        return np.array(self.counts) / np.bincount(states, self.counts)[states]

    def parse(self, cells: pd.Series) -> np.ndarray:
        """(rows,) each cell's position among the labels. A hole or an unseen label gives NaN."""
        if self.kind == "boolean":
            return as_truths(cells)
        position_of = {label(value): position for position, value in enumerate(self.labels)}
        positions = map_labels(cells, lambda texts: [position_of.get(t, np.nan) for t in texts])
        if self.kind == "constant":
            # A constant has lost its kind, so try each: 1.50 is 1.5, and TRUE is true.
            for read in (as_numbers, as_truths, as_seconds):
                positions[read(cells) == read(pd.Series(self.labels))] = 0
        return positions

    def encode(self, cells: pd.Series) -> Encoded:
        """The cells as states. An unseen label gets a note, and no state, like a hole."""
        positions = self.parse(cells)
        known = ~np.isnan(positions)
        unseen = ~known & cells.notna().to_numpy()
        if unseen.any():
            cell = first_cell(cells, unseen)
            note(f"{cell} was not seen in training; it counts as rare and new.")
        positions = np.where(known, positions, 0).astype(int)
        states = np.where(known, self.label_states[positions], np.nan)
        factor = np.where(unseen, self.novelty, 1.0)
        factor[known] = (1 - self.novelty) * self.label_fractions[positions[known]]
        return Encoded(states, np.log(factor))

    def draw(self, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A label's position for each of (rows,) states. The last state holds several."""
        positions = states.astype(int)
        last = self.states - 1
        in_last = states == last
        fractions = self.label_fractions[last:]
        positions[in_last] += rng.choice(len(fractions), np.sum(in_last), p=fractions)
        return positions

    def decode(self, positions: np.ndarray) -> pd.Series:
        """The labels at (rows,) positions."""
        return pd.Series(self.labels).take(positions.astype(int)).reset_index(drop=True)

    def describe(self) -> str:
        """The first few labels."""
        shown = ", ".join(repr(value)[:24] for value in self.labels[:_SHOWN_LABELS])
        if len(self.labels) > _SHOWN_LABELS:
            return f"{shown}, … ({len(self.labels):,} in all)"
        return shown


class Numbers(msgspec.Struct, frozen=True, tag="numbers", dict=True, omit_defaults=True):
    """An ordered column. A date is a whole number of days, and a time is a number of seconds.

    The circuit sees which bin a value is in. Within a bin, the column follows its `cdf`.

    Attributes:
        transform: The distribution function of the values that are not sentinels.
        edges: The levels of `cdf` at which the bins meet, from 0 to 1.
        bounds: New values stay within them. None is no bound.
        grid: New values are rounded to it.
        sentinels: Far values that stand for "never" or "unknown".
        daily: The hours at which times occur.
        zone: The clock by which dates and times are counted. None is UTC.
        compact: The number of digits of dates that are written like 20240131, or else 0.
        at_most: The columns that this one never exceeds.
        gap_of: (a, b) if this is not a column of the table, but b − a.
    """

    name: str
    kind: Literal["integer", "continuous", "date", "time"]
    transform: Transform
    edges: tuple[float, ...]
    bounds: tuple[float | None, float | None] = (None, None)
    grid: Grid | None = None
    sentinels: tuple[Sentinel, ...] = ()
    daily: DailyPattern | None = None
    zone: Zone | None = None
    compact: Literal[0, 8, 12, 14] = 0
    at_most: tuple[str, ...] = ()
    gap_of: tuple[str, str] | None = None

    def __post_init__(self) -> None:
        if self.edges[:1] + self.edges[-1:] != (0, 1) or np.any(np.diff(self.edges) <= 0):
            raise ValueError(f"Column {self.name!r} needs edges that rise from 0 to 1")
        masses = [sentinel.mass for sentinel in self.sentinels]
        if min(masses, default=1) <= 0 or sum(masses) >= 1:
            raise ValueError(f"The sentinels of {self.name!r} need masses between 0 and 1")

    @cached_property
    def cdf(self) -> Cdf:
        """The column's distribution function, with nothing else known."""
        return Cdf(self.transform, self.daily, self.sentinels)

    @property
    def states(self) -> int:
        """The number of bins."""
        return len(self.edges) - 1

    @property
    def masses(self) -> np.ndarray:
        """(states,) the probability of each bin, with nothing else known."""
        return np.diff(self.edges)

    @property
    def ordinary_bins(self) -> np.ndarray:
        """(states,) false for the bin of a sentinel."""
        middles = np.array(self.edges[:-1]) + self.masses / 2
        first, last = self.cdf.ordinary_levels
        return (first < middles) & (middles < last)

    def parse(self, cells: pd.Series) -> np.ndarray:
        """(rows,) values in the column's unit. Raises a ValueError for a cell of another kind."""
        return parse_ordered(cells, self.kind, self.zone)

    def encode(self, cells: pd.Series) -> Encoded:
        """The cells as bins. Raises a ValueError for a cell of another kind."""
        values = self.parse(cells)
        if self.kind == "date":
            values = np.floor(values)
        fractional = values % 1 > 0
        if self.kind == "integer" and fractional.any():
            cell = first_cell(cells, fractional)
            note(f"{cell} is not an integer; it counts as the nearest one.")
            values = np.round(values)
        states = np.searchsorted(self.edges[1:-1], self.cdf.level(values))
        log_factor = self.cdf.log_density(values) - np.log(self.masses)[states]
        holes = np.isnan(values)
        return Encoded(np.where(holes, np.nan, states), np.where(holes, 0, log_factor))

    def limits(self, condition: Range = ANY_VALUE) -> Range:
        """Where new values may lie: within the bounds, unless the condition is wholly beyond."""
        low, high = condition
        if self.bounds[0] is not None:
            low = max(low, self.bounds[0])
        if self.bounds[1] is not None:
            high = min(high, self.bounds[1])
        return (low, high) if low <= high else condition

    def bin_levels(self, condition: Range = ANY_VALUE) -> tuple[np.ndarray, np.ndarray]:
        """(states,) the first and the last level of each bin that new values may have."""
        limited = np.clip(self.edges, *self.levels_of(self.limits(condition)))
        for_sentinels = np.clip(self.edges, *self.levels_of(condition))
        ordinary = self.ordinary_bins
        lower = np.where(ordinary, limited[:-1], for_sentinels[:-1])
        upper = np.where(ordinary, limited[1:], for_sentinels[1:])
        return lower, upper

    def levels_of(self, values: Range) -> tuple[float, float]:
        """The levels of `cdf` between which a range lies."""
        if values == ANY_VALUE:
            return (0, 1)
        levels = self.cdf.interval(np.array(values[:1]), np.array(values[1:]))
        lower, upper = np.clip(levels, 0, 1)[:, 0].tolist()
        return lower, upper

    def draw(
        self, states: np.ndarray, rng: np.random.Generator, condition: Range = ANY_VALUE
    ) -> np.ndarray:
        """A value in each of (rows,) bins, rounded, and within the bounds and the condition."""
        lower, upper = self.bin_levels(condition)
        bins = states.astype(int)
        values = self.cdf.inverse(rng.uniform(lower[bins], upper[bins]))
        return self.rounded(np.clip(values, *condition), *self.limits(condition))

    def rounded(
        self, values: np.ndarray, low: np.ndarray | float, high: np.ndarray | float
    ) -> np.ndarray:
        """(rows,) values as the column would hold them, from `low` to `high`. Sentinels stay."""
        if self.kind == "continuous" and self.grid is None:
            result = np.clip(self._without_idle_digits(values), low, high)
        else:
            grid = self.grid or Grid()
            first = grid.ceil(low)
            last = grid.floor(high)
            on_grid = np.clip(grid.round(values), first, last)
            # A range between two steps holds no value of the grid.
            result = np.where(first <= last, on_grid, np.clip(values, low, high))
        return np.where(self.cdf.is_sentinel(values), values, result)

    def decode(self, values: np.ndarray) -> pd.Series:
        """(rows,) values in the column's unit, as the column's own type."""
        if self.kind == "continuous":
            return pd.Series(values)
        if self.kind == "integer":
            return pd.Series(np.round(values).astype(np.int64))
        times = as_times(np.round(values) * SECONDS[self.kind])
        if self.compact:
            return as_compact(times, self.compact)
        return times if self.zone is None else self.zone.localize(times)

    def describe(self) -> str:
        """The range of the training values, and whatever else was found out about them."""
        ends = self.rounded(self.cdf.training_range, *self.limits())
        parts = [" to ".join(self._texts(ends))]
        if self.grid is not None:
            unit = {"date": " days", "time": " s"}.get(self.kind, "")
            parts.append(f"in steps of {self.grid.spacing:.12g}{unit}")
        if len(self.cdf.spikes):
            parts.append("spikes at " + ", ".join(self._texts(self.cdf.spikes)))
        if self.sentinels:
            parts.append("sentinels " + ", ".join(self.sentinel_texts()))
        if self.daily is not None:
            parts.append("with a daily pattern")
        if self.at_most:
            parts.append("at most " + " and ".join(map(repr, self.at_most)))
        if self.gap_of is not None:
            parts.append("a gap between columns")
        return ", ".join(parts)

    def sentinel_texts(self) -> list[str]:
        """The sentinels, for a message."""
        return self._texts(np.array([sentinel.value for sentinel in self.sentinels]))

    def _texts(self, values: np.ndarray) -> list[str]:
        return self.decode(values).astype(str).tolist()

    def _without_idle_digits(self, values: np.ndarray) -> np.ndarray:
        """Drop the digits that are worth less than a millionth of the column's probability."""
        digits = np.ceil(6 + self.cdf.log_density(values) / np.log(10))
        scale = 10.0 ** np.clip(digits, 0, 20)
        exact = (digits > 20) | np.isin(values, self.cdf.spikes)
        return np.where(exact, values, np.round(values * scale) / scale)


Column = Categories | Numbers | Ignored


def parse_ordered(cells: pd.Series, kind: str, zone: Zone | None = None) -> np.ndarray:
    """(rows,) cells as numbers in the unit of `kind`, by the clock of `zone`. NaN for a hole.

    Raises:
        ValueError: A cell is not a finite number, or not a date. The message names it.
    """
    values = as_clock_seconds(cells, zone) / SECONDS[kind] if kind in SECONDS else as_numbers(cells)
    unreadable = ~np.isfinite(values) & cells.notna().to_numpy()
    if unreadable.any():
        wanted = "a date such as 2024-01-31" if kind in SECONDS else "a finite number"
        raise ValueError(
            f"{first_cell(cells, unreadable)} is not {wanted}. "
            "Correct it, mark it as missing, or make the column categorical."
        )
    return values


def as_cell(name: str, value: Any) -> pd.Series:
    """A column of one cell. Its row is None, so that a message about it names no row."""
    return pd.Series([value], pd.Index([None], dtype=object), name=name, dtype=object)
