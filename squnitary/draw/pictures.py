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


def graph_svg(graph: RegionGraph) -> str:
    """Regions labelled by their variables. Partitions get a box where a region has several."""
    nodes: list[Node] = []
    node_of: list[int] = []
    region_of: dict[int, int] = {}
    for index, region in enumerate(graph.regions):
        size, kind = graph.scopes.spans[index].size, "region" if region.partitions else "leaf"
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
        scope, size = graph.scopes.describe(graph.scopes.spans[region_of[node]]), nodes[node].size
        listed = scope.partition(" ")[2]
        return [scope, listed, f"{size} variables", f"{size} vars"]

    def tooltip(node: int) -> str:
        return graph.describe(region_of[node]).strip() if node in region_of else "partition"

    return _draw(Diagram(repr(graph), nodes, _REGIONS, labels, tooltip))


def circuit_svg(circuit: Circuit, status: Sequence[str] | None = None) -> str:
    """Layers labelled by kind and width, and coloured by kind or by their part in a marginal.

    `status` has "pruned", "pure" or "mixed" for each layer.
    """
    kinds = [type(layer).__name__.lower() for layer in circuit.layers]
    groups, colours = (kinds, _LAYERS) if status is None else _count_statuses(circuit, status)
    nodes = [
        Node(layer.inputs, span.size, kind, group)
        for layer, span, kind, group in zip(
            circuit.layers, circuit.scopes.spans, kinds, groups, strict=True
        )
    ]

    def labels(index: int) -> list[str]:
        layer, width = circuit.layers[index], circuit.widths[index]
        if isinstance(layer, Input):
            return [f"x{layer.variable}: {width}", f"x{layer.variable}", f"{layer.variable}"]
        scope = circuit.scopes.describe(circuit.scopes.spans[index])
        symbol = _SYMBOLS[type(layer)]
        return [f"{symbol} {width} over {scope}", f"{symbol} {width}", f"{symbol}{width}", symbol]

    def tooltip(index: int) -> str:
        return " ".join(circuit.describe(index).split())

    return _draw(Diagram(repr(circuit), nodes, colours, labels, tooltip))


def _count_statuses(circuit: Circuit, status: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    counts = Counter(status)
    if len(status) != len(circuit.layers) or not counts.keys() <= _STATUSES.keys():
        raise ValueError(
            f'status needs "pruned", "pure" or "mixed" for each of {len(circuit.layers)} layers; '
            f"it has {dict(counts.most_common(5))}."
        )
    legend = {name: f"{counts[name]:,} {name}" for name in _STATUSES}
    return [legend[name] for name in status], {legend[s]: c for s, c in _STATUSES.items()}


def _draw(diagram: Diagram) -> str:
    leaves = sum(not node.children for node in diagram.nodes)
    return draw_links(diagram) if leaves <= 16 and len(diagram.nodes) <= 80 else draw_bands(diagram)
