"""The scopes of all nodes of a graph, without a set for each.

A chain's scopes hold n²/2 entries in all. Numbered in depth-first order, though, the variables
below any node of a tree are consecutive, so a scope is two integers. Only graphs that split a
region in several ways have scopes with holes, which cost a bit for each position they straddle.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from squnitary.regions.text import describe


class Span(NamedTuple):
    """A set of positions: those from `start` up to `stop`, less the set bits of `holes << start`.

    A span has no hole at either end, so equal sets are equal spans. The methods are those of a set.
    """

    start: int
    stop: int
    holes: int = 0

    @property
    def size(self) -> int:
        return self.stop - self.start - self.holes.bit_count()

    def has(self, position: int) -> bool:
        return (
            self.start <= position < self.stop and not (self.holes >> (position - self.start)) & 1
        )

    def union(self, other: "Span") -> "Span":
        if not (self.size and other.size):
            return self if self.size else other
        start = min(self.start, other.start)
        if self.holes or other.holes or self.stop < other.start or other.stop < self.start:
            return _from_bits(start, self._bits(start) | other._bits(start))
        return Span(start, max(self.stop, other.stop))

    def intersection(self, other: "Span") -> "Span":
        start = max(self.start, other.start)
        stop = min(self.stop, other.stop)
        if start >= stop:
            return EMPTY
        if self.holes or other.holes:
            return _from_bits(start, self._bits(start) & other._bits(start))
        return Span(start, stop)

    def difference(self, other: "Span") -> "Span":
        common = self.intersection(other)
        if not common.size:
            return self
        return _from_bits(self.start, self._bits(self.start) ^ common._bits(self.start))

    def positions(self) -> np.ndarray:
        """The positions in the span, increasing."""
        length = self.stop - self.start
        packed = np.frombuffer(self.holes.to_bytes((length + 7) // 8, "little"), np.uint8)
        return self.start + np.flatnonzero(np.unpackbits(packed, bitorder="little")[:length] == 0)

    def _bits(self, origin: int) -> int:
        """An integer whose bit i is set if the span has position `origin + i`."""
        bits = ((1 << (self.stop - self.start)) - 1) ^ self.holes
        shift = self.start - origin
        return bits << shift if shift >= 0 else bits >> -shift


EMPTY = Span(0, 0)


def _from_bits(origin: int, bits: int) -> Span:
    """The inverse of `Span._bits`. It trims both ends, so that equal sets give equal spans."""
    if not bits:
        return EMPTY
    skip = (bits & -bits).bit_length() - 1  # the lowest set bit
    length = bits.bit_length() - skip
    return Span(origin + skip, origin + skip + length, ((1 << length) - 1) ^ (bits >> skip))


class Scopes:
    """The items that each node reaches. Nodes come after those below them; the last reaches all.

    `spans[node]` holds positions, `items[position]` is the item there, and `position[item]` is the
    inverse.

    Args:
        below: For each node, its children.
        items: For each node without children, its items, such as variables.
    """

    def __init__(self, below: Sequence[Sequence[int]], items: Sequence[Sequence[int]]) -> None:
        self.below = below
        self.position: dict[int, int] = {}
        for node in depth_first(below):
            for item in items[node]:
                self.position.setdefault(item, len(self.position))
        self.items = np.array(list(self.position), dtype=np.int64)
        self.spans: list[Span] = []
        for children, listed in zip(below, items, strict=True):
            parts = [self.spans[child] for child in children]
            self.spans.append(union(parts) if parts else self.span(listed))

    def span(self, items: Iterable[int]) -> Span:
        """The span of some items."""
        positions = sorted({self.position[item] for item in items})
        return union(Span(position, position + 1) for position in positions)

    def members(self, span: Span) -> tuple[int, ...]:
        """The items of a span, sorted."""
        return tuple(np.sort(self.items[span.positions()]).tolist())

    def example(self, span: Span) -> int:
        """One item of a span that is not empty."""
        return int(self.items[span.start])

    def describe(self, span: Span) -> str:
        """A span of variables as text."""
        return describe(self.members(span))

    def clash(self, nodes: Sequence[int]) -> tuple[int, int, int] | None:
        """Two of the nodes, and an item that both reach. None if their scopes are disjoint."""
        common = overlap(self.spans[node] for node in nodes)
        if not common.size:
            return None
        first, second, *_ = (node for node in nodes if self.spans[node].has(common.start))
        return first, second, self.example(common)

    @cached_property
    def leaves(self) -> "Scopes":
        """The same graph's scopes, with the nodes that have no children in place of their items."""
        return Scopes(self.below, [() if below else (i,) for i, below in enumerate(self.below)])

    def witnesses(self, node: int) -> Span:
        """A node's items over which no two of its children reach the same leaf."""
        shared = overlap(self.leaves.spans[child] for child in self.below[node])
        if shared not in self._items_of_leaves:
            spans = sorted({self.spans[leaf] for leaf in self.leaves.members(shared)})
            self._items_of_leaves[shared] = union(spans)
        return self.spans[node].difference(self._items_of_leaves[shared])

    @cached_property
    def _items_of_leaves(self) -> dict[Span, Span]:
        # What children share is often all that one node reaches, whose items are known already.
        return dict(zip(self.leaves.spans, self.spans, strict=True))


def depth_first(below: Sequence[Sequence[int]]) -> Iterable[int]:
    """The nodes that the last one reaches, each once, parents first and from left to right."""
    seen = [False] * len(below)
    pending = [len(below) - 1]
    while pending:
        node = pending.pop()
        if not seen[node]:
            seen[node] = True
            yield node
            pending.extend(reversed(below[node]))


def node_heights(below: Iterable[Sequence[int]]) -> tuple[int, ...]:
    """For each node, the length of the longest path down to one without children."""
    heights: list[int] = []
    for children in below:
        heights.append(1 + max((heights[child] for child in children), default=-1))
    return tuple(heights)


def union(spans: Iterable[Span]) -> Span:
    """The positions that lie in any of the spans."""
    return reduce(Span.union, spans, EMPTY)


def overlap(spans: Iterable[Span]) -> Span:
    """The positions that lie in two or more of the spans."""
    seen = EMPTY
    seen_twice = EMPTY
    for span in spans:
        seen_twice = seen_twice.union(seen.intersection(span))
        seen = seen.union(span)
    return seen_twice
