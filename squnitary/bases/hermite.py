"""Hermite functions on the real line."""

import math
from dataclasses import dataclass

import numpy as np

from squnitary.bases.base import Array, Continuous, require_count
from squnitary.bases.recurrence import recur

_FAR = 4096.0  # standardised values are clipped here, which keeps the exponent an exact integer


@dataclass(frozen=True)
class Hermite(Continuous):
    """The first `size` Hermite functions of (x − center) / scale.

    The first one, squared, is a normal density of variance scale² / 2.
    """

    size: int
    center: float = 0.0
    scale: float = 1.0

    low = -math.inf
    high = math.inf

    def __post_init__(self) -> None:
        require_count(self, "size")
        center, scale = float(self.center), float(self.scale)
        if not (math.isfinite(center) and 0 < scale < math.inf):
            raise ValueError(
                f"Hermite needs a finite center and a positive scale, not {center} and {scale}."
            )
        object.__setattr__(self, "center", center)
        object.__setattr__(self, "scale", scale)

    def functions(self, x: Array) -> Array:
        values, exponent = self.scaled_functions(x)
        return values * x.__array_namespace__().exp2(exponent.astype(x.dtype))[..., None]

    def scaled_functions(self, x: Array) -> tuple[Array, Array]:
        # The Gaussian factor underflows long before the polynomials stop growing, so the recurrence
        # carries a power of two of its own.
        xp, k = x.__array_namespace__(), np.arange(self.size)
        standard = (x - self.center) / self.scale
        t = xp.clip(standard, -_FAR, _FAR)
        log2_gaussian = -t * t / (2 * math.log(2))
        whole = xp.floor(log2_gaussian)
        first = xp.exp2(log2_gaussian - whole) * (math.pi**-0.25 / math.sqrt(self.scale))
        first = xp.where(xp.abs(standard) > _FAR, 0, first)

        def step(state: tuple[Array, ...], c: Array) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
            previous, current, exponent = state
            following = c[0] * t * current - c[1] * previous
            large = xp.abs(following) > 2.0**16
            shrink = xp.where(large, 2.0**-16, 1.0).astype(t.dtype)
            state = (current * shrink, following * shrink, exponent + 16 * large.astype("int32"))
            return state, (current, exponent)

        coefficients = np.sqrt(np.stack([2 / (k + 1), k / (k + 1)], axis=1))
        start = (xp.zeros_like(t), first, whole.astype("int32"))
        values, exponents = recur(step, start, coefficients, t)
        top = exponents[..., -1]
        return values * xp.exp2((exponents - top[..., None]).astype(t.dtype)), top

    def edges(self) -> np.ndarray:
        turning = math.sqrt(2 * self.size + 1)
        reach = turning + 8
        panels = math.ceil(reach * (turning + 1))
        return self.center + self.scale * np.linspace(-reach, reach, panels + 1)
