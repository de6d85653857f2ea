"""Circuits in which every node is one function with its numbers in place, and layers as such."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from squnitary.bases import Basis, Continuous, Discrete
from squnitary.circuit import Hadamard
from squnitary.circuit import ir as layers
from squnitary.regions.scopes import depth_first
from squnitary.regions.text import counted, joined, listing

MAX_SIZE = 2_000_000  # units and weights that `expand` takes


@dataclass(frozen=True)
class Input:
    """The function Σₖ cₖ φₖ(x) of one variable.

    Args:
        variable: The variable's number.
        coefficients: One finite number for each function of its basis. For a categorical variable
            they are the unit's table of values.

    Raises:
        ValueError: The coefficients are not a list of finite numbers.

    Example:
        >>> sq.units.Input(0, [1, -1])
        Input(variable=0, coefficients=((1+0j), (-1+0j)))
    """

    variable: int
    coefficients: tuple[complex, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "coefficients", _numbers("coefficients", self.coefficients))


@dataclass(frozen=True)
class Product:
    """The product of units.

    Args:
        inputs: The positions of earlier units.

    Example:
        >>> sq.units.Product([0, 2])
        Product(inputs=(0, 2))
    """

    inputs: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", tuple(self.inputs))


@dataclass(frozen=True)
class Sum:
    """The weighted sum Σᵢ wᵢ cᵢ of units.

    Args:
        inputs: The positions of the earlier units cᵢ.
        weights: One finite number for each.

    Raises:
        ValueError: The weights are not that.

    Example:
        >>> sq.units.Sum([4, 5], [1, 1j])
        Sum(inputs=(4, 5), weights=((1+0j), 1j))
    """

    inputs: tuple[int, ...]
    weights: tuple[complex, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", tuple(self.inputs))
        object.__setattr__(self, "weights", _numbers("weights", self.weights))
        if len(self.inputs) != len(self.weights):
            raise ValueError(f"A sum of {len(self.inputs)} units has {len(self.weights)} weights.")


Unit = Input | Product | Sum


@dataclass(frozen=True, repr=False)
class UnitCircuit:
    """Units that name their inputs by position, inputs first and the root last.

    `skeleton` is the same graph as layers of width 1, which gives the scopes and `sq.check`.

    Args:
        units: `Input`, `Product` and `Sum` units.
        bases: One basis per variable.

    Raises:
        ValueError: The units do not fit together as a `Circuit`'s layers must, or an input unit's
            coefficients do not match its basis.
        TypeError: Something else stands in place of a unit or a basis.

    Example:
        >>> units = [Input(0, [1, 2]), Input(1, [3, 4]), Product((0, 1))]
        >>> UnitCircuit(units, [sq.Categorical(2)] * 2).amplitude([[1, 0]])
        array([6.+0.j])
    """

    units: tuple[Unit, ...]
    bases: tuple[Basis, ...]
    skeleton: layers.Circuit = field(compare=False)

    def __init__(self, units: Iterable[Unit], bases: Iterable[Basis]) -> None:
        object.__setattr__(self, "units", tuple(units))
        object.__setattr__(self, "bases", tuple(bases))
        object.__setattr__(self, "skeleton", _skeleton(self.units, self.bases))
        for index, unit in enumerate(self.units):
            if isinstance(unit, Input) and len(unit.coefficients) != self.bases[unit.variable].size:
                raise ValueError(
                    f"Input unit {index} has {len(unit.coefficients)} coefficients, but variable "
                    f"{unit.variable} has {self.bases[unit.variable].size} basis functions."
                )

    def amplitude(self, x: ArrayLike) -> np.ndarray:
        """ψ for each row, (batch,), in complex128 and without rescaling.

        Args:
            x: Complete rows, (batch, variables).

        Raises:
            ValueError: `x` has another shape, or a value that its variable cannot take.
        """
        x = np.asarray(x, dtype=float)
        if x.ndim != 2 or x.shape[1] != len(self.bases):
            raise ValueError(f"x has shape {x.shape}; expected (batch, {len(self.bases)}).")
        functions = [_functions(v, basis, x[:, v]) for v, basis in enumerate(self.bases)]
        values = np.empty((len(self.units), len(x)), complex)
        for index, unit in enumerate(self.units):
            if isinstance(unit, Input):
                values[index] = functions[unit.variable] @ unit.coefficients
            elif isinstance(unit, Product):
                values[index] = values[list(unit.inputs)].prod(axis=0)
            else:
                values[index] = unit.weights @ values[list(unit.inputs)]
        return values[-1].copy()

    def __repr__(self) -> str:
        variables = counted(len(self.bases), "variable")
        return f"UnitCircuit({variables}, {counted(len(self.units), 'unit')})"

    def __str__(self) -> str:
        return listing(repr(self), len(self.units), lambda i: f"{i:>4} = {_text(self.units[i])}")


def _numbers(name: str, values: ArrayLike) -> tuple[complex, ...]:
    array = np.asarray(values)
    if array.ndim != 1 or array.dtype.kind not in "biufc" or not np.isfinite(array).all():
        raise ValueError(f"A unit's {name} must be a list of finite numbers, not {values!r}.")
    return tuple(array.astype(complex).tolist())


def _skeleton(units: tuple[Unit, ...], bases: tuple[Basis, ...]) -> layers.Circuit:
    """The units as layers of width 1. Constructing that circuit also checks how they are linked."""
    skeleton: list[layers.Layer] = []
    first_position: dict[Input, int] = {}
    for index, unit in enumerate(units):
        if isinstance(unit, Input):  # equal input units are one function: later ones pass it on
            first = first_position.setdefault(unit, index)
            skeleton.append(Hadamard((first,)) if first < index else layers.Input(unit.variable, 1))
        elif isinstance(unit, Product):
            skeleton.append(Hadamard(unit.inputs))
        elif isinstance(unit, Sum):
            skeleton.append(layers.Sum(unit.inputs, 1))
        else:
            raise TypeError(f"Unit {index} is {unit!r}, not an Input, Product or Sum of sq.units.")
    try:
        return layers.Circuit(skeleton, bases)
    except ValueError as error:
        raise ValueError(f"{error} (Each unit counts as a layer of width 1.)") from None


def _functions(variable: int, basis: Basis, x: np.ndarray) -> np.ndarray:
    """φ(x), (batch, basis size), with zeros outside a continuous basis's interval."""
    valid = np.isin(x, np.arange(basis.states)) if isinstance(basis, Discrete) else np.isfinite(x)
    if not valid.all():
        raise ValueError(f"Column {variable} holds {x[~valid][0]}, not a value of {basis!r}.")
    inside = np.clip(x, basis.low, basis.high) if isinstance(basis, Continuous) else x
    return basis.functions(inside) * (inside == x)[:, None]


