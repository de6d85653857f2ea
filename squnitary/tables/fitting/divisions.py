"""Finding the clusters whose labels depend on each other, and where to divide them.

A cluster of two regions' cities draws impossible pairs. Sweeps move one row at a time, so they
seldom take it apart.
"""

from collections.abc import Mapping

import numpy as np
from scipy import sparse
from scipy.special import gammaln

_LEAST_GAIN = 8.0  # nats. Chance gives the best of some hundred divisions about five


def leaving_rows(
    cluster_of: np.ndarray,
    labels: Mapping[int, sparse.csr_array],
    priors: Mapping[int, np.ndarray],
    most: int,
) -> np.ndarray:
    """(rows,) true for the rows that had better leave their cluster together.

    They are those that have its commonest label in one column, if that tells of their other labels.

    Args:
        cluster_of: (rows,).
        labels: For each unordered variable, (rows, states) with a one at the row's label.
        priors: For each, the (states,) pseudocounts of a cluster.
        most: The number of clusters that may be divided.
    """
    leaving = np.zeros(len(cluster_of), bool)
    if len(labels) < 2 or most < 1:
        return leaving
    best_gains = np.zeros(cluster_of.max() + 1)
    for variable, hot in labels.items():
        commonest = (membership(cluster_of) @ hot).toarray().argmax(axis=1)
        is_known = hot.sum(axis=1) > 0
        has_it = hot[np.arange(len(cluster_of)), commonest[cluster_of]] > 0
        others = sparse.hstack([other for v, other in labels.items() if v != variable], "csr")
        own_priors = [prior for v, prior in priors.items() if v != variable]
        with_it, without_it, together = (
            _log_evidence(membership(cluster_of, rows) @ others, own_priors)
            for rows in (has_it, is_known & ~has_it, is_known)
        )
        gains = with_it + without_it - together
        leaving = np.where((gains > best_gains)[cluster_of], has_it, leaving)
        best_gains = np.maximum(best_gains, gains)
    divided = np.argsort(-best_gains, kind="stable")[:most]
    return leaving & np.isin(cluster_of, divided[best_gains[divided] > _LEAST_GAIN])


def membership(cluster_of: np.ndarray, weights: np.ndarray | None = None) -> sparse.csr_array:
    """(clusters, rows), with each row's weight in its cluster."""
    entries = np.ones(len(cluster_of)) if weights is None else weights.astype(float)
    return sparse.csr_array((entries, (cluster_of, np.arange(len(cluster_of)))))


def _log_evidence(counts: sparse.csr_array, priors: list[np.ndarray]) -> np.ndarray:
    """(clusters,) the Dirichlet-multinomial probability of the counts of some variables' states."""
    prior = np.concatenate(priors)[counts.indices]
    terms = counts.copy()
    terms.data = gammaln(counts.data + prior) - gammaln(prior)
    variable_of = np.repeat(np.arange(len(priors)), [len(each) for each in priors])
    totals = (counts @ membership(variable_of).T).toarray()
    strengths = np.array([each.sum() for each in priors])
    return terms.sum(axis=1) + (gammaln(strengths) - gammaln(strengths + totals)).sum(axis=1)
