"""The circuit IR: plain, frozen data with no weights in it.

A circuit is a list of layers, each a vector of functions of some variables. An input layer mixes
the basis functions of one variable, a product layer multiplies layers (see products.py), and a sum
layer mixes the units of layers. The last layer has one unit, the amplitude ψ.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import cycle

import numpy as np
from numpy.typing import ArrayLike

from squnitary._checks import is_integer, require_integer
from squnitary.bases import Basis
from squnitary.circuit.products import PRODUCTS, Product
from squnitary.layers import Blocks, SumKind
from squnitary.regions.diagram import BLUE, GREEN, ORANGE, Diagram, Node
from squnitary.regions.scopes import Scopes, depth_first
from squnitary.regions.text import counted, describe, joined, listing

Charge = tuple[int, ...]  # one integer for each conserved quantity
StateCharges = tuple[tuple[Charge, ...], ...]  # by variable and state

MAX_CHARGE = 2**31


@dataclass(frozen=True)
class Input:
    """`width` functions E φ(x) of one variable. The weight E is (width, basis size).

    Args:
        variable: The variable's number, which also picks its basis φ from the circuit's.
        width: The number of outputs.

    Example:
        >>> Input(variable=3, width=2).inputs
        ()
    """

    variable: int
    width: int

    @property
    def inputs(self) -> tuple[int, ...]:
        """Empty, so that code can treat all kinds of layer alike."""
        return ()


@dataclass(frozen=True)
class Sum:
    """Σᵢ Wᵢ ℓᵢ. The weight W = [W₁ … Wₙ] is (width, total width of the inputs).

    Args:
        inputs: The positions of the earlier layers ℓᵢ.
        width: The number of outputs.
        kind: From `sq.layers`, for a sum with one input. W is then a function of smaller weights.

    Example:
        >>> Sum([4, 5], width=2)
        Sum(inputs=(4, 5), width=2)
    """

    inputs: tuple[int, ...]
    width: int
    kind: SumKind | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "inputs", tuple(self.inputs))

    def __repr__(self) -> str:
        # Checkpoints of format 1 know a model by this text, so a dense sum's must not change.
        kind = "" if self.kind is None else f", kind={self.kind!r}"
        return f"Sum(inputs={self.inputs!r}, width={self.width!r}{kind})"


Layer = Input | Product | Sum
_LAYER_CLASSES = {Input, Sum, *(type(kind.layer(())) for kind in PRODUCTS.values())}


@dataclass(frozen=True)
class Charges:
    """The conserved charges of a circuit. charges.py explains them, and chooses them.

    Attributes:
        states: By variable, the charge of each state.
        units: By layer, the charge of each unit. A product has none here, as they follow from
            those of its inputs.
    """

    states: StateCharges
    units: tuple[tuple[Charge, ...], ...]


@dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """Layers that name their inputs by position, inputs first and the root last.

    Construction checks only that the layers fit together. `sq.check` reports the properties that
    make a circuit tractable.

    Args:
        layers: `Input`, `Hadamard`, `Kronecker` and `Sum` layers. The root has width 1.
        bases: One basis per variable.
        charges: What `sq.compile` makes of a `total`, or None.

    Raises:
        ValueError: A layer reads a later one, has a wrong width or does not feed the root, or a
            variable lacks a basis or an input layer.
        TypeError: Something else stands in place of a layer or a basis. So does a subclass of a
            layer, which the compiler would take for its base class.

    Example:
        >>> layers = [Input(0, 2), Input(1, 3), sq.circuit.Kronecker((0, 1)), Sum((2,), 1)]
        >>> circuit = Circuit(layers, [sq.Categorical(4), sq.Legendre(5)])
        >>> circuit.widths, circuit.weight_shapes
        ((2, 3, 6, 1), {0: (2, 4), 1: (3, 5), 3: (1, 6)})
    """

    layers: tuple[Layer, ...]
    bases: tuple[Basis, ...]
    charges: Charges | None

    def __init__(
        self, layers: Sequence[Layer], bases: Sequence[Basis], charges: Charges | None = None
    ) -> None:
        object.__setattr__(self, "layers", tuple(layers))
        object.__setattr__(self, "bases", tuple(bases))
        object.__setattr__(self, "charges", charges)
        _validate(self)

    @property
    def num_variables(self) -> int:
        """The number of variables, which are numbered from 0."""
        return len(self.bases)

    @property
    def root(self) -> int:
        """The position of the root, which is the last."""
        return len(self.layers) - 1

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """The number of outputs of each layer."""
        widths: list[int] = []
        for layer in self.layers:
            if isinstance(layer, Product):
                widths.append(layer.product.width([widths[i] for i in layer.inputs]))
            else:
                widths.append(layer.width)
        return tuple(widths)

    @cached_property
    def weight_shapes(self) -> dict[int, tuple[int, int]]:
        """The shape of the weight of each input and sum layer, in layer order."""
        shapes = {}
        for index, layer in enumerate(self.layers):
            if isinstance(layer, Input):
                shapes[index] = (layer.width, self.bases[layer.variable].size)
            elif isinstance(layer, Sum):
                shapes[index] = (layer.width, sum(self.input_widths(index)))
        return shapes

    @cached_property
    def blocks(self) -> dict[int, tuple[Blocks, ...]]:
        """The weights that each sum with a kind has in place of its matrix, in layer order."""
        return {
            index: tuple(layer.kind.weights(layer.width, self.input_shape(layer.inputs[0])))
            for index, layer in enumerate(self.layers)
            if isinstance(layer, Sum) and layer.kind is not None
        }

    def input_shape(self, index: int) -> tuple[int, ...]:
        """How a kind of sum sees this layer: a Kronecker product has an axis for its last input."""
        layer = self.layers[index]
        if not isinstance(layer, Product) or len(layer.inputs) == 1:
            return (self.widths[index],)
        *earlier, last = self.input_widths(index)
        return layer.product.shape([layer.product.width(earlier), last])

    def input_widths(self, index: int) -> list[int]:
        """The widths of the layers that a layer reads."""
        return [self.widths[i] for i in self.layers[index].inputs]

    def to_dense(self) -> "Circuit":
        """The same circuit, with a dense matrix in every sum."""
        layers = [
            replace(layer, kind=None) if index in self.blocks else layer
            for index, layer in enumerate(self.layers)
        ]
        return Circuit(layers, self.bases, self.charges) if self.blocks else self

    def stored_shapes(self, layer: int) -> list[tuple[int, ...]]:
        """Of the arrays that an input or a sum layer has: its matrix, or else its blocks."""
        if layer in self.blocks:
            return [blocks.shape for blocks in self.blocks[layer]]
        return [self.weight_shapes[layer]]

    @cached_property
    def input_layers(self) -> tuple[tuple[int, ...], ...]:
        """For each variable, its input layers in order."""
        by_variable: list[list[int]] = [[] for _ in self.bases]
        for index, layer in enumerate(self.layers):
            if isinstance(layer, Input):
                by_variable[layer.variable].append(index)
        return tuple(map(tuple, by_variable))

    @cached_property
    def num_parameters(self) -> int:
        """Entries in all weights. A complex entry counts once."""
        return sum(math.prod(shape) for i in self.weight_shapes for shape in self.stored_shapes(i))

    @cached_property
    def unit_charges(self) -> tuple[np.ndarray, ...]:
        """For each layer the charges of its units, (width, charges). Empty without a total."""
        charges: list[np.ndarray] = []
        for index, units in enumerate(self.charges.units if self.charges else ()):
            layer = self.layers[index]
            if isinstance(layer, Product):
                below = [charges[i] for i in layer.inputs]
                charges.append(reduce(partial(layer.product.combine, np.add), below))
            else:
                charges.append(np.array(units))
        return tuple(charges)

    def column_charges(self, layer: int) -> np.ndarray:
        """The charges of what an input or a sum layer reads, (columns, charges).

        Raises:
            ValueError: The circuit has no charges.
        """
        if self.charges is None:
            raise ValueError("The circuit has no charges. sq.compile gives it some, with a total.")
        reader = self.layers[layer]
        if isinstance(reader, Input):
            return np.array(self.charges.states[reader.variable])
        return np.concatenate([self.unit_charges[i] for i in reader.inputs])

    def allowed_entries(self, layer: int) -> np.ndarray:
        """Where an input or a sum layer's weight joins equal charges, as booleans of its shape."""
        if self.charges is None:
            return np.ones(self.weight_shapes[layer], bool)
        return (self.unit_charges[layer][:, None] == self.column_charges(layer)).all(2)

    def reach(self, layer: int) -> set[int]:
        """The layer and all layers below it."""
        return set(depth_first([earlier.inputs for earlier in self.layers[: layer + 1]]))

    @cached_property
    def scopes(self) -> Scopes:
        """The scopes of all layers, in a compact form."""
        variables = [(layer.variable,) if isinstance(layer, Input) else () for layer in self.layers]
        return Scopes([layer.inputs for layer in self.layers], variables)

    def scope(self, layer: int) -> tuple[int, ...]:
        """The variables that a layer depends on, sorted."""
        return self.scopes.members(self.scopes.spans[layer])

    # A circuit is static data of every jitted call, so hashing and comparing must be quick.
    @cached_property
    def _hash(self) -> int:
        return hash((self.layers, self.bases, self.charges))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Circuit) or self._hash != other._hash:
            return False
        # Tuples compare their items by identity first, so a circuit quickly equals itself.
        return (self.layers, self.bases, self.charges) == (other.layers, other.bases, other.charges)

    def __repr__(self) -> str:
        return (
            f"Circuit({counted(self.num_variables, 'variable')}, "
            f"{counted(len(self.layers), 'layer')}, {counted(self.num_parameters, 'parameter')})"
        )

    def __str__(self) -> str:
        return listing(repr(self), len(self.layers), self.describe)

    def describe(self, index: int) -> str:
        """One layer as a line of text."""
        layer = self.layers[index]
        reads = joined(", ", layer.inputs)
        if isinstance(layer, Input):
            reads = repr(self.bases[layer.variable])
        call = f"{index:>4} = {type(layer).__name__.lower()} {reads}"
        shape = self.weight_shapes.get(index)
        weight = f"weight {shape[0]}×{shape[1]}" if shape else ""
        if isinstance(layer, Sum) and layer.kind is not None:
            weight += f" {layer.kind!r}"
        scope = describe(self.scope(index))
        return f"{call:<40} width {self.widths[index]:<5} {weight:<16} {scope}"

    def _repr_svg_(self) -> str:
        return self._diagram().svg()

    def _diagram(self) -> Diagram:
        """The picture that notebooks show, with its layers coloured by kind."""
        nodes = [
            Node(layer.inputs, self.scopes.spans[i].size, type(layer).__name__.lower(), i)
            for i, layer in enumerate(self.layers)
        ]
        products = dict(zip(PRODUCTS, cycle([ORANGE, "#f3c0d3"])))
        return Diagram(self, nodes, {"sum": BLUE, **products, "input": GREEN})

    def _labels(self, index: int) -> list[str]:
        """What a picture may write on a layer, from the longest to the shortest."""
        layer = self.layers[index]
        width = self.widths[index]
        if isinstance(layer, Input):
            name = f"x{layer.variable}"
            return [f"#{index}\n{name}: {width}", f"#{index}\n{name}", name, name[1:]]
        symbol = layer.product.symbol if isinstance(layer, Product) else "Σ"
        note = f"over {describe(self.scope(index))}"
        if isinstance(layer, Sum) and len(layer.inputs) > 1:
            witnesses = self.scopes.witnesses(index)
            listed = self.scopes.describe(witnesses).partition(" ")[2] if witnesses.size else "none"
            note = f"witnesses: {'all' if witnesses == self.scopes.spans[index] else listed}"
        name = f"{symbol} {width}"
        return [f"#{index} {name}\n{note}", f"#{index}\n{name}", f"#{index}\n{symbol}", symbol]


