"""Finding the clusters whose labels depend on each other, and where to divide them.

A cluster of two regions' cities draws impossible pairs. Sweeps move one row at a time, so they
seldom take it apart.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.special import gammaln, logsumexp

_LEAST_GAIN = 8.0  # nats, which chance seldom gives
_STRENGTHS = (1.0, 10.0, 100.0, 1e4)  # the rows that a column's own distribution may count for
_MOST_TRIED = 16  # variables to divide by, or the time would grow with the square of their number


def leaving_rows(
    cluster_of: np.ndarray,
    labels: Sequence[sparse.csr_array],
    most: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """(rows,) true for the rows that had better leave their cluster together.

    They are those that have its commonest label in one column, if that tells of their other labels.

    Args:
        cluster_of: (rows,).
        labels: For each unordered variable, (rows, states) with a one at the row's label.
        most: The number of clusters that may be divided.
        rng: Chooses among many variables.
    """
    leaving = np.zeros(len(cluster_of), bool)
    if len(labels) < 2 or most < 1:
        return leaving
    all_labels = sparse.hstack(labels, "csr")
    masses = [(each + 1) / (each + 1).sum() for each in (hot.sum(axis=0) for hot in labels)]
    best_gains = np.zeros(cluster_of.max() + 1)
    for variable in rng.permutation(len(labels))[:_MOST_TRIED]:
        hot = labels[variable]
        commonest = count_states(membership(cluster_of), hot).argmax(axis=1)
        is_known = hot.sum(axis=1) > 0
        has_it = hot[np.arange(len(cluster_of)), commonest[cluster_of]] > 0
        with_it, without_it, together = (
            _log_evidence(membership(cluster_of, rows) @ all_labels, masses)
            for rows in (has_it, is_known & ~has_it, is_known)
        )
        gains = np.delete(with_it + without_it - together, variable, axis=1).sum(axis=1)
        leaving = np.where((gains > best_gains)[cluster_of], has_it, leaving)
        best_gains = np.maximum(best_gains, gains)
    divided = np.argsort(-best_gains, kind="stable")[:most]
    return leaving & np.isin(cluster_of, divided[best_gains[divided] > _LEAST_GAIN])


def membership(cluster_of: np.ndarray, weights: np.ndarray | None = None) -> sparse.csr_array:
    """(clusters, rows), with each row's weight in its cluster."""
    entries = np.ones(len(cluster_of)) if weights is None else weights.astype(float)
    return sparse.csr_array((entries, (cluster_of, np.arange(len(cluster_of)))))


def count_states(members: sparse.csr_array, hot: sparse.csr_array) -> np.ndarray:
    """(clusters, states), from a `membership` and (rows, states) with a one at each row's state."""
    return sparse.csr_array(members @ hot).toarray()


def _log_evidence(counts: sparse.csr_array, masses: list[np.ndarray]) -> np.ndarray:
    """(clusters, variables): the Dirichlet-multinomial probability of (clusters, states) counts."""
    variable_of = np.repeat(np.arange(len(masses)), [len(each) for each in masses])
    by_variable = membership(variable_of).T
    totals = (counts @ by_variable).toarray()
    terms = counts.copy()
    logs = []
    for strength in _STRENGTHS:
        prior = strength * np.concatenate(masses)[counts.indices]
        terms.data = gammaln(counts.data + prior) - gammaln(prior)
        logs.append(
            (terms @ by_variable).toarray() + gammaln(strength) - gammaln(strength + totals)
        )
    return logsumexp(logs, axis=0) - np.log(len(_STRENGTHS))
