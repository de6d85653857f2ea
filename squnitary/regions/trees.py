"""Binary trees over the variables 0 to n − 1, and the pass that makes any graph binary."""

from collections.abc import Callable, Sequence

import numpy as np

from squnitary._checks import require_integer
from squnitary.regions.graph import MAX_VARIABLES, Leaf, RegionGraph
from squnitary.regions.unfold import unfold

_Group = tuple[int | Leaf, ...]  # parts that are still to be joined: regions, or single variables


def chain(n: int) -> RegionGraph:
    """The left-deep tree ((0, 1), 2)…, whose Kronecker circuit is a matrix product state.

    Args:
        n: The number of variables.

    Raises:
        ValueError: `n` is not an integer from 1 to a million.

    Example:
        >>> sq.regions.chain(4) == sq.regions.from_nested((((0, 1), 2), 3))
        True
    """
    return _tree(_variables(n), lambda length: length - 1)


def balanced_tree(n: int) -> RegionGraph:
    """The tree that halves the variables in their order. The left half takes an odd one.

    Args:
        n: The number of variables.

    Raises:
        ValueError: As in `chain`.

    Example:
        >>> sq.regions.balanced_tree(5) == sq.regions.from_nested((((0, 1), 2), (3, 4)))
        True
    """
    return _tree(_variables(n), _middle)


def random_tree(n: int, seed: int = 0) -> RegionGraph:
    """A balanced tree over a random order of the variables.

    Args:
        n: The number of variables.
        seed: Decides the order.

    Raises:
        ValueError: As in `chain`.

    Example:
        >>> sq.regions.random_tree(8, seed=1)
        RegionGraph(8 variables, 15 regions, 7 partitions)
    """
    order = np.random.default_rng(seed).permutation(len(_variables(n)))
    return _tree(order.tolist(), _middle)


def _variables(n: int) -> range:
    return range(require_integer("n", n, most=MAX_VARIABLES))


def _middle(length: int) -> int:
    return (length + 1) // 2


def _tree(order: Sequence[int], cut: Callable[[int], int]) -> RegionGraph:
    """The tree that splits each run of `order` after `cut(its length)` variables."""

    def rule(run: range) -> Leaf | list[list[range]]:
        at = cut(len(run))
        return Leaf(order[run[0]]) if len(run) == 1 else [[run[:at], run[at:]]]

    return unfold(range(len(order)), rule)


def binarize(graph: RegionGraph) -> RegionGraph:
    """Make a balanced tree of each partition with many parts, and of each many-variable leaf.

    The result has only partitions of two parts, and exactly one leaf for each variable.
    """
    leaves = [region.variables for region in graph.regions if isinstance(region, Leaf)]
    sizes = {len(parts) for region in graph.regions for parts in region.partitions}
    if sizes <= {2} and len(leaves) == sum(map(len, leaves)) == graph.num_variables:
        return graph

    def key(group: _Group) -> _Group:
        # A leaf is keyed by its variables, so that all leaves over one variable become one.
        if len(group) == 1 and not isinstance(group[0], Leaf):
            return tuple(map(Leaf, graph.regions[group[0]].variables)) or group
        return group

    def halves(group: _Group) -> list[_Group]:
        return [key(group[: _middle(len(group))]), key(group[_middle(len(group)) :])]

    def rule(group: _Group) -> Leaf | list[list[_Group]]:
        first = group[0]
        if len(group) > 1:
            return [halves(group)]
        if isinstance(first, Leaf):
            return first
        return [halves(parts) for parts in graph.regions[first].partitions]

    return unfold(key((graph.root,)), rule)
