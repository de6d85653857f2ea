"""The pass that copies shared regions, so that the branches of a sum have witnesses.

A region with several partitions becomes a sum, and each partition a *branch* of it. The branches
are orthogonal if they reach different input layers over some variable, a *witness*. So every branch
but the first gets its own copy of the regions below it that hold a witness. With every variable as
a witness that gives U4, and with one for each sum it gives U2.
"""

from collections import Counter
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from squnitary.regions.graph import Leaf, RegionGraph
from squnitary.regions.unfold import unfold

# Partitions that the pass may add. Those for U2 are counted one by one, so their limit is lower.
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


def unshare(graph: RegionGraph, basis_sizes: Sequence[int], goal: str) -> RegionGraph:
    """The graph with as many copies of its regions as `goal`, "U4" or "U2", needs.

    Raises:
        ValueError: A variable would have more leaves than its entry of `basis_sizes`, or the graph
            would grow past the limit.
    """
    remedy = 'Use witnesses="one", fewer partitions' if goal == "U4" else "Use fewer partitions"
    # For U4 each path gets a copy. Paths may be exponentially many, so they are counted first.
    # The copies for U2 are counted as they are made.
    paths = count_paths(graph) if goal == "U4" else [0] * len(graph.regions)
    _require_basis_functions(graph, paths, basis_sizes, goal, remedy)
    added = sum((n - 1) * len(r.partitions) for n, r in zip(paths, graph.regions, strict=True))
    witness = _choose_witnesses(graph, basis_sizes) if goal == "U2" else {}

    def copy(part: int, branches: tuple[tuple[int, int], ...]) -> _Copy:
        """A branch above sets a part apart only if the part holds a witness of that branch."""
        if goal == "U4":
            return part, branches
        return part, tuple(b for b in branches if graph.scopes.spans[part].has(witness[b[0]]))

    def rule(key: _Copy) -> Leaf | list[list[_Copy]]:
        nonlocal added
        index, above = key
        region = graph.regions[index]
        added += len(region.partitions) if goal == "U2" else 0
        if added > MAX_ADDED[goal]:
            raise ValueError(
                f"Unsharing for {goal} would add more than {MAX_ADDED[goal]:,} partitions, which "
                f"is the limit. {remedy} or a smaller graph."
            )
        copies = []
        for number, parts in enumerate(region.partitions):
            branches = (*above, (index, number)) if number else above
            copies.append([copy(part, branches) for part in parts])
        return region if isinstance(region, Leaf) else copies

    unshared = unfold((graph.root, ()), rule)
    _require_basis_functions(unshared, [1] * len(unshared.regions), basis_sizes, goal, remedy)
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
    graph: RegionGraph, copies: Sequence[int], basis_sizes: Sequence[int], goal: str, remedy: str
) -> None:
    """With `copies` of each region, no variable may have more leaves than basis functions (U1)."""
    leaves = Counter[int]()
    for region, count in zip(graph.regions, copies, strict=True):
        leaves.update(dict.fromkeys(region.variables, count))
    for variable, count in leaves.most_common():
        if count > basis_sizes[variable]:
            # Counts of paths can be too large for a float, but not for a Decimal.
            number = f"{count:,}" if count < 10**15 else f"about {Decimal(count):.1e}"
            raise ValueError(
                f"{goal} needs {number} input layers over variable {variable}, but U1 allows "
                f"{basis_sizes[variable]}, the size of its basis. {remedy} or a larger basis."
            )
