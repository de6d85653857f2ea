"""An operator on a circuit: which matrices ∫ ℓ O ℓ† each node needs, and what each is made of.

A node has a channel for the identity, one for all the terms that lie wholly in its scope, and more
for the terms that reach beyond it. Terms that are alike inside the scope share a channel. In a
tree, terms that are alike outside it are added up into one, and a smallest vertex cover chooses
between the two. So the work is linear in the number of variables if few terms cross any one edge.
Nothing here depends on the coefficients' values.

The result is tables of indices. They are data, so that similar operators share a compilation.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from squnitary._compiler.lower.folds import Folded
from squnitary._compiler.lower.nodes import ONE, InputShape

Factors = tuple[tuple[int, int], ...]  # of one term: each variable, with the number of its matrix
Array = Any  # NumPy's here, and JAX's in a program, which lowering does not import

IDENTITY = 0
CLOSED = 1
# An index of a coefficient. The terms' own follow these.
_ZERO = 0
_UNIT = 1
# Padding to these, every product of two matrices has tables of the same shapes.
_LEAST_CHANNELS = 3
_LEAST_LENGTH = 4
_NOWHERE = 1 << 30  # the product and the channel of padding
MAX_NUMBERS = 1 << 29  # in the matrices of all nodes, or in the products of one
_ARRAYS_OF_A_PRODUCT = 4  # as large as the weight, and as many of one number for each channel


class Entry(NamedTuple):
    """A part of a node's channel: a coefficient times a channel of each operand.

    At an input node, `left` is the number of a matrix and `right` is not used.
    """

    result: int
    left: int
    right: int
    coefficient: int  # its place in `with_constants`


class Mixes(NamedTuple):
    """(nodes, entries): add a coefficient times an operand's channel to a product's factor."""

    products: Array
    channels: Array
    coefficients: Array


class Table(NamedTuple):
    """For one term of one fold. Each product has a mix of channels from each operand.

    The one operand of an input is the operator's list of matrices.
    """

    mixes: tuple[Mixes, ...]
    results: Array  # (nodes, products): the channel that each is added to


class _Open(NamedTuple):
    channel: int
    factors: int  # how many of the term's lie in the node's scope


_ABSENT = _Open(IDENTITY, 0)


def with_constants(coefficients: Array) -> Array:
    """The values that the tables' indices of coefficients refer to. NumPy or JAX."""
    xp = coefficients.__array_namespace__()
    return xp.concatenate([xp.asarray([0, 1], coefficients.dtype), coefficients])


@lru_cache(maxsize=16)
def channel_entries(folded: Folded, terms: Sequence[Factors]) -> dict[int, list[list[Entry]]]:
    """By node, the entries of each of a sum's products, or one list for an input.

    An input's identity has no entry, and a constant term has none anywhere.

    Raises:
        ValueError: if so many terms cross the circuit's edges that they would not fit in memory.
    """
    builder = _Builder(folded, terms)
    slot_size = sum(width**2 for width in folded.widths)
    entries = {}
    for index in folded.computed:
        entries[index] = builder.add(index)
        channels = 1 + max((entry.result for entry in entries[index][0]), default=0)
        width = max(folded.widths[node] for node in [index, *folded.nodes[index].operands])
        _require_room(channels, channels * slot_size + len(entries[index][0]) * width**2)
    return entries


@lru_cache(maxsize=64)
def channel_tables(folded: Folded, terms: Sequence[Factors]) -> tuple[int, list[list[Table]]]:
    """The most channels of a node, and each fold's tables. No terms leave only the identity."""
    entries = channel_entries(folded, terms)
    results = (entry.result for first, *_ in entries.values() for entry in first)
    channels = max(1 + max(results, default=0), _LEAST_CHANNELS if terms else 1)
    least = _LEAST_LENGTH if terms else 1
    tables = []
    for fold in folded.folds:
        by_term = list(zip(*(entries[node] for node in fold.nodes), strict=True))
        if not isinstance(fold.shape, InputShape):
            tables.append([_table(by_node, 2, least) for by_node in by_term])
        else:
            tables.append([_table(by_term[0], 1, least)] if terms else [])
        size = max(fold.shape.width, *fold.shape.operand_widths, 1) * fold.shape.columns
        products = max((table.results.shape[1] for table in tables[-1]), default=0)
        _require_room(channels, _ARRAYS_OF_A_PRODUCT * products * (size + channels))
    return channels, tables


