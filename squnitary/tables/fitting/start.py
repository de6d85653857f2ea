"""From the clusters of a chain to a circuit for each, in closed form."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from squnitary.circuit import Circuit, Input
from squnitary.models import Mixture
from squnitary.tables.fitting.clusters import Sampler
from squnitary.tables.fitting.copulas import fit_copula, normal_edges
from squnitary.tables.fitting.frequencies import Counts, smoothed, smoothed_by_neighbours
from squnitary.tables.fitting.margins import fit_margins, orthonormal, with_total
from squnitary.tables.fitting.oscillators import normal_weights

_AVERAGED_SWEEPS = 6
_LEAST_MASS = 1e-10  # of a state in a cluster, so that single precision holds a product of two


class Clusters(NamedTuple):
    """Each cluster's Gaussian copula. A list has an array for each variable.

    Attributes:
        sizes: (clusters,) in rows.
        margins: (clusters, states) probabilities.
        edges: (clusters, states + 1), of the bins of a standard normal value.
        bins: For each label, (states,) the bin of each state.
        covariances: (clusters, variables, variables).
        support: (clusters, variables), as `Fits` has it.
        members: (sweeps, rows), the cluster of each training row, or −1.
    """

    sizes: np.ndarray
    margins: list[np.ndarray]
    edges: list[np.ndarray]
    bins: dict[int, np.ndarray]
    covariances: np.ndarray
    support: np.ndarray
    members: np.ndarray


def independent(masses: Sequence[np.ndarray]) -> Clusters:
    """One cluster, in which each variable has its (states,) masses and nothing more."""
    margins = [each[None] for each in masses]
    edges = list(map(normal_edges, margins))
    support = np.zeros((1, len(masses)), int)
    return Clusters(np.ones(1), margins, edges, {}, np.eye(len(masses))[None], support, support[:0])


def next_clusters(chain: Sampler, unordered: set[int], is_drawn: bool) -> Clusters:
    """The chain's clusters after further sweeps.

    Args:
        chain: Which moves on.
        unordered: The variables whose states have no order.
        is_drawn: True gives one draw of what they may truly be. False gives their average over the
            sweeps, which predicts a new row better.
    """
    members, values = chain.sweep(_AVERAGED_SWEEPS)
    if is_drawn:
        members = members[-1:]
        values = values[-1:]
    cluster_of = members[members >= 0]
    values = values[members >= 0]
    share = 1 / len(members)
    weights = chain.rng.exponential(size=len(values)) if is_drawn else np.full(len(values), share)
    _, means, covariances = chain.normals(cluster_of, values, weights)
    sizes = np.bincount(cluster_of) * share
    if not is_drawn:  # a new row is also off by the error of the mean
        covariances *= (1 + 1 / np.maximum(sizes, 1))[:, None, None]

    def counts(states: np.ndarray, count: int) -> Counts:
        """From the state of each row of `values`, of which the latest sweep's come last."""
        cells = cluster_of * (count + 1) + states + 1  # a hole is −1
        mean, latest = (
            np.bincount(some, minlength=len(sizes) * (count + 1)).reshape(len(sizes), -1)[:, 1:]
            for some in (cells, cells[-members.shape[1] :])
        )
        return Counts(mean * share, latest)

    margins = {}
    edges = {}
    for place, (variable, cuts) in enumerate(chain.cuts.items()):
        spreads = np.sqrt(covariances[:, place, place, None])
        edges[variable] = (cuts - means[:, place, None]) / spreads
        in_bins = counts(np.searchsorted(cuts[1:-1], values[:, place]), len(cuts) - 1)
        # Rounding can make the difference negative, and the cluster's priors would be NaN.
        margins[variable] = _corrected(np.diff(ndtr(edges[variable])).clip(0) + 1e-30, in_bins)
    labels = {variable: chain.states[:, variable] for variable in chain.labels.variables}
    rows = np.nonzero(members >= 0)[1]
    label_counts = {}
    for variable, masses in chain.labels.split(chain.labels.masses).items():
        states = np.nan_to_num(labels[variable], nan=-1).astype(int)
        label_counts[variable] = counts(states[rows], len(masses))
        margins[variable] = smoothed(label_counts[variable], masses)
    margins |= smoothed_by_neighbours(label_counts, margins)
    margins = {variable: masses + _LEAST_MASS for variable, masses in margins.items()}
    # Together the clusters give a column without holes its own distribution. With holes, the
    # observed cells may not be typical.
    for variable in np.flatnonzero(~np.isnan(chain.states).any(axis=0)).tolist():
        masses = chain.masses[variable]
        seen = np.bincount(chain.states[:, variable].astype(int), minlength=len(masses))[None]
        [total] = smoothed(Counts(seen, seen), masses)
        margins[variable] = with_total(margins[variable], sizes, total)
    residuals = chain.values - means[chain.cluster_of]
    copula = fit_copula(chain.cluster_of, residuals, covariances, labels, margins, unordered)
    edges |= copula.edges
    places = np.argsort(list(edges))
    covariances = copula.covariances[:, places][:, :, places]

    is_observed = ~np.isnan(chain.states)
    observed = np.transpose([np.bincount(chain.cluster_of, cells) for cells in is_observed.T])
    # Where the other columns tell much of a variable, a row tells more of its mean.
    sharpness = np.sqrt(np.einsum("kii,kii->ki", covariances, np.linalg.inv(covariances)))
    support = np.round(np.maximum(observed * sharpness, 1) * (not is_drawn)).astype(int)
    margins, edges = ([each[v] for v in range(len(places))] for each in (margins, edges))
    bins = {variable: order.argsort() for variable, order in copula.orders.items()}
    return Clusters(sizes, margins, edges, bins, covariances, support, members)


