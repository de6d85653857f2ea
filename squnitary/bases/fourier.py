"""Sines and cosines on an interval or a circle."""

from dataclasses import dataclass

import numpy as np

from squnitary.bases.base import Array, Continuous, as_floats, require_count, require_interval


@dataclass(frozen=True)
class Fourier(Continuous):
    """1, cos θ, sin θ, cos 2θ, …, where θ makes one turn from `low` to `high`.

    The functions are real, so they serve real weights too. An odd size 2n + 1 spans the same space
    as the complex exponentials of frequencies −n to n.

    Args:
        size: The number of functions.
        low, high: The ends of the interval.

    Raises:
        ValueError: `size` is not a positive integer, or the interval is empty or unbounded.

    Example:
        >>> sq.Fourier(3).functions(np.array([0.125])).round(6)
        array([[1., 1., 1.]])
    """

    size: int
    low: float = 0.0
    high: float = 1.0

    def __post_init__(self) -> None:
        require_count(self, "size")
        require_interval(self)

    def functions(self, x: Array) -> Array:
        x = as_floats(x)
        xp = x.__array_namespace__()
        length = self.high - self.low
        k = np.arange(self.size)
        frequency = ((k + 1) // 2).astype(x.dtype)
        # A sine is a cosine a quarter turn late, so one call gives both.
        is_sine = (k > 0) & (k % 2 == 0)
        lag = (is_sine / 4).astype(x.dtype)
        turns = ((x - self.low) / length)[..., None] * frequency - lag
        height = np.sqrt(np.where(k > 0, 2, 1) / length).astype(x.dtype)
        # Whole turns are dropped first, as multiplying them by 2π would add rounding error.
        return height * xp.cos(2 * np.pi * (turns - xp.round(turns)))

    def edges(self) -> np.ndarray:
        return np.linspace(self.low, self.high, 2 * self.size + 2)
