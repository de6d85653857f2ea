"""The pass that leaves only two-part partitions and one leaf for each variable."""

from squnitary.regions.graph import Leaf, RegionGraph
from squnitary.regions.unfold import unfold

_Group = tuple[int | Leaf, ...]  # parts that are still to be joined: regions, or single variables


def binarize(graph: RegionGraph) -> RegionGraph:
    """Make a balanced tree of each partition with many parts, and of each many-variable leaf."""
    if _is_binary(graph):
        return graph

    def key(group: _Group) -> _Group:
        # A leaf is keyed by its variables, so that all leaves over one variable become one.
        if len(group) == 1 and not isinstance(group[0], Leaf):
            return tuple(map(Leaf, graph.regions[group[0]].variables)) or group
        return group

    def halves(group: _Group) -> list[_Group]:
        middle = (len(group) + 1) // 2
        return [key(group[:middle]), key(group[middle:])]

    def rule(group: _Group) -> Leaf | list[list[_Group]]:
        first = group[0]
        if len(group) > 1:
            return [halves(group)]
        if isinstance(first, Leaf):
            return first
        return [halves(parts) for parts in graph.regions[first].partitions]

    return unfold(key((graph.root,)), rule)


def _is_binary(graph: RegionGraph) -> bool:
    leaves = [region for region in graph.regions if isinstance(region, Leaf)]
    return (
        len(leaves) == graph.num_variables
        and all(len(leaf.variables) == 1 for leaf in leaves)
        and all(len(parts) == 2 for region in graph.regions for parts in region.partitions)
    )