def _text(unit: Unit) -> str:
    if isinstance(unit, Input):
        return f"[{joined(', ', map(format_number, unit.coefficients))}] · φ(x{unit.variable})"
    if isinstance(unit, Product):
        return joined(" × ", [f"u{i}" for i in unit.inputs])
    terms = zip(unit.weights, unit.inputs, strict=True)
    return joined(" + ", [f"{format_number(weight)} u{i}" for weight, i in terms])


def format_number(value: complex) -> str:
    """Three significant digits, without an imaginary part of zero."""
    return f"({value:z.3g})" if value.imag else f"{value.real:z.3g}"


def expand(subject: object, weights: Mapping[int, ArrayLike] | None = None) -> UnitCircuit:
    """The scalar units of a model, or of a circuit with its weights.

    A weight of exactly zero makes no edge, and units that do not reach the root are left out.

    Args:
        subject: A model, or a circuit.
        weights: For a circuit, its weights by layer, with the shapes in its `weight_shapes`.

    Raises:
        TypeError: The arguments are neither of those.
        ValueError: A weight is missing or has another shape, or there are more than two million
            units and weights.

    Example:
        >>> circuit = sq.circuit.build(sq.regions.chain(2), sq.Categorical(2), width=2)
        >>> bell = sq.units.expand(circuit, {0: np.eye(2), 1: np.eye(2), 3: [[1, 0, 0, 1]]})
        >>> bell
        UnitCircuit(2 variables, 7 units)
    """
    if weights is None and hasattr(subject, "layer_weights"):
        return expand(subject.circuit, subject.layer_weights())  # pyright: ignore
    if weights is None or not isinstance(subject, layers.Circuit):
        raise TypeError("expand takes a model, or a circuit and a dictionary of its weights.")
    size = subject.num_parameters + sum(subject.widths)
    if size > MAX_SIZE:
        raise ValueError(
            f"This circuit has {size:,} units and weights, and expand takes {MAX_SIZE:,} at most. "
            "sq.check reports the conditions on layers at any size."
        )
    layers.require_weight_shapes(subject, weights)
    units: list[Unit] = []
    outputs: list[range] = []
    for index, layer in enumerate(subject.layers):
        new = _units(layer, [outputs[i] for i in layer.inputs], np.asarray(weights.get(index)))
        outputs.append(range(len(units), len(units) + len(new)))
        units += new
    return UnitCircuit(_reachable(units), subject.bases)


def _units(layer: layers.Layer, inputs: list[range], weight: np.ndarray) -> list[Unit]:
    """The units of one layer. `inputs` has the positions of the units of each of its inputs."""
    if isinstance(layer, layers.Input):
        return [Input(layer.variable, row) for row in weight]
    if isinstance(layer, layers.Product):
        units = layer.product.units([len(positions) for positions in inputs])
        starts = [positions.start for positions in inputs]
        return [Product(factors) for factors in (units.T + starts).tolist()]
    columns = np.concatenate(inputs)
    used = [np.flatnonzero(row) if row.any() else [0] for row in weight]  # a sum needs an input
    return [Sum(columns[at].tolist(), row[at]) for row, at in zip(weight, used, strict=True)]


def _reachable(units: list[Unit]) -> list[Unit]:
    """The units that the last one reaches, numbered anew."""
    below = [() if isinstance(unit, Input) else unit.inputs for unit in units]
    position = {old: new for new, old in enumerate(sorted(depth_first(below)))}
    return [
        unit if isinstance(unit, Input) else replace(unit, inputs=map(position.get, unit.inputs))
        for unit in map(units.__getitem__, position)
    ]
