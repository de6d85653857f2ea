"""The hours of the day at which a column's times occur.

A bin of a long column of times spans days, so the circuits cannot see the hour. Instead each day
is stretched where times are common and squeezed where they are rare, which leaves the times evenly
spread. The column's transform is fitted to the stretched times. The map is monotone, so ranges and
quantiles carry over, and its slope is a factor of the density.
"""

import msgspec
import numpy as np
from scipy.special import chdtrc

DAY = 86_400
_HOUR = 3600
_LEAST_DAYS = 3  # the bins of a shorter column are fine enough by themselves
_SIGNIFICANCE = 1e-3


class DailyPattern(msgspec.Struct, frozen=True):
    """The probability of each hour. The methods work elementwise on seconds.

    Attributes:
        masses: 24 positive numbers that sum to one.
        start: The second of the day at which the first hour starts.
    """

    masses: tuple[float, ...]
    start: float

    def __post_init__(self) -> None:
        if len(self.masses) != 24 or min(self.masses) <= 0 or abs(sum(self.masses) - 1) > 1e-9:
            raise ValueError("A daily pattern needs 24 positive masses that sum to one")

    def stretch(self, seconds: np.ndarray) -> np.ndarray:
        """From the clock to stretched time."""
        return self._map_days(seconds, _HOUR * np.arange(25), self._stretched_hours)

    def unstretch(self, seconds: np.ndarray) -> np.ndarray:
        """From stretched time to the clock."""
        return self._map_days(seconds, self._stretched_hours, _HOUR * np.arange(25))

    def log_slope(self, seconds: np.ndarray) -> np.ndarray:
        """The log derivative of `stretch`."""
        return np.log(24 * np.array(self.masses))[_hours(np.nan_to_num(seconds), self.start)]

    @property
    def _stretched_hours(self) -> np.ndarray:
        return DAY * np.cumsum([0, *self.masses])

    def _map_days(self, seconds: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
        finite = np.isfinite(seconds)  # the open end of a range stays open
        within_day = (np.where(finite, seconds, 0) - self.start) % DAY
        return np.where(
            finite, seconds - within_day + np.interp(within_day, source, target), seconds
        )


def fit_daily_pattern(seconds: np.ndarray, spacing: float) -> DailyPattern | None:
    """The pattern of (rows,) times that are rounded to `spacing`, or None if they show none."""
    if np.ptp(seconds) < _LEAST_DAYS * DAY or spacing >= DAY:
        return None
    # The hours start half a step early, so that rounding moves no draw into another hour.
    start = float(seconds[0] % min(spacing, _HOUR) - min(spacing, _HOUR) / 2)
    counts = np.bincount(_hours(seconds, start), minlength=24)
    expected = len(seconds) / 24
    if chdtrc(23, np.sum((counts - expected) ** 2) / expected) > _SIGNIFICANCE:
        return None
    # As for labels, the hours that were seen once tell how much is left for those never seen.
    weights = counts + (np.sum(counts == 1) + 0.1) / 24
    return DailyPattern(tuple((weights / weights.sum()).tolist()), start)


def _hours(seconds: np.ndarray, start: float) -> np.ndarray:
    return ((seconds - start) // _HOUR % 24).astype(int)
