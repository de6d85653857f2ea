"""Searches for counter-examples to the conditions on scopes and widths."""

from collections.abc import Iterator

from squnitary.circuit.ir import Circuit, Hadamard, Kronecker, Sum
from squnitary.circuit.report import Failure
from squnitary.regions.scopes import Span, overlap
from squnitary.regions.text import counted, joined


def failure(
    circuit: Circuit, condition: str, layer: int, variable: int | None, why: str
) -> Failure:
    scopes, kind = circuit.scopes, type(circuit.layers[layer]).__name__
    kind = kind if kind in ("Hadamard", "Kronecker") else kind.lower()
    place = f"{kind} layer {layer} ({scopes.describe(scopes.spans[layer])})"
    variable = scopes.example(scopes.spans[layer]) if variable is None else variable
    message = f"{condition[0].upper()}{condition[1:]} fails at {place}: {why}"
    return Failure(condition, layer, variable, message)


def smoothness(circuit: Circuit) -> Iterator[Failure]:
    scopes = circuit.scopes
    for index, layer in enumerate(circuit.layers):
        whole = scopes.spans[index]
        short = [i for i in layer.inputs if isinstance(layer, Sum) and scopes.spans[i] != whole]
        if short:
            variable = scopes.example(whole.difference(scopes.spans[short[0]]))
            why = (
                f"its input, layer {short[0]}, lacks variable {variable}. "
                "Multiply that input by a layer over the variables it lacks."
            )
            yield failure(circuit, "smoothness", index, variable, why)


def decomposability(circuit: Circuit, condition: str = "decomposability") -> Iterator[Failure]:
    scopes = circuit.scopes
    for index, layer in enumerate(circuit.layers):
        if not isinstance(layer, Hadamard | Kronecker):
            continue
        if (twice := overlap(scopes.spans[i] for i in layer.inputs)).size:
            first, second, *_ = (i for i in layer.inputs if scopes.spans[i].has(twice.start))
            why = (
                f"its inputs, layers {first} and {second}, both depend on variable "
                f"{scopes.example(twice)}. Give each variable to one input."
            )
            yield failure(circuit, condition, index, scopes.example(twice), why)


def structured(circuit: Circuit) -> Iterator[Failure]:
    condition, scopes = "structured decomposability", circuit.scopes
    yield from decomposability(circuit, condition)
    first: dict[Span, int] = {}

    def parts(index: int) -> list[Span]:
        return sorted(scopes.spans[i] for i in circuit.layers[index].inputs)

    def split(index: int) -> str:
        return joined(" × ", [f"({scopes.describe(span)})" for span in parts(index)], 4)

    for index, layer in enumerate(circuit.layers):
        if not isinstance(layer, Hadamard | Kronecker) or len(layer.inputs) < 2:
            continue
        other = first.setdefault(scopes.spans[index], index)
        if other != index and (odd := set(parts(index)) ^ set(parts(other))):
            why = (
                f"it splits them as {split(index)}, but layer {other} as {split(other)}. "
                "Free weights need one partition for each scope; unitary weights do not."
            )
            yield failure(circuit, condition, index, scopes.example(min(odd)), why)


def u1(circuit: Circuit) -> Iterator[Failure]:
    for variable, layers in enumerate(circuit.input_layers):
        total, size = sum(circuit.widths[i] for i in layers), circuit.bases[variable].size
        if total > size:
            why = (
                f"the variable has {total} input functions in {counted(len(layers), 'layer')}, but "
                f"its basis has room for {size} orthonormal ones. Narrow them or enlarge the basis."
            )
            yield failure(circuit, "U1", layers[-1], variable, why)


def u3(circuit: Circuit) -> Iterator[Failure]:
    for index, (rows, columns) in circuit.weight_shapes.items():
        if rows > columns and isinstance(circuit.layers[index], Sum):
            why = (
                f"{rows} rows of length {columns} cannot be orthonormal. "
                f"Narrow the layer to {columns} or widen its inputs."
            )
            yield failure(circuit, "U3", index, None, why)
