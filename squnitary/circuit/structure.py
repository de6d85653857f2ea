"""Searches for counter-examples to the conditions on scopes and widths."""

from collections.abc import Iterator

from squnitary.circuit.ir import Circuit, Sum
from squnitary.circuit.products import Product
from squnitary.circuit.report import Failure
from squnitary.regions.scopes import Span, overlap
from squnitary.regions.text import counted, joined


def failure(
    circuit: Circuit, condition: str, layer: int, variable: int | None, reason: str
) -> Failure:
    """A counter-example at `layer`. Without a `variable`, one of the layer's is taken."""
    scopes = circuit.scopes
    kind = type(circuit.layers[layer]).__name__
    kind = kind if isinstance(circuit.layers[layer], Product) else kind.lower()
    place = f"{kind} layer {layer} ({scopes.describe(scopes.spans[layer])})"
    variable = scopes.example(scopes.spans[layer]) if variable is None else variable
    message = f"{condition[0].upper()}{condition[1:]} fails at {place}: {reason}"
    return Failure(condition, layer, variable, message)


def smoothness(circuit: Circuit) -> Iterator[Failure]:
    """Sums with an input that lacks some of their variables."""
    scopes = circuit.scopes
    for index, layer in enumerate(circuit.layers):
        if not isinstance(layer, Sum):
            continue
        whole = scopes.spans[index]
        incomplete = [i for i in layer.inputs if scopes.spans[i] != whole]
        if incomplete:
            variable = scopes.example(whole.difference(scopes.spans[incomplete[0]]))
            reason = (
                f"its input, layer {incomplete[0]}, lacks variable {variable}. "
                "Multiply that input by a layer over the variables it lacks."
            )
            yield failure(circuit, "smoothness", index, variable, reason)


def decomposability(circuit: Circuit, condition: str = "decomposability") -> Iterator[Failure]:
    """Products with two inputs that depend on one variable, as failures of `condition`."""
    scopes = circuit.scopes
    for index, layer in enumerate(circuit.layers):
        if not isinstance(layer, Product):
            continue
        common = overlap(scopes.spans[i] for i in layer.inputs)
        if common.size:
            first, second, *_ = (i for i in layer.inputs if scopes.spans[i].has(common.start))
            reason = (
                f"its inputs, layers {first} and {second}, both depend on variable "
                f"{scopes.example(common)}. Give each variable to one input."
            )
            yield failure(circuit, condition, index, scopes.example(common), reason)


def structured(circuit: Circuit) -> Iterator[Failure]:
    """Products that are not decomposable, or split a scope unlike the first product over it."""
    condition = "structured decomposability"
    scopes = circuit.scopes
    yield from decomposability(circuit, condition)
    first_product: dict[Span, int] = {}

    def parts(index: int) -> list[Span]:
        return sorted(scopes.spans[i] for i in circuit.layers[index].inputs)

    def split(index: int) -> str:
        return joined(" × ", [f"({scopes.describe(span)})" for span in parts(index)], 4)

    for index, layer in enumerate(circuit.layers):
        if not isinstance(layer, Product) or len(layer.inputs) < 2:
            continue
        other = first_product.setdefault(scopes.spans[index], index)
        if other == index:
            continue
        unmatched = set(parts(index)) ^ set(parts(other))
        if unmatched:
            reason = (
                f"it splits them as {split(index)}, but layer {other} as {split(other)}. "
                "Free weights need one partition for each scope; unitary weights do not."
            )
            yield failure(circuit, condition, index, scopes.example(min(unmatched)), reason)


def u1(circuit: Circuit) -> Iterator[Failure]:
    """Variables with more input functions than their basis has."""
    for variable, layers in enumerate(circuit.input_layers):
        total = sum(circuit.widths[i] for i in layers)
        size = circuit.bases[variable].size
        if total > size:
            reason = (
                f"the variable has {total} input functions in {counted(len(layers), 'layer')}, but "
                f"its basis has room for {size} orthonormal ones. Narrow them or enlarge the basis."
            )
            yield failure(circuit, "U1", layers[-1], variable, reason)


def u3(circuit: Circuit) -> Iterator[Failure]:
    """Sums whose weight, or one of whose unitary blocks, has more rows than columns."""
    for index, (rows, columns) in circuit.weight_shapes.items():
        if rows > columns and isinstance(circuit.layers[index], Sum):
            reason = (
                f"{rows} rows of length {columns} cannot be orthonormal. "
                f"Narrow the layer to {columns} or widen its inputs."
            )
            yield failure(circuit, "U3", index, None, reason)
            continue
        for blocks in circuit.blocks.get(index, ()):
            if blocks.unitary and blocks.rows > blocks.columns:
                reason = f"The rows of its {blocks} cannot be orthonormal. Narrow the layer."
                yield failure(circuit, "U3", index, None, reason)
