"""Circuits and their parts as the JSON records of a model file. These names are the file format."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

import squnitary.bases
import squnitary.layers
from squnitary.bases import Basis
from squnitary.circuit.charges import Charges
from squnitary.circuit.ir import Circuit, Input, Layer, Sum
from squnitary.circuit.products import product_kind
from squnitary.layers import SumKind
from squnitary.models.protocol import Trainable

Classes = dict[str, type]  # the user's own, by name
Dtype = Literal["float32", "float64", "complex64", "complex128"]
Json = Any


class ClassRecord(msgspec.Struct):
    """A basis, a kind of sum, or from version 3 on a model type of the user's own."""

    name: str
    builtin: bool
    fields: dict[str, Json]


class CircuitRecord(msgspec.Struct, omit_defaults=True):
    bases: list[ClassRecord]  # each distinct basis once
    variables: list[int]  # each variable's place in `bases`
    layers: list[list[Json]]  # as `record_layer` writes them
    charges: Charges | None = None  # from version 2 on


class ModelRecord(msgspec.Struct):
    circuit: int  # its place in the header's `circuits`
    unitary: bool
    dtype: Dtype


class Header(msgspec.Struct, omit_defaults=True):
    """Of a built-in model."""

    circuits: list[CircuitRecord]
    models: list[ModelRecord]
    mixture: Dtype | None  # of its amplitudes
    # From version 2 on:
    exponents: tuple[Annotated[int, msgspec.Meta(ge=-(2**29), le=0)], ...] | None = None
    sequence_width: Annotated[int, msgspec.Meta(ge=1)] | None = None


class UnknownClassError(ValueError):
    """A file names a class that the caller has not handed over."""


# By the argument of `load` that hands such classes over: what one is called, and its base class.
_FAMILIES = {"bases": ("basis", Basis), "sums": ("sum", SumKind), "models": ("model", Trainable)}
_BUILT_IN = {
    kind.__name__: kind
    for kind in (*squnitary.bases.BUILT_IN.values(), *squnitary.layers.BUILT_IN.values())
}


def by_name(**arguments: Iterable[type]) -> Classes:
    """The classes that were handed to `load`."""
    classes = {}
    for argument, given in arguments.items():
        noun, base = _FAMILIES[argument]
        listed: Any = [given] if isinstance(given, type | base) else given
        for kind in listed:
            if not (isinstance(kind, type) and issubclass(kind, base)):
                raise TypeError(f"{argument} must list {noun} classes, and {kind!r} is not one.")
            classes[kind.__name__] = kind
    return classes


def record_circuit(circuit: Circuit, classes: Classes) -> CircuitRecord:
    """`classes` collects the user's own classes, whose names must differ within a file."""
    places: dict[Basis, int] = {}
    variables = [places.setdefault(basis, len(places)) for basis in circuit.bases]
    bases = [record_value(basis, "a basis", classes) for basis in places]
    kinds = {kind: record_value(kind, "a sum", classes) for kind in _kinds_of(circuit)}
    layers = [record_layer(layer, kinds) for layer in circuit.layers]
    return CircuitRecord(bases, variables, layers, circuit.charges)


def identify_circuit(circuit: Circuit) -> Json:
    """JSON data that tells circuits apart: the record, or of bases that have none their sizes."""
    try:
        return record_circuit(circuit, {})
    except TypeError:
        bases = [(type(basis).__name__, basis.size) for basis in circuit.bases]
        kinds = {kind: ClassRecord(type(kind).__name__, False, {}) for kind in _kinds_of(circuit)}
        return [bases, [record_layer(layer, kinds) for layer in circuit.layers]]


def restore_circuit(record: CircuitRecord, classes: Classes) -> Circuit:
    bases = [_restore_instance(basis, classes) for basis in record.bases]
    if not all(0 <= place < len(bases) for place in record.variables):
        raise ValueError("a variable has no basis")
    layers = [restore_layer(layer, classes) for layer in record.layers]
    return Circuit(layers, [bases[place] for place in record.variables], record.charges)


def _kinds_of(circuit: Circuit) -> list[SumKind]:
    sums = (layer for layer in circuit.layers if isinstance(layer, Sum))
    return list(dict.fromkeys(layer.kind for layer in sums if layer.kind is not None))


