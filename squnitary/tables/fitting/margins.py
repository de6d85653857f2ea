"""Giving each variable of a mixture a chosen distribution, by iterative proportional fitting.

The spectral start of a circuit exaggerates whatever is common. Training mends that, and so does
this, without a gradient: one variable after another has each state rescaled to its target.
"""

from collections.abc import Sequence

import numpy as np

from squnitary.circuit import Circuit, Input
from squnitary.models import Mixture, Model

_MOST_SWEEPS = 30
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


class _Sweep:
    """One pass over the tree, which changes the (components, rows, columns) `weights` in place."""

    def __init__(
        self, circuit: Circuit, weights: dict[int, np.ndarray], targets: Sequence[np.ndarray]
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
        if isinstance(layer, Input):
            weight = self._rescaled(weight, density, self.targets[layer.variable])
        else:
            weight = self._with_children_fitted(index, density)
        q, r = np.linalg.qr(weight.mT)
        self.weights[index] = q.mT
        return r.mT

    def _rescaled(self, weight: np.ndarray, density: np.ndarray, target: np.ndarray) -> np.ndarray:
        current = np.sum(weight * (density @ weight.conj()), axis=(0, 1)).real
        current /= current.sum()
        self.worst_distance = max(self.worst_distance, np.abs(current - target).sum() / 2)
        return weight * np.sqrt(target / np.maximum(current, 1e-12))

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
            weighted = np.einsum("kab,kbrj->karj", density, flat.conj())
            factor = self.visit(child, np.einsum("kari,karj->kij", flat, weighted))
            tensor = np.moveaxis((flat @ factor[:, None]).reshape(moved.shape), -1, axis)
        return tensor.reshape(count, width, -1)
