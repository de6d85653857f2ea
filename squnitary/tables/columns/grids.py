"""The evenly spaced values that a column is rounded to: cents, halves, thousands, months."""

from collections.abc import Callable

import msgspec
import numpy as np

_MOST_DECIMALS = 18
_MONTH_DAYS = 365.2425 / 12
_SLACK = 1e-6  # of a step, by which a float may miss the grid value that it stands for
_MOST_STRAYS = 0.005  # the fraction of rows off the grid, such as averages among readings
_LEAST_EVIDENCE = np.log(1e6)  # a coarser step is taken if chance explains it once in a million


class Grid(msgspec.Struct, frozen=True, omit_defaults=True):
    """The values (origin + k · step) / 10^decimals, for all integers k.

    The fields are integers so that a value comes out as the very float that its text would give.

    Attributes:
        months: Whether the values are dates, and `origin` and `step` count months since 1970.
        day: Then the days from the first of the month. −1 is the last day of the month before.
    """

    decimals: int = 0
    step: int = 1
    origin: int = 0
    months: bool = False
    day: int = 0

    def __post_init__(self) -> None:
        if not (0 <= self.decimals <= _MOST_DECIMALS and self.step >= 1):
            raise ValueError("A grid needs a positive step, and from 0 to 18 decimals")

    @property
    def spacing(self) -> float:
        """The distance between neighbouring values."""
        return self.step * _MONTH_DAYS if self.months else self.step / 10**self.decimals

    def round(self, values: np.ndarray) -> np.ndarray:
        """The nearest grid value to each."""
        return self._move(values, np.round)

    def ceil(self, values: np.ndarray | float) -> np.ndarray:
        """The first grid value at or above each."""
        return self._move(values, lambda steps: np.ceil(steps - _SLACK))

    def floor(self, values: np.ndarray | float) -> np.ndarray:
        """The last grid value at or below each."""
        return self._move(values, lambda steps: np.floor(steps + _SLACK))

    def _move(self, values: np.ndarray | float, to_whole: Callable) -> np.ndarray:
        if self.months:
            months = _as_months(np.asarray(values, float) - self.day)
            moved = self.origin + self.step * to_whole((months - self.origin) / self.step)
            return _first_days(moved) + self.day
        scale = 10.0**self.decimals
        steps = to_whole((np.asarray(values) * scale - self.origin) / self.step)
        return (self.origin + steps * self.step) / scale


def fit_grid(values: np.ndarray, single_precision: bool = False) -> Grid | None:
    """The coarsest grid that the values give evidence for, or None if they use all their digits.

    Args:
        values: (rows,) finite numbers.
        single_precision: Whether they were once stored as 32-bit floats.
    """
    # Arithmetic leaves errors in the last digits of a double, as in 7.904999999999999.
    relative_error = 1.2e-7 if single_precision else 2e-14
    distinct, counts = np.unique(values, return_counts=True)
    # The commonest value says nothing: a run of zeros lies on every grid.
    telling_rows = len(values) - counts.max()
    for decimals in range(_MOST_DECIMALS + 1):
        scaled = distinct * 10.0**decimals
        tolerance = relative_error * np.abs(scaled)
        if tolerance.max() > 0.1:  # from here on, any number would pass
            return None
        on_grid = np.abs(scaled - np.round(scaled)) <= tolerance
        if counts[~on_grid].sum() <= _MOST_STRAYS * telling_rows:
            units = np.round(scaled[on_grid]).astype(np.int64)
            step = max(int(np.gcd.reduce(np.diff(units))), 1)
            if telling_rows * np.log(step) < _LEAST_EVIDENCE:
                step = 1
            return Grid(decimals, step, int(units[0]) % step)
    return None


def fit_months(days: np.ndarray) -> Grid | None:
    """The grid of (rows,) dates that all fall on one day of the month, or on its last."""
    counts = np.unique(days, return_counts=True)[1]
    for day in (0, -1, int(np.median(days - _first_days(np.floor(_as_months(days)))))):
        months = _as_months(days - day)
        is_on_grid = months % 1 == 0
        if len(counts) > 2 and np.mean(~is_on_grid) <= _MOST_STRAYS:
            whole = np.unique(months[is_on_grid]).astype(int)
            step = max(int(np.gcd.reduce(np.diff(whole))), 1)
            return Grid(0, step, int(whole[0]) % step, months=True, day=day)
    return None


def _first_days(months: np.ndarray) -> np.ndarray:
    """Days since 1970, from whole months since then. What is not finite stays."""
    is_finite = np.isfinite(months)
    dates = np.where(is_finite, months, 0).astype(int).astype("datetime64[M]")
    return np.where(is_finite, dates.astype("datetime64[D]").astype(float), months)


def _as_months(days: np.ndarray) -> np.ndarray:
    """Months since 1970, with a fraction for the days after the first."""
    dates = np.floor(np.nan_to_num(days, posinf=0, neginf=0)).astype(int).astype("datetime64[D]")
    months = dates.astype("datetime64[M]").astype(float)
    first = _first_days(months)
    return months + (days - first) / (_first_days(months + 1) - first)