def record_layer(layer: Layer, kinds: Mapping[SumKind, ClassRecord]) -> list[Json]:
    if isinstance(layer, Input):
        return ["input", int(layer.variable), int(layer.width)]
    inputs = list(map(int, layer.inputs))
    if not isinstance(layer, Sum):
        return [layer.product.name, inputs]
    if layer.kind is None:
        return ["sum", inputs, int(layer.width)]
    return ["sum_of_kind", inputs, int(layer.width), kinds[layer.kind]]  # from version 2 on


def restore_layer(record: list[Json], classes: Classes) -> Layer:
    """`Circuit` checks the numbers."""
    match record:
        case ["input", variable, width]:
            return Input(variable, width)
        case ["sum", inputs, width]:
            return Sum(inputs, width)
        case ["sum_of_kind", inputs, width, kind]:
            kind = _restore_instance(msgspec.convert(kind, ClassRecord), classes, "sums")
            return Sum(inputs, width, kind)
        case [str(product), inputs]:
            return product_kind(product).layer(inputs)
    raise ValueError(f"{str(record)[:80]} is no layer")


def record_class(kind: type, fields: dict[str, Json], classes: Classes) -> ClassRecord:
    """The record of an instance with these fields. A class of the user's own joins `classes`."""
    name = kind.__name__
    is_built_in = _BUILT_IN.get(name) is kind
    if not is_built_in and classes.setdefault(name, kind) is not kind:
        raise TypeError(f"Cannot save two different classes that are both named {name}.")
    return ClassRecord(name, is_built_in, fields)


def restore_class(record: ClassRecord, classes: Classes, argument: str) -> Any:
    """The class that a record names. `argument` is the one of `load` that would hand it over."""
    noun, base = _FAMILIES[argument]
    kind = (_BUILT_IN if record.builtin else classes).get(record.name)
    if kind is None and record.builtin:
        raise UnknownClassError(
            f"is from a newer squnitary, which has the {noun} {record.name!r}. Upgrade squnitary."
        )
    if kind is None:
        raise UnknownClassError(
            f"uses the {noun} {record.name!r}, which is not part of squnitary. "
            f"Import that class and hand it over: sq.load(path, {argument}=[{record.name}])."
        )
    if not issubclass(kind, base):
        raise ValueError(f"{record.name} is no {noun}")
    return kind


def record_value(value: object, place: str, classes: Classes) -> Json:
    """A basis, a kind of sum, or a field of one. Errors call it `place`."""
    if isinstance(value, tuple):
        return [record_value(item, place, classes) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, int | float | str):
        return value
    name = type(value).__name__
    if not isinstance(value, Basis | SumKind):
        raise TypeError(
            f"Cannot save {place}, a {name}. A field may hold real numbers, strings, None, bases "
            "and tuples of these. That of a model may also hold arrays, circuits and models; for "
            "anything else, give the model its own record and from_record."
        )
    argument = "bases" if isinstance(value, Basis) else "sums"
    noun, _ = _FAMILIES[argument]
    if not dataclasses.is_dataclass(value):
        raise TypeError(f"Cannot save the {noun} {name}. Make it a frozen dataclass.")
    names = [field.name for field in dataclasses.fields(value) if field.init]
    fields = {key: record_value(getattr(value, key), f"{name}.{key}", classes) for key in names}
    record = record_class(type(value), fields, classes)
    if _restore_instance(record, classes, argument) != value:
        raise TypeError(f"Cannot save {value!r}: its fields do not rebuild an equal {noun}.")
    return record


def restore_value(value: Json, classes: Classes) -> Any:
    """Undo `record_value`, for a basis or a field."""
    if isinstance(value, dict | ClassRecord):
        return _restore_instance(msgspec.convert(value, ClassRecord), classes)
    if isinstance(value, list):
        return tuple(restore_value(item, classes) for item in value)
    return value


def _restore_instance(record: ClassRecord, classes: Classes, argument: str = "bases") -> Any:
    kind = restore_class(record, classes, argument)
    fields = {name: restore_value(value, classes) for name, value in record.fields.items()}
    try:
        return kind(**fields)
    except (TypeError, ValueError) as error:
        if record.builtin:
            raise
        raise UnknownClassError(
            f"has a {_FAMILIES[argument][0]} {record.name!r} with the fields {list(fields)}, "
            f"which the class of that name does not accept: {error}"
        ) from error
