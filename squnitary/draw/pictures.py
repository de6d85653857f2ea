"""Region graphs and circuits as diagrams."""

from collections import Counter
from collections.abc import Sequence

from squnitary.circuit.ir import Circuit, Hadamard, Input, Kronecker, Sum
from squnitary.draw.bands import draw_bands
from squnitary.draw.links import draw_links
from squnitary.draw.svg import Diagram, Node
from squnitary.regions.graph import RegionGraph

# Blue, orange and grey stay apart for colour-blind readers.
_REGIONS = {"region": "#a9cdec", "leaf": "#b5deb0", "partition": "#f9d29b"}
_LAYERS = {"sum": "#a9cdec", "hadamard": "#f3c0d3", "kronecker": "#f9d29b", "input": "#b5deb0"}
_STATUSES = {"pruned": "#d9d9d9", "pure": "#8fc1ea", "mixed": "#f59b42"}
_SYMBOLS = {Sum: "Σ", Hadamard: "⊙", Kronecker: "⊗"}
# Larger graphs are drawn as bands.
_MAX_LINKED_LEAVES = 16
_MAX_LINKED_NODES = 80


def graph_svg(graph: RegionGraph) -> str:
    """An SVG document of a region graph.

    Regions are labelled by their variables. Partitions get a box where a region has several.

    Args:
        graph: A graph of any size. The picture of a large one merges its thinnest regions.
    """
    nodes: list[Node] = []
    node_of: list[int] = []
    region_of: dict[int, int] = {}
    for index, region in enumerate(graph.regions):
        size = graph.scopes.spans[index].size
        kind = "region" if region.partitions else "leaf"
        children = [node_of[i] for i in graph.parts[index]]
        if len(region.partitions) > 1:
            children = range(len(nodes), len(nodes) + len(region.partitions))
            for parts in region.partitions:
                nodes.append(Node([node_of[i] for i in parts], size, "partition", "partition"))
        node_of.append(len(nodes))
        region_of[len(nodes)] = index
        nodes.append(Node(children, size, kind, kind))

    def labels(node: int) -> list[str]:
        if node not in region_of:
            return ["×"]
        scope = graph.scopes.describe(graph.scopes.spans[region_of[node]])
        numbers = scope.partition(" ")[2]
        size = nodes[node].size
        return [scope, numbers, f"{size} variables", f"{size} vars"]

    def tooltip(node: int) -> str:
        return graph.describe(region_of[node]).strip() if node in region_of else "partition"

    return _draw(Diagram(repr(graph), nodes, _REGIONS, labels, tooltip))


def circuit_svg(circuit: Circuit, status: Sequence[str] | None = None) -> str:
    """An SVG document of a circuit, with its layers labelled by kind and width.

    Args:
        circuit: A circuit of any size. The picture of a large one merges its thinnest layers.
        status: For each layer its part in a marginal, "pruned", "pure" or "mixed", which sets its
            colour. By default its kind does.

    Raises:
        ValueError: `status` has another length, or another word.
    """
    kinds = [type(layer).__name__.lower() for layer in circuit.layers]
    if status is None:
        groups = kinds
        colours = _LAYERS
    else:
        groups, colours = _status_legend(circuit, status)
    nodes = [
        Node(layer.inputs, circuit.scopes.spans[index].size, kinds[index], groups[index])
        for index, layer in enumerate(circuit.layers)
    ]

    def labels(index: int) -> list[str]:
        layer = circuit.layers[index]
        width = circuit.widths[index]
        if isinstance(layer, Input):
            return [f"x{layer.variable}: {width}", f"x{layer.variable}", f"{layer.variable}"]
        scope = circuit.scopes.describe(circuit.scopes.spans[index])
        symbol = _SYMBOLS[type(layer)]
        return [f"{symbol} {width} over {scope}", f"{symbol} {width}", f"{symbol}{width}", symbol]

    def tooltip(index: int) -> str:
        return " ".join(circuit.describe(index).split())

    return _draw(Diagram(repr(circuit), nodes, colours, labels, tooltip))


def _status_legend(circuit: Circuit, status: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Each layer's entry in the legend, such as "12 pruned", and each entry's colour."""
    counts = Counter(status)
    if len(status) != len(circuit.layers) or not counts.keys() <= _STATUSES.keys():
        raise ValueError(
            f'status needs "pruned", "pure" or "mixed" for each of {len(circuit.layers)} layers; '
            f"it has {dict(counts.most_common(5))}."
        )
    legend = {name: f"{counts[name]:,} {name}" for name in _STATUSES}
    colours = {legend[name]: colour for name, colour in _STATUSES.items()}
    return [legend[name] for name in status], colours


def _draw(diagram: Diagram) -> str:
    leaves = sum(not node.children for node in diagram.nodes)
    if leaves <= _MAX_LINKED_LEAVES and len(diagram.nodes) <= _MAX_LINKED_NODES:
        return draw_links(diagram)
    return draw_bands(diagram)
