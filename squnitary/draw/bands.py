"""The layout for large graphs: each node is a band above its children, which divide its width.

A shared node appears under each of its parents. Bands thinner than a pixel are merged, so the
picture stays small however large the graph.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from squnitary.draw.svg import LETTER_WIDTH, MARGIN, MIN_TEXT_HEIGHT, TOP, Diagram, text
from squnitary.regions.text import joined

# In pixels.
_WIDTH = 928
_MAX_HEIGHT = 640
_MAX_ROW_HEIGHT = 20
_MIN_SPLIT_WIDTH = 0.2  # a narrower band is drawn without its children


class _Box(NamedTuple):
    priority: int  # first, so that boxes compare by it
    node: int
    x: float
    y: float
    width: float
    height: float


def draw_bands(diagram: Diagram) -> str:
    """The diagram as an SVG document of bands, with each row's totals beside it if they fit."""
    rows = diagram.heights[-1] + 1
    row_height = min(_MAX_ROW_HEIGHT, _MAX_HEIGHT / rows)
    # Where bands compete for a pixel, the colour that comes later in the legend wins.
    priorities = {group: rank for rank, group in enumerate(diagram.colours)}
    boxes: dict[tuple[int, int, int], _Box] = {}
    for node, x, width, top, bottom in _bands(diagram):
        y = top * row_height
        height = (bottom - top) * row_height
        # Thin bands overlap a little, as gaps between them would shimmer.
        drawn_width = width - 1 if width > 3 else width + 0.8
        drawn_height = height - 1 if row_height > 4 else height + 0.8
        priority = priorities[diagram.nodes[node].group]
        box = _Box(priority, node, MARGIN + x, TOP + y, drawn_width, drawn_height)
        pixels = (int(x), int(x + width), int(y))
        boxes[pixels] = max(boxes.get(pixels, box), box)
    body = []
    for box in sorted(boxes.values()):
        body.append(diagram.box(box.node, box.x, box.y, box.width, box.height))
    totals = _totals(diagram) if row_height >= MIN_TEXT_HEIGHT else []
    for level, total in enumerate(totals):
        baseline = TOP + (rows - level - 0.5) * row_height + 3
        body.append(text(2 * MARGIN + _WIDTH, baseline, total))
    totals_width = LETTER_WIDTH * max(map(len, totals), default=0)
    return diagram.document(3 * MARGIN + _WIDTH + totals_width, TOP + rows * row_height, body)


def _bands(diagram: Diagram) -> Iterator[tuple[int, float, float, int, int]]:
    """(node, x, width, top row, bottom row). A band reaches up to its parent."""
    nodes = diagram.nodes
    rows = diagram.heights[-1] + 1
    pending = [(len(nodes) - 1, 0.0, float(_WIDTH), 0)]
    while pending:
        node, x, width, top = pending.pop()
        children = nodes[node].children if width >= _MIN_SPLIT_WIDTH else ()
        bottom = rows - diagram.heights[node] if children else rows
        yield node, x, width, top, bottom
        total = sum(nodes[child].size for child in children)
        for child in children:
            child_width = width * nodes[child].size / total
            pending.append((child, x, child_width, bottom))
            x += child_width


def _totals(diagram: Diagram) -> list[str]:
    """What each row holds, from the leaves up."""
    rows = [Counter[str]() for _ in range(diagram.heights[-1] + 1)]
    for node, height in zip(diagram.nodes, diagram.heights, strict=True):
        rows[height][node.kind] += 1
    totals = []
    for row in rows:
        counts = [f"{count:,} × {kind}" for kind, count in row.items()]
        totals.append(joined(", ", counts, most=3))
    return totals
