"""What a basis must provide. Every query is derived from its functions and its quadrature."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from squnitary._checks import require_integer

Array = Any  # a NumPy or a JAX array; `x.__array_namespace__()` gives the matching functions

# The Gauss-Legendre rule on [−1, 1] that integrates each panel of `Continuous.edges`.
PANEL_NODES, PANEL_WEIGHTS = np.polynomial.legendre.leggauss(14)

_LEAST_DENSITY = 1e-4  # of the largest: an unbounded basis ends where its density falls below this


class Basis(ABC):
    """`size` orthonormal functions φ of one variable.

    To add a basis, subclass `Discrete` or `Continuous` as a frozen dataclass with `functions`.

    Example:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True)
        ... class Signs(sq.bases.Discrete):
        ...     states = 2
        ...     size = 2
        ...
        ...     def functions(self, x):
        ...         return (1 - 2 * x[..., None] * np.arange(2)) / np.sqrt(2)
        >>> sq.bases.check_orthonormal(Signs()) < 1e-12
        True
    """

    size: int

    @abstractmethod
    def functions(self, x: Array) -> Array:
        """φ(x), shaped (*x.shape, size), for a floating-point NumPy or JAX array in the domain."""

    def scaled_functions(self, x: Array) -> tuple[Array, Array]:
        """(m, e) with φ(x) = m · 2ᵉ. Override it where φ itself would underflow.

        m is shaped (*x.shape, size), and the integer e like x.
        """
        return self.functions(x), x.__array_namespace__().zeros(x.shape, dtype="int32")

    @abstractmethod
    def quadrature(self) -> tuple[np.ndarray, np.ndarray]:
        """Increasing nodes and their weights, each (nodes,), that integrate any product φᵢ φ̄ⱼ."""


class Discrete(Basis):
    """A basis over the values 0, 1, …, states − 1. Its quadrature is the sum over them.

    A subclass gives `states`, `size` and `functions`. `Basis` has an example.
    """

    states: int

    def quadrature(self) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(self.states, dtype=float), np.ones(self.states)


class Continuous(Basis):
    """A basis over the interval from `low` to `high`. The density is zero outside it.

    A subclass gives `low`, `high`, `size` and `functions`. Its quadrature is a Gauss-Legendre rule
    on each panel between its `edges`.
    """

    low: float
    high: float

    def edges(self) -> np.ndarray:
        """Edges of panels on each of which any φᵢ φ̄ⱼ makes at most about half an oscillation.

        The default suits bases that oscillate like polynomials or sines. An unbounded basis must
        override it, with panels that cover all but a negligible part of the mass.
        """
        # Chebyshev points: polynomials oscillate fastest near the ends.
        angles = np.linspace(0, np.pi, 3 * self.size + 2)
        return self.low + (self.high - self.low) * (1 - np.cos(angles)) / 2

    def quadrature(self) -> tuple[np.ndarray, np.ndarray]:
        return panel_rule(self.edges())

    def _reach(self) -> tuple[float, float]:
        """The interval outside which every density in this basis is negligible.

        By the Cauchy-Schwarz inequality, |c · φ(x)|² ≤ ‖φ(x)‖² for every unit vector c.
        """
        if np.isfinite([self.low, self.high]).all():
            return self.low, self.high
        edges = self.edges()
        bounds = np.square(np.abs(self.functions(edges))).sum(1)
        inside = np.flatnonzero(bounds >= _LEAST_DENSITY * bounds.max())
        return float(edges[max(inside[0] - 1, 0)]), float(
            edges[min(inside[-1] + 1, len(edges) - 1)]
        )


def as_floats(x: Array) -> Array:
    """A NumPy or JAX array of floats, from integers, booleans, a Python number or a list too."""
    x = x if hasattr(x, "__array_namespace__") else np.asarray(x)
    return x.astype(float) if x.dtype.kind in "biuO" else x


def panel_rule(edges: Array) -> tuple[Array, Array]:
    """Gauss-Legendre nodes and weights on the panels between edges.

    Args:
        edges: Increasing along the last axis, (..., panels + 1).

    Returns:
        The nodes and the weights, each (..., panels × len(PANEL_NODES)).
    """
    half = (edges[..., 1:, None] - edges[..., :-1, None]) / 2
    nodes = edges[..., :-1, None] + half * (PANEL_NODES + 1).astype(edges.dtype)
    weights = half * PANEL_WEIGHTS.astype(edges.dtype)
    return nodes.reshape(*edges.shape[:-1], -1), weights.reshape(*edges.shape[:-1], -1)


def check_orthonormal(basis: Basis, tolerance: float = 1e-9) -> float:
    """The largest entry of |∫ φφ† − I|, by the basis's own quadrature.

    Args:
        basis: The basis to check.
        tolerance: The largest entry that passes.

    Raises:
        ValueError: An entry is above `tolerance`, `functions` returns the wrong shape, or an
            unbounded basis lacks its own `edges`.

    Example:
        >>> sq.bases.check_orthonormal(sq.Hermite(16)) < 1e-12
        True
    """
    with np.errstate(invalid="ignore"):
        nodes, weights = basis.quadrature()
    if not np.isfinite(nodes).all():
        raise ValueError(f"{basis!r} is unbounded, so it must override edges() with finite panels.")
    values = np.asarray(basis.functions(nodes))
    if values.shape != (len(nodes), basis.size):
        raise ValueError(
            f"{basis!r}.functions returned shape {values.shape} for {len(nodes)} points; "
            f"expected {(len(nodes), basis.size)}."
        )
    gram = (values.T * weights) @ values.conj()
    error = np.abs(gram - np.eye(basis.size))
    i, j = np.unravel_index(np.argmax(error), error.shape)
    if not error[i, j] <= tolerance:  # NaN fails too
        raise ValueError(
            f"{basis!r} is not orthonormal: functions {i} and {j} have inner product "
            f"{gram[i, j]:.6g}, not {int(i == j)}."
        )
    return float(error[i, j])


def require_count(instance: object, name: str) -> None:
    """Check that a frozen dataclass's field `name` is a positive integer, and make it an int."""
    count = require_integer(f"{type(instance).__name__}'s {name}", getattr(instance, name))
    object.__setattr__(instance, name, count)


def require_interval(basis: Continuous) -> None:
    """Check that a frozen basis has finite `low` < `high`, and store them as floats."""
    low = float(basis.low)
    high = float(basis.high)
    if not (math.isfinite(low) and math.isfinite(high) and low < high):
        raise ValueError(f"{type(basis).__name__} needs finite low < high, not {low} and {high}.")
    object.__setattr__(basis, "low", low)
    object.__setattr__(basis, "high", high)
