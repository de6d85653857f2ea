"""Region graphs whose regions are rectangles of an image. Pixels are numbered row by row."""

from collections.abc import Callable
from typing import NamedTuple

from squnitary.regions.graph import Leaf, RegionGraph, require_size
from squnitary.regions.unfold import unfold

MAX_PARTITIONS = 1_000_000


class _Patch(NamedTuple):
    rows: range
    columns: range
    state: int = 0  # what the rule needs to know of the cuts above

    def cut(self, axis: int, at: int, state: int = 0) -> list["_Patch"]:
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


def quad_tree(height: int, width: int) -> RegionGraph:
    """The binary tree that halves each patch along its longer side."""
    return multi_split(height, width, levels=0)


def multi_split(height: int, width: int, levels: int = 1) -> RegionGraph:
    """Halve each patch both across and down for the top `levels` cuts; a quad tree below.

    Under U4 a pixel gets up to 2 ** levels input layers.
    """

    def rule(patch: _Patch) -> list[list[_Patch]]:
        axes = patch.axes() if patch.state else patch.axes()[:1]
        return [patch.halve(axis, max(patch.state - 1, 0)) for axis in axes]

    return _image(height, width, rule, require_size("levels", levels, 0, 64))


def quad_graph(height: int, width: int) -> RegionGraph:
    """Reach each patch's four shared quarters in two ways: across then down, or down then across.

    Under U4 a pixel of a square image gets about as many input layers as the image has rows.
    """

    def rule(patch: _Patch) -> list[list[_Patch]]:
        if patch.state:  # half of a patch; the state is 1 + the axis that remains to be cut
            return [patch.halve(patch.state - 1)]
        axes = patch.axes()
        return [patch.halve(axis, 2 - axis if len(axes) == 2 else 0) for axis in axes]

    return _image(height, width, rule)


def poon_domingos(height: int, width: int, step: int = 1) -> RegionGraph:
    """Cut each rectangle at every multiple of `step`, across and down (Poon and Domingos, 2011).

    The cells of step × step pixels are quad trees. The number of paths to a pixel grows
    exponentially with the number of cells, so only coarse grids give unitary circuits.
    """
    step = require_size("step", step)
    rows, columns = (-(-side // step) for side in _shape(height, width))
    count = rows * (rows + 1) * columns * (columns + 1) * (rows + columns - 2) // 12
    if count > MAX_PARTITIONS:
        raise ValueError(
            f"A Poon-Domingos graph of {rows}×{columns} cells has {count:,} partitions; the limit "
            f"is {MAX_PARTITIONS:,}. Use a larger step."
        )

    def rule(patch: _Patch) -> list[list[_Patch]]:
        cuts = [(axis, at) for axis in patch.axes() for at in range(step, patch.length(axis), step)]
        return [patch.cut(axis, at) for axis, at in cuts] or [patch.halve(patch.axes()[0])]

    return _image(height, width, rule)


def _shape(height: int, width: int) -> tuple[int, int]:
    height, width = require_size("height", height), require_size("width", width)
    require_size("height × width", height * width)
    return height, width


def _image(
    height: int, width: int, cuts: Callable[[_Patch], list[list[_Patch]]], state: int = 0
) -> RegionGraph:
    height, width = _shape(height, width)

    def rule(patch: _Patch) -> Leaf | list[list[_Patch]]:
        return cuts(patch) if patch.axes() else Leaf(patch.rows[0] * width + patch.columns[0])

    return unfold(_Patch(range(height), range(width), state), rule)
