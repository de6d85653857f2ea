"""An operator on a circuit: which matrices ∫ ℓ O ℓ† each node needs, and what each is made of.

A node has a channel for the identity, one for all the terms that lie wholly in its scope, and one
for each distinct part of the terms that reach beyond it. So the work is linear in the number of
variables if few terms cross any one edge of the tree.

The result is tables of indices. They are data, so that similar operators share a compilation.
"""

from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from squnitary._compiler.lower.folds import Folded
from squnitary._compiler.lower.nodes import ONE, InputShape

Factors = tuple[tuple[int, int], ...]  # of one term: each variable, with the number of its matrix

IDENTITY = 0
CLOSED = 1
# An index of a coefficient. The terms' own follow these.
_ZERO = 0
_ONE = 1
# Padding to these, every product of two matrices has tables of the same shapes.
_LEAST_CHANNELS = 3
_LEAST_PRODUCTS = 4
MAX_NUMBERS = 1 << 29  # in the slots and the tables


class InputTable(NamedTuple):
    """For one fold, (entries,): add coefficient · E Oᵀ E† to a channel of one of its nodes."""

    nodes: Any
    channels: Any
    matrices: Any
    coefficients: Any


class SumTable(NamedTuple):
    """For one term of one fold. A product is a left channel times a mix of the right ones."""

    left: Any  # (nodes, products, channels), one-hot
    coefficients: Any  # (nodes, products, channels), of the right channels
    result: Any  # (nodes, channels, products), one-hot


class _Open(NamedTuple):
    channel: int
    factors: int  # how many of the term's lie in the node's scope


# (result channel, left channel) -> right channel -> coefficient
_Products = dict[tuple[int, int], dict[int, int]]


@lru_cache(maxsize=64)
def channel_tables(folded: Folded, terms: tuple[Factors, ...]) -> tuple[int, list[Any]]:
    """The most channels of a node; and by fold an `InputTable`, or a `SumTable` for each term.

    Raises:
        ValueError: if so many terms cross the tree's edges that they would not fit in memory.
    """
    by_variable = defaultdict(list)
    for term, factors in enumerate(terms):
        for variable, matrix in factors:
            by_variable[variable].append((term, matrix))
    open_terms: dict[int, dict[int, _Open]] = {ONE: {}}
    recipes: dict[int, Any] = {}
    channels = _LEAST_CHANNELS
    slot_size = sum(width**2 for width in folded.widths)
    for index in folded.computed:
        node = folded.nodes[index]
        if node.variable is not None:
            open_terms[index], recipes[index] = _at_input(terms, by_variable[node.variable])
        else:
            pairs = [(open_terms[term.left], open_terms[term.right]) for term in node.terms]
            open_terms[index], recipes[index] = _at_sum(terms, pairs)
        channels = max([channels, *(each.channel + 1 for each in open_terms[index].values())])
        _require_room(channels, channels * (slot_size + 3 * channels * len(folded.nodes)))
    tables = []
    for fold in folded.folds:
        own = [recipes[node] for node in fold.nodes]
        if isinstance(fold.shape, InputShape):
            tables.append(_input_table(own))
        else:
            tables.append([_sum_table(each, channels) for each in zip(*own, strict=True)])
    return channels, tables


def with_coefficients(tables: list[Any], coefficients: Any) -> list[Any]:
    """The tables, with the coefficients themselves in place of their indices. NumPy or JAX."""
    xp = coefficients.__array_namespace__()
    values = xp.concatenate([xp.asarray([0, 1], coefficients.dtype), coefficients])

    def looked_up(table: Any) -> Any:
        if isinstance(table, list):
            return list(map(looked_up, table))
        return table._replace(coefficients=values[table.coefficients])

    return looked_up(tables)


def _at_input(
    terms: tuple[Factors, ...], touching: list[tuple[int, int]]
) -> tuple[dict[int, _Open], list[tuple[int, int, int]]]:
    """The open terms; and the channel, matrix and coefficient of each entry."""
    entries = []
    channel_of: dict[int, int] = {}
    open_terms = {}
    for term, matrix in touching:
        if len(terms[term]) == 1:
            entries.append((CLOSED, matrix, _ONE + 1 + term))
        else:
            open_terms[term] = _Open(channel_of.setdefault(matrix, 2 + len(channel_of)), 1)
    return open_terms, entries + [(channel, matrix, _ONE) for matrix, channel in channel_of.items()]


def _at_sum(
    terms: tuple[Factors, ...], pairs: list[tuple[dict[int, _Open], dict[int, _Open]]]
) -> tuple[dict[int, _Open], list[_Products]]:
    """`pairs` has the open terms of the two operands of each of the sum's products."""
    absent = _Open(IDENTITY, 0)
    channel_of: dict[tuple[int, int], int] = {}
    open_terms: dict[int, _Open] = {}
    recipes = []
    for on_left, on_right in pairs:
        products: _Products = defaultdict(dict)
        products[IDENTITY, IDENTITY][IDENTITY] = _ONE
        products[CLOSED, CLOSED][IDENTITY] = _ONE
        products[CLOSED, IDENTITY][CLOSED] = _ONE
        for term in on_left | on_right:
            left = on_left.get(term, absent)
            right = on_right.get(term, absent)
            factors = left.factors + right.factors
            if factors == len(terms[term]):
                products[CLOSED, left.channel][right.channel] = _ONE + 1 + term
                continue
            if term not in open_terms:  # the first product names the channels for all
                key = left.channel, right.channel
                open_terms[term] = _Open(channel_of.setdefault(key, 2 + len(channel_of)), factors)
            products[open_terms[term].channel, left.channel][right.channel] = _ONE
        recipes.append(products)
    return open_terms, recipes


def _input_table(by_node: list[list[tuple[int, int, int]]]) -> InputTable:
    entries = [(node, *entry) for node, own in enumerate(by_node) for entry in own]
    length = max(1 << (len(entries) - 1).bit_length(), _LEAST_PRODUCTS)
    entries += [(0, CLOSED, 0, _ZERO)] * (length - len(entries))
    return InputTable(*np.array(entries, np.int32).T)


def _sum_table(by_node: tuple[_Products, ...], channels: int) -> SumTable:
    count = max(_LEAST_PRODUCTS, *map(len, by_node))
    left = np.zeros((len(by_node), count, channels), np.float32)
    coefficients = np.full(left.shape, _ZERO, np.int32)
    result = np.zeros_like(left)
    for node, products in enumerate(by_node):
        for product, ((channel, left_channel), mix) in enumerate(products.items()):
            result[node, product, channel] = 1
            left[node, product, left_channel] = 1
            coefficients[node, product, list(mix)] = list(mix.values())
    return SumTable(left, coefficients, result.swapaxes(1, 2))


def _require_room(channels: int, numbers: int) -> None:
    if numbers > MAX_NUMBERS:
        raise ValueError(
            f"At least {channels - 2:,} distinct parts of the operator's terms cross one edge of "
            f"the circuit. That needs over {MAX_NUMBERS:,} numbers, which is the limit. Split the "
            "operator and add the expectations, or choose a tree that keeps each term together."
        )
