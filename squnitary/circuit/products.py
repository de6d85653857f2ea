"""The kinds of product layer. This file is the only place that says how they differ.

The units of a product form a grid, which is flattened with its last axis running fastest. Each
input runs along one axis of that grid. A Kronecker product gives every input an axis to itself,
and a Hadamard product puts all its inputs on one. Widths, unit numbers and the `einsum` of a sum
over the product all follow from that, so other code asks a `ProductKind` and tests for no class.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from squnitary._checks import require_choice
from squnitary.bases.base import Array


@dataclass(frozen=True)
class ProductKind:
    """All that code needs to know about one kind of product.

    Attributes:
        name: What `build`, configurations and model files call it.
        symbol: What listings and pictures show.
        ports: A sum over the product of two inputs is a tensor W. These are the `einsum`
            subscripts of its result, its left input and its right input: "kij" stands for
            Σᵢⱼ W[k, i, j] a[i] b[j], and "kii" for Σᵢ W[k, i] a[i] b[i].

    Example:
        >>> KRONECKER.width([2, 3]), HADAMARD.width([3, 3])
        (6, 3)
        >>> KRONECKER.units([2, 3]).tolist()
        [[0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2]]
    """

    name: str
    symbol: str
    ports: str

    @property
    def axes(self) -> str:
        """The subscripts of the weight W of a sum over two inputs: "kij" or "ki"."""
        return "".join(dict.fromkeys(self.ports))

    @property
    def joins_operands(self) -> bool:
        """Whether all inputs share one axis. They then need one width."""
        return self.ports[1] == self.ports[2]

    def layer(self, inputs: Iterable[int]) -> "Product":
        """The layer of this kind that reads the layers at the positions `inputs`."""
        return _LAYER_CLASSES[self](tuple(inputs))

    def shape(self, widths: Sequence[int]) -> tuple[int, ...]:
        """The grid of units, for inputs of these widths. A shared axis fits the narrowest."""
        return (min(widths),) if self.joins_operands else tuple(widths)

    def width(self, widths: Sequence[int]) -> int:
        """The number of units, for inputs of these widths."""
        return math.prod(self.shape(widths))

    def fitted(self, widths: Sequence[int]) -> list[int]:
        """The inputs' widths, each narrowed as far as the product needs."""
        return [min(widths)] * len(widths) if self.joins_operands else list(widths)

    def strides(self, widths: Sequence[int]) -> list[int]:
        """How far the product's unit moves with the unit of each input.

        The unit that multiplies unit uᵢ of each input i is Σᵢ strides[i] uᵢ. On a shared axis all
        the uᵢ are equal, so only the last input counts.
        """
        strides = []
        stride = 1
        for width in reversed(widths):
            strides.append(stride)
            stride *= 0 if self.joins_operands else width
        return strides[::-1]

    def units(self, widths: Sequence[int]) -> np.ndarray:
        """(inputs, width): for each unit of the product, the unit of each input in it."""
        strides = np.maximum(self.strides(widths), 1)[:, None]
        return np.arange(self.width(widths)) // strides % np.array(widths)[:, None]

    def combine(
        self, operation: Callable[[Array, Array], Array], left: Array, right: Array, axis: int = 0
    ) -> Array:
        """Apply `operation` to the two values that meet in each unit of a product of two inputs.

        Args:
            operation: An elementwise function that broadcasts. Values are multiplied, and
                exponents and charges are added.
            left, right: NumPy or JAX arrays with a layer's units along `axis`, and one shape
                otherwise.
            axis: The axis of the units. It must not be negative.

        Returns:
            An array with the product's units along `axis`.
        """
        if self.joins_operands:
            return operation(left, right)
        before = (slice(None),) * axis
        grid = operation(left[*before, :, None], right[*before, None])
        width = left.shape[axis] * right.shape[axis]
        return grid.reshape(*grid.shape[:axis], width, *grid.shape[axis + 2 :])


KRONECKER = ProductKind("kronecker", "⊗", "kij")
HADAMARD = ProductKind("hadamard", "⊙", "kii")


@dataclass(frozen=True)
class Product:
    """The base class of the product layers. `product` is the layer's kind."""

    inputs: tuple[int, ...]
    product: ClassVar[ProductKind]

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", tuple(self.inputs))


@dataclass(frozen=True)
class Kronecker(Product):
    """The Kronecker product of layers. Its width is the product of theirs.

    Args:
        inputs: The positions of earlier layers. The last one's index runs fastest.

    Example:
        >>> Kronecker([0, 1])
        Kronecker(inputs=(0, 1))
    """

    product = KRONECKER


@dataclass(frozen=True)
class Hadamard(Product):
    """The elementwise product of layers of equal width.

    Args:
        inputs: The positions of earlier layers.

    Example:
        >>> Hadamard([0, 1])
        Hadamard(inputs=(0, 1))
    """

    product = HADAMARD


_LAYER_CLASSES = {layer.product: layer for layer in (Kronecker, Hadamard)}
PRODUCTS = {kind.name: kind for kind in _LAYER_CLASSES}


def product_kind(name: str) -> ProductKind:
    """The kind of product with this name.

    Raises:
        ValueError: There is none. The message lists the names.
    """
    require_choice("product", name, PRODUCTS)
    return PRODUCTS[name]
