"""The bases of orthogonal polynomials: Legendre's on an interval, and Hermite's on the real line.

Both come from a three-term recurrence, which is stable where the explicit sums are not.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from squnitary.bases.base import Array, Continuous, as_floats, require_count, require_interval

# Hermite's standardised values are clipped here, which keeps the exponent an exact integer.
_MAX_STANDARD = 4096.0

Arrays = tuple[Array, ...]


@dataclass(frozen=True)
class Legendre(Continuous):
    """The normalised Legendre polynomials of degree below `size`, on [low, high].

    Args:
        size: The number of functions.
        low, high: The ends of the interval.

    Raises:
        ValueError: `size` is not a positive integer, or the interval is empty or unbounded.

    Example:
        >>> sq.Legendre(3, 0, 1).functions(np.array([0.5, 1.0])) ** 2
        array([[1.  , 0.  , 1.25],
               [1.  , 3.  , 5.  ]])
    """

    size: int
    low: float = -1.0
    high: float = 1.0

    def __post_init__(self) -> None:
        require_count(self, "size")
        require_interval(self)

    def functions(self, x: Array) -> Array:
        x = as_floats(x)
        xp = x.__array_namespace__()
        length = self.high - self.low
        k = np.arange(self.size)
        t = 2 * (x - self.low) / length - 1

        def step(state: Arrays, c: Array) -> tuple[Arrays, Arrays]:
            previous, current = state
            return (current, c[0] * t * current - c[1] * previous), (current,)

        # Bonnet's recursion: (k + 1) Pₖ₊₁ = (2k + 1) t Pₖ − k Pₖ₋₁.
        coefficients = np.stack([(2 * k + 1) / (k + 1), k / (k + 1)], axis=1)
        (values,) = _recur(step, (xp.zeros_like(t), xp.ones_like(t)), coefficients)
        # Pₖ² integrates to 2 / (2k + 1) over [−1, 1].
        return values * np.sqrt((2 * k + 1) / length).astype(x.dtype)


@dataclass(frozen=True)
class Hermite(Continuous):
    """The first `size` Hermite functions of (x − center) / scale.

    The first one, squared, is a normal density of variance scale² / 2.

    Args:
        size: The number of functions. They span about ±√(2 size) scales around the centre.
        center: The middle of the data.
        scale: The unit of x.

    Raises:
        ValueError: `size` is not a positive integer, `center` is not finite, or `scale` is not
            positive and finite.

    Example:
        >>> sq.Hermite(2, center=170, scale=10).functions(np.array([170.0])).round(4)
        array([[0.2375, 0.    ]])
    """

    size: int
    center: float = 0.0
    scale: float = 1.0

    low = -math.inf
    high = math.inf

    def __post_init__(self) -> None:
        require_count(self, "size")
        center = float(self.center)
        scale = float(self.scale)
        if not (math.isfinite(center) and 0 < scale < math.inf):
            raise ValueError(
                f"Hermite needs a finite center and a positive scale, not {center} and {scale}."
            )
        object.__setattr__(self, "center", center)
        object.__setattr__(self, "scale", scale)

    def functions(self, x: Array) -> Array:
        x = as_floats(x)
        values, exponent = self.scaled_functions(x)
        return values * x.__array_namespace__().exp2(exponent.astype(x.dtype))[..., None]

    def scaled_functions(self, x: Array) -> tuple[Array, Array]:
        x = as_floats(x)
        # The Gaussian factor underflows long before the polynomials stop growing, so the recurrence
        # carries a power of two of its own.
        xp = x.__array_namespace__()
        k = np.arange(self.size)
        standard = (x - self.center) / self.scale
        t = xp.clip(standard, -_MAX_STANDARD, _MAX_STANDARD)
        log2_gaussian = -t * t / (2 * math.log(2))
        first_exponent = xp.floor(log2_gaussian)
        first = xp.exp2(log2_gaussian - first_exponent) * (math.pi**-0.25 / math.sqrt(self.scale))
        first = xp.where(xp.abs(standard) > _MAX_STANDARD, 0, first)

        def step(state: Arrays, c: Array) -> tuple[Arrays, Arrays]:
            previous, current, exponent = state
            following = c[0] * t * current - c[1] * previous
            large = xp.abs(following) > 2.0**16
            shrink = xp.where(large, 2.0**-16, 1.0).astype(t.dtype)
            state = (current * shrink, following * shrink, exponent + 16 * large.astype("int32"))
            return state, (current, exponent)

        # hₖ₊₁ = √(2 / (k + 1)) t hₖ − √(k / (k + 1)) hₖ₋₁, from h₀ = π^(−1/4) exp(−t² / 2).
        coefficients = np.sqrt(np.stack([2 / (k + 1), k / (k + 1)], axis=1))
        start = (xp.zeros_like(t), first, first_exponent.astype("int32"))
        values, exponents = _recur(step, start, coefficients)
        shifts = exponents - exponents[..., -1:]  # the last is the largest, as they never fall
        return values * xp.exp2(shifts.astype(t.dtype)), exponents[..., -1]

    def edges(self) -> np.ndarray:
        turning_point = math.sqrt(2 * self.size + 1)
        radius = turning_point + 8  # past its turning point, a function decays like a Gaussian
        panels = math.ceil(radius * (turning_point + 1))
        return self.center + self.scale * np.linspace(-radius, radius, panels + 1)


def _recur(
    step: Callable[[Arrays, Array], tuple[Arrays, Arrays]], state: Arrays, coefficients: np.ndarray
) -> Arrays:
    """Scan `step` over the rows of `coefficients`, stacking its outputs along a new last axis.

    Args:
        step: From a state and a row to the next state and a tuple of outputs.
        state: The first state. The scan uses the dtype and the library, NumPy or JAX, of its
            first array.
        coefficients: (steps, coefficients of a step).
    """
    coefficients = coefficients.astype(state[0].dtype)
    if isinstance(state[0], np.ndarray | np.generic):
        outputs = []
        for row in coefficients:
            state, output = step(state, row)
            outputs.append(output)
        return tuple(np.stack(series, axis=-1) for series in zip(*outputs, strict=True))

    import jax  # already loaded: the state holds JAX arrays

    _, stacked = jax.lax.scan(step, state, coefficients)
    return tuple(jax.numpy.moveaxis(series, 0, -1) for series in stacked)
