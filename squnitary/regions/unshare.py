"""The pass that copies shared regions, so that the branches of a sum have witnesses."""

from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from squnitary.regions.graph import Leaf, RegionGraph
from squnitary.regions.unfold import unfold

# Partitions that a pass may add. Those for U2 are counted by listing them, so their limit is lower.
MAX_ADDED = {"U4": 500_000, "U2": 100_000}

# A region with the branches taken above it that set this copy apart, as (region, partition).
_Copy = tuple[int, tuple[tuple[int, int], ...]]


def count_paths(graph: RegionGraph) -> list[int]:
    """For each region, the paths to it from the root: its copies once nothing is shared."""
    paths = [0] * graph.root + [1]
    for index in reversed(range(len(paths))):
        for part in graph.parts[index]:
            paths[part] += paths[index]
    return paths


def unshare_all(graph: RegionGraph, room: Sequence[int]) -> RegionGraph:
    """Give each path its own regions (U4). `room` is the most leaves each variable may have."""
    paths, leaves, added = count_paths(graph), Counter[int](), 0
    for region, count in zip(graph.regions, paths, strict=True):
        leaves.update(dict.fromkeys(region.variables, count))
        added += (count - 1) * len(region.partitions)
    _require_room(leaves, room, "U4", 'Use witnesses="one", fewer partitions or a larger basis.')
    if added > (limit := MAX_ADDED["U4"]):
        raise ValueError(
            f"Unsharing for U4 would add {_figure(added)} partitions; the limit is "
            f'{limit:,}. Use witnesses="one" or fewer partitions.'
        )
    origins = [graph.root]

    def copy(part: int) -> int:
        origins.append(part)
        return len(origins) - 1

    def rule(key: int) -> Leaf | list[list[int]]:
        region = graph.regions[origins[key]]
        if isinstance(region, Leaf):
            return region
        return [[copy(part) for part in parts] for parts in region.partitions]

    return unfold(0, rule)


def unshare_witnesses(graph: RegionGraph, room: Sequence[int]) -> RegionGraph:
    """Copy only the regions that hold the witness of a region above them (U2).

    The first partition of a region uses the same copies as the rest of the graph. Each other
    partition gets its own, down the paths to the witness.
    """
    witness, spans = _choose_witnesses(graph, room), graph.scopes.spans
    budget = MAX_ADDED["U2"] + sum(len(region.partitions) for region in graph.regions)

    def rule(key: _Copy) -> Leaf | list[list[_Copy]]:
        nonlocal budget
        index, above = key
        if isinstance(region := graph.regions[index], Leaf):
            return region
        if (budget := budget - len(region.partitions)) < 0:
            raise ValueError(
                f"Unsharing for U2 would add more than {MAX_ADDED['U2']:,} partitions, which "
                "is the limit. Use a region graph with fewer partitions."
            )
        copies = []
        for number, parts in enumerate(region.partitions):
            taken = (*above, (index, number)) if number else above
            copies.append(
                [
                    (i, tuple(step for step in taken if spans[i].has(witness[step[0]])))
                    for i in parts
                ]
            )
        return copies

    unshared = unfold((graph.root, ()), rule)
    leaves = Counter(variable for region in unshared.regions for variable in region.variables)
    _require_room(leaves, room, "U2", "Use fewer partitions or a larger basis.")
    return unshared


def _choose_witnesses(graph: RegionGraph, room: Sequence[int]) -> dict[int, int]:
    """For each region with several partitions, the position of its variable with most room left."""
    scopes, witness = graph.scopes, {}
    left = np.asarray(room, dtype=float)[scopes.items]
    for index in reversed(range(len(graph.regions))):
        if (branches := len(graph.regions[index].partitions)) < 2:
            continue
        # A variable that is itself a part has the shortest path to copy.
        near = [scopes.spans[i].start for i in graph.parts[index] if scopes.spans[i].size == 1]
        positions = np.array([p for p in near if left[p] >= branches], dtype=int)
        if not len(positions):
            positions = scopes.spans[index].positions()
        # Branches share out a witness's probability, so it should vary. The first quarter of an
        # image patch ends at its centre, which varies more than its corners: start looking there.
        positions = np.roll(positions, -((len(positions) - 1) // 4))
        witness[index] = chosen = int(positions[np.argmax(left[positions])])
        left[chosen] /= branches
    return witness


def _require_room(leaves: Counter[int], room: Sequence[int], goal: str, remedy: str) -> None:
    if crowded := [variable for variable, count in leaves.items() if count > room[variable]]:
        worst = max(crowded, key=leaves.__getitem__)
        raise ValueError(
            f"{goal} needs {_figure(leaves[worst])} input layers over variable {worst}, "
            f"but U1 allows {room[worst]}, the size of its basis. {remedy}"
        )


def _figure(count: int) -> str:
    return f"{count:,}" if count < 10**15 else f"about {Decimal(count):.1e}"
