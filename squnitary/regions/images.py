"""Region graphs whose regions are rectangles of an image. Pixels are numbered row by row."""

import math
from collections.abc import Callable
from typing import NamedTuple

from squnitary._checks import require_integer
from squnitary.regions.graph import MAX_VARIABLES, Leaf, RegionGraph
from squnitary.regions.unfold import unfold

MAX_PARTITIONS = 1_000_000


class _Patch(NamedTuple):
    """A rectangle of pixels. Axis 0 cuts between rows, and axis 1 between columns."""

    rows: range
    columns: range
    # For `multi_split`, the levels from here down that still cut both ways. For `quad_graph`, the
    # axis along which a half is still to be cut, or −1. Patches that differ in it are not shared.
    state: int

    def cut(self, axis: int, at: int, state: int = 0) -> list["_Patch"]:
        """The parts before and after offset `at`, both with this `state`."""
        if axis == 0:
            return [_Patch(rows, self.columns, state) for rows in (self.rows[:at], self.rows[at:])]
        return [_Patch(self.rows, side, state) for side in (self.columns[:at], self.columns[at:])]

    def halve(self, axis: int, state: int = 0) -> list["_Patch"]:
        """Cut near the middle at an even offset, so that pixels end up in pairs."""
        length = self.length(axis)
        return self.cut(axis, 1 if length == 2 else 2 * ((length + 2) // 4), state)

    def length(self, axis: int) -> int:
        return len(self.columns if axis else self.rows)

    def axes(self) -> list[int]:
        """The axes that can be cut, the longer first."""
        order = (0, 1) if len(self.rows) >= len(self.columns) else (1, 0)
        return [axis for axis in order if self.length(axis) > 1]


_Partitions = Callable[[_Patch], list[list[_Patch]]]


def quad_tree(height: int, width: int, *, channels: int = 1) -> RegionGraph:
    """The binary tree that halves each patch along its longer side.

    Args:
        height: The image's rows of pixels.
        width: Its columns. The pixel in row r and column c is variable r · width + c.
        channels: The values of a pixel, which lie together in one leaf. They are numbered as an
            array (height, width, channels) is flattened.

    Raises:
        ValueError: A side is not a positive integer, or there are more than a million pixels.

    Example:
        >>> graph = sq.regions.quad_tree(2, 4)
        >>> [graph.scope(half) for half in graph.parts[graph.root]]
        [(0, 1, 4, 5), (2, 3, 6, 7)]
    """
    return multi_split(height, width, levels=0, channels=channels)


def multi_split(height: int, width: int, levels: int = 1, *, channels: int = 1) -> RegionGraph:
    """Halve each patch both across and down for the top `levels` cuts; a quad tree below.

    Args:
        height, width, channels: As in `quad_tree`.
        levels: From 0 to 64. Under U4 a pixel gets up to 2 ** levels input layers.

    Raises:
        ValueError: As in `quad_tree`, or `levels` is out of range.

    Example:
        >>> graph = sq.regions.multi_split(2, 2)
        >>> [graph.scope(half) for half in graph.parts[graph.root]]
        [(0, 1), (2, 3), (0, 2), (1, 3)]
    """

    def partitions(patch: _Patch) -> list[list[_Patch]]:
        axes = patch.axes() if patch.state else patch.axes()[:1]
        return [patch.halve(axis, max(patch.state - 1, 0)) for axis in axes]

    return _image(height, width, channels, partitions, require_integer("levels", levels, 0, 64))


def quad_graph(height: int, width: int, *, channels: int = 1) -> RegionGraph:
    """Reach each patch's four shared quarters in two ways: across then down, or down then across.

    Under U4 a pixel of a square image gets about as many input layers as the image has rows.

    Args:
        height, width, channels: As in `quad_tree`.

    Raises:
        ValueError: As in `quad_tree`.

    Example:
        >>> sq.regions.quad_graph(2, 2)
        RegionGraph(4 variables, 9 regions, 6 partitions)
    """

    def partitions(patch: _Patch) -> list[list[_Patch]]:
        axes = patch.axes() if patch.state < 0 else [patch.state]
        return [patch.halve(axis, 1 - axis if len(axes) == 2 else -1) for axis in axes]

    return _image(height, width, channels, partitions, -1)


def poon_domingos(height: int, width: int, step: int = 1, *, channels: int = 1) -> RegionGraph:
    """Cut each rectangle at every multiple of `step`, across and down (Poon and Domingos, 2011).

    The number of paths to a pixel grows exponentially with the number of cells, so only coarse
    grids give unitary circuits.

    Args:
        height, width, channels: As in `quad_tree`.
        step: The pixels between cuts. The cells of step × step pixels are quad trees.

    Raises:
        ValueError: As in `quad_tree`, or the graph would have more than a million partitions.

    Example:
        >>> sq.regions.poon_domingos(1, 3)
        RegionGraph(3 variables, 6 regions, 4 partitions)
    """
    step = require_integer("step", step, most=MAX_VARIABLES)
    height, width = _checked_shape(height, width)
    rows = math.ceil(height / step)
    columns = math.ceil(width / step)
    # A rectangle of a × b cells has a + b − 2 cuts. This is their sum over all rectangles.
    count = rows * (rows + 1) * columns * (columns + 1) * (rows + columns - 2) // 12
    if count > MAX_PARTITIONS:
        raise ValueError(
            f"A Poon-Domingos graph of {rows}×{columns} cells has {count:,} partitions; the limit "
            f"is {MAX_PARTITIONS:,}. Use a larger step."
        )

    def partitions(patch: _Patch) -> list[list[_Patch]]:
        cuts = []
        for axis in patch.axes():
            cuts += [patch.cut(axis, at) for at in range(step, patch.length(axis), step)]
        return cuts or [patch.halve(patch.axes()[0])]

    return _image(height, width, channels, partitions)


def _checked_shape(height: int, width: int) -> tuple[int, int]:
    height = require_integer("height", height, most=MAX_VARIABLES)
    width = require_integer("width", width, most=MAX_VARIABLES)
    require_integer("height × width", height * width, most=MAX_VARIABLES)
    return height, width


def _image(
    height: int, width: int, channels: int, partitions: _Partitions, state: int = 0
) -> RegionGraph:
    """The graph in which `partitions` splits each patch of more than one pixel."""
    height, width = _checked_shape(height, width)
    channels = require_integer("channels", channels, most=MAX_VARIABLES // (height * width))

    def rule(patch: _Patch) -> Leaf | list[list[_Patch]]:
        if patch.axes():
            return partitions(patch)
        first = (patch.rows[0] * width + patch.columns[0]) * channels
        return Leaf(*range(first, first + channels))

    graph = unfold(_Patch(range(height), range(width), state), rule)
    object.__setattr__(graph, "_image", (height, width, channels))
    return graph
