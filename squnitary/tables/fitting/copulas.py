"""The correlations that labels still have within clusters, with each other and with numbers.

A label counts as a bin of one more normal value, with the states in the order that tells most. The
correlations are pooled over all clusters, since a single one has too few rows to show them.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

_MOST_LOSS = 0.7  # of the variance in any direction, when correlations are strengthened


class Copula(NamedTuple):
    orders: dict[int, np.ndarray]  # for each label, its states from the lowest bin to the highest
    edges: dict[int, np.ndarray]  # (clusters, states + 1), of those bins
    covariances: np.ndarray  # (clusters, variables, variables): the numbers, then the labels


def fit_copula(
    cluster_of: np.ndarray,
    residuals: np.ndarray,
    covariances: np.ndarray,
    labels: Mapping[int, np.ndarray],
    margins: Mapping[int, np.ndarray],
    unordered: set[int],
) -> Copula:
    """Extend the clusters' covariances to the labels.

    Args:
        cluster_of: (rows,).
        residuals: (rows, numbers), each row's values less its cluster's mean.
        covariances: (clusters, numbers, numbers).
        labels: For each label, the (rows,) states, with NaN for a hole.
        margins: For each label, (clusters, states) probabilities.
        unordered: The labels whose states have no order of their own.
    """
    rows, numbers = residuals.shape
    sizes = np.bincount(cluster_of, minlength=len(covariances))
    states = {v: np.nan_to_num(cells, nan=-1).astype(int) for v, cells in labels.items()}
    orders = {v: np.arange(margins[v].shape[1]) for v in labels}
    edges = {}
    spreads = np.empty((len(covariances), len(labels)))
    scores = np.asfortranarray(np.hstack([residuals, np.empty((rows, len(labels)))]))

    def place_bins(place: int, variable: int) -> None:
        masses = margins[variable][:, orders[variable]]
        edges[variable] = normal_edges(masses)
        middles = -np.diff(np.exp(-(edges[variable] ** 2) / 2)) / np.sqrt(2 * np.pi) / masses
        spreads[:, place] = np.sqrt((masses * middles**2).sum(axis=1))
        by_state = np.c_[middles[:, orders[variable].argsort()], 0 * sizes]  # a hole is last
        scores[:, numbers + place] = by_state[cluster_of, states[variable]]

    for place, variable in enumerate(labels):
        place_bins(place, variable)
    freedom = np.full(len(labels), scores.shape[1] - 1)
    precision = np.linalg.inv(_second_moments(scores))
    others = scores.copy(order="F")
    for place, variable in enumerate(labels):
        if variable in unordered and len(orders[variable]) > 2:
            orders[variable] = _telling_order(
                states[variable], len(orders[variable]), others, precision, numbers + place
            )
            freedom[place] += len(orders[variable]) - 2
            place_bins(place, variable)

    # A hole has the score 0, which would weaken its label's correlations by the root of the share
    # that is observed. Undoing that may leave no valid covariance, so it is done only in part.
    observed = np.r_[np.ones(numbers), [max(np.mean(states[v] >= 0), 0.05) for v in labels]]
    weak = _second_moments(scores)
    strong = weak / np.sqrt(np.outer(observed, observed))
    np.fill_diagonal(strong, np.diag(weak))
    root = np.linalg.inv(np.linalg.cholesky(weak))
    loss = -np.linalg.eigvalsh(root @ (strong - weak) @ root.T).min(initial=0)
    pooled = weak + (strong - weak) * _MOST_LOSS / max(loss, _MOST_LOSS)
    variances = np.diag(pooled)
    explained = (1 - 1 / (variances * np.diag(np.linalg.inv(pooled))))[numbers:]
    # James and Stein: as much as chance would explain is left out.
    by_chance = freedom / (rows - len(sizes) + 1) / observed[numbers:]
    kept = np.sqrt(1 - by_chance / np.maximum(explained, by_chance))
    # A label that is nearly constant in a cluster can tell little there.
    kept = kept * np.minimum(spreads / np.sqrt(np.average(spreads**2, 0, sizes)), 1)
    scale = np.r_[np.ones(numbers), variances[numbers:] ** -0.5]
    pooled = pooled * scale * scale[:, None]
    slopes = np.linalg.solve(pooled[:numbers, :numbers], pooled[:numbers, numbers:])
    noise = pooled[numbers:, numbers:] - pooled[numbers:, :numbers] @ slopes
    across = covariances @ slopes
    within = (slopes.T @ across + noise) * kept[:, None] * kept[:, :, None]
    within += np.eye(len(labels)) * (1 - kept**2)[:, None]
    across *= kept[:, None]
    return Copula(orders, edges, np.block([[covariances, across], [across.mT, within]]))


def normal_edges(masses: np.ndarray) -> np.ndarray:
    """(clusters, states + 1): where to cut a standard normal into bins of these masses."""
    return ndtri(np.c_[np.zeros(len(masses)), masses.cumsum(axis=1)].clip(1e-15, 1 - 1e-15))


def _second_moments(scores: np.ndarray) -> np.ndarray:
    moments = scores.T @ scores / len(scores)
    return moments + np.diag(np.diag(moments) / len(scores) + 1e-12)  # invertible, always


def _telling_order(
    states: np.ndarray, count: int, scores: np.ndarray, precision: np.ndarray, place: int
) -> np.ndarray:
    """The states along their first canonical direction with the other columns of `scores`."""
    of_others = precision - np.outer(precision[place], precision[place]) / precision[place, place]
    sums = np.array([np.bincount(states + 1, column, count + 1)[1:] for column in scores.T]).T
    roots = np.sqrt(np.bincount(states + 1, minlength=count + 1)[1:] + 1)
    sums /= roots[:, None]
    return np.argsort(np.linalg.eigh(sums @ of_others @ sums.T)[1][:, -1] / roots)
