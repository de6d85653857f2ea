"""The fusing pass: every circuit becomes input nodes and sums of two-operand products.

A sum over a product is a tensor W with three *ports*: its result, and its left and right operands.
The kind of product says which axis of W each port is joined to. Nodes of equal shape can share a
kernel, and a shape knows what its kernels cost. Costs count real operations for one row, and a
complex multiply-add as 8.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from squnitary.bases import Basis, Categorical
from squnitary.circuit.ir import Circuit, Input, Sum
from squnitary.circuit.products import KRONECKER, PRODUCTS, Product, ProductKind
from squnitary.layers import Blocks, SumKind

ONE = 0  # the node that holds the constant 1; a sum over a bare layer multiplies that layer by it
RESULT, LEFT, RIGHT = range(3)  # the ports


class Term(NamedTuple):
    """A product of two operands: nodes in a `Node`, and their widths in a `SumShape`."""

    product: str  # the name of its kind
    left: int
    right: int

    @property
    def kind(self) -> ProductKind:
        return PRODUCTS[self.product]

    @property
    def column_shape(self) -> tuple[int, ...]:
        """The axes that the columns of the weight stand for. Like all below, it needs widths."""
        return self.kind.shape((self.left, self.right))

    @property
    def columns(self) -> int:
        return math.prod(self.column_shape)

    @property
    def is_entrywise(self) -> bool:
        """Whether the product of two matrices is no larger than the left one."""
        return self.columns == self.left


@dataclass(frozen=True)
class InputShape:
    """`width` functions in one basis."""

    basis: Basis
    width: int

    structure = None

    @property
    def columns(self) -> int:
        return self.basis.size

    @property
    def operand_widths(self) -> list[int]:
        return []

    @property
    def vector_flops(self) -> int:
        """Of E φ(x), which for a one-hot basis is a lookup."""
        return 0 if is_one_hot(self.basis) else 8 * self.width * self.columns

    @property
    def matrix_flops(self) -> int:
        """Of EE†."""
        return 8 * self.width**2 * self.columns

    def __str__(self) -> str:
        return f"{type(self.basis).__name__} {self.basis.size} → {self.width}"


class Structure(NamedTuple):
    """A kind of sum at one size."""

    kind: SumKind
    inputs: tuple[int, ...]
    blocks: tuple[Blocks, ...]

    @property
    def size(self) -> int:
        """Its weights' entries, which plans also take for its multiply-adds."""
        return sum(math.prod(blocks.shape) for blocks in self.blocks)


@dataclass(frozen=True)
class SumShape:
    """`width` sums over the products `terms`."""

    terms: tuple[Term, ...]
    width: int
    structure: Structure | None = None  # of a sum that has a kind

    @property
    def columns(self) -> int:
        return sum(term.columns for term in self.terms)

    @property
    def operand_widths(self) -> list[int]:
        """Left and right in turn."""
        return [width for term in self.terms for width in (term.left, term.right)]

    @property
    def gains_from_a_vector(self) -> bool:
        """Whether a pure operand makes the matrix cheaper. Several terms would each differ."""
        return len(self.terms) == 1 and not self.terms[0].is_entrywise

    @property
    def vector_flops(self) -> int:
        """Of W (a ∘ b)."""
        return 8 * (self.width * self.columns if self.structure is None else self.structure.size)

    @property
    def matrix_flops(self) -> int:
        """Of W (A ∘ B) W†, which takes one product along each axis of W."""
        if self.structure is not None and self.terms[0].is_entrywise:
            return self.vector_flops * (self.width + self.columns)
        lengths = (term.columns * (self.width + sum(term.column_shape)) for term in self.terms)
        return 8 * self.width * sum(lengths)

    @property
    def one_sided_flops(self) -> int:
        """Of the same where A or B comes from a vector, with which W is contracted first."""
        other = max(self.operand_widths)
        return 8 * self.width * (self.columns + other * (other + self.width))

    def __str__(self) -> str:
        terms = (f"{term.left}{term.kind.symbol}{term.right}" for term in self.terms)
        kind = f" {type(self.structure.kind).__name__}" if self.structure else ""
        return f"{' + '.join(terms)} → {self.width}{kind}"


Shape = InputShape | SumShape


class Node(NamedTuple):
    """An input layer, or Σᵢ Wᵢ (leftᵢ ∘ rightᵢ). With no `layer`, W is the identity."""

    shape: Shape
    terms: tuple[Term, ...] = ()
    layer: int | None = None
    variable: int | None = None

    @property
    def operands(self) -> list[int]:
        """Left and right in turn."""
        return [operand for term in self.terms for operand in (term.left, term.right)]


def is_one_hot(basis: Basis) -> bool:
    """Whether E φ(x) is a column of E. A subclass of Categorical may have other functions."""
    return type(basis) is Categorical


@lru_cache(maxsize=64)
def fuse(circuit: Circuit) -> tuple[Node, ...]:
    """Nodes in evaluation order: `ONE` first and the root last.

    A product that no sum absorbs (one with many inputs, or under another product) becomes a node
    whose weight is the identity, so later passes need no third kind.
    """
    nodes = [Node(SumShape((), 1))]
    layer_terms: list[Term] = []  # each layer, as a term that a sum can absorb
    term_nodes: dict[Term, int] = {}  # the identity nodes made so far

    def add_sum(
        terms: tuple[Term, ...],
        width: int | None = None,
        layer: int | None = None,
        structure: Structure | None = None,
    ) -> int:
        widths = tuple(Term(p, nodes[a].shape.width, nodes[b].shape.width) for p, a, b in terms)
        shape = SumShape(widths, width or SumShape(widths, 0).columns, structure)
        nodes.append(Node(shape, terms, layer))
        return len(nodes) - 1

    def node_of(term: Term) -> int:
        if term.right == ONE:
            return term.left
        if term not in term_nodes:
            term_nodes[term] = add_sum((term,))
        return term_nodes[term]

    for index, layer in enumerate(circuit.layers):
        match layer:
            case Input(variable, width):
                nodes.append(Node(InputShape(circuit.bases[variable], width), (), index, variable))
                term = Term(KRONECKER.name, len(nodes) - 1, ONE)
            case Sum(inputs, width, kind):
                structure = None
                if kind is not None:
                    shape = circuit.input_shape(inputs[0])
                    structure = Structure(kind, shape, circuit.blocks[index])
                node = add_sum(tuple(layer_terms[i] for i in inputs), width, index, structure)
                term = Term(KRONECKER.name, node, ONE)
            case Product(inputs):
                term = Term(KRONECKER.name, node_of(layer_terms[inputs[0]]), ONE)
                for source in inputs[1:]:
                    term = Term(layer.product.name, node_of(term), node_of(layer_terms[source]))
        layer_terms.append(term)
    node_of(layer_terms[circuit.root])
    return tuple(nodes)
