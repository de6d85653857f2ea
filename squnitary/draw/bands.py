"""The layout for large graphs: each node is a band above its children, which divide its width.

A shared node appears under each of its parents. Bands thinner than a pixel are merged, so the
picture stays small however large the graph.
"""

from collections import Counter
from collections.abc import Iterator

from squnitary.draw.svg import LETTER, MARGIN, TOP, Diagram, text
from squnitary.regions.text import joined

_WIDTH, _ROW, _MOST_HEIGHT = 928, 20, 640


def draw_bands(diagram: Diagram) -> str:
    rows = diagram.heights[-1] + 1
    step = min(_ROW, _MOST_HEIGHT / rows)
    rank = {group: k for k, group in enumerate(diagram.colours)}
    boxes: dict[tuple[int, int, int], tuple[int, int, float, float, float, float]] = {}
    for node, x, width, top, bottom in _bands(diagram):
        y, height = top * step, (bottom - top) * step
        # Thin bands overlap a little, as gaps between them would shimmer.
        drawn = width - 1 if width > 3 else width + 0.8, height - 1 if step > 4 else height + 0.8
        box = node, MARGIN + x, TOP + y, *drawn
        # Where bands compete for a pixel, the colour that comes later in the legend wins.
        cell, entry = (int(x), int(x + width), int(y)), (rank[diagram.nodes[node].group], *box)
        boxes[cell] = max(boxes.get(cell, entry), entry)
    body = [diagram.box(*entry[1:]) for entry in sorted(boxes.values())]
    totals = _totals(diagram) if step >= 12 else []
    body += [
        text(2 * MARGIN + _WIDTH, TOP + (rows - height - 0.5) * step + 3, total)
        for height, total in enumerate(totals)
    ]
    margin = LETTER * max(map(len, totals), default=0)
    return diagram.document(3 * MARGIN + _WIDTH + margin, TOP + rows * step, body)


def _bands(diagram: Diagram) -> Iterator[tuple[int, float, float, int, int]]:
    """(node, x, width, top row, bottom row). A band reaches up to its parent."""
    nodes, rows = diagram.nodes, diagram.heights[-1] + 1
    pending = [(len(nodes) - 1, 0.0, float(_WIDTH), 0)]
    while pending:
        node, x, width, top = pending.pop()
        children = nodes[node].children if width >= 0.2 else ()
        bottom = rows - diagram.heights[node] if children else rows
        yield node, x, width, top, bottom
        total = sum(nodes[child].size for child in children)
        for child in children:
            share = width * nodes[child].size / total
            pending.append((child, x, share, bottom))
            x += share


def _totals(diagram: Diagram) -> list[str]:
    """What each row holds, from the leaves up."""
    rows = [Counter[str]() for _ in range(diagram.heights[-1] + 1)]
    for node, height in zip(diagram.nodes, diagram.heights, strict=True):
        rows[height][node.kind] += 1
    return [joined(", ", [f"{n:,} × {kind}" for kind, n in row.items()], 3) for row in rows]