def require_weight_shapes(circuit: Circuit, weights: Mapping[int, ArrayLike]) -> None:
    """Raise a ValueError unless each input and sum layer has a weight of its shape."""
    for index, shape in circuit.weight_shapes.items():
        weight = weights.get(index)
        if index in circuit.blocks:
            shapes = circuit.stored_shapes(index)
            if not isinstance(weight, tuple | list) or list(map(np.shape, weight)) != shapes:
                raise ValueError(
                    f"Layer {index} has a kind, so it needs a tuple of arrays of the shapes "
                    f"{shapes}. circuit.to_dense() takes a matrix."
                )
        elif (given := "none" if weight is None else np.shape(weight)) != shape:
            raise ValueError(f"Layer {index} needs a weight of shape {shape}, but has {given}.")


def require_kind(kind: object) -> None:
    """Raise a TypeError unless it is a kind of sum that compiled programs can be looked up by."""
    if not isinstance(kind, SumKind):
        raise TypeError(f"A kind of sum must be one such as sq.layers.Monarch(4), not {kind!r}.")
    if type(kind).__hash__ is None:
        raise TypeError(f"Make {type(kind).__name__} a dataclass with frozen=True.")


def _validate(circuit: Circuit) -> None:
    """Each step may rely on those before it: widths need layers that read earlier ones."""
    if not circuit.layers:
        raise ValueError("A circuit needs at least one layer.")
    for variable, basis in enumerate(circuit.bases):
        if not isinstance(basis, Basis):
            raise TypeError(f"Variable {variable} has {basis!r} in place of a basis.")
    for index, layer in enumerate(circuit.layers):
        _validate_layer(index, layer, circuit.num_variables)
    for index, layer in enumerate(circuit.layers):
        widths = circuit.input_widths(index)
        if isinstance(layer, Product) and layer.product.fitted(widths) != widths:
            name = type(layer).__name__
            raise ValueError(f"{name} layer {index} needs inputs of one width, not {widths}.")
    if circuit.widths[-1] != 1:
        raise ValueError(
            f"The root, layer {circuit.root}, has width {circuit.widths[-1]}. "
            "End the circuit with a sum of width 1."
        )
    if unused := set(range(circuit.root)) - circuit.reach(circuit.root):
        raise ValueError(f"Layer {min(unused)} does not feed the root. Use it or remove it.")
    for variable, layers in enumerate(circuit.input_layers):
        if not layers:
            raise ValueError(f"Variable {variable} has a basis but no input layer.")
    for index, weights in circuit.blocks.items():
        _validate_blocks(index, weights)
    if circuit.charges is not None:
        _validate_charges(circuit, circuit.charges)


