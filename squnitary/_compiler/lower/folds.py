"""The folding pass: nodes of one shape share one array of weights and one kernel."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from squnitary._compiler.lower.nodes import InputShape, Node, Shape, fuse
from squnitary.circuit.ir import Circuit

STAGE_FLOPS = 20_000  # arithmetic per row that is worth spending on padding to save one loop
FEW_STAGES = 8
MAX_STAGES = 512


class Stack(NamedTuple):
    """One array of a model's weights, shaped (len(members), rows, columns).

    A member is one semi-unitary matrix: a sum node, or all input nodes of a variable one above the
    other, since U1 ties those together.
    """

    members: tuple[tuple[int, ...], ...]
    shapes: tuple[Shape, ...]  # of the nodes in each member

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.members), sum(s.width for s in self.shapes), self.shapes[0].columns


class Source(NamedTuple):
    """Where some of a fold's weights come from: bands of rows of a stack, or the identity."""

    shape: Shape
    stack: int | None
    starts: tuple[int, ...]  # the first row of each band
    nodes: tuple[int, ...]


class Fold(NamedTuple):
    shape: Shape  # at least as wide as its sources, which are padded with zeros
    sources: tuple[Source, ...]


@dataclass(frozen=True, eq=False)
class Folded:
    """A circuit after fusing and folding. All queries share it."""

    circuit: Circuit
    nodes: tuple[Node, ...]
    stacks: tuple[Stack, ...]
    folds: tuple[Fold, ...]
    places: dict[int, tuple[int, int]]  # node -> its fold, and its weight's index in the fold
    widths: tuple[int, ...]  # of each node, after padding

    @property
    def root(self) -> int:
        return len(self.nodes) - 1

    @cached_property
    def inputs(self) -> list[list[int]]:
        """For each variable, its input nodes."""
        found: list[list[int]] = [[] for _ in self.circuit.bases]
        for index, node in enumerate(self.nodes):
            if node.variable is not None:
                found[node.variable].append(index)
        return found


@lru_cache(maxsize=64)
def fold(circuit: Circuit) -> Folded:
    nodes = fuse(circuit)
    stacks = _stack(nodes)
    pad = _choose_padding(nodes)
    sources: dict[Shape, list[Source]] = defaultdict(list)
    for source in _sources(nodes, stacks):
        sources[source.shape.padded(pad)].append(source)
    folds = tuple(Fold(shape, tuple(found)) for shape, found in sources.items())
    places = {}
    for number, (_, found) in enumerate(folds):
        offset = 0
        for source in found:
            shared = source.stack is None  # one identity matrix serves them all
            places |= {n: (number, offset + i * (not shared)) for i, n in enumerate(source.nodes)}
            offset += 1 if shared else len(source.nodes)
    return Folded(circuit, nodes, stacks, folds, places, tuple(pad(n.shape.width) for n in nodes))


def runs(nodes: Sequence[Node], keys: dict[int, Hashable]) -> list[list[int]]:
    """Order the nodes in `keys` into few runs of one key each, operands before their readers."""
    levels: dict[int, int] = {}
    waiting: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    last_level: dict[Hashable, int] = defaultdict(int)
    ready: dict[Hashable, list[int]] = defaultdict(list)
    for node in sorted(keys):
        operands = [operand for operand in nodes[node].operands if operand in keys]
        levels[node] = 1 + max((levels[operand] for operand in operands), default=0)
        last_level[keys[node]] = max(last_level[keys[node]], levels[node])
        waiting[node] = len(operands)
        for operand in operands:
            readers[operand].append(node)
        if not operands:
            ready[keys[node]].append(node)
    found = []
    while ready:
        key = min(ready, key=last_level.__getitem__)  # the key likeliest to finish in one run
        run = ready[key]
        for node in run:  # grows as its readers become ready, level by level
            for reader in readers[node]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    ready[keys[reader]].append(reader)
        found.append(ready.pop(key))
    return found


def _stack(nodes: Sequence[Node]) -> tuple[Stack, ...]:
    members: dict[Hashable, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        if node.layer is not None:
            members[(node.variable,) if node.variable is not None else index].append(index)
    stacks: dict[tuple[Shape, ...], list[tuple[int, ...]]] = defaultdict(list)
    for member in members.values():
        stacks[tuple(nodes[index].shape for index in member)].append(tuple(member))
    return tuple(Stack(tuple(found), shapes) for shapes, found in stacks.items())


def _sources(nodes: Sequence[Node], stacks: Sequence[Stack]) -> Iterable[Source]:
    for number, (members, shapes) in enumerate(stacks):
        starts = [0, *itertools.accumulate(shape.width for shape in shapes)]
        for shape in dict.fromkeys(shapes):
            bands = [band for band, other in enumerate(shapes) if other == shape]
            found = tuple(member[band] for member in members for band in bands)
            yield Source(shape, number, tuple(starts[band] for band in bands), found)
    identities: dict[Shape, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        if node.terms and node.layer is None:
            identities[node.shape].append(index)
    for shape, found in identities.items():
        yield Source(shape, None, (0,), tuple(found))


def _choose_padding(nodes: Sequence[Node]) -> Callable[[int], int]:
    """Trade arithmetic for loops, where many shapes would make a long program.

    An MPS whose bonds all differ has a shape per site. Rounded up to one width, it is one loop.
    """
    widest = max(node.shape.width for node in nodes)
    inputs = max(node.shape.width for node in nodes if isinstance(node.shape, InputShape))
    ladder: list[Callable[[int], int]] = [
        lambda width: width,
        lambda width: min(1 << (width - 1).bit_length(), widest),
        lambda width: inputs if width <= inputs else widest,
        lambda width: widest,
    ]
    numbers: dict[Shape, int] = {}
    exact = {i: numbers.setdefault(node.shape, len(numbers)) for i, node in enumerate(nodes) if i}
    choices = []
    for pad in ladder:
        shapes = [shape.padded(pad) for shape in numbers]
        first = {shape: number for number, shape in enumerate(shapes)}
        keys = [first[shape] for shape in shapes]
        stages = len(runs(nodes, {node: keys[number] for node, number in exact.items()}))
        if stages <= FEW_STAGES and not choices:
            return pad
        sizes = [8 * shape.width * shape.columns for shape in shapes]
        flops = sum(sizes[number] for number in exact.values())
        choices.append((stages > MAX_STAGES, flops + STAGE_FLOPS * stages**1.5, stages, pad))
    too_long, _, stages, pad = min(choices, key=lambda choice: choice[:2])
    if too_long:
        raise ValueError(
            f"This circuit would compile to {stages:,} loops, and the limit is {MAX_STAGES}. "
            "Use fewer distinct bases, or alternate less between kinds of product and sum."
        )
    return pad
