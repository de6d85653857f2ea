"""The start's input functions, from each variable's smoothed marginal."""

import numpy as np
from scipy.ndimage import gaussian_filter1d

from squnitary._compiler.lower.nodes import is_one_hot
from squnitary.bases import Basis, Continuous
from squnitary.bases.cosine import warped_cosines

PRIOR_ROWS = 4  # spread evenly over a variable's values
_BINS = 1024
_BLOCK_SIZE = 1 << 22  # numbers at a time: a basis at all its nodes is quadratic in its size


def smooth_functions(
    basis: Basis, values: np.ndarray, row_weights: np.ndarray, count: int
) -> np.ndarray:
    """Coefficients (variables, count, basis size) of √p · cos(πkF), for each column of `values`.

    p is the column's marginal under the row weights, and F its distribution function.
    """
    nodes, weights = basis.quadrature()
    kept = min(count, basis.size)

    def at_nodes(column: np.ndarray) -> np.ndarray:
        is_known = np.isfinite(column)
        masses = _masses(basis, nodes, column[is_known], row_weights[is_known]) * weights
        masses += PRIOR_ROWS * weights / weights.sum()
        return warped_cosines(masses, kept).T

    step = max(1, _BLOCK_SIZE // (kept * len(nodes)))
    coefficients = [
        _in_basis(basis, np.stack([at_nodes(column) for column in values.T[start : start + step]]))
        for start in range(0, values.shape[1], step)
    ]
    return np.pad(np.concatenate(coefficients), ((0, 0), (0, count - kept), (0, 0)))


def _in_basis(basis: Basis, functions: np.ndarray) -> np.ndarray:
    """From values at the quadrature's nodes, times the roots of its weights, to coefficients."""
    if is_one_hot(basis):
        return functions
    nodes, weights = basis.quadrature()
    step = max(1, _BLOCK_SIZE // basis.size)
    total = np.zeros(())
    for start in range(0, len(nodes), step):
        block = slice(start, start + step)
        dual = np.conj(basis.functions(nodes[block])) * np.sqrt(weights[block])[:, None]
        total = total + functions[..., block] @ dual
    return total


def _masses(
    basis: Basis, nodes: np.ndarray, values: np.ndarray, row_weights: np.ndarray
) -> np.ndarray:
    """Rows per state, or per unit of length."""
    if not isinstance(basis, Continuous):
        return np.bincount(values.astype(int), row_weights, len(nodes)).astype(float)
    counts, edges = np.histogram(values, _BINS, (nodes[0], nodes[-1]), weights=row_weights)
    bin_width = edges[1] - edges[0]
    spread = values.std() * len(values) ** -0.2 / 2 if len(values) else 0  # half Scott's rule
    # A peak narrower than the basis can draw would ring, and put zeros among the data.
    width = min(max(spread / bin_width, _BINS / basis.size / 4), _BINS)
    smooth = gaussian_filter1d(counts.astype(float), width) / bin_width
    return np.interp(nodes, edges[:-1] + bin_width / 2, smooth)
