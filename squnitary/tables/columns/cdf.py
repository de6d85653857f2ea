"""The distribution function of an ordered column: its transform, its cycle and its sentinels.

A sentinel is a far value that stands for "never" or "unknown", such as 9999-12-31 or an age of 999.
"""

import itertools
import re
from functools import cached_property

import msgspec
import numpy as np

from squnitary.tables.columns.cells import SECONDS
from squnitary.tables.columns.cycles import Cycle
from squnitary.tables.columns.grids import Grid
from squnitary.tables.columns.transforms import Transform

_INSIDE = 1e-9  # keeps the level of an ordinary value off the edge of a sentinel's bin
_LEAST_MASS = 1e-10  # of a day, below which the difference of two levels has too few digits
_LEAST_DISTANCE = 3  # from the ordinary values, in multiples of their whole range
_LEAST_ORDINARY = 5  # distinct values, beside which an unfamiliar one can be called far
_MOST_AT_ONE_END = 3  # as in 997, 998 and 999
_YEAR_9999 = float(np.datetime64("9999-01-01", "s").astype(np.int64))
_YEAR_2 = float(np.datetime64("0002-01-01", "s").astype(np.int64))


class Sentinel(msgspec.Struct, frozen=True):
    """A value of its own, which has a state to itself and takes part in no average.

    Attributes:
        value: In the column's unit.
        mass: Its probability, with nothing else known.
    """

    value: float
    mass: float


