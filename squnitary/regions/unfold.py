"""Region graphs from a rule, from nested tuples, or from a table of named regions."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, TypeVar

import numpy as np

from squnitary.regions.graph import Leaf, Region, RegionGraph, Split, is_integer
from squnitary.regions.text import joined

Key = TypeVar("Key", bound=Hashable)


def unfold(
    root: Key,
    rule: Callable[[Key], Leaf | Iterable[Iterable[Key]]],
    name: Callable[[Key], str] | None = None,
) -> RegionGraph:
    """The graph in which `rule(key)` is a region's `Leaf`, or its partitions as lists of keys.

    Equal keys are one shared region. `name(key)` is what messages call it. There is no recursion.
    """
    regions, keys = traverse(root, rule, name or repr)
    return RegionGraph(regions, None if name is None else map(name, keys))


def traverse(
    root: Key, rule: Callable[[Key], Leaf | Iterable[Iterable[Key]]], name: Callable[[Key], str]
) -> tuple[list[Region], list[Key]]:
    """The regions of `unfold`, parts first, and their keys. Only cycles are refused here."""
    regions: list[Region] = []
    index: dict[Key, int] = {}
    path: dict[Key, list[list[Key]]] = {}  # the regions that wait for their parts, from the root
    pending = [(root, False)]
    while pending:
        key, ready = pending.pop()
        if ready:
            index[key] = len(regions)
            regions.append(Split(*([index[part] for part in parts] for parts in path.pop(key))))
        elif key in path:
            cycle = [*path][[*path].index(key) :] + [key]
            route = joined(" → ", [name(step) for step in cycle])
            raise ValueError(f"The regions form a cycle: {route}. No region can be its own part.")
        elif key not in index:
            if isinstance(found := rule(key), Leaf):
                index[key] = len(regions)
                regions.append(found)
            else:
                path[key] = [list(parts) for parts in found]
                pending.append((key, True))
                pending += [(part, False) for parts in path[key][::-1] for part in parts[::-1]]
    return regions, list(index)


def from_nested(tree: Any) -> RegionGraph:
    """A tree from nested tuples or lists of variables, such as `((0, 1), (2, (3, 4)))`.

    A set of variables is a leaf that holds them all.
    """
    nodes: list[Any] = []  # keys are positions here: hashing deep tuples would recurse
    seen: set[int] = set()

    def add(node: Any) -> int:
        nodes.append(node.tolist() if isinstance(node, np.ndarray) else node)
        return len(nodes) - 1

    def rule(key: int) -> Leaf | list[list[int]]:
        while isinstance(node := nodes[key], tuple | list | range):
            if node and id(node) in seen:
                raise ValueError("The same group of variables appears twice in the nested tree.")
            seen.add(id(node))
            if len(node) != 1:
                return [[add(part) for part in node]]
            key = add(node[0])
        return _leaf(node)

    return unfold(add(tree), rule)


def from_partitions(partitions: Mapping[str, Sequence[Sequence[Any]]]) -> RegionGraph:
    """A graph from each named region's list of partitions. The first region is the root.

    A part is a region's name, a variable, or a set of variables for a leaf that holds them all:

        from_partitions({"root": [["left", 2], [0, "right"]], "left": [[0, 1]], "right": [[1, 2]]})
    """
    if not (isinstance(partitions, Mapping) and partitions):
        raise ValueError("from_partitions needs a dictionary with at least one region.")

    def key(part: Any, parent: str) -> str | Leaf:
        if isinstance(part, str) and part not in partitions:
            raise ValueError(f"Region {parent} has the unknown region {part!r} as a part.")
        return part if isinstance(part, str) else _leaf(part)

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
        return [[key(part, region) for part in parts] for parts in listed]

    graph = unfold(next(iter(partitions)), rule, _name)
    if unused := set(map(str, partitions)).difference(graph.names or ()):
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
