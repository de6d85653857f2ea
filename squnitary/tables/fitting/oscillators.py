"""The circuit of a normal distribution, in closed form.

The square root of a normal density is the ground state of coupled oscillators. The variables of a
region then have independent modes, and the best units for that region are products of the modes'
Hermite functions, with weights that fall geometrically. A sum's weights are the overlaps of its
units with those of its two parts, which a recurrence gives (Sharp and Rosenstock, 1964).

All arrays have a leading axis of clusters.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from squnitary.circuit import Circuit, Input, Sum

_NODES = (np.arange(2) + 0.5) / 2  # of the midpoint rule within a bin


class _Region(NamedTuple):
    """The units of a layer. Unit a is the product over the modes i of h[quanta[a, i]](y[i])."""

    coordinates: list[int]  # its places in the covariance matrix
    to_modes: np.ndarray  # (clusters, modes, coordinates): y = to_modes @ u
    quanta: np.ndarray  # (clusters, units, last modes)
    # (clusters, last modes, units, units): the matrices that take one quantum from a mode
    lowering: np.ndarray


def normal_weights(
    circuit: Circuit, edges: Sequence[np.ndarray], covariances: np.ndarray
) -> dict[int, np.ndarray]:
    """The (clusters, rows, columns) weights of each layer.

    Their rows are not yet orthonormal, since each layer keeps only its leading units.

    Args:
        circuit: A tree of Kronecker products over categorical inputs.
        edges: For each variable, the (clusters, states + 1) edges of its bins, in standard
            deviations from the mean.
        covariances: (clusters, variables, variables).
    """
    precisions = np.linalg.inv(covariances)
    regions: dict[int, _Region] = {}
    weights = {}
    for index, layer in enumerate(circuit.layers):
        if isinstance(layer, Input):
            regions[index] = _region([layer.variable], covariances, precisions, layer.width)
            sd = np.sqrt(covariances[:, layer.variable, layer.variable, None])
            frequency = regions[index].to_modes[:, 0] * sd
            weights[index] = _binned_hermite(edges[layer.variable], frequency, layer.width)
        elif isinstance(layer, Sum):
            left, right = (regions.pop(part) for part in circuit.layers[layer.inputs[0]].inputs)
            own = left.coordinates + right.coordinates
            regions[index] = _region(own, covariances, precisions, layer.width)
            weights[index] = _overlaps(regions[index], left, right)
    return weights


def _region(own: list[int], covariances: np.ndarray, precisions: np.ndarray, width: int) -> _Region:
    """The modes diagonalise the covariances of both position and momentum (Williamson, 1936)."""
    root = np.linalg.cholesky(covariances[:, own][:, :, own])
    squares, rotation = np.linalg.eigh(root.mT @ precisions[:, own][:, :, own] @ root / 4)
    energies = np.sqrt(np.maximum(squares, 0.25))  # ½ for a mode that nothing outside touches
    to_modes = np.sqrt(energies)[:, :, None] * (rotation.mT @ np.linalg.inv(root))
    # No unit excites more than the last, most entangled modes.
    costs = -np.log(np.maximum((energies - 0.5) / (energies + 0.5), 1e-30))[:, -width:]
    quanta = _cheapest_quanta(costs, width)
    steps = quanta[:, :, None] - quanta[:, None]  # (clusters, from, to, modes)
    is_lowered = (steps == 1) & (np.abs(steps).sum(-1, keepdims=True) == 1)
    lowering = is_lowered * np.sqrt(quanta)[:, :, None]
    return _Region(own, to_modes, quanta, np.moveaxis(lowering, -1, 1))


def _cheapest_quanta(costs: np.ndarray, width: int) -> np.ndarray:
    """The `width` ways to fill the modes that cost least, in order. A unit's weight is e^−cost."""
    count = len(costs)
    quanta = np.zeros((count, 1, 0), int)
    totals = np.zeros((count, 1))
    for cost in costs.T:
        options = (totals[:, :, None] + cost[:, None, None] * np.arange(width)).reshape(count, -1)
        best = np.argsort(options, axis=1, kind="stable")[:, :width]
        totals = np.take_along_axis(options, best, axis=1)
        earlier = np.take_along_axis(quanta, best[:, :, None] // width, axis=1)
        quanta = np.concatenate([earlier, best[:, :, None] % width], axis=2)
    return quanta


def _overlaps(whole: _Region, left: _Region, right: _Region) -> np.ndarray:
    """(clusters, units, left units × right units), up to a factor for each cluster."""
    split = len(left.coordinates)
    from_left = whole.to_modes[:, :, :split] @ np.linalg.inv(left.to_modes)
    from_right = whole.to_modes[:, :, split:] @ np.linalg.inv(right.to_modes)
    mixing = np.concatenate([from_left, from_right], axis=2)
    # The overlaps are the Taylor coefficients of exp(½ zᵀ form z), over the modes of all three.
    identity = np.broadcast_to(np.eye(mixing.shape[1]), mixing.shape)
    both = np.concatenate([mixing, identity], axis=1)
    regions = (whole, left, right)
    parts = np.split(both, [mixing.shape[1], mixing.shape[1] + split], axis=1)
    counts = np.array([region.quanta.shape[2] for region in regions])
    both = np.concatenate([part[:, -n:] for part, n in zip(parts, counts, strict=True)], axis=1)
    form = 2 * both @ np.linalg.solve(identity + mixing.mT @ mixing, both.mT) - np.eye(sum(counts))

    ends = counts.cumsum()
    starts = ends - counts
    clusters = np.arange(len(form))
    tensor = np.zeros((len(form), *(region.quanta.shape[1] for region in regions)))
    tensor[:, 0, 0, 0] = 1
    for axis in (2, 1, 0):
        region = regions[axis]
        units = np.moveaxis(tensor, axis + 1, 1)  # a view
        for unit in range(1, region.quanta.shape[1]):
            # This unit is an earlier one with one more quantum in `mode`.
            mode = region.quanta[:, unit].argmax(axis=1)
            earlier = region.lowering[clusters, mode, unit].argmax(axis=1)
            total = np.zeros_like(units[:, 0])
            for other, start, stop in zip(range(3), starts, ends, strict=True):
                factors = form[clusters, starts[axis] + mode, start:stop]
                lowering = np.einsum("km,kmab->kab", factors, regions[other].lowering)
                if other == axis:
                    total += np.einsum("kb,kbij->kij", lowering[clusters, earlier], units)
                elif other == min({0, 1, 2} - {axis}):
                    total += lowering @ units[clusters, earlier]
                else:
                    total += units[clusters, earlier] @ lowering.mT
            units[:, unit] = total / np.sqrt(region.quanta[clusters, unit, mode])[:, None, None]
    return tensor.reshape(*whole.quanta.shape[:2], -1)


def _binned_hermite(edges: np.ndarray, frequency: np.ndarray, width: int) -> np.ndarray:
    """(clusters, width, bins): the Hermite functions of frequency · t, for a standard normal t.

    A bin gets the mean of their ratio to the root of t's density, times the root of its own mass.
    """
    # Mirroring the bins above the mean keeps the precision of the far ones.
    sign = np.where(edges[:, :-1] > 0, -1, 1)
    near = log_ndtr(np.maximum(sign * edges[:, :-1], sign * edges[:, 1:]))
    far = log_ndtr(np.minimum(sign * edges[:, :-1], sign * edges[:, 1:]))
    share = np.maximum(-np.expm1(far - near), 1e-12)
    points = sign[..., None] * ndtri_exp(near[..., None] + np.log1p(-share[..., None] * _NODES))
    y = frequency[..., None] * points
    log_scale = (near + np.log(share))[..., None] / 2 + points**2 / 4 - y**2 / 2
    functions = [np.zeros_like(y), np.exp(np.maximum(log_scale, -700))]
    for degree in range(1, width):
        raised = np.sqrt(2) * y * functions[-1] - np.sqrt(degree - 1) * functions[-2]
        functions.append(raised / np.sqrt(degree))
    return np.stack(functions[1:], axis=1).mean(axis=-1)