class Cdf(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """Maps a column's values to levels from 0 to 1, and back, elementwise.

    The sentinels take the levels at the two ends. The other values are called ordinary, and their
    transform is scaled to the levels between.

    Attributes:
        transform: The distribution function of the ordinary values, after `stretch`.
        cycle: The hours and weekdays on which the values fall.
        sentinels: Far values that stand for "never" or "unknown".
    """

    transform: Transform
    cycle: Cycle | None = None
    sentinels: tuple[Sentinel, ...] = ()

    def __post_init__(self) -> None:
        if self._masses.min(initial=1) <= 0 or self._masses.sum() >= 1:
            raise ValueError("Sentinels need masses between 0 and 1")

    @cached_property
    def sentinel_values(self) -> np.ndarray:
        """In order."""
        return np.array([sentinel.value for sentinel in self.sentinels])

    @property
    def ordinary_levels(self) -> tuple[float, float]:
        """The first and the last level of the ordinary values."""
        first = self._masses[self._is_low].sum()
        return first, first + self._ordinary_mass

    @property
    def spikes(self) -> np.ndarray:
        """The ordinary values that have a probability of their own, in order."""
        if self.cycle is None:
            return self.transform.spikes
        return self.cycle.unstretch(self.transform.spikes).round(3)

    @property
    def training_range(self) -> np.ndarray:
        """The least and the greatest ordinary value of the training rows."""
        margin = 0.5 if self.transform.integer else 0
        knots = self.transform.knots
        return self.unstretch(np.array([knots[0] + margin, knots[-1] - margin]))

    def is_sentinel(self, values: np.ndarray) -> np.ndarray:
        """Whether each value is a sentinel."""
        return np.isin(values, self.sentinel_values)

    def stretch(self, values: np.ndarray) -> np.ndarray:
        """Values on the scale that the transform was fitted on."""
        return values if self.cycle is None else self.cycle.stretch(values)

    def unstretch(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `stretch`."""
        return values if self.cycle is None else self.cycle.unstretch(values)

    def interval(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The levels that the values from `low` to `high`, both included, map to."""
        lower, upper = self._ordinary_interval(low, high)
        if not self.sentinels:
            return lower, upper
        below = np.cumsum([0, *self._masses])
        return (
            below[np.searchsorted(self.sentinel_values, low, "left")] + self._scaled(lower, low),
            below[np.searchsorted(self.sentinel_values, high, "right")] + self._scaled(upper, high),
        )

    def level(self, values: np.ndarray) -> np.ndarray:
        """A level in the bin of each value."""
        # An integer or a spike spans levels, and its ends may be edges. Its middle never is.
        levels = np.mean(self.interval(values, values), axis=0)
        # A value beyond a sentinel belongs with the ordinary ones all the same.
        first, last = self.ordinary_levels
        ordinary = np.clip(levels, first + _INSIDE, last - _INSIDE)
        return np.where(self.is_sentinel(values), levels, ordinary)

    def log_density(self, values: np.ndarray) -> np.ndarray:
        """The log density, or the log probability of an integer, a spike or a sentinel."""
        stretched = self.stretch(values)
        result = self.transform.log_density(stretched) + np.log(self._ordinary_mass)
        if self.cycle is not None:
            is_spike = np.isin(stretched, self.transform.spikes)
            result += np.where(is_spike, 0, self.cycle.log_slope(values))
        if self._stretches_dates:
            lower, upper = self._ordinary_interval(values, values)
            of_day = np.maximum(upper - lower, _LEAST_MASS)
            result = np.where(of_day > _LEAST_MASS, np.log(of_day * self._ordinary_mass), result)
        for sentinel, mass in zip(self.sentinel_values, self._masses, strict=True):
            result = np.where(values == sentinel, np.log(mass), result)
        return result

    def inverse(self, levels: np.ndarray) -> np.ndarray:
        """The value at each level."""
        first, last = self.ordinary_levels
        values = self._ordinary_inverse((levels - first) / self._ordinary_mass)
        if not self.sentinels:
            return values
        _, ends = self.interval(self.sentinel_values, self.sentinel_values)
        nearest = self.sentinel_values[np.searchsorted(ends[:-1], levels)]
        return np.where((levels < first) | (levels > last), nearest, values)

    def edges(self, bins: int, grid: Grid | None, gaps: np.ndarray) -> tuple[float, ...]:
        """Levels that cut the ordinary values into at most `bins` bins, and add one a sentinel."""
        edges = self.transform.edges(bins, grid, gaps)
        if self._stretches_dates:  # no day is cut in two
            days = np.unique(self._ordinary_inverse(np.array(edges[1:-1])))
            days = days[days > self.training_range[0].round()]
            edges = (0.0, *self._ordinary_interval(days, days)[0].tolist(), 1.0)
        if not self.sentinels:
            return edges
        ordinary = np.diff(edges) * self._ordinary_mass
        masses = [*self._masses[self._is_low], *ordinary, *self._masses[~self._is_low]]
        return (0.0, *np.cumsum(masses)[:-1].tolist(), 1.0)

    @cached_property
    def _masses(self) -> np.ndarray:
        return np.array([sentinel.mass for sentinel in self.sentinels])

    @property
    def _ordinary_mass(self) -> float:
        return 1 - self._masses.sum()

    @property
    def _is_low(self) -> np.ndarray:
        return self.sentinel_values < self.transform.knots[0]

    @property
    def _stretches_dates(self) -> bool:
        """Stretched dates are no integers, so their transform does not know that they are whole."""
        return self.cycle is not None and self.cycle.of_dates

    def _ordinary_interval(
        self, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._stretches_dates:
            low = np.ceil(low) - 0.5
            high = np.floor(high) + 0.5
        return self.transform.interval(self.stretch(low), self.stretch(high))

    def _ordinary_inverse(self, levels: np.ndarray) -> np.ndarray:
        values = self.unstretch(self.transform.inverse(levels))
        return np.floor(values + 0.5) if self._stretches_dates else values

    def _scaled(self, levels: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The ordinary mass below each value. What a tail has beyond a sentinel is left out."""
        first = self.sentinel_values[self._is_low].max(initial=-np.inf)
        last = self.sentinel_values[~self._is_low].min(initial=np.inf)
        return self._ordinary_mass * np.select([values >= last, values <= first], [1, 0], levels)


def fit_sentinels(values: np.ndarray, kind: str) -> tuple[Sentinel, ...]:
    """The sentinels among (rows,) values of an ordered `kind`, in increasing order.

    A sentinel lies far beyond all the other values. To tell it from an outlier, it must also
    repeat, or be a well-known one.
    """
    distinct, counts = np.unique(values, return_counts=True)
    # The most at both ends first: with sentinels at both, neither is far from all the rest.
    ends = range(_MOST_AT_ONE_END, -1, -1)
    for below, above in itertools.product(ends, ends):
        last = len(distinct) - above
        if last - below < 2:
            continue
        low = distinct[below]
        high = distinct[last - 1]
        outer = [*range(below), *range(last, len(distinct))]
        distances = np.maximum(low - distinct[outer], distinct[outer] - high)
        far = np.all(distances > _LEAST_DISTANCE * (high - low))
        # Zero is a real amount, however far the others are from it.
        repeats = (counts > 1) & ((distinct != 0) | (kind in SECONDS))
        repeats &= last - below >= _LEAST_ORDINARY
        if far and all(repeats[i] or _is_well_known(distinct[i], kind) for i in outer):
            return tuple(
                Sentinel(float(distinct[i]), float(counts[i] / len(values))) for i in outer
            )
    return ()


def _is_well_known(value: float, kind: str) -> bool:
    if kind in SECONDS:
        return not _YEAR_2 <= value * SECONDS[kind] < _YEAR_9999
    return bool(re.fullmatch(r"-?9{3,}\.[09]+", str(value)))
