"""Self-contained SVG pictures of region graphs, circuits and plans. Nothing here imports JAX.

Graphs and circuits draw themselves in a notebook. These functions give the same pictures as text.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from squnitary.circuit import Circuit
from squnitary.regions import RegionGraph

__all__ = ["circuit_svg", "graph_svg"]

_STATUSES = {"pruned": "#d9d9d9", "pure": "#8fc1ea", "mixed": "#f59b42"}


def graph_svg(graph: RegionGraph) -> str:
    """An SVG document of a region graph.

    Regions are labelled by their variables, or show their patch if the graph is that of an image.
    Partitions get a box where a region has several.

    Args:
        graph: A graph of any size. The picture of a large one merges its thinnest regions.

    Example:
        >>> sq.draw.graph_svg(sq.regions.quad_tree(4, 4))[:4]
        '<svg'
    """
    return graph._repr_svg_()


def circuit_svg(circuit: Circuit, status: Sequence[str] | None = None) -> str:
    """An SVG document of a circuit.

    A layer is labelled by its number, as reports give it, and by its kind and width. A sum with
    several inputs also shows its witnesses.

    Args:
        circuit: A circuit of any size. The picture of a large one merges its thinnest layers.
        status: For each layer its part in a marginal, "pruned", "pure" or "mixed", which sets its
            colour. By default its kind does.

    Raises:
        ValueError: `status` has another length, or another word.

    Example:
        >>> circuit = sq.circuit.build(sq.regions.chain(2), sq.Categorical(2), width=2)
        >>> "2 mixed" in sq.draw.circuit_svg(circuit, ["pure", "pruned", "mixed", "mixed"])
        True
    """
    if status is None:
        return circuit._repr_svg_()
    counts = Counter(status)
    if len(status) != len(circuit.layers) or not counts.keys() <= _STATUSES.keys():
        raise ValueError(
            f'status needs "pruned", "pure" or "mixed" for each of {len(circuit.layers)} layers; '
            f"it has {dict(counts.most_common(5))}."
        )
    legend = {name: f"{counts[name]:,} {name}" for name in _STATUSES}
    colours = {legend[name]: colour for name, colour in _STATUSES.items()}
    groups = [legend[name] for name in status]
    return replace(circuit._diagram(), colours=colours, groups=groups).svg()
