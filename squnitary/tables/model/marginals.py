"""The distribution of one column in each of some rows, and its summaries in the column's values."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from squnitary.tables.columns.categories import Categories
from squnitary.tables.columns.column import Column, Condition
from squnitary.tables.columns.numbers import AMOUNTS, Numbers

_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_NODES = (np.arange(256) + 0.5) / 256  # of the midpoint rule within a bin
_TINY = 1e-300  # stands in for a divisor of zero


@dataclass(frozen=True)
class Shares:
    """Of an unordered column: the (rows, labels) probabilities."""

    column: Categories
    probs: np.ndarray

    def guess(self, method: str) -> np.ndarray:
        """(rows,) the likeliest label's position, whatever the method."""
        return self.probs.argmax(axis=1).astype(float)

    def certainty(self, level: float) -> np.ndarray:
        """(rows, 1) its probability, whatever the level."""
        return self.probs.max(axis=1, keepdims=True)

    def describe(self) -> pd.Series:
        """The first row's probabilities, the likeliest label first."""
        labels = pd.Index(self.column.decode(np.arange(self.probs.shape[1])), name=self.column.name)
        probabilities = pd.Series(self.probs[0], labels, name="probability")
        return probabilities.sort_values(ascending=False, kind="stable")

    def among(self, allowed: np.ndarray) -> Self:
        """Given that the label is one of the (rows, labels) or (labels,) `allowed`."""
        probs = (self.probs + 1e-30) * allowed
        return type(self)(self.column, probs / probs.sum(axis=1, keepdims=True))

    def given(self, positions: np.ndarray) -> Self:
        """Given the (rows,) labels that are known."""
        is_known = np.isfinite(positions)[:, None]
        return self.among(~is_known | (positions[:, None] == np.arange(self.probs.shape[1])))

    def through(self, source: "Shares", table: np.ndarray, rate: float) -> Self:
        """As a lookup gives it from its source. `self` counts where the (labels,) table is NaN."""
        told = np.flatnonzero(~np.isnan(table))
        shape = len(table), len(self.column.labels)
        kept = source.probs @ csr_array(
            (np.ones(len(told)), (told, table[told].astype(int))), shape
        )
        # An exception has any other label, in proportion to its count.
        shares = np.array(self.column.counts) / sum(self.column.counts)
        odds = kept / np.maximum(1 - shares, _TINY)
        broken = shares * (odds.sum(axis=1, keepdims=True) - odds)
        untold = source.probs[:, np.isnan(table)].sum(axis=1, keepdims=True)
        return type(self)(self.column, (1 - rate) * kept + rate * broken + untold * self.probs)


class _Ordered:
    """Of an ordered column. Each method returns an array with an entry for each row."""

    column: Numbers

    def mean(self) -> np.ndarray:
        """The mean of the values that are not sentinels."""
        raise NotImplementedError

    def sd(self) -> np.ndarray:
        """The standard deviation of those."""
        raise NotImplementedError

    def quantile(self, q: float | np.ndarray) -> np.ndarray:
        """The rounded quantile at `q`, which is one number or one for each row."""
        raise NotImplementedError

    def mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The probability of rounding to a value from `low` to `high`, both (rows,)."""
        raise NotImplementedError

    def guess(self, method: str) -> np.ndarray:
        """The "median", or the "mean" as the column would hold it. Codes have no mean."""
        column = self.column
        if method == "median" or column.is_code:
            return self.quantile(0.5)
        means = self.mean()
        guesses = column.rounded(means, -np.inf, np.inf, is_mean=True)
        if column.is_coarse and column.steps:
            guesses = means.round(column.steps.decimals + 3)
        if not column.cdf.sentinels:
            return guesses
        # The mean stands for all the ordinary values, so a sentinel must be likelier than those.
        sentinels = column.cdf.sentinel_values
        masses = np.array([self.mass(*np.full((2, len(means)), value)) for value in sentinels])
        is_likelier = masses.max(axis=0) > 1 - masses.sum(axis=0)
        return np.where(is_likelier, sentinels[masses.argmax(axis=0)], guesses)

    def certainty(self, level: float) -> np.ndarray:
        """(rows, 2) the ends of a central interval.

        An end that is an integer or a spike holds probability of its own. It is left out where
        that brings the interval's probability nearer to `level`.
        """
        low = self.quantile((1 - level) / 2)
        high = self.quantile((1 + level) / 2)
        up_to_low = self.mass(np.full_like(low, -np.inf), low)
        from_high = self.mass(high, np.full_like(high, np.inf))
        # The next values with any weight to speak of, short of the median.
        inner_low = self.quantile(np.minimum(up_to_low + 1e-3, 0.5))
        inner_high = self.quantile(np.maximum(1 - from_high - 1e-3, 0.5))
        options = np.array(list(itertools.product((low, inner_low), (high, inner_high))))
        errors = [np.abs(self.mass(*ends) - level) for ends in options]
        return options[np.argmin(errors, axis=0), :, np.arange(len(low))]

    def describe(self) -> pd.Series:
        """The first row's mean, sd, quantiles, and the probability of each spike and sentinel."""
        column = self.column
        statistics: dict[str, Any] = {}
        if column.kind not in AMOUNTS:
            statistics["mean"] = column.decode(self.mean().round())[0]
        else:
            statistics["mean"] = self.mean()[0]
            statistics["sd"] = self.sd()[0]
        for q in _QUANTILES:
            statistics[f"{q:.0%}"] = column.decode(self.quantile(q))[0]
        for point in np.sort([*column.cdf.spikes, *column.cdf.sentinel_values])[:, None]:
            statistics[f"P({column.decode(point)[0]})"] = self.mass(point, point)[0]
        return pd.Series(statistics, name=column.name, dtype=object).rename_axis("statistic")


