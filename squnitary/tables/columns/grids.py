"""The evenly spaced values that a column is rounded to: cents, halves, thousands, minutes."""

from collections.abc import Callable

import msgspec
import numpy as np

_MOST_DECIMALS = 18
_SLACK = 1e-6  # of a step, by which a float may miss the grid value that it stands for
_MOST_STRAYS = 0.005  # the fraction of rows off the grid, such as averages among readings
_LEAST_EVIDENCE = np.log(1e6)  # a coarser step is taken if chance explains it once in a million


class Grid(msgspec.Struct, frozen=True):
    """The values (origin + k · step) / 10^decimals, for all integers k.

    The fields are integers so that a value comes out as the very float that its text would give.
    """

    decimals: int = 0
    step: int = 1
    origin: int = 0

    def __post_init__(self) -> None:
        if not (0 <= self.decimals <= _MOST_DECIMALS and self.step >= 1):
            raise ValueError("A grid needs a positive step, and from 0 to 18 decimals")

    @property
    def spacing(self) -> float:
        """The distance between neighbouring values."""
        return self.step / 10**self.decimals

    def round(self, values: np.ndarray) -> np.ndarray:
        """The nearest grid value to each."""
        return self._move(values, np.round)

    def ceil(self, values: np.ndarray | float) -> np.ndarray:
        """The first grid value at or above each."""
        return self._move(values, lambda steps: np.ceil(steps - _SLACK))

    def floor(self, values: np.ndarray | float) -> np.ndarray:
        """The last grid value at or below each."""
        return self._move(values, lambda steps: np.floor(steps + _SLACK))

    def _move(self, values: np.ndarray | float, to_whole: Callable) -> np.ndarray:
        scale = 10.0**self.decimals
        steps = to_whole((np.asarray(values) * scale - self.origin) / self.step)
        return (self.origin + steps * self.step) / scale


def fit_grid(values: np.ndarray, single_precision: bool = False) -> Grid | None:
    """The coarsest grid that the values give evidence for, or None if they use all their digits.

    Args:
        values: (rows,) finite numbers.
        single_precision: Whether they were once stored as 32-bit floats.
    """
    # Arithmetic leaves errors in the last digits of a double, as in 7.904999999999999.
    relative_error = 1.2e-7 if single_precision else 2e-14
    distinct, counts = np.unique(values, return_counts=True)
    # The commonest value says nothing: a run of zeros lies on every grid.
    telling_rows = len(values) - counts.max()
    for decimals in range(_MOST_DECIMALS + 1):
        scaled = distinct * 10.0**decimals
        tolerance = relative_error * np.abs(scaled)
        if tolerance.max() > 0.1:  # from here on, any number would pass
            return None
        on_grid = np.abs(scaled - np.round(scaled)) <= tolerance
        if counts[~on_grid].sum() <= _MOST_STRAYS * telling_rows:
            units = np.round(scaled[on_grid]).astype(np.int64)
            step = max(int(np.gcd.reduce(np.diff(units))), 1)
            if telling_rows * np.log(step) < _LEAST_EVIDENCE:
                step = 1
            return Grid(decimals, step, int(units[0]) % step)
    return None
