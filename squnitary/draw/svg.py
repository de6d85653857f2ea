"""What a picture shows, and the few SVG elements that it is made of."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import NamedTuple

from squnitary.regions.scopes import node_heights

# In pixels.
MARGIN = 10
TOP = 54  # below the title and the legend
LETTER_WIDTH = 6.7  # at the font size of 11
MIN_TEXT_HEIGHT = 12
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Node(NamedTuple):
    """A region, a partition or a layer, as a picture needs it."""

    children: Sequence[int]
    size: int  # the variables below it
    kind: str  # as the totals name it
    group: str  # its colour's entry in the legend


@dataclass(frozen=True)
class Diagram:
    """Nodes, children first and the root last. Text is made only for nodes with room for it."""

    title: str
    nodes: Sequence[Node]
    colours: Mapping[str, str]
    labels: Callable[[int], Sequence[str]]  # from the longest to the shortest
    tooltip: Callable[[int], str]

    @cached_property
    def heights(self) -> tuple[int, ...]:
        return node_heights(node.children for node in self.nodes)

    def box(self, node: int, x: float, y: float, width: float, height: float) -> str:
        """A node's rectangle, with the longest of its labels that fits."""
        fill = self.colours[self.nodes[node].group]
        if width < 10 or height < MIN_TEXT_HEIGHT:
            return rectangle(x, y, width, height, fill)
        fits = [label for label in self.labels(node) if len(label) * LETTER_WIDTH <= width]
        label = text(x + width / 2, y + height / 2 + 4, fits[0], "middle") if fits else ""
        shape = rectangle(x, y, width, height, fill)
        return f"<g><title>{_escape(self.tooltip(node))}</title>{shape}{label}</g>"

    def document(self, width: float, height: float, body: Sequence[str]) -> str:
        """The picture under its title and legend, on white so that dark notebooks show it too."""
        used = {node.group for node in self.nodes}
        legend = []
        x = MARGIN
        for group, colour in self.colours.items():
            if group in used:
                legend += [rectangle(x, 30, 12, 12, colour), text(x + 17, 40, group)]
                x += 34 + len(group) * LETTER_WIDTH
        width = round(max(width, x, len(self.title) * LETTER_WIDTH + 2 * MARGIN))
        height = round(height + MARGIN)
        start = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" style="max-width:100%;height:auto" fill="#1a1a1a" '
            'font-family="DejaVu Sans Mono,Menlo,Consolas,monospace" font-size="11">'
        )
        heading = [rectangle(0, 0, width, height, "#fff"), text(MARGIN, 20, self.title), *legend]
        return "\n".join([start, *heading, *body, "</svg>"])


def rectangle(x: float, y: float, width: float, height: float, fill: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.2f}" height="{height:.1f}" fill="{fill}"/>'
    )


def line(x1: float, y1: float, x2: float, y2: float, dashed: bool) -> str:
    dashes = ' stroke-dasharray="3 3"' if dashed else ""
    return f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="#777"{dashes}/>'


def text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{_escape(content)}</text>'


def _escape(content: str) -> str:
    """Names come from users' files, and may hold characters that XML forbids even when escaped."""
    return escape(_NOT_XML.sub("\ufffd", content))
