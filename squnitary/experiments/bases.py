"""`model.basis` as one basis per variable. What it leaves out is measured on the data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from squnitary import bases
from squnitary.experiments import config
from squnitary.experiments.datasets import Dataset
from squnitary.training.rows import Rows

MARGIN = 0.1  # an interval passes the data's range by this fraction of it at each end
MAX_INFERRED_STATES = 2**16


def make_bases(given: config.Basis | list[config.Basis], data: Dataset) -> list[bases.Basis]:
    """One basis for each variable. A single given basis is measured on all columns together."""
    if not isinstance(given, list):
        return [_basis(given, _Columns(data, slice(None)))] * data.num_variables
    if len(given) != data.num_variables:
        raise ValueError(
            f"model.basis lists {len(given)} bases for {data.num_variables} variables. "
            "Give one basis, or one per variable."
        )
    return [_basis(one, _Columns(data, slice(v, v + 1))) for v, one in enumerate(given)]


@dataclass(frozen=True)
class _Columns:
    """The values of some columns, pooled.

    Limits cover the validation rows too, which must have a likelihood. Histograms do not.
    """

    data: Dataset
    columns: slice

    def values(self, *parts: Rows | None) -> Iterator[np.ndarray]:
        """The finite values of these columns, a block at a time."""
        for part in filter(None, parts):
            for block in Rows(part.source[:, self.columns], part.index, part.name).blocks():
                values = block.read().astype(float)
                yield values[np.isfinite(values)]

    @cached_property
    def limits(self) -> tuple[float, float]:
        low = math.inf
        high = -math.inf
        for values in self.values(self.data.train, self.data.validation):
            low = values.min(initial=low)
            high = values.max(initial=high)
        if low > high:
            raise ValueError("A basis has no observed value to take its range from. State it.")
        return float(low), float(high)

    def states(self) -> int:
        states = self.data.states or max(int(self.limits[1]), 0) + 1
        if states > MAX_INFERRED_STATES:
            raise ValueError(
                f"The data's largest value, {self.limits[1]:g}, is not likely to be a category. "
                "Choose a continuous model.basis, or state model.basis.states."
            )
        return states

    def histogram(self, states: int) -> tuple[float, ...]:
        counts = np.ones(states)  # a cosine basis needs a positive mass for each state
        for values in self.values(self.data.train):
            counts += np.bincount(values.clip(0, states - 1).astype(int), minlength=states)
        return tuple(counts.tolist())

    def interval(self, low: float | None, high: float | None) -> tuple[float, float]:
        if low is not None and high is not None:
            return low, high
        least, most = self.limits
        margin = MARGIN * (most - least) or 1.0
        if low is None:
            low = least - margin
        if high is None:
            high = most + margin
        return low, high

    def hermite(self, given: config.Hermite) -> bases.Hermite:
        center = given.center
        scale = given.scale
        if center is None:
            center = sum(self.limits) / 2
        if scale is None:  # the last function turns at √(2 size − 1), and decays beyond
            radius = max(abs(limit - center) for limit in self.limits) or 1.0
            scale = radius / math.sqrt(2 * given.size - 1)
        return bases.Hermite(given.size, center, scale)


def _basis(given: config.Basis, columns: _Columns) -> bases.Basis:
    match given:
        case config.Categorical():
            return bases.Categorical(given.states or columns.states())
        case config.Cosine(masses=masses):
            states = given.states or columns.states()
            if isinstance(masses, str):
                masses = columns.histogram(states) if masses == "histogram" else None
            return bases.Cosine(states, given.size, masses)
        case config.Fourier():
            return bases.Fourier(given.size, *columns.interval(given.low, given.high))
        case config.Legendre():
            return bases.Legendre(given.size, *columns.interval(given.low, given.high))
        case config.Hermite():
            return columns.hermite(given)
