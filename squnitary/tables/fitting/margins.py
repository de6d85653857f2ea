"""Giving each variable of a circuit a chosen distribution, by iterative proportional fitting.

One variable after another has each state rescaled to its target. That needs no gradient, and keeps
the odds ratios between variables as they are.
"""

from collections.abc import Sequence

import numpy as np

from squnitary.circuit import Circuit, Input
from squnitary.models import Mixture, Model

_MOST_SWEEPS = 30
_MOST_SWEEPS_OF_EACH = 4  # a cluster starts close to its targets
_TOLERANCE = 2e-3  # the total variation distance from its target at which a variable is left


def with_margins(mixture: Mixture, targets: Sequence[np.ndarray]) -> Mixture:
    """The mixture, reweighted so that variable v has the (states,) probabilities `targets[v]`.

    The components are unitary, and share one tree of Kronecker products over categorical inputs.
    """
    first = mixture.components[0]
    by_component = [component.layer_weights() for component in mixture.components]
    weights = {
        layer: np.array([own[layer] for own in by_component], complex) for layer in by_component[0]
    }
    probabilities = np.asarray(mixture.probabilities, float)
    for _ in range(_MOST_SWEEPS):
        sweep = _Sweep(first.circuit, weights, targets)
        norms = sweep.visit(first.circuit.root, probabilities[:, None, None])
        probabilities = probabilities * np.abs(norms[:, 0, 0]) ** 2
        probabilities /= probabilities.sum()
        if sweep.worst_distance < _TOLERANCE:
            break
    components = []
    for number in range(len(probabilities)):
        own = {layer: stacked[number] for layer, stacked in weights.items()}
        components.append(Model.from_layer_weights(first.circuit, own, dtype=first.dtype))
    return Mixture(components, probabilities)


def fit_own_margins(
    circuit: Circuit, weights: dict[int, np.ndarray], targets: Sequence[np.ndarray]
) -> None:
    """Make (components, rows, columns) weights unitary in place, each with its own margins.

    `targets[v]` is (components, states).
    """
    root_density = np.ones((len(targets[0]), 1, 1))
    _Sweep(circuit, weights, None).visit(circuit.root, root_density)
    for _ in range(_MOST_SWEEPS_OF_EACH):
        sweep = _Sweep(circuit, weights, targets)
        sweep.visit(circuit.root, root_density)
        if sweep.worst_distance < _TOLERANCE:
            break


class _Sweep:
    """One pass over the tree, which changes the (components, rows, columns) `weights` in place.

    Without targets it only makes them unitary.
    """

    def __init__(
        self, circuit: Circuit, weights: dict[int, np.ndarray], targets: Sequence[np.ndarray] | None
    ) -> None:
        self.circuit = circuit
        self.weights = weights
        self.targets = targets
        self.worst_distance = 0.0

    def visit(self, index: int, density: np.ndarray) -> np.ndarray:
        """Fit the variables below a layer, and leave its rows orthonormal.

        Args:
            index: The layer.
            density: (components, width, width), the reduced density matrix of its units.

        Returns:
            (components, width, width), the factor that its parent must absorb.
        """
        layer = self.circuit.layers[index]
        weight = self.weights[index]
        if not isinstance(layer, Input):
            weight = self._with_children_fitted(index, density)
        elif self.targets is not None:
            weight = self._rescaled(weight, density, self.targets[layer.variable])
        q, r = np.linalg.qr(weight.mT)
        self.weights[index] = q.mT
        return r.mT

    def _rescaled(self, weight: np.ndarray, density: np.ndarray, target: np.ndarray) -> np.ndarray:
        current = np.sum(weight * (density @ weight.conj()), axis=1).real
        if target.ndim == 1:
            current = current.sum(axis=0, keepdims=True)
        current /= current.sum(axis=1, keepdims=True)
        distance = np.abs(current - target).sum(axis=1).mean() / 2
        self.worst_distance = max(self.worst_distance, distance)
        return weight * np.sqrt(target / np.maximum(current, 1e-12))[:, None]

    def _with_children_fitted(self, index: int, density: np.ndarray) -> np.ndarray:
        count, width, _ = self.weights[index].shape
        [product] = self.circuit.layers[index].inputs
        children = self.circuit.layers[product].inputs
        widths = [self.circuit.widths[child] for child in children]
        tensor = self.weights[index].reshape(count, width, *widths)
        for axis, child in enumerate(children, 2):
            moved = np.moveaxis(tensor, axis, -1)
            flat = moved.reshape(count, width, -1, self.circuit.widths[child])
            # The other children have orthonormal rows, so summing them out is a plain trace.
            weighted = density @ flat.conj().reshape(count, width, -1)
            by_child = count, -1, self.circuit.widths[child]
            factor = self.visit(child, flat.reshape(by_child).mT @ weighted.reshape(by_child))
            tensor = np.moveaxis((flat @ factor[:, None]).reshape(moved.shape), -1, axis)
        return tensor.reshape(count, width, -1)
