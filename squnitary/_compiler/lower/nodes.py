"""The fusing pass: every circuit becomes input nodes and sums of two-operand products."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from squnitary.bases import Basis
from squnitary.circuit.ir import Circuit, Hadamard, Input, Kronecker, Sum

Product = Literal["kronecker", "hadamard"]

ONE = 0  # the node that holds the constant 1; a sum over a bare layer multiplies that layer by it


class Term(NamedTuple):
    """A product of two operands: nodes in a `Node`, and their widths in a `SumShape`."""

    product: Product
    left: int
    right: int


@dataclass(frozen=True)
class InputShape:
    basis: Basis
    width: int

    @property
    def columns(self) -> int:
        return self.basis.size

    def padded(self, pad: Callable[[int], int]) -> "InputShape":
        return InputShape(self.basis, pad(self.width))

    def __str__(self) -> str:
        return f"{type(self.basis).__name__} {self.basis.size} → {self.width}"


@dataclass(frozen=True)
class SumShape:
    terms: tuple[Term, ...]
    width: int

    @property
    def term_columns(self) -> list[int]:
        return [a * b if product == "kronecker" else a for product, a, b in self.terms]

    @property
    def columns(self) -> int:
        return sum(self.term_columns)

    def padded(self, pad: Callable[[int], int]) -> "SumShape":
        return SumShape(tuple(Term(p, pad(a), pad(b)) for p, a, b in self.terms), pad(self.width))

    def __str__(self) -> str:
        terms = (f"{a}{'⊗' if product == 'kronecker' else '⊙'}{b}" for product, a, b in self.terms)
        return f"{' + '.join(terms)} → {self.width}"


Shape = InputShape | SumShape


class Node(NamedTuple):
    """An input layer, or Σᵢ Wᵢ (leftᵢ ∘ rightᵢ). With no `layer`, W is the identity."""

    shape: Shape
    terms: tuple[Term, ...] = ()
    layer: int | None = None
    variable: int | None = None

    @property
    def operands(self) -> list[int]:
        return [operand for term in self.terms for operand in (term.left, term.right)]


def fuse(circuit: Circuit) -> tuple[Node, ...]:
    """Nodes in evaluation order: `ONE` first and the root last.

    A product that no sum absorbs (one with many inputs, or under another product) becomes a node
    whose weight is the identity, so later passes need no third kind.
    """
    nodes = [Node(SumShape((), 1))]
    terms: list[Term] = []  # each layer, as a term that a sum can absorb
    values: dict[int, int] = {}  # layer -> the node that holds its value

    def add(parts: tuple[Term, ...], width: int | None = None, layer: int | None = None) -> int:
        widths = tuple(Term(p, nodes[a].shape.width, nodes[b].shape.width) for p, a, b in parts)
        nodes.append(Node(SumShape(widths, width or SumShape(widths, 0).columns), parts, layer))
        return len(nodes) - 1

    def value(layer: int) -> int:
        if layer not in values:
            term = terms[layer]
            values[layer] = term.left if term.right == ONE else add((term,))
        return values[layer]

    for index, layer in enumerate(circuit.layers):
        match layer:
            case Input(variable, width):
                nodes.append(Node(InputShape(circuit.bases[variable], width), (), index, variable))
                term = Term("kronecker", len(nodes) - 1, ONE)
            case Sum(inputs, width):
                term = Term("kronecker", add(tuple(terms[i] for i in inputs), width, index), ONE)
            case Hadamard(inputs) | Kronecker(inputs):
                product = "hadamard" if isinstance(layer, Hadamard) else "kronecker"
                term = Term("kronecker", value(inputs[0]), ONE)
                for source in inputs[1:]:
                    left = term.left if term.right == ONE else add((term,))
                    term = Term(product, left, value(source))
        terms.append(term)
    value(circuit.root)
    return tuple(nodes)
