"""Region graphs, the blueprints of circuits. Nothing here imports JAX."""

from squnitary.regions.graph import Leaf, RegionGraph, Split
from squnitary.regions.images import multi_split, poon_domingos, quad_graph, quad_tree
from squnitary.regions.trees import balanced_tree, chain, random_tree
from squnitary.regions.unfold import from_nested, from_partitions, unfold

__all__ = [
    "Leaf",
    "RegionGraph",
    "Split",
    "balanced_tree",
    "chain",
    "from_nested",
    "from_partitions",
    "multi_split",
    "poon_domingos",
    "quad_graph",
    "quad_tree",
    "random_tree",
    "unfold",
]
