"""Giving each variable of a circuit a chosen distribution, by iterative proportional fitting.

One variable after another has each state rescaled to its target. That needs no gradient, and keeps
the odds ratios between variables as they are. All arrays have a leading axis of components.
"""

from collections.abc import Callable

import numpy as np

from squnitary.circuit import Circuit, Input

_SWEEPS = 3  # a cluster starts close to its targets


def fit_margins(
    circuit: Circuit,
    weights: dict[int, np.ndarray],
    target: Callable[[int, np.ndarray], np.ndarray],
) -> None:
    """Make the weights unitary in place, with the margins `target(variable, current ones)`.

    Both are (components, states) probabilities.
    """

    def visit(index: int, density: np.ndarray | None) -> np.ndarray:
        """Fit the variables below a layer, given the reduced density matrix of its units.

        Its rows are left orthonormal, and the result is the factor that its parent must absorb.
        """
        layer = circuit.layers[index]
        weight = weights[index]
        count, width, _ = weight.shape
        if not isinstance(layer, Input):
            for child in circuit.layers[layer.inputs[0]].inputs:
                # The child's axis goes last, so after both children the order is the old one.
                weight = weight.reshape(count, width, circuit.widths[child], -1).mT
                flat = weight.reshape(count, -1, circuit.widths[child])
                below = None
                if density is not None:  # the sibling is orthonormal, so it is a plain trace
                    below = flat.mT @ (density @ flat.reshape(count, width, -1)).reshape(flat.shape)
                weight = (flat @ visit(child, below)).reshape(count, width, -1)
        elif density is not None:
            current = np.sum(weight * (density @ weight), axis=1)
            current /= current.sum(axis=1, keepdims=True)
            ratios = target(layer.variable, current) / np.maximum(current, 1e-12)
            weight = weight * np.sqrt(ratios)[:, None]
        weights[index], factor = orthonormal(weight)
        return factor

    visit(circuit.root, None)
    for _ in range(_SWEEPS):
        visit(circuit.root, np.ones((len(weights[circuit.root]), 1, 1)))


def with_total(margins: np.ndarray, sizes: np.ndarray, total: np.ndarray) -> np.ndarray:
    """(components, states) margins, reweighted so that their average by `sizes` is `total`."""
    for _ in range(10):
        margins = margins * total / np.maximum(sizes @ margins, 1e-300)
        margins /= margins.sum(axis=1, keepdims=True)
    return margins


def orthonormal(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gram-Schmidt on the rows, which keeps their signs: (rows, factor), with factor @ rows."""
    q, r = np.linalg.qr(weight.mT)
    signs = np.where(np.diagonal(r, axis1=1, axis2=2) < 0, -1, 1)[:, None]
    return (q * signs).mT, r.mT * signs
