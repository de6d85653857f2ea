"""The layout for small graphs: a box for each node and a line for each edge."""

from statistics import fmean

from squnitary.draw.svg import MARGIN, TOP, Diagram, line
from squnitary.regions.scopes import depth_first

# In pixels.
_BOX_WIDTH = 56
_BOX_HEIGHT = 20
_COLUMN_SPACING = 62
_ROW_SPACING = 42


def draw_links(diagram: Diagram) -> str:
    """The diagram as an SVG document of boxes and lines, with the root on top."""
    depths = _depths(diagram)
    xs = [MARGIN + _COLUMN_SPACING * column for column in _columns(diagram, depths)]
    ys = [TOP + _ROW_SPACING * depth for depth in depths]
    lines_behind = []
    lines_in_front = []
    for parent, node in enumerate(diagram.nodes):
        start = (xs[parent] + _BOX_WIDTH / 2, ys[parent] + _BOX_HEIGHT)
        for child in node.children:
            end = (xs[child] + _BOX_WIDTH / 2, ys[child])
            # An edge that skips a row would be hidden by that row's boxes.
            if depths[child] > depths[parent] + 1:
                lines_in_front.append(line(*start, *end, dashed=True))
            else:
                lines_behind.append(line(*start, *end, dashed=False))
    boxes = [diagram.box(i, xs[i], ys[i], _BOX_WIDTH, _BOX_HEIGHT) for i in range(len(xs))]
    body = lines_behind + boxes + lines_in_front
    return diagram.document(max(xs) + _BOX_WIDTH + MARGIN, max(ys) + _BOX_HEIGHT, body)


def _depths(diagram: Diagram) -> list[int]:
    """For each node, the length of the longest path from the root."""
    depths = [0] * len(diagram.nodes)
    for index in reversed(range(len(depths))):
        for child in diagram.nodes[index].children:
            depths[child] = max(depths[child], depths[index] + 1)
    return depths


def _columns(diagram: Diagram, depths: list[int]) -> list[float]:
    """Leaves go side by side and parents above their middle, pushed apart where they collide."""
    below = [node.children for node in diagram.nodes]
    order = list(depth_first(below))
    leaves = [i for i in order if not below[i]]
    columns = {leaf: float(column) for column, leaf in enumerate(leaves)}
    for depth in reversed(range(max(depths) + 1)):
        row = [i for i in order if depths[i] == depth]
        for index in row:
            if below[index]:
                columns[index] = fmean(columns[child] for child in below[index])
        first_free = 0.0
        for index in sorted(row, key=columns.__getitem__):
            columns[index] = max(columns[index], first_free)
            first_free = columns[index] + 1
    return [columns[i] for i in range(len(below))]
