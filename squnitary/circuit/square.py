"""Squaring: from a structured circuit for ψ to a circuit for |ψ|², with weights W ⊗ conj(W).

Every two layers a and b over one scope that meet in the expansion give a layer a ⊗ conj(b):

- two inputs give an input, over the products of their basis functions;
- two products give the product of the pairs of their factors, which structure lets us match;
- a sum gives a sum over every pair of terms, as (Σᵢ Aᵢaᵢ) ⊗ (Σⱼ Bⱼbⱼ)* = Σᵢⱼ (Aᵢ ⊗ Bⱼ*)(aᵢ ⊗ bⱼ*).

A squared Kronecker product has its units in another order than a ⊗ conj(b). The sum above it
orders its columns to match, so no layer needs a permutation.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np

from squnitary.bases import Basis, Categorical
from squnitary.bases.base import Array
from squnitary.circuit.ir import Circuit, Input, Layer, Sum
from squnitary.circuit.products import KRONECKER, Product
from squnitary.circuit.properties import check
from squnitary.circuit.report import CircuitError

__all__ = ["Squared", "square"]

MAX_PARAMETERS = 2**30  # 8 GiB of complex64
MAX_CONNECTIONS = 2_000_000

Pair = tuple[int, int]  # the positions of layers a and b in the source circuit


@dataclass(frozen=True)
class Products(Basis):
    """Every product φᵢ conj(φⱼ) of a basis. They are not orthonormal: only evaluate with them."""

    basis: Basis

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", self.basis.size**2)

    def functions(self, x: Array) -> Array:
        values = self.basis.functions(x)
        return (values[..., :, None] * values.conj()[..., None, :]).reshape(*x.shape, self.size)

    def quadrature(self) -> tuple[np.ndarray, np.ndarray]:
        return self.basis.quadrature()


@dataclass(frozen=True, repr=False)
class Squared:
    """A circuit whose amplitude is ∫ |ψ|² over some variables, and the map to its weights.

    Attributes:
        source: The circuit for ψ.
        circuit: The square. An integrated variable keeps its column and has the one value 0.
        pairs: Layer i of `circuit` is a ⊗ conj(b) for the layers (a, b) = `pairs[i]` of `source`.
        integrated: The variables that are integrated out.
    """

    source: Circuit
    circuit: Circuit
    pairs: tuple[Pair, ...]
    integrated: frozenset[int]

    def weights(self, weights: Mapping[int, Array]) -> dict[int, Array]:
        """The weights of `circuit` from those of `source`, as NumPy or JAX arrays like them.

        Both are by layer, with the shapes in their circuit's `weight_shapes`.
        """
        pairs = {index: self.pairs[index] for index in self.circuit.weight_shapes}
        return {i: self.weight(i, weights.get(a), weights.get(b)) for i, (a, b) in pairs.items()}

    def weight(self, index: int, a: Array, b: Array) -> Array:
        """The weight of layer `index` of the square, (..., rows of a × rows of b, columns).

        Args:
            index: An input or sum layer of `circuit`.
            a, b: The weights of its pair, (..., rows, columns), with the same leading axes. Where
                a sum pairs with another kind of layer, that side is ignored.
        """
        layer = self.circuit.layers[index]
        if not isinstance(layer, Input):
            a = self._select_columns(a, self.pairs[index][0], self.columns[index][0])
            b = self._select_columns(b, self.pairs[index][1], self.columns[index][1])
        elif layer.variable in self.integrated:
            # The basis is orthonormal, so ∫ (Aφ)(Bφ)† = AB†.
            return (a @ b.conj().mT).reshape(*a.shape[:-2], -1, 1)
        elif isinstance(self.circuit.bases[layer.variable], Products):
            left, right = np.indices((a.shape[-1], b.shape[-1])).reshape(2, -1)
            a = a[..., left]
            b = b[..., right]
        rows = a[..., :, None, :] * b.conj()[..., None, :, :]
        return rows.reshape(*rows.shape[:-3], -1, rows.shape[-1])

    @cached_property
    def columns(self) -> dict[int, np.ndarray]:
        """For each sum, (2, columns): which column of Wₐ meets which of W_b, or −1 for none."""
        columns = {}
        units = []
        for index, layer in enumerate(self.circuit.layers):
            below = [units[i] for i in layer.inputs]
            if isinstance(layer, Sum):
                starts = itertools.product(*(self._column_starts(i) for i in self.pairs[index]))
                blocks = [
                    np.where(input_units < 0, -1, input_units + np.vstack(start))
                    for start, input_units in zip(starts, below, strict=True)
                ]
                columns[index] = np.hstack(blocks)
            units.append(self._source_units(index, below))
        return columns

    def _select_columns(self, weight: Array, layer: int, columns: np.ndarray) -> Array:
        """Columns of a source layer's weight, with zeros for −1. Only a sum has more than I."""
        if isinstance(self.source.layers[layer], Sum):
            return weight[..., columns] * (columns >= 0)
        return np.arange(self.source.widths[layer])[:, None] == columns

    def _column_starts(self, layer: int) -> list[int]:
        """The first column of each term's block in a source layer's weight."""
        widths = [self.source.widths[i] for i in _terms(self.source, layer)]
        return [0, *itertools.accumulate(widths[:-1])]

    def _source_units(self, index: int, below: list[np.ndarray]) -> np.ndarray:
        """(2, width): the units of a and of b that each unit multiplies, or −1 if it is unused."""
        pair = self.pairs[index]
        layer = self.circuit.layers[index]
        if not isinstance(layer, Product):
            return KRONECKER.units([self.source.widths[i] for i in pair])
        picks = layer.product.units(self.circuit.input_widths(index))
        factors = list(zip(layer.inputs, below, picks, strict=True))
        sides = []
        for side, source in enumerate(pair):
            units_of = {self.pairs[i][side]: units[side, picked] for i, units, picked in factors}
            wanted = np.array([units_of[i] for i in _factors(self.source, source)])
            kind = cast(Product, self.source.layers[source]).product
            widths = self.source.input_widths(source)
            unit = np.maximum(kind.strides(widths) @ wanted, 0)
            # A Hadamard product has only the units in which all its inputs have the same index.
            sides.append(np.where((kind.units(widths)[:, unit] == wanted).all(0), unit, -1))
        return np.where(np.min(sides, axis=0) < 0, -1, sides)

    def __repr__(self) -> str:
        return f"Squared({self.circuit!r})"


