"""A small smooth basis over many ordered values, such as grey levels."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from squnitary.bases.base import Array, Discrete, as_floats, require_count


@dataclass(frozen=True)
class Cosine(Discrete):
    """The first `size` discrete cosines over the ordered values 0, 1, …, states − 1.

    Args:
        states: The number of values.
        size: The number of functions, at most `states`.
        masses: One positive number per value, to spend the resolution where they are large.
            Function k is then √p(v) · cos(πk F(v)), orthonormalised, for the normalised masses p
            and their mid-CDF F. Pass a histogram of the data, so that a spike such as an image's
            background fits exactly.

    Raises:
        ValueError: A count is not a positive integer, `size` is above `states`, or `masses` is not
            one positive number per value.

    Example:
        >>> sq.Cosine(256, 16).functions(np.array([0, 255])).shape
        (2, 16)
    """

    states: int
    size: int
    masses: tuple[float, ...] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        require_count(self, "states")
        require_count(self, "size")
        if self.size > self.states:
            raise ValueError(f"Cosine has {self.size} functions but only {self.states} states.")
        if self.masses is not None:
            masses = np.asarray(self.masses, dtype=float)
            if masses.shape != (self.states,) or not np.all((masses > 0) & np.isfinite(masses)):
                raise ValueError(f"Cosine needs {self.states} positive masses, one per state.")
            object.__setattr__(self, "masses", tuple(masses.tolist()))

    @cached_property
    def _table(self) -> np.ndarray:
        return warped_cosines(np.asarray(self.masses or np.ones(self.states)), self.size)

    def functions(self, x: Array) -> Array:
        x = as_floats(x)
        return x.__array_namespace__().asarray(self._table, dtype=x.dtype)[x.astype("int32")]


def warped_cosines(masses: np.ndarray, count: int) -> np.ndarray:
    """Gram-Schmidt of √p · cos(πkF) for k < count, as columns: (states,) -> (states, count).

    cos(πkF) is a polynomial of degree k in cos(πF), so the Lanczos process builds the same columns.
    It stays accurate where uneven masses make the cosines themselves nearly dependent, and stored
    weights rely on getting the same table on every machine.
    """
    p = masses / masses.sum()
    first_cosine = np.cos(np.pi * (np.cumsum(p) - p / 2))
    columns = np.zeros((len(p), count))
    column = np.sqrt(p)
    for k in range(count):
        for _ in range(2):  # the second pass removes what rounding left of the earlier columns
            column = column - columns @ (columns.T @ column)
        columns[:, k] = column / np.linalg.norm(column)
        column = first_cosine * columns[:, k]
    return columns
