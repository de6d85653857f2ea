"""What the probabilities of one variable's states say about its column, in its own values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from squnitary.tables.columns.kinds import Categories, Numbers

_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
_NODES = (np.arange(256) + 0.5) / 256  # within a bin


@dataclass(frozen=True)
class Histogram:
    """An ordered column with `probs`, (rows, bins), held between two `levels` of its transform."""

    column: Numbers
    probs: np.ndarray
    levels: tuple[float, float] = (0, 1)

    def mean(self) -> np.ndarray:
        return self.probs @ self._values.mean(axis=1)

    def sd(self) -> np.ndarray:
        deviations = self._values.mean(axis=1) - self.mean()[:, None]
        return np.sqrt((self.probs * (deviations**2 + self._values.var(axis=1))).sum(axis=1))

    def quantile(self, q: float | np.ndarray) -> np.ndarray:
        """A monotone map carries quantiles to quantiles."""
        rows, above = np.arange(len(self.probs)), self.probs.cumsum(axis=1)
        bins = (above[:, :-1] < np.reshape(q, (-1, 1))).sum(axis=1)
        within = 1 - (above[rows, bins] - q) / np.maximum(self.probs[rows, bins], 1e-300)
        start, length = self._edges[bins], np.diff(self._edges)[bins]
        return self.column.transform.inverse(start + length * within.clip(1e-7, 1 - 1e-7))

    def mass(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """For each row, the probability from `low` to `high`, both included."""
        lower, upper = self.column.transform.interval(low[:, None], high[:, None])
        inside = np.diff(np.clip(self._edges, lower, upper))
        return (self.probs * inside / np.maximum(np.diff(self._edges), 1e-300)).sum(axis=1)

    def interval(self, level: float) -> tuple[np.ndarray, np.ndarray]:
        """A central interval. An end that is an integer or a spike holds probability of its own,
        and is left out where that brings the interval's probability nearer to `level`."""
        low, high = self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)
        below = self.mass(np.full_like(low, -np.inf), low)
        above = self.mass(high, np.full_like(high, np.inf))
        # The next values with any weight to speak of, short of the median.
        inner_low = self.quantile(np.minimum(below + 1e-3, 0.5))
        inner_high = self.quantile(np.maximum(1 - above - 1e-3, 0.5))
        options = np.array([(a, b) for a in (low, inner_low) for b in (high, inner_high)])
        misses = [np.abs(self.mass(a, b) - level) for a, b in options]
        best = options[np.argmin(misses, axis=0), :, np.arange(len(low))]
        return best[:, 0], best[:, 1]

    @property
    def _edges(self) -> np.ndarray:
        return np.clip(self.column.edges, *self.levels)

    @property
    def _values(self) -> np.ndarray:
        edges = self._edges[:, None]
        return self.column.transform.inverse(edges[:-1] + np.diff(edges, axis=0) * _NODES)


def label_probabilities(column: Categories, probs: np.ndarray) -> np.ndarray:
    """(rows, labels), given that the cell holds a label that was seen in training."""
    states, shares = column.shares()
    return probs[:, states] * shares


def best_guess(column: Categories | Numbers, probs: np.ndarray, method: str) -> np.ndarray:
    """What `column.decode` takes: the likeliest label's position, or the mean or the median."""
    if isinstance(column, Categories):
        return label_probabilities(column, probs).argmax(axis=1)
    histogram = Histogram(column, probs)
    return histogram.mean() if method == "mean" else histogram.quantile(0.5)


def describe_labels(column: Categories, probs: np.ndarray) -> pd.Series:
    labels = pd.Index(column.labels, name=column.name)
    probabilities = pd.Series(label_probabilities(column, probs)[0], labels, name="probability")
    return probabilities.sort_values(ascending=False, kind="stable")


def describe_numbers(histogram: Histogram) -> pd.Series:
    column = histogram.column
    found: dict[str, Any] = {"mean": histogram.mean()[0], "sd": histogram.sd()[0]}
    if column.kind in ("date", "time"):
        found = {"mean": column.decode(histogram.mean())[0]}
    for q in _QUANTILES:
        found[f"{q:.0%}"] = column.decode(histogram.quantile(q))[0]
    for spike in column.transform.spikes[:, None]:
        found[f"P({column.decode(spike)[0]})"] = histogram.mass(spike, spike)[0]
    return pd.Series(found, name=column.name, dtype=object).rename_axis("statistic")
