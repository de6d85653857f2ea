"""The uncertainty of a fit, which multiple imputation must draw from too (Rubin, 1987)."""

from typing import Annotated

import msgspec
import numpy as np

from squnitary.circuit import Input
from squnitary.models import Mixture

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Rows = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class Fits(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a mixture's components group into fits. The fields are stored in model files.

    A mixture blends a few settings, and averages one or more fits of each.

    Attributes:
        rows: How many it was fitted to.
        sizes: For each setting, the number of components in each fit, in the mixture's order.
        support: For each component and variable, the number of observed cells that its mean is
            as sure as. 0 where the fits are themselves draws, and so differ enough.
    """

    rows: _Count
    sizes: tuple[Annotated[tuple[_Count, ...], msgspec.Meta(min_length=1)], ...]
    support: tuple[tuple[_Rows, ...], ...] = ()

    def describes(self, mixture: Mixture) -> bool:
        """Whether the counts are those of this mixture's components and variables."""
        count = len(mixture.components)
        is_supported = list(map(len, self.support)) in ([], [mixture.num_variables] * count)
        return sum(map(sum, self.sizes)) == count and is_supported

    def draw(self, mixture: Mixture, rng: np.random.Generator) -> Mixture:
        """A plausible fit: one of each setting, with its shares and its means drawn afresh."""
        chosen = []
        start = 0
        for sizes in self.sizes:
            ends = start + np.cumsum([0, *sizes])
            fit = rng.integers(len(sizes))
            chosen += [(number, len(sizes)) for number in range(ends[fit], ends[fit + 1])]
            # Components of no weight give all draws one size, and so one compilation.
            chosen += [(start, 0)] * (max(sizes) - sizes[fit])
            start = ends[-1]
        numbers, fit_counts = np.array(chosen).T
        own_rows = self.rows * fit_counts * np.asarray(mixture.probabilities, float)[numbers]
        # The Bayesian bootstrap. No component has less than a row, so none drops out altogether.
        at_least_one = np.maximum(own_rows, 1)
        shares = own_rows * rng.gamma(at_least_one) / at_least_one

        circuit = mixture.components[0].circuit
        weights = {layer: weight[numbers] for layer, weight in mixture.layer_weights().items()}
        if self.support:
            support = np.array(self.support)[numbers]
            shifts = rng.standard_normal(support.shape) * (support > 0) / np.sqrt(support.clip(1))
            for index, layer in enumerate(circuit.layers):
                if isinstance(layer, Input):
                    weights[index] = _shifted(weights[index], shifts[:, layer.variable])
        return Mixture.from_layer_weights(circuit, weights, shares, dtype=mixture.dtype)


def _shifted(weight: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """(components, units, states) inputs, each moved by so many standard deviations.

    The units are Hermite functions, so the generator of a shift couples each to its neighbours.
    Cayley's transform of it is orthogonal, which keeps the circuit unitary.
    """
    identity = np.eye(weight.shape[1])
    raising = np.diag(np.sqrt(np.arange(1, len(identity))), 1)
    half = shifts[:, None, None] / 4 * (raising - raising.T)
    return np.linalg.solve(identity - half, identity + half) @ weight