class _Builder:
    """Follows the terms up the circuit."""

    def __init__(self, folded: Folded, terms: Sequence[Factors]) -> None:
        self.nodes = folded.nodes
        self.terms = terms
        self.merges = folded.is_binary_tree
        # A term that was added to another one leaves this. That other one's is then 1.
        self.coefficients = {term: _UNIT + 1 + term for term in range(len(terms))}
        # What is left of each term: its channel in each finished subtree, and its other matrices.
        # Variable v stands in these as a node ~v, whose channels are the matrices.
        self.parts = [{~variable: matrix for variable, matrix in factors} for factors in terms]
        self.open: dict[int, dict[int, _Open]] = defaultdict(dict)
        for term, factors in enumerate(terms):
            for variable, matrix in factors:
                self.open[~variable][term] = _Open(matrix, 1)

    def add(self, index: int) -> list[list[Entry]]:
        """The entries of a node whose operands have theirs."""
        node = self.nodes[index]
        if node.variable is None:
            pairs = [(term.left, term.right) for term in node.terms]
            always = [(IDENTITY,) * 3, (CLOSED, CLOSED, IDENTITY), (CLOSED, IDENTITY, CLOSED)]
            always = always if self.terms else always[:1]
        else:
            pairs = [(~node.variable, ONE)]
            always = []
        entries = [dict.fromkeys(Entry(c, a, b, _UNIT) for c, a, b in always) for _ in pairs]

        counts = {}  # of the factors in this scope, for the terms that go beyond it
        for of_pair, pair in zip(entries, pairs, strict=True):
            left, right = (self.open[operand] for operand in pair)
            for term in filter(self.coefficients.__contains__, left | right):
                count = left.get(term, _ABSENT).factors + right.get(term, _ABSENT).factors
                if count < len(self.terms[term]):
                    counts[term] = count
                else:  # in another product it may have been closed before
                    of_pair[Entry(CLOSED, *self._channels(term, pair), self.coefficients[term])] = (
                        None
                    )
        # The first product names the channels for all.
        inside = {term: self._channels(term, pairs[0]) for term in counts}
        merged = self._to_merge(inside, pairs[0]) if self.merges else {}
        channels: dict[Hashable, int] = {}
        for term, count in counts.items():
            key = merged.get(term, inside[term])
            is_first = key not in channels
            channel = channels.setdefault(key, CLOSED + 1 + len(channels))
            coefficient = self.coefficients.pop(term) if term in merged else _UNIT
            for of_pair, pair in zip(entries, pairs, strict=True):
                of_pair[Entry(channel, *self._channels(term, pair), coefficient)] = None
            if is_first or term not in merged:
                self.coefficients.setdefault(term, _UNIT)
                self.open[index][term] = _Open(channel, count)
                self.parts[term][index] = channel
        return list(map(list, entries))

    def _channels(self, term: int, operands: tuple[int, int]) -> tuple[int, int]:
        left, right = (self.open[operand].get(term, _ABSENT).channel for operand in operands)
        return left, right

    def _to_merge(
        self, inside: Mapping[int, Hashable], operands: tuple[int, int]
    ) -> dict[int, frozenset]:
        """The terms to add up with those that are the same outside, each with that outer part."""
        for term in inside:
            for operand in operands:
                self.parts[term].pop(operand, None)
        if len(set(inside.values())) < 2:
            return {}
        outside = {term: frozenset(self.parts[term].items()) for term in inside}
        rows = _numbers(list(inside.values()))
        uncovered = _rows_outside_a_smallest_cover(rows, _numbers(list(outside.values())))
        return {
            term: outside[term] for term, row in zip(inside, rows, strict=True) if row in uncovered
        }


def _numbers(keys: list[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _rows_outside_a_smallest_cover(rows: list[int], columns: list[int]) -> set[int]:
    """Of a bipartite graph with these edges. By König's theorem, alternating paths reach them."""
    edges = np.array([rows, columns], np.int32)
    graph = scipy.sparse.csr_array((np.ones(len(rows)), tuple(edges)))
    # SciPy loads this module on first use, which spares every other program its linear algebra.
    row_of = scipy.sparse.csgraph.maximum_bipartite_matching(graph, perm_type="row")
    reached = set(rows) - set(row_of.tolist())
    pending = list(reached)
    while pending:
        row = pending.pop()
        new = (
            set(row_of[graph.indices[graph.indptr[row] : graph.indptr[row + 1]]].tolist()) - reached
        )
        reached |= new
        pending.extend(new)
    return reached


def _table(by_node: Sequence[list[Entry]], operands: int, least: int) -> Table:
    *sides, results = zip(*(_products(entries, operands) for entries in by_node), strict=True)
    mixes = [Mixes(*_padded(side, least, (_NOWHERE, _NOWHERE, _ZERO))) for side in sides]
    return Table(tuple(mixes[:operands]), _padded(results, least, (_NOWHERE,))[0])


def _products(entries: list[Entry], operands: int) -> tuple[list[tuple[int, ...]], ...]:
    """The rows of the left `Mixes`, of the right ones, and of the results.

    The entries of a result that share a channel on one side are one product. That is the side with
    fewer channels, and at an input the right one, which is not used.
    """
    by_result = defaultdict(list)
    for entry in entries:
        by_result[entry.result].append(entry)
    sides: tuple[list[tuple[int, ...]], ...] = [], []
    results: list[tuple[int, ...]] = []
    for result, parts in by_result.items():
        lefts = {entry.left for entry in parts}
        shared = int(operands == 1 or len({entry.right for entry in parts}) < len(lefts))
        products: dict[int, int] = {}
        for entry in parts:
            channels = entry.left, entry.right
            if channels[shared] not in products:
                products[channels[shared]] = len(results)
                sides[shared].append((len(results), channels[shared], _UNIT))
                results.append((result,))
            mixed = channels[1 - shared]
            sides[1 - shared].append((products[channels[shared]], mixed, entry.coefficient))
    return *sides, results


def _padded(
    by_node: Sequence[list[tuple[int, ...]]], least: int, filler: tuple[int, ...]
) -> np.ndarray:
    """(fields, nodes, rows), with at least `least` rows."""
    table = np.tile(np.array(filler, np.int32), (len(by_node), max(least, *map(len, by_node)), 1))
    for node, rows in enumerate(by_node):
        table[node, : len(rows)] = np.reshape(rows, (-1, len(filler)))
    return table.transpose(2, 0, 1)


def _require_room(channels: int, numbers: int) -> None:
    if numbers > MAX_NUMBERS:
        raise ValueError(
            f"At least {channels - 2:,} distinct parts of the operator's terms cross one edge of "
            f"the circuit. That needs over {MAX_NUMBERS:,} numbers, which is the limit. Split the "
            "operator and add the expectations, or choose a tree that keeps each term together."
        )
