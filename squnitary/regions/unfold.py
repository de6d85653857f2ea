"""Region graphs from a rule, from nested tuples, or from a table of named regions."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from typing import TypeVar

import numpy as np

from squnitary._checks import is_integer
from squnitary.regions.graph import Leaf, Region, RegionGraph, Split
from squnitary.regions.text import joined

Key = TypeVar("Key", bound=Hashable)
Rule = Callable[[Key], Leaf | Iterable[Iterable[Key]]]


def unfold(root: Key, rule: Rule[Key], name: Callable[[Key], str] | None = None) -> RegionGraph:
    """The graph that a rule generates from its root. It may have any depth: nothing recurses.

    Args:
        root: The root's key. Keys are hashable values of your choice, and equal keys are one
            shared region.
        rule: Gives a key's `Leaf`, or its partitions as lists of keys.
        name: Gives what messages call a key's region. By default they use its position.

    Raises:
        ValueError: The regions form a cycle, or are no valid `RegionGraph`.

    Example:
        >>> def even_and_odd(run):
        ...     return sq.regions.Leaf(run[0]) if len(run) == 1 else [[run[::2], run[1::2]]]
        >>> graph = sq.regions.unfold(range(4), even_and_odd)
        >>> [graph.scope(part) for part in graph.parts[graph.root]]
        [(0, 2), (1, 3)]
    """
    regions, keys = traverse(root, rule, name or repr)
    return RegionGraph(regions, None if name is None else map(name, keys))


def traverse(
    root: Key, rule: Rule[Key], name: Callable[[Key], str]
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
            route = joined(" → ", map(name, [*path[path.index(key) :], key]))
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


def from_nested(tree: object) -> RegionGraph:
    """A tree from nested tuples or lists of variables, such as `((0, 1), (2, (3, 4)))`.

    Args:
        tree: Each group is a partition. A set of variables is a leaf that holds them all. A part
            may be a `RegionGraph`, as in `(quad_tree(8, 8), 64)`. Its variables keep their order,
            and take the lowest numbers that no integer and no earlier graph has.

    Raises:
        ValueError: The variables are not the integers 0 to n − 1, once each.

    Example:
        >>> sq.regions.from_nested(((0, 1), 2)) == sq.regions.chain(3)
        True
    """
    nodes = _flatten(tree)
    named = {variable for node in nodes if isinstance(node, Leaf) for variable in node.variables}
    unused = (number for number in itertools.count() if number not in named)
    numbers = {}  # of each graph's variables, by the graph's position
    for position, node in enumerate(nodes):
        if isinstance(node, RegionGraph):
            numbers[position] = list(itertools.islice(unused, node.num_variables))

    def rule(key: tuple[int, int]) -> Leaf | list[list[tuple[int, int]]]:
        """A key is a node's position and, if that is a graph, a region of it (−1 is the root)."""
        position, index = key
        node = nodes[position]
        if not isinstance(node, RegionGraph):
            return node if isinstance(node, Leaf) else [[(part, -1) for part in node]]
        region = node.regions[index]
        partitions = [[(position, part) for part in parts] for parts in region.partitions]
        return partitions or Leaf(*(numbers[position][v] for v in region.variables))

    return unfold((0, -1), rule)


def _flatten(tree: object) -> list[Leaf | RegionGraph | list[int]]:
    """The nodes of a nested tree from left to right, with each group as its parts' positions.

    The groups themselves cannot be keys, since hashing a deep tuple recurses.
    """
    nodes: list[Leaf | RegionGraph | list[int]] = []
    seen: dict[int, object] = {}  # the groups by `id`, kept alive so that no id is used again
    pending: list[tuple[object, list[int]]] = [(tree, [])]
    while pending:
        node, group = pending.pop()
        node = node.tolist() if isinstance(node, np.ndarray) else node
        if not isinstance(node, tuple | list | range):
            group.append(len(nodes))
            nodes.append(node if isinstance(node, RegionGraph) else _leaf(node))
            continue
        if node and id(node) in seen:  # a list that holds itself would never end
            raise ValueError("The same group of variables appears twice in the nested tree.")
        seen[id(node)] = node
        if len(node) != 1:  # a group of one is its member
            group.append(len(nodes))
            group = []
            nodes.append(group)
        pending += [(part, group) for part in reversed(node)]
    return nodes


def from_partitions(
    partitions: Mapping[str, Sequence[Sequence[str | int | Set[int]]]],
) -> RegionGraph:
    """A graph from each named region's list of partitions.

    Args:
        partitions: The first region is the root. A part is a region's name, a variable, or a set
            of variables for a leaf that holds them all.

    Raises:
        ValueError: A name is unknown or not below the root, or the regions are no valid
            `RegionGraph`. The message uses your names.

    Example:
        >>> sq.regions.from_partitions(
        ...     {"root": [["left", 2], [0, "right"]], "left": [[0, 1]], "right": [[1, 2]]}
        ... )
        RegionGraph(3 variables, 6 regions, 4 partitions)
    """
    if not (isinstance(partitions, Mapping) and partitions):
        raise ValueError("from_partitions needs a dictionary with at least one region.")

    def key(part: object, parent: str) -> str | Leaf:
        if isinstance(part, str) and part not in partitions:
            raise ValueError(f"Region {parent} has the unknown region {part!r} as a part.")
        return part if isinstance(part, str) else _leaf(part)

    def rule(region: str | Leaf) -> Leaf | list[list[str | Leaf]]:
        if isinstance(region, Leaf):
            return region
        listed = partitions[region]
        if not (
            isinstance(listed, tuple | list) and all(isinstance(p, tuple | list) for p in listed)
        ):
            raise ValueError(
                f"Region {region} needs a list of partitions, each a list of parts, "
                f"such as [[0, 1]]; it has {listed!r}."
            )
        return [[key(part, region) for part in parts] for parts in listed]

    graph = unfold(next(iter(partitions)), rule, _name)
    unused = set(map(str, partitions)).difference(graph.names or ())
    if unused:
        raise ValueError(
            f"Region {min(unused)} is not below {graph.name(graph.root)}. List the root first."
        )
    return graph


def _leaf(part: object) -> Leaf:
    if not (isinstance(part, Set) or is_integer(part)):
        raise ValueError(f"Expected a variable's number or a set of them, not {part!r}.")
    return Leaf(*part) if isinstance(part, Set) else Leaf(part)  # pyright: ignore[reportArgumentType]


def _name(region: str | Leaf) -> str:
    return "{" + joined(", ", region.variables) + "}" if isinstance(region, Leaf) else str(region)
