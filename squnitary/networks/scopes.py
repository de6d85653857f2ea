"""The tree of scopes of a structured circuit, and the layers over each."""

import math
from dataclasses import dataclass, field

from squnitary.circuit.ir import Circuit, Hadamard, Input, Sum

_MAX_CHILDREN = 32  # a tensor has one axis per child, and NumPy allows few more

Key = tuple[int, int]  # (smallest variable, number of variables) names a scope within a tree


@dataclass
class Scope:
    """The layers over one set of variables."""

    key: Key
    layers: list[int] = field(default_factory=list)
    products: list[int] = field(default_factory=list)  # those with several inputs
    outputs: list[int] = field(default_factory=list)  # those that the scope above reads
    children: list[Key] = field(default_factory=list)
    pairwise: bool = False  # the children are joined two at a time, as in ((a, b), c)


def scopes(circuit: Circuit) -> tuple[list[Scope], list[Key]]:
    """The scopes of a smooth, structured circuit, children first, and the key of each layer."""
    keys: list[Key] = []
    found: dict[Key, Scope] = {}
    read_from_above = {circuit.root}
    for index, layer in enumerate(circuit.layers):
        below = [keys[i] for i in layer.inputs]
        is_product = not isinstance(layer, Input | Sum) and len(below) > 1
        if is_product:
            keys.append((min(below)[0], sum(size for _, size in below)))
        else:
            keys.append((layer.variable, 1) if isinstance(layer, Input) else below[0])
        scope = found.setdefault(keys[-1], Scope(keys[-1]))
        scope.layers.append(index)
        if is_product:
            scope.products.append(index)
            scope.pairwise |= len(below) > (2 if isinstance(layer, Hadamard) else _MAX_CHILDREN)
            scope.children = sorted(below) if scope.pairwise else scope.children or below
            read_from_above.update(layer.inputs)
    for index in sorted(read_from_above):
        found[keys[index]].outputs.append(index)
    return sorted(found.values(), key=lambda scope: scope.layers[-1]), keys


def count_entries(circuit: Circuit, found: list[Scope]) -> int:
    """An estimate, from shapes alone, of the numbers that the canonical form takes."""
    widths: dict[Key, int] = {}
    total = 0
    for scope in found:
        below = [widths[key] for key in scope.children] or [circuit.bases[scope.key[0]].size]
        if scope.pairwise:
            rows, joined = sum(circuit.widths[i] for i in scope.products), below[0]
            for width in below[1:-1]:
                total += min(rows, joined * width) * joined * width
                joined = min(rows, joined * width)
            below = [joined, below[-1]]
        rows = sum(circuit.widths[i] for i in scope.outputs)
        widths[scope.key] = min(rows, math.prod(below))
        total += rows * math.prod(below)
    return total