def square(
    circuit: Circuit, integrate: Iterable[int] = (), *, max_parameters: int = MAX_PARAMETERS
) -> Squared:
    """Square a structured circuit, and integrate some variables out.

    No weight is formed here, so a square that is too large is refused before it takes memory.

    Args:
        circuit: A smooth, structured circuit.
        integrate: The variables to integrate out. All of them give Z.
        max_parameters: The most weights that the square may have.

    Raises:
        CircuitError: The circuit is not smooth and structured.
        ValueError: A variable is unknown, or the square has too many weights or connections.

    Example:
        >>> circuit = sq.circuit.build(sq.regions.chain(2), sq.Categorical(3), width=2)
        >>> square(circuit, integrate=[1]).circuit.weight_shapes
        {0: (4, 3), 1: (4, 1), 3: (1, 16)}
    """
    require_structured(circuit, "Only a structured circuit can be squared")
    integrated = frozenset(integrate)
    if unknown := integrated.difference(range(circuit.num_variables)):
        last = circuit.num_variables - 1
        raise ValueError(f"Cannot integrate {next(iter(unknown))!r}: the variables are 0-{last}.")
    inputs = _expand(circuit)
    pairs = tuple(sorted(inputs))  # each pair reads pairs of no later layers, so inputs come first
    position = {pair: index for index, pair in enumerate(pairs)}
    layers: list[Layer] = []
    for pair in pairs:
        below = tuple(position[i] for i in inputs[pair])
        layers.append(_squared_layer(circuit, pair, below, layers))
    bases = [
        Categorical(1) if variable in integrated else _squared_basis(basis)
        for variable, basis in enumerate(circuit.bases)
    ]
    squared = Circuit(layers, bases)
    if squared.num_parameters > max_parameters:
        raise ValueError(
            f"The squared circuit would have {squared.num_parameters:,} parameters "
            f"({squared.num_parameters / 2**27:,.1f} GiB in complex64), and max_parameters is "
            f"{max_parameters:,}. A model's log_norm and log_marginal need no square."
        )
    return Squared(circuit, squared, pairs, integrated)