@dataclass(frozen=True)
class Histogram(_Ordered):
    """An ordered column's (rows, bins) probabilities, and the range that it is known to lie in."""

    column: Numbers
    probs: np.ndarray
    condition: Condition = None

    def mean(self) -> np.ndarray:
        # On the stretched scale, the mean of office hours does not fall in the night between.
        cdf = self.column.cdf
        return cdf.unstretch(self._ordinary_probs @ cdf.stretch(self._node_values).mean(axis=1))

    def sd(self) -> np.ndarray:
        between_bins = (self._node_values.mean(axis=1) - self.mean()[:, None]) ** 2
        within_bins = self._node_values.var(axis=1)
        return np.sqrt((self._ordinary_probs * (between_bins + within_bins)).sum(axis=1))

    def quantile(self, q: float | np.ndarray) -> np.ndarray:
        rows = np.arange(len(self.probs))
        cumulative = self.probs.cumsum(axis=1)
        bins = (cumulative[:, :-1] < np.reshape(q, (-1, 1))).sum(axis=1)
        fraction = 1 - (cumulative[rows, bins] - q) / np.maximum(self.probs[rows, bins], _TINY)
        # A monotone map carries quantiles to quantiles. The very edge of a bin could give the
        # integer or the spike of the next one.
        return self.column.draw(bins, fraction.clip(1e-7, 1 - 1e-7), self.condition)

    def mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        margin = self.column.grid.spacing / 2 if self.column.grid else 0
        start, end = self.column.cdf.interval(low[:, None] - margin, high[:, None] + margin)
        lower, upper = self._bin_levels
        inside = np.clip(upper, start, end) - np.clip(lower, start, end)
        return (self.probs * inside / np.maximum(upper - lower, _TINY)).sum(axis=1)

    @cached_property
    def _bin_levels(self) -> tuple[np.ndarray, np.ndarray]:
        return self.column.bin_levels(self.condition)

    @cached_property
    def _node_values(self) -> np.ndarray:
        """(bins, nodes) equally likely values of each bin."""
        lower, upper = self._bin_levels
        values = self.column.cdf.inverse(lower[:, None] + (upper - lower)[:, None] * _NODES)
        return self.column.on_support(values) if self.condition is None else values

    @property
    def _ordinary_probs(self) -> np.ndarray:
        """(rows, bins) given that the value is no sentinel, unless it is sure to be one."""
        if not self.column.cdf.sentinels:
            return self.probs
        probs = self.probs * self.column.ordinary_bins
        total = probs.sum(axis=1, keepdims=True)
        return np.where(total > 0, probs / np.maximum(total, _TINY), self.probs)


@dataclass(frozen=True)
class Draws(_Ordered):
    """An ordered column's (rows, draws) values, with NaN for a draw that does not count."""

    column: Numbers
    values: np.ndarray

    def mean(self) -> np.ndarray:
        # From one of the values, so that equal ones have exactly that mean.
        origin = np.fmin.reduce(self._ordinary, axis=1)
        return origin + _mean_of_rows(self._ordinary - origin[:, None])

    def sd(self) -> np.ndarray:
        return np.sqrt(_mean_of_rows((self._ordinary - self.mean()[:, None]) ** 2))

    def quantile(self, q: float | np.ndarray) -> np.ndarray:
        places = np.clip(np.ceil(q * self._counts) - 1, 0, self._counts - 1).astype(int)
        return self._sorted[np.arange(len(places)), places]

    def mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        inside = (low[:, None] <= self.values) & (self.values <= high[:, None])
        return inside.sum(axis=1) / self._counts

    def certainty(self, level: float) -> np.ndarray:
        # A new value falls among k of n draws with probability (k − 1) / (n + 1), and not k / n.
        return super().certainty(min(level + 1 / self.values.shape[1], 1))

    @cached_property
    def _sorted(self) -> np.ndarray:
        return np.sort(self.values, axis=1)

    @cached_property
    def _counts(self) -> np.ndarray:
        return np.maximum(np.sum(~np.isnan(self.values), axis=1), 1)

    @cached_property
    def _ordinary(self) -> np.ndarray:
        """Without the sentinels, unless a row has nothing else."""
        ordinary = self.column.ordinary(self.values)
        return np.where(np.isnan(ordinary).all(axis=1, keepdims=True), self.values, ordinary)


Marginal = Shares | Histogram | Draws


def from_states(column: Column, probs: np.ndarray, condition: Condition = None) -> Marginal:
    """From the (rows, states) probabilities of its variable, given that it meets the condition."""
    if isinstance(column, Numbers):
        return Histogram(column, probs, condition)
    assert isinstance(column, Categories)
    return Shares(column, probs[:, column.label_states] * column.label_fractions(condition))


def from_draws(column: Column, values: np.ndarray) -> Marginal:
    """Of one row, from (draws,) values. Those that are NaN do not count."""
    if isinstance(column, Numbers):
        return Draws(column, values[None])
    assert isinstance(column, Categories)
    counts = np.bincount(values[~np.isnan(values)].astype(int), minlength=len(column.labels))
    return Shares(column, counts[None] / max(counts.sum(), 1))


def _mean_of_rows(values: np.ndarray) -> np.ndarray:
    """As `np.nanmean`, without its warning for a row that is all NaN."""
    counts = np.sum(~np.isnan(values), axis=1)
    return np.nansum(values, axis=1) / np.where(counts, counts, np.nan)
