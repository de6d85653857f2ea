"""The folding pass: nodes of one shape share one array of weights and one kernel.

A *fold* is all the nodes of one shape. Its weights are usually one of the model's stacks as it is.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from squnitary._compiler.lower.layout import layout_of
from squnitary._compiler.lower.nodes import ONE, Node, Shape, Structure, fuse
from squnitary.bases.base import Array
from squnitary.circuit.ir import Circuit
from squnitary.regions.scopes import Scopes


class Source(NamedTuple):
    """Where some of a fold's weights come from: bands of rows of a stack, or the identity."""

    stack: int | None
    starts: tuple[int, ...]  # the first row of each band
    nodes: tuple[int, ...]


class Fold(NamedTuple):
    shape: Shape
    sources: tuple[Source, ...]

    @property
    def nodes(self) -> list[int]:
        return [node for source in self.sources for node in source.nodes]


@dataclass(frozen=True, eq=False)
class Folded:
    """A circuit after fusing and folding. All queries share it."""

    circuit: Circuit
    nodes: tuple[Node, ...]
    folds: tuple[Fold, ...]
    places: dict[int, tuple[int, int]]  # node -> its fold, and its weight's index in the fold

    @property
    def root(self) -> int:
        return len(self.nodes) - 1

    @property
    def computed(self) -> range:
        """Every node but the constant."""
        return range(ONE + 1, len(self.nodes))

    @cached_property
    def widths(self) -> tuple[int, ...]:
        return tuple(node.shape.width for node in self.nodes)

    @cached_property
    def positions(self) -> np.ndarray:
        """Each node's place among the nodes of its fold."""
        positions = np.zeros(len(self.nodes), np.int32)
        for fold in self.folds:
            positions[fold.nodes] = np.arange(len(fold.nodes))
        return positions

    @cached_property
    def inputs(self) -> list[list[int]]:
        """For each variable, its input nodes."""
        inputs: list[list[int]] = [[] for _ in self.circuit.bases]
        for index, node in enumerate(self.nodes):
            if node.variable is not None:
                inputs[node.variable].append(index)
        return inputs

    @cached_property
    def scopes(self) -> Scopes:
        variables = [() if node.variable is None else (node.variable,) for node in self.nodes]
        return Scopes([node.operands for node in self.nodes], variables)

    @cached_property
    def is_tree(self) -> bool:
        """Whether each node has one reader, and none reads the constant."""
        operands = sorted(operand for node in self.nodes for operand in node.operands)
        return operands == list(range(ONE + 1, self.root))

    @cached_property
    def is_binary_tree(self) -> bool:
        """Whether it is a tree whose sums each have one product."""
        return self.is_tree and all(len(node.terms) <= 1 for node in self.nodes)

    def weights(self, stacks: Sequence[Array]) -> list[Array]:
        """One (nodes, width, columns) array for each fold: usually a stack itself, uncopied.

        A fold with a kind has a tuple of (nodes, number, rows, columns) instead.
        """
        xp = stacks[0].__array_namespace__()
        arrays = []
        for shape, sources in self.folds:
            if shape.structure is not None:
                arrays.append(_read_factors(sources[0], shape.structure, stacks))
                continue
            pieces = [_read(source, shape.width, stacks) for source in sources]
            if len(pieces) > 1:  # drop the spare matrices that a sharded stack may end with
                pieces = [p[: len(s.nodes)] for p, s in zip(pieces, sources, strict=True)]
            arrays.append(xp.concatenate(pieces))
        return arrays


@lru_cache(maxsize=64)
def fold(circuit: Circuit) -> Folded:
    sources: dict[Shape, list[Source]] = defaultdict(list)
    for shape, source in _sources(circuit):
        sources[shape].append(source)
    folds = tuple(Fold(shape, tuple(found)) for shape, found in sources.items())
    places = {}
    for number, (_, found) in enumerate(folds):
        offset = 0
        for source in found:
            is_identity = source.stack is None  # one matrix then serves all the nodes
            for index, node in enumerate(source.nodes):
                places[node] = number, offset + (0 if is_identity else index)
            offset += 1 if is_identity else len(source.nodes)
    return Folded(circuit, fuse(circuit), folds, places)


def runs(nodes: Sequence[Node], keys: Mapping[int, Hashable]) -> list[list[int]]:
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
    ordered = []
    while ready:
        key = min(ready, key=last_level.__getitem__)  # the key likeliest to finish in one run
        for node in ready[key]:  # the list grows as its readers become ready, level by level
            for reader in readers[node]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    ready[keys[reader]].append(reader)
        ordered.append(ready.pop(key))
    return ordered


def _sources(circuit: Circuit) -> Iterator[tuple[Shape, Source]]:
    nodes = fuse(circuit)
    node_of_layer = {node.layer: index for index, node in enumerate(nodes)}
    for number, stack in enumerate(layout_of(circuit).stacks):
        for shape in dict.fromkeys(() if stack.factor else stack.shapes):
            bands = [band for band, other in enumerate(stack.shapes) if other == shape]
            starts = tuple(stack.bands[band].start for band in bands)
            held = tuple(node_of_layer[layers[band]] for layers in stack.members for band in bands)
            yield shape, Source(number, starts, held)
    identities: dict[Shape, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        if node.terms and node.layer is None:
            identities[node.shape].append(index)
    for shape, indices in identities.items():
        yield shape, Source(None, (0,), tuple(indices))


def _read_factors(
    source: Source, structure: Structure, stacks: Sequence[Array]
) -> tuple[Array, ...]:
    pairs = zip(stacks[source.stack :], structure.blocks, strict=False)
    return tuple(
        stack[: len(source.nodes) * blocks.number].reshape(-1, *blocks.shape)
        for stack, blocks in pairs
    )


def _read(source: Source, width: int, stacks: Sequence[Array]) -> Array:
    if source.stack is None:
        return stacks[0].__array_namespace__().eye(width, dtype=stacks[0].dtype)[None]
    stack = stacks[source.stack]
    if len(source.starts) * width < stack.shape[1]:
        stack = stack[:, np.add.outer(source.starts, np.arange(width)).ravel()]
    return stack.reshape(-1, width, stack.shape[2])