def _validate_blocks(index: int, weights: tuple[Blocks, ...]) -> None:
    if not weights:
        raise ValueError(f"Layer {index}'s kind has no weights for a sum of its size. Remove it.")
    for blocks in weights:
        if not isinstance(blocks, Blocks):
            raise TypeError(f"Layer {index}'s kind lists {blocks!r}, not an sq.layers.Blocks.")
        for length in blocks.shape:
            require_integer(f"Each length of layer {index}'s {blocks}", length)


def _validate_charges(circuit: Circuit, charges: Charges) -> None:
    if circuit.blocks:
        raise ValueError("Charges need dense sums. Leave out either the total or the kind of sum.")
    widths = [0 if isinstance(layer, Product) else layer.width for layer in circuit.layers]
    if list(map(len, charges.units)) != widths:
        raise ValueError("The charges need one entry for each unit of an input or a sum layer.")
    if list(map(len, charges.states)) != [basis.size for basis in circuit.bases]:
        raise ValueError("The charges need one entry for each state of each variable.")
    distinct = {charge for listed in (*charges.states, *charges.units) for charge in listed}
    largest = MAX_CHARGE * circuit.num_variables
    are_in_range = all(charge and max(map(abs, charge)) < largest for charge in distinct)
    if len(set(map(len, distinct))) > 1 or not are_in_range:
        raise ValueError("All charges must be tuples of one length, of integers that states reach.")


