"""Polynomials on an interval."""

from dataclasses import dataclass

import numpy as np

from squnitary.bases.base import Array, Continuous, require_count, require_interval
from squnitary.bases.recurrence import recur


@dataclass(frozen=True)
class Legendre(Continuous):
    """The normalised Legendre polynomials of degree below `size`, on [low, high]."""

    size: int
    low: float = -1.0
    high: float = 1.0

    def __post_init__(self) -> None:
        require_count(self, "size")
        require_interval(self)

    def functions(self, x: Array) -> Array:
        xp, length, k = x.__array_namespace__(), self.high - self.low, np.arange(self.size)
        t = 2 * (x - self.low) / length - 1

        def step(state: tuple[Array, Array], c: Array) -> tuple[tuple[Array, Array], tuple[Array]]:
            previous, current = state
            return (current, c[0] * t * current - c[1] * previous), (current,)

        coefficients = np.stack([(2 * k + 1) / (k + 1), k / (k + 1)], axis=1)
        (values,) = recur(step, (xp.zeros_like(t), xp.ones_like(t)), coefficients, t)
        return values * np.sqrt((2 * k + 1) / length).astype(x.dtype)
