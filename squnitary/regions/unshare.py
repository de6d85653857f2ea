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


def unshare_all(graph: RegionGraph, basis_sizes: Sequence[int]) -> RegionGraph:
    """Give each path from the root its own regions, which makes every variable a witness (U4).

    Raises:
        ValueError: A variable would have more leaves than its entry of `basis_sizes`, or the graph
            would grow past the limit.
    """
    leaves = Counter[int]()
    added = 0
    for region, count in zip(graph.regions, count_paths(graph), strict=True):
        leaves.update(dict.fromkeys(region.variables, count))
        added += (count - 1) * len(region.partitions)
    _require_basis_functions(
        leaves, basis_sizes, "U4", 'Use witnesses="one", fewer partitions or a larger basis.'
    )
    limit = MAX_ADDED["U4"]
    if added > limit:
        raise ValueError(
            f"Unsharing for U4 would add {_format_count(added)} partitions; the limit is "
            f'{limit:,}. Use witnesses="one" or fewer partitions.'
        )
    originals = [graph.root]  # a copy's key is its position here

    def copy(parts: Sequence[int]) -> range:
        originals.extend(parts)
        return range(len(originals) - len(parts), len(originals))

    def rule(key: int) -> Leaf | list[range]:
        region = graph.regions[originals[key]]
        if isinstance(region, Leaf):
            return region
        return [copy(parts) for parts in region.partitions]

    return unfold(0, rule)


def unshare_witnesses(graph: RegionGraph, basis_sizes: Sequence[int]) -> RegionGraph:
    """Copy only the regions that hold the witness of a region above them (U2).

    The first partition of a region uses the same copies as the rest of the graph. Each other
    partition gets its own, down the paths to the witness. The errors are those of `unshare_all`.
    """
    witness = _choose_witnesses(graph, basis_sizes)
    spans = graph.scopes.spans
    budget = MAX_ADDED["U2"] + sum(len(region.partitions) for region in graph.regions)

    def copy(part: int, branches: tuple[tuple[int, int], ...]) -> _Copy:
        """A branch above sets a part apart only if the part holds that branch's witness."""
        return part, tuple(branch for branch in branches if spans[part].has(witness[branch[0]]))

    def rule(key: _Copy) -> Leaf | list[list[_Copy]]:
        nonlocal budget
        index, above = key
        region = graph.regions[index]
        if isinstance(region, Leaf):
            return region
        budget -= len(region.partitions)
        if budget < 0:
            raise ValueError(
                f"Unsharing for U2 would add more than {MAX_ADDED['U2']:,} partitions, which "
                "is the limit. Use a region graph with fewer partitions."
            )
        copies = []
        for number, parts in enumerate(region.partitions):
            branches = (*above, (index, number)) if number else above
            copies.append([copy(part, branches) for part in parts])
        return copies

    unshared = unfold((graph.root, ()), rule)
    leaves = Counter(variable for region in unshared.regions for variable in region.variables)
    _require_basis_functions(leaves, basis_sizes, "U2", "Use fewer partitions or a larger basis.")
    return unshared


def _choose_witnesses(graph: RegionGraph, basis_sizes: Sequence[int]) -> dict[int, int]:
    """For each region with several partitions, the position of its witness in `graph.scopes`.

    That is the variable with most basis functions to spare.
    """
    scopes = graph.scopes
    witness = {}
    spare = np.asarray(basis_sizes, dtype=float)[scopes.items]
    for index in reversed(range(len(graph.regions))):
        branches = len(graph.regions[index].partitions)
        if branches < 2:
            continue
        # A variable that is itself a part has the shortest path to copy.
        singles = [scopes.spans[i].start for i in graph.parts[index] if scopes.spans[i].size == 1]
        positions = np.array([single for single in singles if spare[single] >= branches], dtype=int)
        if not len(positions):
            positions = scopes.spans[index].positions()
        # Branches divide a witness's probability, so it should vary. The first quarter of an
        # image patch ends at its centre, which varies more than its corners: start looking there.
        positions = np.roll(positions, -((len(positions) - 1) // 4))
        witness[index] = int(positions[np.argmax(spare[positions])])
        spare[witness[index]] /= branches
    return witness


def _require_basis_functions(
    leaves: Counter[int], basis_sizes: Sequence[int], goal: str, remedy: str
) -> None:
    too_many = [variable for variable, count in leaves.items() if count > basis_sizes[variable]]
    if too_many:
        worst = max(too_many, key=leaves.__getitem__)
        raise ValueError(
            f"{goal} needs {_format_count(leaves[worst])} input layers over variable {worst}, "
            f"but U1 allows {basis_sizes[worst]}, the size of its basis. {remedy}"
        )


def _format_count(count: int) -> str:
    # Counts of paths can be too large for a float, but not for a Decimal.
    return f"{count:,}" if count < 10**15 else f"about {Decimal(count):.1e}"
