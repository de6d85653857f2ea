"""Sines and cosines on an interval or a circle."""

from dataclasses import dataclass

import numpy as np

from squnitary.bases.base import Array, Continuous, require_count, require_interval


@dataclass(frozen=True)
class Fourier(Continuous):
    """1, cos θ, sin θ, cos 2θ, …, where θ makes one turn from `low` to `high`.

    The functions are real, so they serve real weights too. An odd size 2n + 1 spans the same space
    as the complex exponentials of frequencies −n to n.
    """

    size: int
    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        require_count(self, "size")
        require_interval(self)

    def functions(self, x: Array) -> Array:
        xp, length, k = x.__array_namespace__(), self.high - self.low, np.arange(self.size)
        frequency, lag = ((k + 1) // 2).astype(x.dtype), ((k > 0) * (1 - k % 2) / 4).astype(x.dtype)
        turns = ((x - self.low) / length)[..., None] * frequency - lag
        height = np.sqrt(np.where(k > 0, 2, 1) / length).astype(x.dtype)
        return height * xp.cos(2 * np.pi * (turns - xp.round(turns)))

    def edges(self) -> np.ndarray:
        return np.linspace(self.low, self.high, 2 * self.size + 2)
