"""Clusters of rows, each with its own location, scales and correlations, by Gibbs sampling.

Within a cluster the ordered columns are bins of jointly normal values, and the others, the labels,
are independent. One sweep draws those values, within their bins or freely at holes, and then each
row's cluster. A row is judged by its own cluster as that would be without it, or none would leave.
Sweeps move one row at a time, so they seldom take a cluster apart. Divisions do that.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import gammaln, ndtr, ndtri

from squnitary.tables.fitting.frequencies import Labels, prior_strength

_POOLED_ROWS = 6  # beyond one for each dimension, that the typical covariance counts for
_DIAGONAL_ROWS = 0.3  # that its diagonal counts for, which keeps exact formulas invertible
_LEAST_VARIANCE = 1e-7
_SWEEPS = 4  # after each doubling of the clusters
_SPARSE = 0.7  # of the rows. A column with fewer cells is slow to mix
_FREED = 4  # variables whose holes a sweep integrates out, each in a pass of its own
_CHUNK_VALUES = 1 << 17  # which stay in the cache
_ROUNDS = 3  # of 2-means. Few, so that chains differ
_LEAST_GAIN = 8.0  # nats, which chance seldom gives
_STRENGTHS = (1.0, 10.0, 100.0, 1e4)  # the rows that a column's own distribution may count for
_MOST_TRIED = 8  # variables to divide by, or the time would grow with the square of their number


class Normals(NamedTuple):
    """Each array has a leading axis of clusters."""

    sizes: np.ndarray
    means: np.ndarray  # (clusters, ordered variables)
    covariances: np.ndarray


class Sampler:
    """The state of one chain, which starts with a single cluster.

    Args:
        states: (rows, variables), with NaN for a hole.
        masses: For each variable, the (states,) probabilities of its column.
        cuts: For each ordered variable, the edges of its bins.
        rng: The chain's own stream.
    """

    def __init__(
        self,
        states: np.ndarray,
        masses: Sequence[np.ndarray],
        cuts: Mapping[int, np.ndarray],
        rng: np.random.Generator,
    ) -> None:
        self.states = states
        self.masses = masses
        self.cuts = cuts
        self.rng = rng
        self.labels = Labels(states, {v: own for v, own in enumerate(masses) if v not in cuts})
        self.cluster_of = np.zeros(len(states), int)
        self.is_hole = np.isnan(states[:, list(cuts)])
        self._lower = np.full(self.is_hole.shape, -np.inf)
        self._upper = np.full(self.is_hole.shape, np.inf)
        for place, (variable, edges) in enumerate(cuts.items()):
            known = ~self.is_hole[:, place]
            bins = states[known, variable].astype(int)
            self._lower[known, place] = edges[bins]
            self._upper[known, place] = edges[bins + 1]
        self.values = _truncated_normal(self._lower, self._upper, rng)
        self._names = np.zeros(1, int)  # which outlast the renumbering when a cluster dies out
        self._typical_covariance = np.eye(len(cuts))
        self._pseudocounts = self.labels.masses
        self._wanted = 1
        self.sweep(2 * _SWEEPS)

    def grow(self, count: int) -> None:
        """Double the clusters until there are about `count`, sweeping after each time."""
        while self._wanted < count:
            self._wanted = min(2 * self._wanted, count)
            self._split(dependent_rows(self.cluster_of, self.labels, self._room, self.rng))
            # A split along a column that is mostly filled holes would only take its noise apart.
            trust = np.mean(~self.is_hole, axis=0) ** 2
            trust /= trust.max(initial=1e-9)
            columns = [sparse.csr_array(self.values * trust), self.labels.hot]
            points = sparse.coo_array(sparse.hstack(columns))
            for _ in range(2):  # the halves of a large cluster may still be the largest
                sizes = np.bincount(self.cluster_of)
                largest = np.argsort(-sizes)[: self._room]
                largest = largest[sizes[largest] > np.sqrt(2) * len(self.states) / self._wanted]
                is_far = far_side(self.cluster_of, points, self.rng)
                self._split(is_far & np.isin(self.cluster_of, largest))
            self.sweep(_SWEEPS)

    def sweep(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw every value and every row's cluster `count` times.

        Returns:
            The (count, rows) clusters, with −1 for one that has since died out, and the
            (count, rows, ordered variables) values.
        """
        counts = self.labels.split(self.labels.count(self.cluster_of))
        priors = self.labels.split(self.labels.masses)
        strengths = [prior_strength(counts[v], priors[v]) for v in priors]
        self._pseudocounts = self.labels.masses * np.array(strengths)[self.labels.owners]
        weights = np.ones(len(self.states))
        names = []
        values = []
        for _ in range(count):
            if len(self._names) == 1:
                self._draw_holes_by_regression()
            self._draw_values(self.normals(self.cluster_of, self.values, weights))
            normals = self.normals(self.cluster_of, self.values, weights)
            precisions = np.linalg.inv(normals.covariances)
            self._typical_covariance = np.linalg.inv(np.average(precisions, 0, normals.sizes))
            if len(normals.sizes) > 1:
                self._draw_clusters(normals, precisions)
            names.append(self._names[self.cluster_of])
            values.append(self.values.copy())
        clusters = np.where(np.isin(names, self._names), np.searchsorted(self._names, names), -1)
        return clusters, np.array(values)

    def normals(self, cluster_of: np.ndarray, values: np.ndarray, weights: np.ndarray) -> Normals:
        """Of weighted rows. A small cluster borrows its covariance from the typical one."""
        order = np.argsort(cluster_of, kind="stable")
        counts = np.bincount(cluster_of)
        starts = counts.cumsum() - counts
        sizes = np.bincount(cluster_of, weights)
        values = values[order]
        weights = weights[order, None]
        means = np.add.reduceat(weights * values, starts) / sizes[:, None]
        centred = (values - means.repeat(counts, axis=0)) * np.sqrt(weights)
        scatters = np.array([part.T @ part for part in np.split(centred, starts[1:])])
        ridge = _DIAGONAL_ROWS * np.diag(self._typical_covariance) + _LEAST_VARIANCE
        scatters += self._freedom(1) * self._typical_covariance + np.diag(ridge)
        return Normals(sizes, means, scatters / self._freedom(sizes[:, None, None]))

    @property
    def _room(self) -> int:
        return max(self._wanted - len(self._names), 0)

    def _freedom(self, sizes: np.ndarray | int) -> np.ndarray | int:
        """The rows that the covariance of a cluster of this size rests on, with the prior's."""
        return sizes - 1 + len(self.cuts) + _POOLED_ROWS

    def _split(self, is_leaving: np.ndarray) -> None:
        self._names, self.cluster_of = np.unique(
            2 * self.cluster_of + is_leaving, return_inverse=True
        )

    def _drawn_precisions(self, normals: Normals) -> np.ndarray:
        """From their Wishart posteriors, by Bartlett's decomposition.

        Holes that were drawn from the estimates would narrow their cluster with every sweep.
        """
        freedom = np.reshape(self._freedom(normals.sizes), (-1, 1, 1))
        diagonal = np.eye(len(self.cuts)) * self.rng.chisquare(freedom - np.arange(len(self.cuts)))
        noise = np.sqrt(diagonal) + np.tril(self.rng.standard_normal(diagonal.shape), -1)
        roots = np.linalg.solve(np.linalg.cholesky(freedom * normals.covariances).mT, noise)
        return roots @ roots.mT

    def _draw_holes_by_regression(self) -> None:
        """In a single cluster, draw a sparse column's holes by a regression on its observed rows.

        Covariances that count the filled holes forget only the observed share of their error in a
        sweep. With a tenth observed, the chain would take a hundred sweeps to leave its start.
        """
        known = np.sum(~self.is_hole, axis=0)
        is_sparse = (known < _SPARSE * len(self.values)) & (known > 3 * len(self.cuts) + 3)
        for place in np.flatnonzero(is_sparse):
            holes = self.is_hole[:, place]
            terms = np.where(np.arange(len(self.cuts)) == place, 1, self.values)
            seen = terms[~holes]
            root = np.linalg.cholesky(np.linalg.inv(seen.T @ seen + 1e-3 * np.eye(len(self.cuts))))
            slopes = root @ (root.T @ (seen.T @ self.values[~holes, place]))
            squares = np.sum((self.values[~holes, place] - seen @ slopes) ** 2)
            sd = np.sqrt(squares / self.rng.chisquare(len(seen) - len(slopes)))
            slopes += sd * root @ self.rng.standard_normal(len(slopes))
            self.values[holes, place] = self.rng.normal(terms[holes] @ slopes, sd)

    def _draw_values(self, normals: Normals) -> None:
        precisions = self._drawn_precisions(normals)
        centred = self.values - normals.means[self.cluster_of]
        middle = np.average(normals.means, 0, normals.sizes)
        offsets = normals.means - middle
        # The means' prior is their own spread. A wider one would put noise into them, and take it
        # out of the clusters. Few means say little of it, so those borrow the spread within.
        borrowed = len(self.cuts) / (len(self.cuts) + len(offsets) - 1 + 1e-9)
        spreads = borrowed * normals.covariances + offsets[:, :, None] * offsets[:, None]
        for place, prior in enumerate(np.linalg.inv(np.average(spreads, 0, normals.sizes))):
            coupling = precisions[:, place].take(self.cluster_of, axis=0)
            sd = coupling[:, place] ** -0.5
            residuals = np.einsum("ij,ij->i", coupling, centred) * sd**2
            is_known = ~self.is_hole[:, place]
            if not is_known.all():
                # A cluster's mean is drawn from its observed cells alone. Drawn from the filled
                # holes too, it would stay wherever they happened to start.
                sharpness = precisions[:, place, place]
                total = sharpness * np.bincount(self.cluster_of, is_known) + prior[place]
                pull = sharpness * np.bincount(self.cluster_of, is_known * residuals)
                noise = self.rng.standard_normal(len(total)) * np.sqrt(total)
                shifts = (pull - offsets @ prior + noise) / total
                offsets[:, place] += shifts
                residuals -= shifts[self.cluster_of]
            mean = self.values[:, place] - residuals
            lower = (self._lower[:, place] - mean) / sd
            upper = (self._upper[:, place] - mean) / sd
            self.values[:, place] = mean + sd * _truncated_normal(lower, upper, self.rng)
            centres = offsets[:, place] + middle[place]
            centred[:, place] = self.values[:, place] - centres[self.cluster_of]

    def _draw_clusters(self, normals: Normals, precisions: np.ndarray) -> None:
        """A filled hole would hold its row back, so one of a row's holes is integrated out."""
        freed = np.full(len(self.states), -1)
        for place in self.rng.permutation(np.flatnonzero(self.is_hole.any(axis=0)))[:_FREED]:
            freed[self.is_hole[:, place]] = place
        label_logs = self.labels.logs(self.cluster_of, self._pseudocounts)
        volumes = np.linalg.slogdet(normals.covariances)[1]
        drawn = np.empty_like(self.cluster_of)
        for place in np.unique(freed):
            rows = np.flatnonzero(freed == place)
            if place < 0:
                drawn[rows] = self._choose(rows, normals, precisions, volumes, 0, label_logs)
                continue
            sharpness = precisions[:, place, place]
            slopes = precisions[:, place] / sharpness[:, None]
            marginal = precisions - precisions[:, place, :, None] * slopes[:, None]
            own = self._choose(rows, normals, marginal, volumes + np.log(sharpness), 1, label_logs)
            residuals = (slopes[own] * (self.values[rows] - normals.means[own])).sum(axis=1)
            # A new value also varies by the errors of its cluster's mean and covariance.
            freedom = self._freedom(normals.sizes)
            inflation = (1 + 1 / normals.sizes) * freedom / (freedom - len(self.cuts) - 1)
            noise = self.rng.standard_normal(len(rows)) * np.sqrt(inflation / sharpness)[own]
            self.values[rows, place] += noise - residuals
            drawn[rows] = own
        alive, self.cluster_of = np.unique(drawn, return_inverse=True)
        self._names = self._names[alive]

    def _choose(
        self,
        rows: np.ndarray,
        normals: Normals,
        precisions: np.ndarray,
        volumes: np.ndarray,
        freed: int,
        label_logs: tuple[np.ndarray, np.ndarray],
    ) -> np.ndarray:
        """A cluster for each row, from precisions and log determinants that lack `freed` values."""
        sizes = normals.sizes
        dimensions = len(self.cuts) - freed
        # A new row is also off by the error of the mean.
        precisions = precisions / (1 + 1 / sizes)[:, None, None]
        peaks = np.log(sizes) - (volumes + dimensions * np.log1p(1 / sizes)) / 2
        # A log density is linear in the products of the values, the values and the labels.
        first, second = np.triu_indices(len(self.cuts))
        pulled = np.einsum("kij,kj->ki", precisions, normals.means)
        of_products = precisions[:, first, second] * np.where(first == second, -0.5, -1)
        slopes = np.vstack([of_products.T, pulled.T, peaks - (pulled * normals.means).sum(1) / 2])
        of_labels, of_own_labels = label_logs
        chosen = []
        size = max(_CHUNK_VALUES // max(slopes.shape), 64)
        for some in np.split(rows, range(size, len(rows), size)):
            values = self.values[some].T.copy()
            logs = (
                np.vstack([values[first] * values[second], values, np.ones(len(some))]).T @ slopes
            )
            own = self.cluster_of[some]
            squares = 2 * (peaks[own] - logs[np.arange(len(some)), own])
            own_logs = self._log_without_row(squares, sizes[own], volumes[own], dimensions)
            logs = logs.astype(np.float32)
            if len(of_labels):
                logs += self.labels.hot[some] @ of_labels
            logs[np.arange(len(some)), own] = own_logs + of_own_labels[some]
            logs -= logs.max(axis=1, keepdims=True)
            cumulative = np.exp(logs.clip(-80)).cumsum(axis=1)  # subnormal numbers are slow
            levels = cumulative[:, -1:] * (1 - self.rng.random((len(some), 1), np.float32))
            chosen.append((cumulative >= levels).argmax(axis=1))
        return np.concatenate(chosen)

    def _log_without_row(
        self, squares: np.ndarray, sizes: np.ndarray, volumes: np.ndarray, dimensions: int
    ) -> np.ndarray:
        """(rows,) the log size and density of a row's cluster without it, by a rank-one update."""
        others = np.maximum(sizes - 1, 1e-30)
        freedom = self._freedom(sizes)
        inflation = 1 + 1 / others
        leverage = squares * (1 + 1 / sizes) / freedom
        rest = np.clip(1 - inflation * leverage, 1e-9, 1)
        volumes = volumes + np.log(rest) + dimensions * np.log(inflation * freedom / (freedom - 1))
        return np.log(others) - (volumes + (freedom - 1) * (1 - rest) / rest) / 2


def _truncated_normal(lower: np.ndarray, upper: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Standard normal draws within bounds. Mirroring those above zero keeps their precision."""
    sign = np.where(lower > 0, -1, 1)
    start = ndtr(sign * lower)
    levels = start + rng.random(lower.shape) * (ndtr(sign * upper) - start)
    return np.clip(sign * ndtri(levels.clip(1e-300, 1 - 1e-16)), lower, upper)


def far_side(
    cluster_of: np.ndarray, points: sparse.coo_array, rng: np.random.Generator
) -> np.ndarray:
    """(rows,) true for about half of each cluster: one side of a plane through its centre."""
    sizes = np.bincount(cluster_of)
    columns = np.shape(points)[1]  # pyright: ignore[reportCallIssue, reportArgumentType]
    cells = cluster_of[points.row] * columns + points.col
    heights = rng.standard_normal(len(cluster_of))
    for _ in range(_ROUNDS):
        sides = np.sign(heights)
        sides -= (np.bincount(cluster_of, sides) / sizes)[cluster_of]
        directions = np.bincount(cells, sides[points.row] * points.data)
        heights = np.bincount(points.row, directions[cells] * points.data, len(cluster_of))
        heights -= (np.bincount(cluster_of, heights) / sizes)[cluster_of]
    return heights > 0


def dependent_rows(
    cluster_of: np.ndarray, labels: Labels, most: int, rng: np.random.Generator
) -> np.ndarray:
    """(rows,) true for those that have their cluster's commonest label, if that tells of others.

    A cluster of two regions' cities would draw impossible pairs. At most `most` are divided.
    """
    leaving = np.zeros(len(cluster_of), bool)
    if len(labels.variables) < 2 or most < 1:
        return leaving
    best_gains = np.zeros(cluster_of.max() + 1)
    counts = labels.count(cluster_of)
    together = _log_evidence(counts, labels)
    for place in rng.permutation(len(labels.variables))[:_MOST_TRIED]:
        commonest = np.where(labels.owners == place, counts, -1).argmax(axis=1)
        has_it = labels.hot[np.arange(len(cluster_of)), commonest[cluster_of]] > 0
        with_it = labels.count(cluster_of, has_it)
        gains = _log_evidence(with_it, labels) + _log_evidence(counts - with_it, labels)
        gains = np.delete(gains - together, place, axis=1).sum(axis=1)
        leaving = np.where((gains > best_gains)[cluster_of], has_it, leaving)
        best_gains = np.maximum(best_gains, gains)
    divided = np.argsort(-best_gains, kind="stable")[:most]
    return leaving & np.isin(cluster_of, divided[best_gains[divided] > _LEAST_GAIN])


def _log_evidence(counts: np.ndarray, labels: Labels) -> np.ndarray:
    """(clusters, variables): the Dirichlet-multinomial probability of the counts."""
    totals = labels.totals(counts)
    logs = []
    for strength in _STRENGTHS:
        prior = strength * labels.masses
        of_states = labels.totals(gammaln(counts + prior) - gammaln(prior))
        logs.append(of_states + gammaln(strength) - gammaln(strength + totals))
    return np.logaddexp.reduce(logs) - np.log(len(_STRENGTHS))
