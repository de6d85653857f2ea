"""What the start reads from the data: each variable's smoothed marginal, and clusters of rows."""

import numpy as np
from scipy.ndimage import gaussian_filter1d

from squnitary.bases import Basis, Categorical, Continuous
from squnitary.bases.cosine import warped_cosines

PRIOR_ROWS = 4  # spread evenly over a variable's values
_BINS = 1024
_CLUSTER_ROUNDS = 8
_OUTSIDE_SHARE = 0.05  # how much a row counts in the clusters that it is not in


def smooth_functions(
    basis: Basis, values: np.ndarray, shares: np.ndarray, count: int
) -> np.ndarray:
    """Coefficients (variables, count, basis size) of √p · cos(πkF), for each column of `values`.

    p is the column's marginal, with the rows weighted by `shares`, and F its distribution function.
    """
    nodes, weights = basis.quadrature()
    direct = isinstance(basis, Categorical)
    dual = None if direct else np.conj(basis.functions(nodes)) * np.sqrt(weights)[:, None]
    found = []
    for column in values.T:
        known = np.isfinite(column)
        masses = _masses(basis, nodes, column[known], shares[known]) * weights
        masses += PRIOR_ROWS * weights / weights.sum()
        functions = warped_cosines(masses, min(count, basis.size)).T
        functions = functions if dual is None else functions @ dual
        found.append(np.pad(functions, ((0, count - len(functions)), (0, 0))))
    return np.stack(found)


def clusters(rows: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, rows): how much each row counts in each cluster, by k-means over what is observed."""
    known = np.ma.masked_invalid(rows.astype(np.float32))
    points = np.ma.filled((known - known.mean(0)) / known.std(0), 0).astype(np.float32)
    members = np.eye(count, dtype=np.float32)[:, rng.integers(count, size=len(rows))]
    for _ in range(_CLUSTER_ROUNDS):
        centres = members @ points / np.maximum(members.sum(1, keepdims=True), 1)
        nearest = (2 * points @ centres.T - np.square(centres).sum(1)).argmax(1)
        members = np.eye(count, dtype=np.float32)[:, nearest]
    return members + _OUTSIDE_SHARE / count


def _masses(basis: Basis, nodes: np.ndarray, values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Rows per state, or per unit of length."""
    if not isinstance(basis, Continuous):
        return np.bincount(values.astype(int), shares, len(nodes)).astype(float)
    counts, edges = np.histogram(values, _BINS, (nodes[0], nodes[-1]), weights=shares)
    bin_width = edges[1] - edges[0]
    spread = values.std() * len(values) ** -0.2 / 2 if len(values) else 0
    # A peak narrower than the basis can draw would ring, and put zeros among the data.
    width = min(max(spread / bin_width, _BINS / basis.size / 4), _BINS)
    smooth = gaussian_filter1d(counts.astype(float), width) / bin_width
    return np.interp(nodes, edges[:-1] + bin_width / 2, smooth)
