"""Where each layer's weight lies in a model's arrays, and which entries its charges allow.

Weights of one shape are stacked, so that a model has a few large arrays however many layers it has.
No other file works out these places.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from types import ModuleType
from typing import NamedTuple

import numpy as np

from squnitary._compiler.lower.nodes import InputShape, Node, Shape, fuse
from squnitary.bases.base import Array
from squnitary.circuit.ir import Circuit, require_weight_shapes
from squnitary.layers import Blocks


class Stack(NamedTuple):
    """One array of a model's weights, shaped (matrices, rows, columns).

    A member is one semi-unitary matrix: a sum layer, or all input layers of a variable, since U1
    ties those together. Each of its layers is a band of rows.

    Sums that have a kind are members of consecutive stacks, one for each of the kind's weights, and
    have several consecutive matrices in each.
    """

    members: tuple[tuple[int, ...], ...]  # the layers of each
    shapes: tuple[Shape, ...]  # of the bands
    factor: int = 0  # which of a kind's weights it holds

    @property
    def blocks(self) -> Blocks | None:
        """What each member has here, if it has a kind."""
        structure = self.shapes[0].structure
        return None if structure is None else structure.blocks[self.factor]

    @property
    def is_unitary(self) -> bool:
        """Whether its matrices have orthonormal rows in a unitary model."""
        return self.blocks is None or self.blocks.unitary

    @property
    def shape(self) -> tuple[int, int, int]:
        if self.blocks is not None:
            return len(self.members) * self.blocks.number, self.blocks.rows, self.blocks.columns
        rows = sum(shape.width for shape in self.shapes)
        return len(self.members), rows, self.shapes[0].columns

    @property
    def bands(self) -> list[slice]:
        bands = []
        start = 0
        for shape in self.shapes:
            bands.append(slice(start, start + shape.width))
            start += shape.width
        return bands


class Place(NamedTuple):
    """A layer's weight is `stacks[stack][member, start:stop]`. A kind's stacks start there."""

    stack: int
    member: int
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Layout:
    """The stacks of a circuit. Its methods take NumPy arrays and JAX arrays, traced or not."""

    circuit: Circuit
    stacks: tuple[Stack, ...]

    @cached_property
    def places(self) -> dict[int, Place]:
        """By layer, in layer order."""
        places = {}
        for number, stack in enumerate(self.stacks):
            bands = stack.bands
            for member, layers in enumerate(() if stack.factor else stack.members):
                for layer, band in zip(layers, bands, strict=True):
                    places[layer] = Place(number, member, band.start, band.stop)
        return dict(sorted(places.items()))

    @cached_property
    def input_stacks(self) -> list[int]:
        """The numbers of the stacks that hold input layers."""
        stacks = enumerate(self.stacks)
        return [number for number, stack in stacks if isinstance(stack.shapes[0], InputShape)]

    @property
    def input_layers(self) -> list[int]:
        """In input order: stack by stack, member by member, and band by band."""
        members = (self.stacks[number].members for number in self.input_stacks)
        return [layer for stack in members for layers in stack for layer in layers]

    def pack(self, weights: Mapping[int, Array], xp: ModuleType = np) -> tuple[Array, ...]:
        """Stacks from the weight of each layer. `xp` is NumPy or `jax.numpy`."""
        require_weight_shapes(self.circuit, weights)
        for layer in weights.keys() - self.places.keys():
            raise ValueError(f"Layer {layer!r} is no input or sum layer, so it has no weight.")
        return tuple(
            xp.concatenate(self.pieces(stack, weights)).reshape(stack.shape)
            for stack in self.stacks
        )

    @staticmethod
    def pieces(stack: Stack, weights: Mapping[int, Array]) -> list[Array]:
        """The arrays that a stack holds, in its order."""
        held = [weights[layer] for layers in stack.members for layer in layers]
        return held if stack.blocks is None else [factors[stack.factor] for factors in held]

    def unpack(self, stacks: Sequence[Array]) -> dict[int, Array]:
        """The weight of each layer, or a tuple for one with a kind. Of NumPy's these are views.

        The stacks may have leading axes, which the weights keep.
        """
        members = []
        for array, stack in zip(stacks, self.stacks, strict=True):
            leading = array.shape[:-3]
            if stack.blocks is not None:
                array = array[..., : stack.shape[0], :, :].reshape(
                    *leading, -1, *stack.blocks.shape
                )
            # One split for a stack has a far cheaper derivative than a slice for each member.
            members.append(array.__array_namespace__().unstack(array, axis=len(leading)))

        def weight(layer: int, place: Place) -> Array:
            if layer not in self.circuit.blocks:
                return members[place.stack][place.member][..., place.start : place.stop, :]
            factors = members[place.stack : place.stack + len(self.circuit.blocks[layer])]
            return tuple(factor[place.member] for factor in factors)

        return {layer: weight(layer, place) for layer, place in self.places.items()}

    def require_shapes(self, stacks: Sequence[Array]) -> None:
        """Raise a ValueError unless these are the stacks of the circuit."""
        expected = [stack.shape for stack in self.stacks]
        actual = [getattr(stack, "shape", None) for stack in stacks]
        if actual != expected:
            raise ValueError(
                f"This circuit's weights are stacks of the shapes {expected}, not {actual}. "
                "Model.from_layer_weights takes one matrix for each layer."
            )


@lru_cache(maxsize=64)
def layout_of(circuit: Circuit) -> Layout:
    """Members of one shape share a stack. Both come in the order of their first layers."""
    members: dict[Hashable, list[Node]] = defaultdict(list)
    for node in fuse(circuit):
        if node.variable is not None:
            members["variable", node.variable].append(node)
        elif node.layer is not None:
            members["sum", node.layer].append(node)
    by_shapes: dict[tuple[Shape, ...], list[tuple]] = defaultdict(list)
    for nodes in members.values():
        shapes = tuple(node.shape for node in nodes)
        by_shapes[shapes].append(tuple(node.layer for node in nodes))
    stacks = []
    for shapes, layers in by_shapes.items():
        structure = shapes[0].structure
        for factor in range(1 if structure is None else len(structure.blocks)):
            stacks.append(Stack(tuple(layers), shapes, factor))
    return Layout(circuit, tuple(stacks))


def within_sectors(circuit: Circuit, stacks: Sequence[Array]) -> tuple[Array, ...]:
    """The stacks, with zeros between units of different charges. NumPy or JAX.

    Weights are read through this mask. Their gradient outside it is then exactly zero, and neither
    an optimiser nor the rounding of a projection can break a charge.

    A stack may have leading axes, or the matrices of several models one after another.
    """
    if circuit.charges is None:
        return tuple(stacks)
    masked = []
    for stack, (rows, columns) in zip(stacks, _sector_numbers(circuit), strict=True):
        xp = stack.__array_namespace__()
        shape = stack.shape
        members = np.arange(shape[-3]) % len(rows)
        # Compared by `xp`, so that a compiled program holds no constant as large as the weights.
        is_allowed = xp.asarray(rows[members, :, None]) == xp.asarray(columns[members, None])
        masked.append(xp.where(xp.broadcast_to(is_allowed, shape), stack, 0))
    return tuple(masked)


@lru_cache(maxsize=64)
def _sector_numbers(circuit: Circuit) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each stack, (members, rows) and (members, columns): equal where the charges are."""
    numbers = []
    for stack in layout_of(circuit).stacks:
        rows = [
            np.concatenate([circuit.unit_charges[i] for i in layers]) for layers in stack.members
        ]
        columns = [circuit.column_charges(layers[0]) for layers in stack.members]
        charges = np.concatenate([rows, columns], axis=1)
        _, inverse = np.unique(charges.reshape(-1, charges.shape[2]), return_inverse=True, axis=0)
        inverse = inverse.reshape(charges.shape[:2]).astype(np.int32)
        numbers.append((inverse[:, : stack.shape[1]], inverse[:, stack.shape[1] :]))
    return numbers