def _validate_layer(index: int, layer: Layer, variables: int) -> None:
    if not isinstance(layer, Layer):
        raise TypeError(f"Layer {index} is {layer!r}, not an Input, Hadamard, Kronecker or Sum.")
    if type(layer) not in _LAYER_CLASSES:
        raise TypeError(
            f"Layer {index} is a {type(layer).__name__}, a subclass of a layer. The compiler would "
            "ignore all that it changes. Use Input, Hadamard, Kronecker and Sum themselves. For a "
            "new kind of sum, subclass sq.layers.SumKind and give it to Sum as its kind."
        )
    if isinstance(layer, Sum) and layer.kind is not None:
        require_kind(layer.kind)
        if len(layer.inputs) > 1:
            raise ValueError(f"Sum layer {index} has several inputs, so it cannot have a kind.")
    if isinstance(layer, Input | Sum):
        require_integer(f"The width of layer {index}", layer.width)
    if isinstance(layer, Input):
        if not (is_integer(layer.variable) and 0 <= layer.variable < variables):
            raise ValueError(
                f"Input layer {index} reads variable {layer.variable!r}, "
                f"but there are bases for variables 0-{variables - 1} only."
            )
    elif not layer.inputs:
        raise ValueError(f"Layer {index} has no inputs.")
    for source in layer.inputs:
        if not (is_integer(source) and 0 <= source < index):
            raise ValueError(
                f"Layer {index} reads layer {source!r}. A layer may only read layers before it."
            )
