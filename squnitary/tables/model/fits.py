"""The uncertainty of a fit, which multiple imputation must draw from too (Rubin, 1987)."""

from typing import Annotated

import msgspec
import numpy as np

from squnitary.tables.model.inquiry import Padded

_Count = Annotated[int, msgspec.Meta(ge=1)]


class Fits(msgspec.Struct, frozen=True):
    """How a mixture's components group into fits. The fields are stored in model files.

    A mixture blends a few settings, and averages one or more fits of each.

    Attributes:
        rows: How many it was fitted to.
        sizes: For each setting, the number of components in each fit, in the mixture's order.
    """

    rows: _Count
    sizes: tuple[Annotated[tuple[_Count, ...], msgspec.Meta(min_length=1)], ...]

    def draw(self, mixture: Padded, rng: np.random.Generator) -> Padded:
        """A mixture that the rows might as well have given: one fit of each setting, reweighted."""
        chosen = []
        start = 0
        for sizes in self.sizes:
            ends = start + np.cumsum([0, *sizes])
            fit = rng.integers(len(sizes))
            chosen += [(number, len(sizes)) for number in range(ends[fit], ends[fit + 1])]
            start = ends[-1]
        numbers, fit_counts = np.array(chosen).T
        own_rows = self.rows * fit_counts * mixture.probabilities[numbers]
        # The Bayesian bootstrap. No component has less than a row, so none drops out altogether.
        at_least_one = np.maximum(own_rows, 1)
        weights = own_rows * rng.gamma(at_least_one) / at_least_one
        return Padded([mixture.components[number] for number in numbers], weights / weights.sum())
