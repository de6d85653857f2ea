"""Region graphs from a rule, from nested tuples, or from a table of named regions."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, TypeVar

import numpy as np

from squnitary._checks import is_integer
from squnitary.regions.graph import Leaf, Region, RegionGraph, Split
from squnitary.regions.text import joined

Key = TypeVar("Key", bound=Hashable)


def unfold(
    root: Key,
    rule: Callable[[Key], Leaf | Iterable[Iterable[Key]]],
    name: Callable[[Key], str] | None = None,
) -> RegionGraph:
    """The graph that a rule generates from its root. It may have any depth: nothing recurses.

    Args:
        root: The root's key. Keys are hashable values of your choice, and equal keys are one
            shared region.
        rule: Gives a key's `Leaf`, or its partitions as lists of keys.
        name: Gives what messages call a key's region. By default they use its position.

    Raises:
        ValueError: The regions form a cycle, or are no valid `RegionGraph`.
    """
    regions, keys = traverse(root, rule, name or repr)
    return RegionGraph(regions, None if name is None else map(name, keys))


def traverse(
    root: Key, rule: Callable[[Key], Leaf | Iterable[Iterable[Key]]], name: Callable[[Key], str]
) -> tuple[list[Region], list[Key]]:
    """The regions of `unfold`, parts first, and their keys. Only cycles are refused here."""
    regions: list[Region] = []
    position: dict[Key, int] = {}
    ancestors: dict[Key, list[list[Key]]] = {}  # the regions that wait for their parts, root first
    pending = [(root, False)]
    while pending:
        key, parts_are_done = pending.pop()
        if parts_are_done:
            partitions = [map(position.__getitem__, parts) for parts in ancestors.pop(key)]
            position[key] = len(regions)
            regions.append(Split(*partitions))
        elif key in ancestors:
            path = list(ancestors)
            cycle = [*path[path.index(key) :], key]
            route = joined(" → ", [name(step) for step in cycle])
            raise ValueError(f"The regions form a cycle: {route}. No region can be its own part.")
        elif key not in position:
            expansion = rule(key)
            if isinstance(expansion, Leaf):
                position[key] = len(regions)
                regions.append(expansion)
                continue
            ancestors[key] = [list(parts) for parts in expansion]
            pending.append((key, True))
            for parts in reversed(ancestors[key]):  # so that the first part comes off first
                pending += [(part, False) for part in reversed(parts)]
    return regions, list(position)


def from_nested(tree: Any) -> RegionGraph:
    """A tree from nested tuples or lists of variables, such as `((0, 1), (2, (3, 4)))`.

    Args:
        tree: Each group is a partition. A set of variables is a leaf that holds them all. A part
            may be a `RegionGraph`, as in `(quad_tree(8, 8), 64)`. Its variables keep their order,
            and take the lowest numbers that no integer and no earlier graph has.

    Raises:
        ValueError: The variables are not the integers 0 to n − 1, once each.
    """
    nodes: list[Any] = []  # keys are positions here: hashing deep tuples would recurse
    seen: set[int] = set()
    graphs: list[RegionGraph] = []
    graph_of: dict[Any, int] = {}  # by the key of its root

    def add(node: Any) -> int:
        nodes.append(node.tolist() if isinstance(node, np.ndarray) else node)
        return len(nodes) - 1

    def rule(key: int | tuple[int, int]) -> Leaf | list[list[Any]]:
        if isinstance(key, tuple):  # a graph's number, and one of its regions
            region = graphs[key[0]].regions[key[1]]
            if isinstance(region, Leaf):
                return region
            return [[(key[0], part) for part in parts] for parts in region.partitions]
        node = nodes[key]
        while isinstance(node, tuple | list | range):
            if node and id(node) in seen:  # a list that holds itself would never end
                raise ValueError("The same group of variables appears twice in the nested tree.")
            seen.add(id(node))
            if len(node) != 1:
                return [[add(part) for part in node]]
            node = nodes[add(node[0])]  # a group of one is its member
        if not isinstance(node, RegionGraph):
            return _leaf(node)
        graphs.append(node)
        graph_of[key] = len(graphs) - 1
        return rule((len(graphs) - 1, node.root))

    regions, keys = traverse(add(tree), rule, repr)
    owners = [key[0] if isinstance(key, tuple) else graph_of.get(key) for key in keys]
    return RegionGraph(_renumbered(regions, owners, graphs))


def _renumbered(
    regions: list[Region], owners: list[int | None], graphs: list[RegionGraph]
) -> list[Region]:
    """Give each graph's variables numbers of their own. `owners` has each region's graph."""
    pairs = list(zip(regions, owners, strict=True))
    named = {variable for region, owner in pairs if owner is None for variable in region.variables}
    unused = (number for number in itertools.count() if number not in named)
    numbers = [list(itertools.islice(unused, graph.num_variables)) for graph in graphs]
    return [
        Leaf(*(numbers[owner][variable] for variable in region.variables))
        if owner is not None and isinstance(region, Leaf)
        else region
        for region, owner in pairs
    ]


def from_partitions(partitions: Mapping[str, Sequence[Sequence[Any]]]) -> RegionGraph:
    """A graph from each named region's list of partitions.

        from_partitions({"root": [["left", 2], [0, "right"]], "left": [[0, 1]], "right": [[1, 2]]})

    Args:
        partitions: The first region is the root. A part is a region's name, a variable, or a set
            of variables for a leaf that holds them all.

    Raises:
        ValueError: A name is unknown or not below the root, or the regions are no valid
            `RegionGraph`. The message uses your names.
    """
    if not (isinstance(partitions, Mapping) and partitions):
        raise ValueError("from_partitions needs a dictionary with at least one region.")

    def keys(parts: Sequence[Any], parent: str) -> list[str | Leaf]:
        for part in parts:
            if isinstance(part, str) and part not in partitions:
                raise ValueError(f"Region {parent} has the unknown region {part!r} as a part.")
        return [part if isinstance(part, str) else _leaf(part) for part in parts]

    def rule(region: str | Leaf) -> Leaf | list[list[str | Leaf]]:
        if isinstance(region, Leaf):
            return region
        listed = partitions[region]
        if not isinstance(listed, tuple | list) or not all(
            isinstance(parts, tuple | list) for parts in listed
        ):
            raise ValueError(
                f"Region {region} needs a list of partitions, each a list of parts, "
                f"such as [[0, 1]]; it has {listed!r}."
            )
        return [keys(parts, region) for parts in listed]

    graph = unfold(next(iter(partitions)), rule, _name)
    unused = set(map(str, partitions)).difference(graph.names or ())
    if unused:
        raise ValueError(
            f"Region {min(unused)} is not below {graph.name(graph.root)}. List the root first."
        )
    return graph


def _leaf(part: Any) -> Leaf:
    if isinstance(part, Set):
        return Leaf(*part)
    if not is_integer(part):
        raise ValueError(f"Expected a variable's number or a set of them, not {part!r}.")
    return Leaf(part)


def _name(region: str | Leaf) -> str:
    if isinstance(region, Leaf):
        return "{" + joined(", ", [str(v) for v in region.variables]) + "}"
    return str(region)
