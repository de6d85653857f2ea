"""Self-contained SVG pictures of a graph whose nodes come after their children.

Region graphs and circuits both draw themselves with it. A small graph gets a box for each node and
a line for each edge. In a large one each node is a band above its children, which divide its width.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from statistics import fmean
from typing import NamedTuple, Protocol

from squnitary.regions.scopes import depth_first, node_heights
from squnitary.regions.text import joined

# Blue, orange and grey stay apart for colour-blind readers.
BLUE = "#a9cdec"
GREEN = "#b5deb0"
ORANGE = "#f9d29b"

# In pixels.
_MARGIN = 10
_TOP = 54  # below the title and the legend
_WIDTH = 928  # of the bands
_LETTER_WIDTH = 6.7  # at the font size of 11
_LINE_HEIGHT = 12
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Subject(Protocol):
    """A region graph or a circuit. Text is asked for only where a box has room for it."""

    def scope(self, index: int, /) -> tuple[int, ...]: ...
    def describe(self, index: int, /) -> str: ...
    def _labels(self, index: int, /) -> list[str]: ...


class Node(NamedTuple):
    """A region, a partition or a layer, as a picture needs it."""

    children: Sequence[int]
    size: int  # the variables below it
    kind: str
    position: int | None  # in the subject. A partition has none.


@dataclass(frozen=True)
class Diagram:
    """What a picture shows.

    Attributes:
        subject: Gives the title, and each node's labels and tooltip.
        nodes: Children first, and the root last.
        colours: By entry of the legend. Where bands compete for a pixel, the later entry wins.
        groups: Each node's entry in the legend. By default that is its kind.
        image: (height, width, channels), if the scopes are patches of an image.
    """

    subject: Subject
    nodes: Sequence[Node]
    colours: Mapping[str, str]
    groups: Sequence[str] = ()
    image: tuple[int, int, int] | None = None

    def svg(self) -> str:
        """The picture under its title and legend, on white so that dark notebooks show it too."""
        leaves = sum(not node.children for node in self.nodes)
        is_small = leaves <= 32 and len(self.nodes) <= 128
        width, height, body = self._links(leaves) if is_small else self._bands()
        title = repr(self.subject)
        used = set(map(self._group, range(len(self.nodes))))
        x = _MARGIN
        for group in filter(used.__contains__, self.colours):
            body += [_rectangle(x, 30, 12, 12, self.colours[group]), _text(x + 17, 40, group)]
            x += 34 + len(group) * _LETTER_WIDTH
        width = round(max(width, x, len(title) * _LETTER_WIDTH + 2 * _MARGIN))
        height = round(height + _MARGIN)
        start = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" style="max-width:100%;height:auto" fill="#1a1a1a" '
            'font-family="DejaVu Sans Mono,Menlo,Consolas,monospace" font-size="11">'
        )
        page = _rectangle(0, 0, width, height, "#fff")
        return "\n".join([start, page, _text(_MARGIN, 20, title), *body, "</svg>"])

    def _group(self, index: int) -> str:
        return self.groups[index] if self.groups else self.nodes[index].kind

    def _links(self, leaves: int) -> tuple[float, float, list[str]]:
        """The width, height and elements of the layout with boxes and lines, the root on top."""
        below = [node.children for node in self.nodes]
        depths = [0] * len(below)  # the longest path from the root
        for index in reversed(range(len(below))):
            for child in below[index]:
                depths[child] = max(depths[child], depths[index] + 1)
        spacing = 62 if leaves <= 16 else 32  # of the columns
        xs = [_MARGIN + spacing * (column + 0.5) for column in _columns(below, depths)]
        ys = [_TOP + 50 * depth for depth in depths]
        height = 2 * _LINE_HEIGHT + 4
        behind = []
        in_front = []
        for index, children in enumerate(below):
            width = _width_in_row(index, xs, depths, most=spacing if not children else 124) - 4
            in_front.append(self._box(index, xs[index] - width / 2, ys[index], width, height))
            for child in children:
                path = f"M{xs[index]:.1f} {ys[index] + height}L{xs[child]:.1f} {ys[child]}"
                # An edge that skips a row would be hidden by that row's boxes.
                if depths[child] > depths[index] + 1:
                    in_front.append(f'<path d="{path}" stroke="#777" stroke-dasharray="3 3"/>')
                else:
                    behind.append(f'<path d="{path}" stroke="#777"/>')
        return max(xs) + spacing / 2 + _MARGIN, max(ys) + height, behind + in_front

    def _bands(self) -> tuple[float, float, list[str]]:
        """The same for the layout with bands. A shared node appears under each of its parents.

        Bands that cover the same pixels are merged, so the picture of any graph stays small.
        """
        heights = node_heights(node.children for node in self.nodes)
        rows = heights[-1] + 1
        row_height = min(20, 640 / rows)
        priorities = {group: rank for rank, group in enumerate(self.colours)}
        boxes: dict[tuple[int, int, int], tuple[int, int, float, float, float, float]] = {}
        for index, x, width, top, bottom in _walk_bands(self.nodes, heights):
            pixels = (int(x), int(x + width), int(top * row_height))
            # Thin bands overlap a little, as gaps between them would shimmer.
            width += -1 if width > 3 else 0.8
            height = (bottom - top) * row_height + (-1 if row_height > 4 else 0.8)
            place = (_MARGIN + x, _TOP + top * row_height, width, height)
            box = (priorities[self._group(index)], index, *place)
            boxes[pixels] = max(boxes.get(pixels, box), box)
        body = [self._box(*box[1:]) for box in sorted(boxes.values())]
        # Beside each row stands what it holds, if the rows are high enough for text.
        counts = [Counter[str]() for _ in range(rows)]
        for node, height in zip(self.nodes, heights, strict=True):
            counts[rows - 1 - height][node.kind] += 1
        longest = 0
        for row, kinds in enumerate(counts if row_height >= _LINE_HEIGHT else ()):
            total = joined(", ", [f"{count:,} × {kind}" for kind, count in kinds.items()], most=3)
            body.append(_text(2 * _MARGIN + _WIDTH, _TOP + (row + 0.5) * row_height + 3, total))
            longest = max(longest, len(total))
        return 3 * _MARGIN + _WIDTH + _LETTER_WIDTH * longest, _TOP + rows * row_height, body

    def _box(self, index: int, x: float, y: float, width: float, height: float) -> str:
        """A node's rectangle with its tooltip, and with the longest of its labels that fits."""
        shape = _rectangle(x, y, width, height, self.colours[self._group(index)])
        if width < 10 or height < _LINE_HEIGHT:
            return shape
        position = self.nodes[index].position
        tooltip = "partition" if position is None else self.subject.describe(position)
        labels = ["×"] if position is None else self.subject._labels(position)
        if self.image and position is not None and self.nodes[index].children:
            side = min(width, height) - 4
            shape += self._patch(position, x + (width - side) / 2, y + (height - side) / 2, side)
            labels = []
        for label in labels:
            lines = label.split("\n") if height > 2 * _LINE_HEIGHT else [label.replace("\n", " ")]
            if max(map(len, lines)) * _LETTER_WIDTH <= width:
                top = y + (height - len(lines) * _LINE_HEIGHT) / 2 + 10
                for row, line in enumerate(lines):
                    shape += _text(x + width / 2, top + row * _LINE_HEIGHT, line, "middle")
                break
        return f"<g><title>{_escape(' '.join(tooltip.split()))}</title>{shape}</g>"

    def _patch(self, position: int, x: float, y: float, side: float) -> str:
        """A thumbnail of the image within a square, with a region's pixels filled in."""
        rows, columns, channels = self.image or (1, 1, 1)
        scope = self.subject.scope(position)
        top, left = divmod(scope[0] // channels, columns)
        bottom, right = divmod(scope[-1] // channels, columns)
        pixel = side / max(rows, columns)
        frame = _rectangle(x, y, columns * pixel, rows * pixel, "#fff")
        size = ((right - left + 1) * pixel, (bottom - top + 1) * pixel)
        return frame + _rectangle(x + left * pixel, y + top * pixel, *size, "#1a4a7a")


def _columns(below: Sequence[Sequence[int]], depths: list[int]) -> list[float]:
    """Leaves go side by side and parents above their middle, pushed apart where they collide."""
    order = list(depth_first(below))
    leaves = [i for i in order if not below[i]]
    columns = {leaf: float(column) for column, leaf in enumerate(leaves)}
    for depth in reversed(range(max(depths) + 1)):
        row = [i for i in order if depths[i] == depth]
        columns |= {i: fmean(columns[child] for child in below[i]) for i in row if below[i]}
        first_free = 0.0
        for index in sorted(row, key=columns.__getitem__):
            columns[index] = max(columns[index], first_free)
            first_free = columns[index] + 1
    return [columns[i] for i in range(len(below))]


def _width_in_row(index: int, xs: list[float], depths: list[int], most: float) -> float:
    """The widest box around `xs[index]` that keeps to the page and clear of its neighbours."""
    neighbours = [x for i, x in enumerate(xs) if i != index and depths[i] == depths[index]]
    to_edge = min(xs[index] - _MARGIN, max(xs) - xs[index] + min(xs) - _MARGIN)
    return min(most, 2 * to_edge, *(abs(x - xs[index]) for x in neighbours))


def _walk_bands(
    nodes: Sequence[Node], heights: Sequence[int]
) -> Iterator[tuple[int, float, float, int, int]]:
    """(node, x, width, top row, bottom row). A band reaches up to its parent."""
    rows = heights[-1] + 1
    pending = [(len(nodes) - 1, 0.0, float(_WIDTH), 0)]
    while pending:
        index, x, width, top = pending.pop()
        children = nodes[index].children if width >= 0.2 else ()  # or they would not be seen
        bottom = rows - heights[index] if children else rows
        yield index, x, width, top, bottom
        total = sum(nodes[child].size for child in children)
        for child in children:
            child_width = width * nodes[child].size / total
            pending.append((child, x, child_width, bottom))
            x += child_width


def _rectangle(x: float, y: float, width: float, height: float, fill: str) -> str:
    size = f'width="{width:.2f}" height="{height:.1f}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" {size} fill="{fill}"/>'


def _text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{_escape(content)}</text>'


def _escape(content: str) -> str:
    """Names come from users' files, and may hold characters that XML forbids even when escaped."""
    return escape(_NOT_XML.sub("\ufffd", content))
