"""Clusters of rows, each with its own location, scales and correlations, by Gibbs sampling.

Within a cluster the ordered columns are bins of jointly normal values, and the others are
independent. One sweep draws those values, within their bins or freely at holes, and then each row's
cluster. A row is judged by its own cluster as that would be without it, or no row would leave.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import ndtr, ndtri

from squnitary.tables.fitting.divisions import count_states, leaving_rows, membership
from squnitary.tables.fitting.frequencies import (
    Counts,
    prior_strength,
    smoothed,
    smoothed_by_neighbours,
)
from squnitary.tables.fitting.rows import Rows
from squnitary.training.clusters import k_means

_POOLED_ROWS = 6  # beyond one for each dimension, that the typical covariance counts for
_DIAGONAL_ROWS = 0.3  # that its diagonal counts for, which keeps exact formulas invertible
_LEAST_VARIANCE = 1e-7
_CHUNK_VALUES = 1 << 21


class Clusters(NamedTuple):
    """Each array has a leading axis of clusters."""

    sizes: np.ndarray
    means: np.ndarray  # (clusters, ordered variables)
    covariances: np.ndarray
    margins: list[np.ndarray]  # (clusters, states) for every variable


class _Moments(NamedTuple):
    sizes: np.ndarray
    means: np.ndarray
    scatters: np.ndarray  # of the rows and the prior
    freedom: np.ndarray  # scatter / freedom is the covariance

    @property
    def covariances(self) -> np.ndarray:
        return self.scatters / self.freedom[:, None, None]


class Sampler:
    """The state of one chain, which starts with a single cluster.

    Args:
        rows: The training rows.
        cuts: For each ordered variable, the edges of its bins.
        rng: The chain's own stream.
    """

    def __init__(
        self, rows: Rows, cuts: Mapping[int, np.ndarray], rng: np.random.Generator
    ) -> None:
        self.rows = rows
        self.cuts = cuts
        self.rng = rng
        self.cluster_of = np.zeros(len(rows), int)
        self._names = np.zeros(1, int)  # which outlast the renumbering when a cluster dies out
        self._lower = np.full((len(rows), len(cuts)), -np.inf)
        self._upper = np.full((len(rows), len(cuts)), np.inf)
        for place, (variable, edges) in enumerate(cuts.items()):
            known = ~np.isnan(rows.states[:, variable])
            bins = rows.states[known, variable].astype(int)
            self._lower[known, place] = edges[bins]
            self._upper[known, place] = edges[bins + 1]
        self._values = _truncated_normal(self._lower, self._upper, rng)
        self._typical_covariance = np.eye(len(cuts))
        self._labels = {
            variable: _one_hot(rows.states[:, variable], column.states)
            for variable, column in enumerate(rows.columns)
            if variable not in cuts
        }

    def split(self, count: int) -> None:
        """Divide each cluster by k-means, so that there are about `count` of like size."""
        points = np.hstack([self._values, self.rows.label_coordinates(self._labels)], dtype="f4")
        before = self.cluster_of.copy()
        for cluster in range(before.max() + 1):
            own = np.flatnonzero(before == cluster)
            parts = max(round(count * len(own) / len(before)), 1)
            self.cluster_of[own] = cluster * count + k_means(points[own], parts, self.rng).argmax(0)
        self._names, self.cluster_of = np.unique(self.cluster_of, return_inverse=True)

    def divide(self, count: int) -> None:
        """Halve the clusters whose labels depend on each other, up to `count` clusters in all."""
        labels = list(self._labels.values())
        leaving = leaving_rows(self.cluster_of, labels, count - len(self._names), self.rng)
        self._names, self.cluster_of = np.unique(2 * self.cluster_of + leaving, return_inverse=True)

    def sweep(self, count: int) -> None:
        """Draw every value and every row's cluster `count` times. A cluster may die out."""
        for _ in range(count):
            # Random row weights stand for a draw of the parameters, as in the Bayesian bootstrap.
            weights = self.rng.exponential(size=len(self.rows))
            self._draw_values(self._moments(weights, self.cluster_of, self._values))
            moments = self._moments(np.ones(len(self.rows)), self.cluster_of, self._values)
            precision = np.average(np.linalg.inv(moments.covariances), 0, moments.sizes)
            self._typical_covariance = np.linalg.inv(precision)
            if len(moments.sizes) > 1:
                self._draw_clusters(moments)

    def clusters(self, sweeps: int, is_drawn: bool) -> Clusters:
        """The clusters after further sweeps.

        Args:
            sweeps: At least one.
            is_drawn: True gives one draw of what they may truly be. False gives their average over
                the sweeps, which predicts a new row better.
        """
        names = []
        values = []
        for _ in range(sweeps):
            self.sweep(1)
            names.append(self._names[self.cluster_of])
            values.append(self._values.copy())
        kept = slice(-1 if is_drawn else 0, None)
        return self._summary(np.concatenate(names[kept]), np.concatenate(values[kept]), is_drawn)

    def _summary(self, names: np.ndarray, values: np.ndarray, is_drawn: bool) -> Clusters:
        """From the cluster and the values of each row, in one sweep after another."""
        sweeps = len(names) // len(self.rows)
        is_alive = np.isin(names, self._names)
        cluster_of = np.searchsorted(self._names, names).clip(max=len(self._names) - 1)
        weights = is_alive / sweeps
        members = membership(cluster_of, weights)
        if is_drawn:
            weights = self.rng.exponential(size=len(weights))
        moments = self._moments(weights, cluster_of, values)
        covariances = moments.covariances
        if not is_drawn:  # a new row is also off by the error of the mean
            covariances = covariances * (1 + 1 / np.maximum(moments.sizes, 1))[:, None, None]
        latest = membership(self.cluster_of)

        def counts(hot: sparse.csr_array) -> Counts:
            return Counts(count_states(members, hot), count_states(latest, hot[-len(self.rows) :]))

        margins = {}
        of_labels = {}
        for variable, hot in self._labels.items():
            of_labels[variable] = counts(sparse.csr_array(sparse.vstack([hot] * sweeps)))
            margins[variable] = smoothed(of_labels[variable], self.rows.columns[variable].masses)
        for place, (variable, edges) in enumerate(self.cuts.items()):
            sd = np.sqrt(covariances[:, place, place, None])
            normal = np.diff(ndtr((edges - moments.means[:, place, None]) / sd)) + 1e-30
            bins = np.searchsorted(edges[1:-1], values[:, place])
            margins[variable] = _corrected(normal, counts(_one_hot(bins, len(edges) - 1)))
        margins |= smoothed_by_neighbours(of_labels, margins)
        in_order = [margins[variable] for variable in sorted(margins)]
        return Clusters(members.sum(axis=1), moments.means, covariances, in_order)

    def _moments(self, weights: np.ndarray, cluster_of: np.ndarray, values: np.ndarray) -> _Moments:
        members = membership(cluster_of, weights)
        sizes = members.sum(axis=1)
        means = members @ values / sizes[:, None]
        centred = values - means[cluster_of]
        scatters = np.empty((len(sizes), len(self.cuts), len(self.cuts)))
        for place, own in enumerate(centred.T):
            scatters[:, place] = members @ (centred * own[:, None])
        prior_rows = len(self.cuts) + _POOLED_ROWS
        ridge = _DIAGONAL_ROWS * np.diag(self._typical_covariance) + _LEAST_VARIANCE
        scatters += prior_rows * self._typical_covariance + np.diag(ridge)
        return _Moments(sizes, means, scatters, sizes - 1 + prior_rows)

    def _draw_values(self, moments: _Moments) -> None:
        precisions = np.linalg.inv(moments.covariances)
        centred = self._values - moments.means[self.cluster_of]
        for place in range(len(self.cuts)):
            coupling = precisions[self.cluster_of, place]
            sd = coupling[:, place] ** -0.5
            mean = self._values[:, place] - np.einsum("ij,ij->i", coupling, centred) * sd**2
            lower = (self._lower[:, place] - mean) / sd
            upper = (self._upper[:, place] - mean) / sd
            self._values[:, place] = mean + sd * _truncated_normal(lower, upper, self.rng)
            centred[:, place] = self._values[:, place] - moments.means[self.cluster_of, place]

    def _draw_clusters(self, moments: _Moments) -> None:
        sizes, means, _, _ = moments
        precisions = np.linalg.inv(moments.covariances * (1 + 1 / sizes)[:, None, None])
        pulled = np.einsum("kij,kj->ki", precisions, means)
        constants = np.log(sizes) + (np.linalg.slogdet(precisions)[1] - (pulled * means).sum(1)) / 2
        # A log density is linear in the values, their products and the labels.
        slopes = np.c_[precisions.reshape(len(sizes), -1) / -2, pulled].T
        label_logs, own_logs = self._label_logs()
        own_logs += self._own_normal_logs(moments)
        drawn = np.empty_like(self.cluster_of)
        size = max(_CHUNK_VALUES // max(slopes.shape), 1)
        for rows in (slice(start, start + size) for start in range(0, len(drawn), size)):
            values = self._values[rows]
            products = (values[:, :, None] * values[:, None]).reshape(len(values), -1)
            logs = (np.c_[products, values] @ slopes + constants).astype(np.float32)
            for variable, table in label_logs.items():
                logs += table[np.nan_to_num(self.rows.states[rows, variable], nan=-1).astype(int)]
            logs[np.arange(len(values)), self.cluster_of[rows]] = own_logs[rows]
            cumulative = np.exp(logs - logs.max(axis=1, keepdims=True)).cumsum(axis=1)
            levels = cumulative[:, -1:] * self.rng.random((len(values), 1), np.float32)
            drawn[rows] = (cumulative < levels).sum(axis=1)
        alive, self.cluster_of = np.unique(drawn, return_inverse=True)
        self._names = self._names[alive]

    def _own_normal_logs(self, moments: _Moments) -> np.ndarray:
        """(rows,) the log size and density of a row's cluster without it, by a rank-one update."""
        others = np.maximum(moments.sizes[self.cluster_of] - 1, 1e-30)
        freedom = moments.freedom[self.cluster_of] - 1
        inflation = 1 + 1 / others
        centred = self._values - moments.means[self.cluster_of]
        inverses = np.linalg.inv(moments.scatters)
        leverage = np.zeros(len(centred))
        for place, own in enumerate(centred.T):
            leverage += own * np.einsum("ij,ij->i", inverses[self.cluster_of, place], centred)
        rest = np.maximum(1 - inflation * leverage, 1e-9)
        log_volume = np.linalg.slogdet(moments.scatters)[1][self.cluster_of] + np.log(rest)
        log_volume += len(self.cuts) * np.log(inflation / freedom)
        return np.log(others) - (log_volume + freedom * (1 - rest) / rest) / 2

    def _label_logs(self) -> tuple[dict[int, np.ndarray], np.ndarray]:
        """By variable, (states + 1, clusters) with the hole last; and (rows,) for a row's own."""
        members = membership(self.cluster_of)
        tables = {}
        own_logs = np.zeros(len(self.rows))
        for variable, hot in self._labels.items():
            counts = count_states(members, hot)
            masses = self.rows.columns[variable].masses
            pseudocounts = counts + prior_strength(counts, masses) * masses
            totals = pseudocounts.sum(axis=1)
            table = np.log(pseudocounts.T / totals)
            tables[variable] = np.vstack([table, np.zeros(len(totals))], dtype=np.float32)
            known, states = hot.nonzero()
            own = self.cluster_of[known]
            own_logs[known] += np.log((pseudocounts[own, states] - 1) / (totals[own] - 1))
        return tables, own_logs


def _corrected(normal: np.ndarray, counts: Counts) -> np.ndarray:
    """Normal margins, bent towards the counts: first those of all rows, and then each cluster's."""
    overall = counts.mean.sum(axis=1) @ normal / counts.mean.sum()
    of_all_rows = Counts(*(each.sum(axis=0, keepdims=True) for each in counts))
    bent = normal * smoothed(of_all_rows, overall) / overall
    return smoothed(counts, bent / bent.sum(axis=1, keepdims=True))


def _one_hot(states: np.ndarray, count: int) -> sparse.csr_array:
    """(rows, count), with no entry for a hole."""
    known = np.flatnonzero(~np.isnan(states))
    places = known, states[known].astype(int)
    return sparse.csr_array((np.ones(len(known)), places), (len(states), count))


def _truncated_normal(lower: np.ndarray, upper: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Standard normal draws within bounds. Mirroring those above zero keeps their precision."""
    sign = np.where(lower > 0, -1, 1)
    start = ndtr(sign * lower)
    levels = start + rng.random(lower.shape) * (ndtr(sign * upper) - start)
    return np.clip(sign * ndtri(levels.clip(1e-300, 1 - 1e-16)), lower, upper)
