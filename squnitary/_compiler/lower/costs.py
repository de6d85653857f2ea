"""What one node costs for one row. A complex multiply-add counts as 8 FLOPs."""

from typing import Literal

from squnitary._compiler.lower.nodes import InputShape, Shape
from squnitary.bases import Categorical

Algebra = Literal["vectors", "densities"]
Purity = tuple[tuple[bool, bool], ...]  # for each term, which of its two operands are pure


def value_size(width: int, algebra: Algebra) -> int:
    return width if algebra == "vectors" else width * (width + 1)


def flops(shape: Shape, algebra: Algebra, purity: Purity = ()) -> int:
    k = shape.width
    if isinstance(shape, InputShape):
        lookup = isinstance(shape.basis, Categorical)
        return 8 * k * ((0 if lookup else shape.columns) + (k if algebra == "densities" else 0))
    total = k * shape.columns
    if algebra == "densities":
        for (product, a, b), (left, right) in zip(shape.terms, purity, strict=True):
            if product == "hadamard":
                total += k * a * (a + k)
            elif left or right:
                mixed = b if left else a
                total += k * mixed * (mixed + k)
            else:
                total += k * a * b * (a + b + k)
    return 8 * total


def scratch(shape: Shape, algebra: Algebra, purity: Purity = ()) -> int:
    """Numbers in the largest intermediate array."""
    size = value_size(shape.width, algebra)
    if isinstance(shape, InputShape):
        return 4 * size + (0 if isinstance(shape.basis, Categorical) else shape.columns)
    if algebra == "vectors":
        return max(4 * size, shape.columns)
    return sum(
        4 * a * a if product == "hadamard" else 4 * max(a, b) ** 2 * (1 if any(p) else shape.width)
        for (product, a, b), p in zip(shape.terms, purity, strict=True)
    )
