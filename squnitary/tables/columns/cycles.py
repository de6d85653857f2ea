"""The hours of the day and the days of the week on which a column's dates and times fall.

A bin of a long column spans weeks, so the circuits see neither. Instead each day or week is
stretched where values are common and squeezed where they are rare, which leaves them evenly
spread. The column's transform is fitted to the stretched values. The map is monotone, so ranges and
quantiles carry over, and its slope is a factor of the density.
"""

import msgspec
import numpy as np
import pandas as pd
from scipy.special import chdtrc

DAY = 86_400
_HOUR = 3600
_LEAST_DAYS = 3  # the bins of a shorter column are fine enough by themselves
_LEAST_WEEKS = 4
_SIGNIFICANCE = 1e-3
_CLOSED_SHARE = 0.03  # of the average slot


class Cycle(msgspec.Struct, frozen=True, omit_defaults=True):
    """The probability of each slot of a day or a week. The methods work elementwise.

    Attributes:
        masses: Positive numbers that sum to one: for times 24 or 168 hours, and for dates 7 days.
        start: Where a first slot starts, in the column's unit.
        closed: The weekdays that never occur, as days since 1970 modulo 7.
    """

    masses: tuple[float, ...]
    start: float
    closed: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        masses = self.masses
        if len(masses) not in (7, 24, 168) or min(masses) <= 0 or abs(sum(masses) - 1) > 1e-9:
            raise ValueError("A cycle needs 7, 24 or 168 positive masses that sum to one")

    @property
    def of_dates(self) -> bool:
        """Whether the unit is the day, and not the second."""
        return len(self.masses) == 7

    def stretch(self, values: np.ndarray) -> np.ndarray:
        """From the clock to stretched time."""
        return self._map(values, *self._slot_edges)

    def unstretch(self, values: np.ndarray) -> np.ndarray:
        """From stretched time to the clock."""
        return self._map(values, *self._slot_edges[::-1])

    def log_slope(self, values: np.ndarray) -> np.ndarray:
        """The log derivative of `stretch`."""
        slots = (np.nan_to_num(values) - self.start) // self._slot % len(self.masses)
        return np.log(len(self.masses) * np.array(self.masses))[slots.astype(int)]

    def is_closed(self, values: np.ndarray) -> np.ndarray:
        """Whether each value falls on a weekday or an hour that hardly ever occurs."""
        return ~np.isnan(values) & (self.log_slope(values) < np.log(_CLOSED_SHARE))

    def on_open_days(
        self, values: np.ndarray, low: np.ndarray | float, high: np.ndarray | float
    ) -> np.ndarray:
        """Values moved by whole days to the nearest open one from `low` to `high`, if any."""
        day = 1 if self.of_dates else DAY
        result = values
        for shift in (6, -6, 5, -5, 4, -4, 3, -3, 2, -2, 1, -1, 0) if self.closed else ():
            moved = values + shift * day
            is_open = ~np.isin(moved // day % 7, self.closed)
            result = np.where(is_open & (low <= moved) & (moved <= high), moved, result)
        return result

    @property
    def _slot(self) -> int:
        return 1 if self.of_dates else _HOUR

    @property
    def _slot_edges(self) -> tuple[np.ndarray, np.ndarray]:
        """On the clock, and in stretched time."""
        edges = self._slot * np.arange(len(self.masses) + 1)
        return edges, edges[-1] * np.cumsum([0, *self.masses])

    def _map(self, values: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        finite = np.isfinite(values)  # the open end of a range stays open
        within = (np.where(finite, values, 0) - self.start) % (self._slot * len(self.masses))
        return np.where(finite, values - within + np.interp(within, source, target), values)


def fit_cycle(values: np.ndarray, kind: str, spacing: float) -> Cycle | None:
    """The cycle of (rows,) values of a `kind` that are rounded to `spacing`, if they show one."""
    if kind == "date" and spacing == 1:
        weekdays = _weekday_counts(values)
        return None if weekdays is None else Cycle(_masses(weekdays), -0.5, _closed(weekdays))
    if kind != "time" or np.ptp(values) < _LEAST_DAYS * DAY or spacing >= DAY:
        return None
    # The hours start half a step early, so that rounding moves no draw into another hour.
    start = float(values[0] % min(spacing, _HOUR) - min(spacing, _HOUR) / 2)
    hours = np.bincount(((values - start) // _HOUR % 24).astype(int), minlength=24)
    is_even = chdtrc(23, np.sum((hours - hours.mean()) ** 2) / hours.mean()) > _SIGNIFICANCE
    weekdays = _weekday_counts(values // DAY)
    if weekdays is None:
        return None if is_even else Cycle(_masses(hours), start)
    masses = np.outer(_masses(weekdays), _masses(np.ones(24) if is_even else hours))
    return Cycle(tuple(masses.ravel().tolist()), start, _closed(weekdays))


def _weekday_counts(days: np.ndarray) -> np.ndarray | None:
    """(7,) rows, or None if the weekdays are alike. A test on ranks ignores a few busy dates."""
    counts = np.bincount((days - days.min()).astype(int))
    if len(counts) < 7 * _LEAST_WEEKS or counts.min() == counts.max():
        return None
    ranks = pd.Series(counts).rank()
    between = ranks.groupby(np.arange(len(counts)) % 7).transform("mean").var()
    if chdtrc(6, (len(counts) - 1) * between / ranks.var()) > _SIGNIFICANCE:  # Kruskal and Wallis
        return None
    return np.bincount(days.astype(int) % 7, minlength=7)


def _masses(counts: np.ndarray) -> tuple[float, ...]:
    # As for labels, the slots that were seen once tell how much is left for those never seen.
    weights = counts + (np.sum(counts == 1) + 0.1) / len(counts)
    return tuple((weights / weights.sum()).tolist())


def _closed(weekdays: np.ndarray) -> tuple[int, ...]:
    return tuple(np.flatnonzero(weekdays == 0).tolist())