def require_structured(circuit: Circuit, reason: str) -> None:
    """Raise a `CircuitError` that begins with `reason`, unless smooth and structured."""
    report = check(circuit)
    if failures := report.failed("smoothness", "structured decomposability"):
        raise CircuitError(f"{reason}, and this one fails {failures[0].condition}.", report)


def _squared_basis(basis: Basis) -> Basis:
    # A product of two one-hot functions is zero or one of them.
    return basis if type(basis) is Categorical else Products(basis)


def _expand(circuit: Circuit) -> dict[Pair, list[Pair]]:
    """The pairs of layers that the root's square needs, each with those that it reads."""
    root = _skip_unary_products(circuit, circuit.root)
    inputs: dict[Pair, list[Pair]] = {}
    pending = [(root, root)]
    connections = 0
    while pending:
        pair = pending.pop()
        if pair in inputs:
            continue
        # The pairs below stay lazy until they have been counted.
        if any(isinstance(circuit.layers[i], Sum) for i in pair):
            left = _terms(circuit, pair[0])
            right = _terms(circuit, pair[1])
            connections += len(left) * len(right)
            below = itertools.product(left, right)
        else:
            left = _factors(circuit, pair[0])
            right_by_scope = {circuit.scopes.spans[i]: i for i in _factors(circuit, pair[1])}
            connections += len(left)
            below = ((i, right_by_scope[circuit.scopes.spans[i]]) for i in left)
        if connections > MAX_CONNECTIONS:
            raise ValueError(
                f"The squared circuit would have more than {MAX_CONNECTIONS:,} connections, the "
                "limit: a sum with n inputs has n² in the square."
            )
        inputs[pair] = list(below)
        pending += inputs[pair]
    return inputs


def _squared_layer(
    circuit: Circuit, pair: Pair, inputs: tuple[int, ...], earlier: list[Layer]
) -> Layer:
    a = circuit.layers[pair[0]]
    b = circuit.layers[pair[1]]
    width = math.prod(circuit.widths[i] for i in pair)
    if isinstance(a, Sum) or isinstance(b, Sum):
        return Sum(inputs, width)
    if isinstance(a, Input):
        return Input(a.variable, width)
    # Where kinds meet, their units cannot be paired off. A Kronecker product has all combinations.
    layers = (a, b, *(earlier[i] for i in inputs))
    kinds = {layer.product for layer in layers if isinstance(layer, Product)}
    return (kinds.pop() if len(kinds) == 1 else KRONECKER).layer(inputs)


def _skip_unary_products(circuit: Circuit, index: int) -> int:
    """The first layer at or below `index` that is not a product with one input."""
    while isinstance(layer := circuit.layers[index], Product) and len(layer.inputs) == 1:
        index = layer.inputs[0]
    return index


def _factors(circuit: Circuit, index: int) -> list[int]:
    return [_skip_unary_products(circuit, i) for i in circuit.layers[index].inputs]


def _terms(circuit: Circuit, index: int) -> list[int]:
    """A sum's inputs. Any other layer counts as a sum of itself, with the identity for a weight."""
    return _factors(circuit, index) if isinstance(circuit.layers[index], Sum) else [index]
