"""The fitted monotone map from a numeric column to the unit interval: its smoothed CDF."""

from functools import cached_property

import msgspec
import numpy as np

_POWER = 3.0  # the mass beyond a distance d falls as d⁻³, so the mean and the variance exist
_WALL = 1e-9  # the mass beyond an end that looks like a hard bound
_SHIFTS = 4  # histograms that are averaged
_EDGE = 2 * _WALL  # levels stop this short of 0 and 1, so no draw passes a hard bound
_LEAST_BIN = 1e-6


class Transform(msgspec.Struct, frozen=True, dict=True):
    """A CDF that is linear from (knots[i], levels[i]) to the next, with a power tail at each end.

    A knot that appears twice is a spike: one value with a probability of its own. For integers
    the knots lie halfway between values, and k stands for the interval from k − ½ to k + ½.
    """

    knots: tuple[float, ...]
    levels: tuple[float, ...]
    tail_scales: tuple[float, float]
    integer: bool

    def __post_init__(self) -> None:
        x, u = self._curve
        shaped = len(x) == len(u) >= 2 and min(self.tail_scales) > 0
        if not (shaped and np.all(np.diff(x) >= 0) and np.all(np.diff([0, *u, 1]) > 0)):
            raise ValueError("A transform needs increasing knots and levels")

    @cached_property
    def _curve(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.knots), np.array(self.levels)

    @property
    def spikes(self) -> np.ndarray:
        x, _ = self._curve
        return x[1:][np.diff(x) == 0]

    def interval(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The levels that the values from `low` to `high`, both included, map to."""
        if self.integer:
            low, high = np.ceil(low) - 0.5, np.floor(high) + 0.5
        x, u = self._curve
        # At a spike interp takes the later knot; mirrored, it takes the earlier one.
        lower, upper = np.interp(-low, -x[::-1], u[::-1]), np.interp(high, x, u)
        return lower + self._tail_change(low), upper + self._tail_change(high)

    def log_density(self, values: np.ndarray) -> np.ndarray:
        """The log Jacobian at each value, or the log probability of an integer or a spike."""
        x, u = self._curve
        segment = np.clip(np.searchsorted(x, values) - 1, 0, len(x) - 2)
        with np.errstate(divide="ignore", invalid="ignore"):
            result = (np.log(np.diff(u)) - np.log(np.diff(x)))[segment]
            for (distance, mass), scale in zip(self._tails(values), self.tail_scales, strict=True):
                result = np.where(distance > 0, self._log_tail(distance, mass, scale), result)
            lower, upper = self.interval(values, values)
            return np.where(np.isin(values, self.spikes), np.log(upper - lower), result)

    def inverse(self, levels: np.ndarray) -> np.ndarray:
        x, u = self._curve
        levels = np.clip(np.asarray(levels, float), _EDGE, 1 - _EDGE)
        below = np.maximum(u[0] / levels, 1) ** (1 / _POWER) - 1
        above = np.maximum((1 - u[-1]) / (1 - levels), 1) ** (1 / _POWER) - 1
        values = np.interp(levels, u, x) - self.tail_scales[0] * below + self.tail_scales[1] * above
        return np.floor(values + 0.5) if self.integer else values

    def edges(self, bins: int) -> tuple[float, ...]:
        """Levels that cut the column into at most `bins` bins, narrower towards its ends.

        No integer or spike is cut in two.
        """
        even = np.arange(1, bins) / bins
        wanted = 0.2 * even + 0.8 * (1 - np.cos(np.pi * even)) / 2
        values = self.inverse(wanted)
        lower, upper = self.interval(values, values)
        found = np.unique(np.where(wanted - lower < upper - wanted, lower, upper))
        kept = (np.diff(found, prepend=0) > _LEAST_BIN) & (found < 1 - _LEAST_BIN)
        return (0.0, *found[kept].tolist(), 1.0)

    def _tails(self, values: np.ndarray) -> list[tuple[np.ndarray, float]]:
        """For each end, how far the values lie beyond it, and the mass of its tail."""
        return [
            (np.maximum(self.knots[0] - values, 0), self.levels[0]),
            (np.maximum(values - self.knots[-1], 0), 1 - self.levels[-1]),
        ]

    def _tail_change(self, values: np.ndarray) -> np.ndarray:
        below, above = (
            mass * (1 - (scale / (scale + distance)) ** _POWER)
            for (distance, mass), scale in zip(self._tails(values), self.tail_scales, strict=True)
        )
        return above - below

    def _log_tail(self, distance: np.ndarray, mass: float, scale: float) -> np.ndarray:
        start = scale + distance - (0.5 if self.integer else 0)
        log_beyond = np.log(mass) + _POWER * (np.log(scale) - np.log(start))
        if self.integer:
            return log_beyond + np.log(-np.expm1(-_POWER * np.log1p(1 / start)))
        return log_beyond + np.log(_POWER) - np.log(start)


def fit_transform(values: np.ndarray, integer: bool) -> Transform:
    """Frequent values keep their frequencies, and the rest are smoothed. Needs two distinct."""
    distinct, counts = np.unique(values, return_counts=True)
    half = 0.5 if integer else 0.0
    frequent = counts >= max(8, len(values) / 500) if integer else _spikes(counts)
    rest = np.where(frequent, 1, counts)
    knots, smooth = _smooth_cdf(distinct, rest, half)
    peaks, gathered = distinct[frequent], np.cumsum([0, *(counts - rest)[frequent]])
    x = np.union1d(np.floor(knots) + half if integer else knots, [peaks - half, peaks + half])
    before, after = (
        np.interp(x, knots, smooth) * rest.sum() + gathered[np.searchsorted(peaks, x, side)]
        for side in ("left", "right")
    )
    levels, first = np.unique(np.stack([before, after], axis=1), return_index=True)
    low, low_scale = _tail(distinct, counts, half)
    high, high_scale = _tail(-distinct[::-1], counts[::-1], half)
    levels = low + (1 - low - high) * levels / len(values)
    knots = tuple(x[first // 2].tolist())
    return Transform(knots, tuple(levels.tolist()), (low_scale, high_scale), integer)


def _spikes(counts: np.ndarray) -> np.ndarray:
    """Values far more common than their neighbours, which rounding alone does not explain."""
    padded = np.pad(counts, 1, mode="reflect")
    standing_out = counts >= 5 * np.maximum(padded[:-2], padded[2:])
    return (counts >= max(8, 0.03 * counts.sum())) & (standing_out | (len(counts) <= 12))


def _smooth_cdf(x: np.ndarray, counts: np.ndarray, half: float) -> tuple[np.ndarray, np.ndarray]:
    """An average of shifted histograms, whose bins hold fewer rows towards the ends."""
    x, ranks = x.copy(), (np.cumsum(counts) - counts / 2) / counts.sum()
    x[0], x[-1], ranks[0], ranks[-1] = x[0] - half, x[-1] + half, 0, 1
    bins = int(np.clip(counts.sum() ** 0.4, 2, 128))
    levels = (1 - np.cos(np.linspace(0, np.pi, bins * _SHIFTS + 1))) / 2
    levels = np.delete(levels, [1, -2])  # a bin of less than a row would be all noise
    knots = np.interp(levels, ranks, x)
    shifted = [np.r_[0, 1 + shift : len(knots) - 1 : _SHIFTS, -1] for shift in range(_SHIFTS)]
    cdf = np.mean([np.interp(knots, knots[edges], levels[edges]) for edges in shifted], axis=0)
    return knots, cdf


def _tail(x: np.ndarray, counts: np.ndarray, half: float) -> tuple[float, float]:
    """The mass and the scale of the tail below the smallest value."""
    scale = np.mean(x[min(5, len(x) - 1)] - x[: min(5, len(x) - 1)]) * (_POWER - 1)
    if x[0] == 0 or counts[0] >= 5:
        return _WALL, float(scale)
    if x[0] > 0:  # a positive column stays positive, but for one part in a thousand of this tail
        scale = min(scale, (x[0] + half) / 9)
    return 1 / (float(counts.sum()) + 2), float(scale)