def as_mixture(
    fits: Sequence[Clusters],
    shares: Sequence[float],
    circuit: Circuit,
    weights: dict[int, np.ndarray] | None = None,
) -> Mixture:
    """The fits' circuits, each fit with its share."""
    parts = [fit.sizes / fit.sizes.sum() * share for fit, share in zip(fits, shares, strict=True)]
    return Mixture.from_layer_weights(
        circuit, weights or weights_of(fits, circuit), np.concatenate(parts), dtype="float32"
    )


def weights_of(fits: Sequence[Clusters], circuit: Circuit) -> dict[int, np.ndarray]:
    """The circuit of each cluster's normal distribution, reweighted to its own margins."""
    edges = [np.concatenate(own) for own in zip(*(fit.edges for fit in fits), strict=True)]
    margins = [np.concatenate(own) for own in zip(*(fit.margins for fit in fits), strict=True)]
    weights = normal_weights(circuit, edges, np.concatenate([fit.covariances for fit in fits]))
    ends = np.cumsum([len(fit.sizes) for fit in fits])
    for index, layer in enumerate(circuit.layers):
        if not isinstance(layer, Input):
            continue
        weights[index][:, 0] = np.hypot(weights[index][:, 0], _LEAST_MASS**0.5)
        for fit, weight in zip(fits, np.split(weights[index], ends[:-1]), strict=True):
            if layer.variable in fit.bins:
                # A label's correlations were measured on its bins, which must not damp them again.
                weight[:] = orthonormal(weight[:, :, fit.bins[layer.variable]])[0]
    fit_margins(circuit, weights, lambda variable, _: margins[variable])
    return weights


def _corrected(normal: np.ndarray, counts: Counts) -> np.ndarray:
    """Normal margins, bent towards the counts: first those of all rows, and then each cluster's."""
    overall = counts.mean.sum(axis=1) @ normal / counts.mean.sum()
    of_all_rows = Counts(*(each.sum(axis=0, keepdims=True) for each in counts))
    bent = normal * smoothed(of_all_rows, overall) / overall
    return smoothed(counts, bent / bent.sum(axis=1, keepdims=True))
