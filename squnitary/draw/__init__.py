"""Self-contained SVG pictures of region graphs, circuits and plans. Nothing here imports JAX."""

from squnitary.draw.pictures import circuit_svg, graph_svg

__all__ = ["circuit_svg", "graph_svg"]
