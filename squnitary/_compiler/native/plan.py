"""A circuit as the numbers that kernels/plan.cc reads. The kernels need no padding or folding."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from operator import add
from typing import NamedTuple

import numpy as np

from squnitary._compiler.lower.layout import layout_of
from squnitary._compiler.lower.nodes import ONE, Node, fuse, is_one_hot
from squnitary.bases import Basis, Discrete
from squnitary.circuit.ir import Circuit, Sum
from squnitary.circuit.products import HADAMARD, KRONECKER, Kronecker, Product
from squnitary.circuit.properties import witnesses
from squnitary.layers import LowRank, Monarch

_NONE = -1
# A block's overheads: forming a product costs as much as some rows, and starting as some columns.
_PRODUCT_ROWS = 3
_SECTOR_COLUMNS = 4
_PRODUCT_CODES = {KRONECKER.name: 0, HADAMARD.name: 1}


class NativePlan(NamedTuple):
    numbers: np.ndarray
    tables: dict[Basis, list[int]]  # the variables of each basis that is not one-hot
    input_units: int
    input_squares: int
    nodes: int  # with the constant


@lru_cache(maxsize=256)
def has_kernels(circuit: Circuit) -> bool:
    """Whether the kernels know all its kinds of product and of sum."""
    products = {layer.product.name for layer in circuit.layers if isinstance(layer, Product)}
    # By exact type, since a subclass may apply its weights otherwise.
    sums = {type(layer.kind) for layer in circuit.layers if isinstance(layer, Sum) and layer.kind}
    return products <= set(_PRODUCT_CODES) and sums <= {LowRank, Monarch}


@lru_cache(maxsize=256)
def plan_of(circuit: Circuit) -> NativePlan:
    layout = layout_of(circuit)
    nodes = fuse(circuit)
    forks = witnesses(circuit)
    starts = {}
    units = 0
    squares = 0
    for layer in layout.input_layers:
        starts[layer] = units, squares
        units += circuit.widths[layer]
        squares += circuit.widths[layer] ** 2

    described: list[list[int]] = []  # the kernels' nodes, from number 1 on
    numbered = {ONE: 0}
    for index in _depth_first(nodes):
        node = nodes[index]
        terms = [(_PRODUCT_CODES[name], numbered[a], numbered[b]) for name, a, b in node.terms]
        width = node.shape.width
        if node.layer is None:
            described.append([width, _NONE, _NONE, *_sum(terms)])
        else:
            stack, member, start, _ = layout.places[node.layer]
            if node.variable is not None:
                described.append([width, node.variable, stack, *starts[node.layer], member, start])
            elif node.shape.structure is None:
                fields = _sum(terms, forks.get(node.layer, ()), _sectors(circuit, node.layer))
                described.append([width, _NONE, stack, *fields, member, start])
            for factor, (number, rows, *_) in enumerate(circuit.blocks.get(node.layer, ()), stack):
                fields = _sum(terms, blocks=number)
                described.append([number * rows, _NONE, factor, *fields, member * number, 0])
                # The next factor reads this one.
                terms = [(_PRODUCT_CODES[KRONECKER.name], len(described), ONE)]
        numbered[index] = len(described)

    tables, variables = _variables(circuit)
    numbers = [len(tables), units, squares, len(layout.stacks)]
    numbers += [length for stack in layout.stacks for length in stack.shape]
    numbers += [circuit.num_variables, *variables, len(described)]
    numbers += itertools.chain.from_iterable(described)
    return NativePlan(np.array(numbers, np.int64), tables, units, squares, len(described) + 1)


def _sum(
    terms: Sequence[tuple[int, int, int]],
    witnesses: Sequence[int] = (),
    sectors: Sequence[tuple[int, ...]] = (),
    blocks: int = 1,
) -> list[int]:
    flat = itertools.chain.from_iterable
    products = [len(terms), *flat(terms)]
    return [*products, len(witnesses), *witnesses, blocks, len(sectors), *flat(sectors)]


def _sectors(circuit: Circuit, layer: int) -> list[tuple[int, ...]]:
    """The blocks of a sum's weight that its charges allow, or none if it is quicker as a whole.

    Each is the first and the number of its left units, of its right units, and of its rows.
    """
    [source, *others] = circuit.layers[layer].inputs
    product = circuit.layers[source]
    if not circuit.charges or others or not isinstance(product, Kronecker):
        return []
    if len(product.inputs) != 2:
        return []
    left, right, rows = (_runs(circuit.unit_charges[i]) for i in (*product.inputs, layer))
    by_charge = defaultdict(list)
    for charge, run in rows:
        by_charge[charge].append(run)
    sectors = [
        (*of_a, *of_b, *run)
        for (a, of_a), (b, of_b) in itertools.product(left, right)
        for run in by_charge[tuple(map(add, a, b))]
    ]
    cost = sum((s[1] * s[3] + _SECTOR_COLUMNS) * (s[5] + _PRODUCT_ROWS) for s in sectors)
    width, columns = circuit.weight_shapes[layer]
    return sectors if cost < columns * (width + _PRODUCT_ROWS) else []


def _runs(charges: np.ndarray) -> list[tuple[tuple[int, ...], tuple[int, int]]]:
    """For each run of units with one charge: that charge, and its first unit and their number."""
    runs = []
    first = 0
    for charge, units in itertools.groupby(map(tuple, charges.tolist())):
        runs.append((charge, (first, len(list(units)))))
        first += runs[-1][1][1]
    return runs


def _variables(circuit: Circuit) -> tuple[dict[Basis, list[int]], list[int]]:
    """The tables; and for each variable its states, its basis's size, its table and its entry."""
    tables: dict[Basis, list[int]] = {}
    table_numbers: dict[Basis, int] = {}
    numbers = []
    for variable, basis in enumerate(circuit.bases):
        numbers += [basis.states if isinstance(basis, Discrete) else 0, basis.size]
        if is_one_hot(basis):
            numbers += [_NONE, 0]
        else:
            members = tables.setdefault(basis, [])
            numbers += [table_numbers.setdefault(basis, len(table_numbers)), len(members)]
            members.append(variable)
    return tables, numbers


def _depth_first(nodes: tuple[Node, ...]) -> list[int]:
    """Operands first, and each just before its reader, so that values are read while in cache."""
    order = []
    seen = {ONE}
    pending = [(len(nodes) - 1, False)]
    while pending:
        node, has_operands = pending.pop()
        if has_operands:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            # Sums go before inputs, or a chain would hold all its inputs at once.
            operands = sorted(nodes[node].operands, key=lambda operand: bool(nodes[operand].terms))
            pending += [(operand, False) for operand in operands]
    return order
