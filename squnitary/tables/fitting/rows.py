"""Training rows as states of the circuit's variables: their clusters, and smoothed draws."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
from scipy.special import ndtri

from squnitary.tables.columns.kinds import Categories, Numbers
from squnitary.training.clusters import k_means

_CLUSTER_LABELS = 8  # the commonest labels of a column place a row; the others count as one


class Rows:
    """`states` is (rows, variables), with NaN for a hole. `exact` variables count as labels."""

    def __init__(
        self,
        columns: Sequence[Categories | Numbers],
        states: np.ndarray,
        exact: Collection[int] = (),
    ) -> None:
        self.columns = columns
        self.states = states
        self._edges = {
            variable: np.array(column.edges)
            for variable, column in enumerate(columns)
            if isinstance(column, Numbers) and variable not in exact
        }

    def __len__(self) -> int:
        return len(self.states)

    def draw(
        self, weights: np.ndarray, count: int, noise: float, rng: np.random.Generator
    ) -> np.ndarray:
        """Rows in proportion to `weights`, with their ordered cells moved at random.

        This is the smoothed bootstrap on normal scores. `noise` is the share of the spread that is
        drawn afresh. Means and variances stay as they are, and correlations nearly so.
        """
        states = self.states[rng.choice(len(self), count, p=weights / weights.sum())]
        if not self._edges:
            return states
        scores = self._normal_scores(states, rng)
        known = (~np.isnan(scores)).astype(float)
        mean = np.nansum(scores, axis=0) / np.maximum(known.sum(0), 1)
        centred = np.nan_to_num(scores - mean)
        pairs = np.maximum(known.T @ known, 1)
        covariance = centred.T @ centred / pairs
        covariance += noise / 2 * (np.diag(np.diag(covariance)) - covariance)
        variances, axes = np.linalg.eigh(covariance)  # holes can make some negative
        fresh = rng.standard_normal(scores.shape) * np.sqrt(np.maximum(variances, 0)) @ axes.T
        moved = mean + np.sqrt(1 - noise**2) * centred + noise * fresh
        for (v, edges), column, present in zip(self._edges.items(), moved.T, known.T, strict=True):
            states[:, v] = np.where(present, np.searchsorted(ndtri(edges[1:-1]), column), np.nan)
        return states

    def clusters(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(count, rows), one where a row belongs: k-means over the cells that are observed."""
        if count == 1:
            return np.ones((1, len(self)))
        return k_means(self._coordinates(rng), count, rng)

    def label_coordinates(self, variables: Iterable[int]) -> np.ndarray:
        """(rows, coordinates), one where a variable has one of its commonest states."""
        parts = [np.zeros((len(self), 0), np.float32)]
        for variable in variables:
            cells = self.states[:, variable, None]
            commonest = np.argsort(-self.columns[variable].masses, kind="stable")[:_CLUSTER_LABELS]
            parts.append(np.where(np.isnan(cells), np.float32(np.nan), cells == np.sort(commonest)))
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def _coordinates(self, rng: np.random.Generator) -> np.ndarray:
        labels = [v for v in range(len(self.columns)) if v not in self._edges]
        parts = [self._normal_scores(self.states, rng), self.label_coordinates(labels)]
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def _normal_scores(self, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each ordered cell, the normal quantile of a random level in its bin."""
        scores = np.empty((len(states), len(self._edges)))
        for score, (v, edges) in zip(scores.T, self._edges.items(), strict=True):
            bins = np.nan_to_num(states[:, v]).astype(int)
            score[:] = ndtri(rng.uniform(edges[bins], edges[bins + 1]).clip(1e-9, 1 - 1e-9))
        return np.where(np.isnan(states[:, list(self._edges)]), np.nan, scores)
