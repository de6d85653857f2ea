"""What the probabilities of one variable's states say about its column, in its own values."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from squnitary.tables.columns.kinds import Categories, Numbers

_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_NODES = (np.arange(256) + 0.5) / 256  # of the midpoint rule within a bin
_TINY = 1e-300  # stands in for a divisor of zero


@dataclass(frozen=True)
class Histogram:
    """One distribution of an ordered column for each row. Each method returns (rows,) arrays.

    Attributes:
        probs: (rows, bins), the probability of each bin.
        levels: The values are held between these levels of the column's transform.
    """

    column: Numbers
    probs: np.ndarray
    levels: tuple[float, float] = (0, 1)

    def mean(self) -> np.ndarray:
        """The mean."""
        return self.probs @ self._node_values.mean(axis=1)

    def sd(self) -> np.ndarray:
        """The standard deviation."""
        between_bins = (self._node_values.mean(axis=1) - self.mean()[:, None]) ** 2
        within_bins = self._node_values.var(axis=1)
        return np.sqrt((self.probs * (between_bins + within_bins)).sum(axis=1))

    def quantile(self, q: float | np.ndarray) -> np.ndarray:
        """The quantile at `q`, which is one number or one for each row."""
        rows = np.arange(len(self.probs))
        cumulative = self.probs.cumsum(axis=1)
        bins = (cumulative[:, :-1] < np.reshape(q, (-1, 1))).sum(axis=1)
        fraction = 1 - (cumulative[rows, bins] - q) / np.maximum(self.probs[rows, bins], _TINY)
        # The very edge of a bin could give the integer or the spike of the next one.
        fraction = fraction.clip(1e-7, 1 - 1e-7)
        levels = self._edges[bins] + np.diff(self._edges)[bins] * fraction
        # A monotone map carries quantiles to quantiles.
        return self.column.transform.inverse(levels)

    def mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The probability from `low` to `high`, both (rows,) and both included."""
        lower, upper = self.column.transform.interval(low[:, None], high[:, None])
        inside = np.diff(np.clip(self._edges, lower, upper))
        return (self.probs * inside / np.maximum(np.diff(self._edges), _TINY)).sum(axis=1)

    def interval(self, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        """The ends of a central interval.

        An end that is an integer or a spike holds probability of its own. It is left out where
        that brings the interval's probability nearer to `coverage`.
        """
        low = self.quantile((1 - coverage) / 2)
        high = self.quantile((1 + coverage) / 2)
        up_to_low = self.mass(np.full_like(low, -np.inf), low)
        from_high = self.mass(high, np.full_like(high, np.inf))
        # The next values with any weight to speak of, short of the median.
        inner_low = self.quantile(np.minimum(up_to_low + 1e-3, 0.5))
        inner_high = self.quantile(np.maximum(1 - from_high - 1e-3, 0.5))
        options = np.array(list(itertools.product((low, inner_low), (high, inner_high))))
        errors = [np.abs(self.mass(*ends) - coverage) for ends in options]
        best = options[np.argmin(errors, axis=0), :, np.arange(len(low))]
        return best[:, 0], best[:, 1]

    @property
    def _edges(self) -> np.ndarray:
        return np.clip(self.column.edges, *self.levels)

    @property
    def _node_values(self) -> np.ndarray:
        """(bins, nodes) equally likely values of each bin."""
        edges = self._edges[:, None]
        return self.column.transform.inverse(edges[:-1] + np.diff(edges, axis=0) * _NODES)


def label_probabilities(column: Categories, probs: np.ndarray) -> np.ndarray:
    """(rows, labels) from (rows, states), given that the cell holds a label seen in training."""
    return probs[:, column.label_states] * column.label_fractions


def best_guess(column: Categories | Numbers, probs: np.ndarray, method: str) -> np.ndarray:
    """(rows,) for `column.decode`: the likeliest label's position, or the mean or the median.

    Args:
        column: The column to guess.
        probs: (rows, states).
        method: "mean" or "median".
    """
    if isinstance(column, Categories):
        return label_probabilities(column, probs).argmax(axis=1)
    histogram = Histogram(column, probs)
    return histogram.mean() if method == "mean" else histogram.quantile(0.5)


def describe_labels(column: Categories, probs: np.ndarray) -> pd.Series:
    """Each label's probability, the likeliest first, from (1, states) probabilities."""
    labels = pd.Index(column.labels, name=column.name)
    probabilities = pd.Series(label_probabilities(column, probs)[0], labels, name="probability")
    return probabilities.sort_values(ascending=False, kind="stable")


def describe_numbers(histogram: Histogram) -> pd.Series:
    """The mean, the sd, some quantiles and each spike's probability, for a histogram of one row."""
    column = histogram.column
    statistics: dict[str, Any] = {}
    if column.kind in ("date", "time"):
        statistics["mean"] = column.decode(histogram.mean())[0]
    else:
        statistics["mean"] = histogram.mean()[0]
        statistics["sd"] = histogram.sd()[0]
    for q in _QUANTILES:
        statistics[f"{q:.0%}"] = column.decode(histogram.quantile(q))[0]
    for spike in column.transform.spikes[:, None]:
        statistics[f"P({column.decode(spike)[0]})"] = histogram.mass(spike, spike)[0]
    return pd.Series(statistics, name=column.name, dtype=object).rename_axis("statistic")
