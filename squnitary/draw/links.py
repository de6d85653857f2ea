"""The layout for small graphs: a box for each node and a line for each edge."""

from statistics import fmean

from squnitary.draw.svg import MARGIN, TOP, Diagram, line
from squnitary.regions.scopes import depth_first

_WIDTH, _HEIGHT, _COLUMN, _ROW = 56, 20, 62, 42


def draw_links(diagram: Diagram) -> str:
    depths = _depths(diagram)
    xs = [MARGIN + _COLUMN * column for column in _columns(diagram, depths)]
    ys = [TOP + _ROW * depth for depth in depths]
    behind, over = [], []  # an edge that skips a row would be hidden by that row's boxes
    for i, node in enumerate(diagram.nodes):
        for child in node.children:
            skips = depths[child] > depths[i] + 1
            ends = xs[i] + _WIDTH / 2, ys[i] + _HEIGHT, xs[child] + _WIDTH / 2, ys[child]
            (over if skips else behind).append(line(*ends, dashed=skips))
    boxes = [diagram.box(i, xs[i], ys[i], _WIDTH, _HEIGHT) for i in range(len(xs))]
    return diagram.document(max(xs) + _WIDTH + MARGIN, max(ys) + _HEIGHT, behind + boxes + over)


def _depths(diagram: Diagram) -> list[int]:
    depths = [0] * len(diagram.nodes)
    for index in reversed(range(len(depths))):
        for child in diagram.nodes[index].children:
            depths[child] = max(depths[child], depths[index] + 1)
    return depths


def _columns(diagram: Diagram, depths: list[int]) -> list[float]:
    """Leaves go side by side and parents above their middle, pushed apart where they collide."""
    below = [node.children for node in diagram.nodes]
    order = list(depth_first(below))
    columns = {i: float(k) for k, i in enumerate(i for i in order if not below[i])}
    for depth in reversed(range(max(depths) + 1)):
        row = [i for i in order if depths[i] == depth]
        columns.update({i: fmean(columns[child] for child in below[i]) for i in row if below[i]})
        free = 0.0
        for index in sorted(row, key=columns.__getitem__):
            columns[index] = max(columns[index], free)
            free = columns[index] + 1
    return [columns[i] for i in range(len(below))]
