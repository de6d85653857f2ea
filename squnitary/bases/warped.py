"""Bases that are fitted to data: cosines of a variable's own distribution function.

With u = F(x), the integral of F′ cos(πjF) cos(πkF) over x is that of cos(πju) cos(πku) over [0, 1].
So the functions √F′ cos(πkF) are orthogonal for any F. The first is the root of the marginal
density, and the others spend their resolution where the data is.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from squnitary._checks import require_integer
from squnitary.bases.base import Array, Continuous, as_floats, require_count
from squnitary.bases.smoothing import TAIL_POWER, lower_tail_scale, smooth_cdf

_TAIL_REACH = 1e7  # in a tail's scales. 10⁻²¹ of that tail's mass lies beyond its last panel
_TAIL_GROWTH = 3  # of its panels
_LEAST_STEP = 1e-5  # between knots, relative to their size, which single precision still resolves


@dataclass(frozen=True)
class UnitCosines(Continuous):
    """1, √2 cos πu, √2 cos 2πu, … on [0, 1]."""

    size: int

    low = 0.0
    high = 1.0

    def functions(self, x: Array) -> Array:
        k = np.arange(self.size)
        heights = np.sqrt(np.where(k > 0, 2, 1)).astype(x.dtype)
        return heights * x.__array_namespace__().cos(x[..., None] * (np.pi * k).astype(x.dtype))

    def edges(self) -> np.ndarray:
        return np.linspace(0, 1, self.size + 1)


@dataclass(frozen=True)
class Warped(Continuous):
    """√F′(x) · cos(πk F(x)), normalised, on the whole real line. `from_data` makes these.

    The density F′ is linear between the knots. Beyond them it falls as the fourth power of the
    distance, so every value is possible, and the mean and the variance exist.

    Args:
        size: The number of functions.
        knots: At least two increasing values.
        heights: The density at each knot, up to a factor.
        tail_scales: For the lower and the upper tail, the distance at which it has fallen 16 times.

    Raises:
        ValueError: The knots do not increase, or a height or a scale is not positive.

    Example:
        >>> basis = sq.bases.Warped(8, (0.0, 1.0, 3.0), (1.0, 2.0, 0.5), (0.2, 1.0))
        >>> sq.bases.check_orthonormal(basis) < 1e-9
        True
    """

    size: int
    knots: tuple[float, ...] = field(repr=False)
    heights: tuple[float, ...] = field(repr=False)
    tail_scales: tuple[float, float] = field(repr=False)

    low = -math.inf
    high = math.inf

    def __post_init__(self) -> None:
        require_count(self, "size")
        for name in "knots", "heights", "tail_scales":
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        positive = np.concatenate([np.diff(self.knots), self.heights, self.tail_scales])
        is_paired = len(self.knots) == len(self.heights) >= 2 == len(self.tail_scales)
        if not (is_paired and ((positive > 0) & np.isfinite(positive)).all()):
            raise ValueError(
                "Warped needs increasing knots with positive heights, and two positive scales."
            )

    @property
    def unwarped(self) -> UnitCosines:
        """The same functions, of F(x) in place of x."""
        return UnitCosines(self.size)

    @cached_property
    def _curve(self) -> np.ndarray:
        """(4, knots): each knot, and F and its first two derivatives from there on."""
        knots, heights = np.array([self.knots, self.heights])
        tails = heights[[0, -1]] * self.tail_scales / TAIL_POWER
        areas = np.diff(knots) * (heights[1:] + heights[:-1]) / 2
        levels = np.cumsum([tails[0], *areas])
        slopes = np.append(np.diff(heights) / np.diff(knots), 0)
        return np.vstack([knots, np.array([levels, heights, slopes]) / (levels[-1] + tails[1])])

    def levels(self, x: Array) -> Array:
        """F(x), elementwise."""
        return self._warp(as_floats(x))[0]

    def _warp(self, x: Array) -> tuple[Array, Array]:
        """F(x), and the binary logarithm of √F′(x)."""
        xp = x.__array_namespace__()
        curve = xp.asarray(self._curve, dtype=x.dtype)
        first, last = curve[0, 0], curve[0, -1]
        inside = xp.where(x < first, first, xp.where(x > last, last, x))
        segment = xp.searchsorted(curve[0, 1:], inside, side="right")
        knot, level, height, slope = (values[segment] for values in curve)
        step = inside - knot
        # A knot's rounding must not carry the line below the heights at its two ends.
        density = xp.maximum(height + slope * step, float(self._curve[2].min()))
        # In a tail the density is h tᵖ⁺¹ for t = s / (s + distance), whose integral is h s tᵖ / p.
        scale = xp.where(x < first, -self.tail_scales[0], self.tail_scales[1]).astype(x.dtype)
        log2_t = xp.log2(xp.abs(scale)) - xp.log2(xp.abs(scale + (x - inside)))
        in_tail = density * scale / TAIL_POWER * (1 - xp.exp2(TAIL_POWER * log2_t))
        level = level + step * (height + slope * step / 2) + in_tail
        return level, (xp.log2(density) + (TAIL_POWER + 1) * log2_t) / 2

    def scaled_functions(self, x: Array) -> tuple[Array, Array]:
        x = as_floats(x)
        xp = x.__array_namespace__()
        level, log2_root = self._warp(x)
        exponent = xp.floor(log2_root)
        root = xp.exp2(log2_root - exponent)
        return self.unwarped.functions(level) * root[..., None], exponent.astype("int32")

    def functions(self, x: Array) -> Array:
        x = as_floats(x)
        level, log2_root = self._warp(x)
        return self.unwarped.functions(level) * x.__array_namespace__().exp2(log2_root)[..., None]

    def edges(self) -> np.ndarray:
        return self._edges.copy()

    @cached_property
    def _edges(self) -> np.ndarray:
        knots, levels, *_ = self._curve
        reach = _TAIL_REACH * max(*self.tail_scales, knots[-1] - knots[0])  # alike at both ends
        sides = []
        for scale in self.tail_scales:
            panels = math.ceil(math.log(reach / scale, _TAIL_GROWTH))
            sides.append(np.geomspace(scale, scale + reach, panels + 1)[1:] - scale)
        edges = np.concatenate([knots[0] - sides[0][::-1], knots, knots[-1] + sides[1]])
        # A panel over which the last cosine would turn too far is divided evenly.
        parts = np.ceil(np.maximum(2 * self.size * np.diff(self.levels(edges)), 1)).astype(int)
        return np.interp(np.arange(parts.sum() + 1), np.cumsum([0, *parts]), edges)

    def _reach(self) -> tuple[float, float]:
        return self.knots[0], self.knots[-1]


def from_data(x: ArrayLike, size: int = 32) -> list[Warped]:
    """A basis for each column, whose first function is the root of its smoothed density.

    The data needs no scaling, and may be skewed or have heavy tails. Every real value stays
    possible.

    Args:
        x: Training rows, (rows, variables). NaN is left out.
        size: The number of functions in each basis.

    Raises:
        ValueError: `x` has another shape, holds infinity, or has a column with a single value.

    Example:
        >>> rows = np.random.default_rng(0).lognormal(size=(500, 3))
        >>> model = sq.compile(sq.regions.chain(3), sq.bases.from_data(rows, size=16), width=4)
    """
    size = require_integer("size", size)
    table = np.asarray(x, float)
    if table.ndim != 2 or not table.size:
        raise ValueError(f"x must be (rows, variables), not of shape {table.shape}.")
    return [
        _fitted(column[~np.isnan(column)], size, number) for number, column in enumerate(table.T)
    ]


def _fitted(values: np.ndarray, size: int, number: int) -> Warped:
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 2 or np.isinf(distinct).any():
        raise ValueError(
            f"Column {number} needs at least two different values and no infinity, to have a "
            "density. Leave a constant column out, or give it a Categorical basis."
        )
    knots, levels = smooth_cdf(distinct, counts, 0)
    kept = [0]
    for place in range(1, len(knots)):
        if knots[place] - knots[kept[-1]] > _LEAST_STEP * abs(knots[place]):
            kept.append(place)
    kept = [*(kept[:-1] or [0]), len(knots) - 1]
    slopes = np.diff(levels[kept]) / np.diff(knots[kept])
    # The harmonic mean of two slopes is at most twice the smaller, so a gap stays nearly empty.
    heights = np.concatenate([slopes[:1], 2 / (1 / slopes[1:] + 1 / slopes[:-1]), slopes[-1:]])
    # A value that repeats at an end must not lend its mass to the tail, which gets about two rows.
    most = 2 * TAIL_POWER / (len(values) * heights[[0, -1]])
    scales = np.minimum([lower_tail_scale(distinct), lower_tail_scale(-distinct[::-1])], most)
    scales = np.maximum(scales, _LEAST_STEP * np.abs(knots[[0, -1]]))
    return Warped(size, tuple(knots[kept]), tuple(heights), tuple(scales))
