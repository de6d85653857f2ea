"""The fitted monotone map from a numeric column to the unit interval: its smoothed CDF.

A point of the unit interval is called a level.
"""

from functools import cached_property

import msgspec
import numpy as np
from scipy.special import pdtrc

from squnitary.bases.smoothing import (
    ROWS_IN_GAP,
    TAIL_POWER,
    TAIL_VALUES,
    are_wide,
    lower_tail_scale,
    part_groups,
    smooth_cdf,
)
from squnitary.tables.columns.grids import Grid

_MASS_BEYOND_BOUND = 1e-9  # the tail at an end that looks like a hard bound
_LEVEL_MARGIN = 2 * _MASS_BEYOND_BOUND  # from 0 and 1, so that no draw passes a hard bound
_LEAST_BIN = 1e-6
_MOST_PEAKS = 1000
_PEAK_CHANCE = 0.01  # that smoothing alone would give a value so many rows
_LEAST_PEAK_ROWS = 4


class Transform(msgspec.Struct, frozen=True, dict=True):
    """A CDF that is linear from (knots[i], levels[i]) to the next, with a power tail at each end.

    A knot that appears twice is a spike: one value with a probability of its own. For integers
    the knots lie halfway between values, and k stands for the interval from k − ½ to k + ½.
    The methods work elementwise on arrays of any shape.

    Attributes:
        tail_scales: The length scale of the lower tail, and of the upper one.
    """

    knots: tuple[float, ...]
    levels: tuple[float, ...]
    tail_scales: tuple[float, float]
    integer: bool

    def __post_init__(self) -> None:
        knots, levels = self._curve
        paired = len(knots) == len(levels) >= 2
        rising = np.all(np.diff(knots) >= 0) and np.all(np.diff([0, *levels, 1]) > 0)
        if not (paired and rising and min(self.tail_scales) > 0):
            raise ValueError("A transform needs increasing knots and levels")

    @cached_property
    def _curve(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.knots), np.array(self.levels)

    @property
    def spikes(self) -> np.ndarray:
        """The values that have a probability of their own, in order."""
        knots, _ = self._curve
        return knots[1:][np.diff(knots) == 0]

    def interval(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The levels that the values from `low` to `high`, both included, map to."""
        if self.integer:
            low = np.ceil(low) - 0.5
            high = np.floor(high) + 0.5
        knots, levels = self._curve
        # At a spike interp takes the later knot; mirrored, it takes the earlier one.
        lower = np.interp(-low, -knots[::-1], levels[::-1])
        upper = np.interp(high, knots, levels)
        return lower + self._level_in_tails(low), upper + self._level_in_tails(high)

    def log_density(self, values: np.ndarray) -> np.ndarray:
        """The log Jacobian at each value, or the log probability of an integer or a spike."""
        knots, levels = self._curve
        segment = np.clip(np.searchsorted(knots, values) - 1, 0, len(knots) - 2)
        # Each case is computed everywhere and then selected, so the unused ones may be infinite.
        with np.errstate(divide="ignore", invalid="ignore"):
            result = (np.log(np.diff(levels)) - np.log(np.diff(knots)))[segment]
            for distance, mass, scale in self._tails(values):
                result = np.where(distance > 0, self._log_tail(distance, mass, scale), result)
            lower, upper = self.interval(values, values)
            return np.where(np.isin(values, self.spikes), np.log(upper - lower), result)

    def inverse(self, levels: np.ndarray) -> np.ndarray:
        """The value at each level."""
        knots, knot_levels = self._curve
        levels = np.clip(np.asarray(levels, float), _LEVEL_MARGIN, 1 - _LEVEL_MARGIN)
        # How far into each tail the level lies, in units of that tail's scale.
        below = np.maximum(knot_levels[0] / levels, 1) ** (1 / TAIL_POWER) - 1
        above = np.maximum((1 - knot_levels[-1]) / (1 - levels), 1) ** (1 / TAIL_POWER) - 1
        low_scale, high_scale = self.tail_scales
        values = np.interp(levels, knot_levels, knots) - low_scale * below + high_scale * above
        return np.floor(values + 0.5) if self.integer else values

    def edges(self, bins: int, grid: Grid | None, gaps: np.ndarray) -> tuple[float, ...]:
        """Levels that cut the column into at most `bins` bins, narrower towards its ends.

        No integer or spike is cut in two, nor the values that round to one of the `grid`. No
        bin spans one of the values `gaps`, which part groups of rows that lie far apart.
        """
        gaps = gaps[: bins // 4]
        even = np.arange(1, bins - len(gaps)) / (bins - len(gaps))
        wanted = 0.2 * even + 0.8 * (1 - np.cos(np.pi * even)) / 2
        wanted = np.r_[wanted, np.mean(self.interval(gaps, gaps), axis=0)]
        values = self.inverse(wanted)
        margin = 0 if grid is None else grid.spacing / 2
        values = values if grid is None else grid.round(values)
        # Of integers, the one halfway between two steps goes with the lower.
        lower, upper = self.interval(
            values - margin + self.integer * bool(margin) / 4, values + margin
        )
        if grid is not None:  # a bin beyond the training values would hold nothing to draw
            lower = np.where(values - margin > self.knots[0] + self.integer, lower, upper)
            upper = np.where(values + margin < self.knots[-1] - self.integer, upper, lower)
        edges = np.unique(np.where(wanted - lower < upper - wanted, lower, upper))
        kept = (np.diff(edges, prepend=0) > _LEAST_BIN) & (edges < 1 - _LEAST_BIN)
        return (0.0, *edges[kept].tolist(), 1.0)

    def _tails(self, values: np.ndarray) -> list[tuple[np.ndarray, float, float]]:
        """For each end: how far the values lie beyond it, and the mass and scale of its tail."""
        return [
            (np.maximum(self.knots[0] - values, 0), self.levels[0], self.tail_scales[0]),
            (np.maximum(values - self.knots[-1], 0), 1 - self.levels[-1], self.tail_scales[1]),
        ]

    def _level_in_tails(self, values: np.ndarray) -> np.ndarray:
        """What a value beyond the knots adds to the level of the nearest knot."""
        below, above = (
            mass * (1 - (scale / (scale + distance)) ** TAIL_POWER)
            for distance, mass, scale in self._tails(values)
        )
        return above - below

    def _log_tail(self, distance: np.ndarray, mass: float, scale: float) -> np.ndarray:
        start = scale + distance - (0.5 if self.integer else 0)
        log_beyond = np.log(mass) + TAIL_POWER * (np.log(scale) - np.log(start))
        if self.integer:
            # The mass from start to start + 1. Far out, a plain difference would round to zero.
            return log_beyond + np.log(-np.expm1(-TAIL_POWER * np.log1p(1 / start)))
        return log_beyond + np.log(TAIL_POWER) - np.log(start)


def fit_transform(
    values: np.ndarray,
    integer: bool,
    step: float = 0,
    tails: tuple[float, float] = (0, 0),
    spikes: tuple[float, ...] = (),
) -> Transform:
    """A transform in which frequent values keep their frequencies, and the rest are smoothed.

    Args:
        values: (rows,) finite numbers, of which at least two differ.
        integer: Whether the column holds only integers.
        step: What other values are rounded to, if anything. A frequent value then stands for all
            that round to it, unless it is a spike.
        tails: The least mass below the smallest value, and above the greatest.
        spikes: Values that are spikes if they repeat at all.
    """
    distinct, counts = np.unique(values, return_counts=True)
    margin = 0.5 if integer else 0.0
    certain = counts >= max(8, len(values) / 500) if integer else _is_spike(counts)
    certain |= np.isin(distinct, spikes) & (counts > 1)
    half_step = margin or step / 2
    frequent = certain | _is_peak(distinct, counts, certain, half_step)
    radii = np.where(certain, margin, half_step)[frequent]

    # One row of each frequent value is smoothed with the rest. Its other rows make a step.
    smoothed_counts = np.where(frequent, 1, counts)
    smooth_knots, smooth_levels = smooth_cdf(distinct, smoothed_counts, margin)
    peaks = distinct[frequent]
    rows_in_peaks = np.cumsum([0, *(counts - smoothed_counts)[frequent]])

    body_knots = np.floor(smooth_knots) + margin if integer else smooth_knots
    # An end of the range stays one. The factor keeps rounding from making two peaks overlap.
    radii = radii if integer else radii * 0.999
    peak_ends = np.c_[peaks - radii, peaks + radii].ravel().clip(smooth_knots[0], smooth_knots[-1])
    rows_at_ends = rows_in_peaks.repeat(2)[1:-1]
    knots = np.union1d(body_knots, peak_ends)
    smooth_rows = np.interp(knots, smooth_knots, smooth_levels) * smoothed_counts.sum()
    rows_before = smooth_rows
    rows_after = smooth_rows
    if len(peaks):  # at a repeated point interp takes the later value; mirrored, the earlier
        rows_before = smooth_rows + np.interp(-knots, -peak_ends[::-1], rows_at_ends[::-1])
        rows_after = smooth_rows + np.interp(knots, peak_ends, rows_at_ends)
    # The two differ only at a spike, which so keeps its knot twice. It comes first, or a knot
    # that only rounding sets apart from it would take the place of one.
    order = np.argsort(~np.isin(knots, peak_ends), kind="stable")
    rows, first = np.unique(np.c_[rows_before, rows_after][order].round(6), return_index=True)
    knots = knots[order][first // 2]

    low_mass, low_scale = _lower_tail(distinct, counts, margin)
    high_mass, high_scale = _lower_tail(-distinct[::-1], counts[::-1], margin)
    scales = (low_scale, high_scale)
    if any(tails):  # whose mean distance is then the column's spread
        low_mass, high_mass = np.maximum((low_mass, high_mass), tails)
        scales = tuple(
            np.maximum(scales, np.sign(tails) * (TAIL_POWER - 1) * values.std()).tolist()
        )
    levels = low_mass + (1 - low_mass - high_mass) * rows / len(values)
    return Transform(tuple(knots.tolist()), tuple(levels.tolist()), scales, integer)


def _is_spike(counts: np.ndarray) -> np.ndarray:
    """Values far more common than their neighbours, which rounding alone does not explain."""
    padded = np.pad(counts, 1, mode="reflect")
    stands_out = counts >= 5 * np.maximum(padded[:-2], padded[2:])
    common = counts >= max(8, 0.03 * counts.sum())
    return common & (stands_out | (len(counts) <= 12))


def _is_peak(
    distinct: np.ndarray, counts: np.ndarray, certain: np.ndarray, half_step: float
) -> np.ndarray:
    """Values with more rows than a smooth density gives their step, such as round prices."""
    if not half_step:
        return np.zeros(len(counts), bool)
    smoothed_counts = np.where(certain, 1, counts)
    knots, levels = smooth_cdf(distinct, smoothed_counts, half_step)
    lower, upper = (np.interp(distinct + side * half_step, knots, levels) for side in (-1, 1))
    # The value is known to occur, so it is the further rows that count.
    is_peak = pdtrc(counts - 2.0, (upper - lower) * smoothed_counts.sum()) < _PEAK_CHANCE
    is_apart = np.diff(distinct) > 1.999 * half_step  # which a value off the steps is not
    is_peak &= np.r_[True, is_apart] & np.r_[is_apart, True] | (counts > counts.sum() / 200)
    most = np.sort(counts[is_peak])[-_MOST_PEAKS - 1 : -_MOST_PEAKS].sum()
    return is_peak & (counts >= _LEAST_PEAK_ROWS) & (counts > most)


def gaps_between_groups(values: np.ndarray) -> np.ndarray:
    """The middle of each gap that parts (rows,) values into groups, the longest first."""
    distinct = np.unique(values)
    gaps = np.diff(distinct)
    places = np.flatnonzero(part_groups(distinct))
    return (distinct[places] + gaps[places] / 2)[np.argsort(-gaps[places])]


def _lower_tail(distinct: np.ndarray, counts: np.ndarray, margin: float) -> tuple[float, float]:
    """The mass and the scale of the tail below the smallest value."""
    scale = lower_tail_scale(distinct)
    smallest = distinct[0]
    if smallest == 0 or counts[0] >= 5:
        # A few dozen rows do not prove a bound, but for that of zero.
        doubt = min(0.9 ** counts.sum(), 1 / (counts.sum() + 2)) if smallest else 0
        return max(_MASS_BEYOND_BOUND, doubt), float(scale)
    if smallest > 0:
        # A positive column stays positive, but for one part in a thousand of this tail.
        scale = min(scale, (smallest + margin) / 9)
    # A whole row beyond an outlier would double its share of the draws, which stay within bounds.
    rows = ROWS_IN_GAP if are_wide(distinct, counts, margin)[:TAIL_VALUES].any() else 1
    return rows / (float(counts.sum()) + 2), float(scale)
