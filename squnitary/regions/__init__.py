"""Region graphs, the blueprints of circuits. Nothing here imports JAX.

graph.py     the data: regions, their partitions, and what makes a graph valid
unfold.py    graphs from a rule, from nested tuples or from named regions
trees.py, images.py, chow_liu.py, files.py   the graphs that come with the package
unshare.py   copies shared regions, so that a unitary circuit can be built
scopes.py, text.py, diagram.py   scopes, listings and pictures of any graph, circuits included
"""

from squnitary.regions.chow_liu import chow_liu
from squnitary.regions.files import load, save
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
    "chow_liu",
    "from_nested",
    "from_partitions",
    "load",
    "multi_split",
    "poon_domingos",
    "quad_graph",
    "quad_tree",
    "random_tree",
    "save",
    "unfold",
]
