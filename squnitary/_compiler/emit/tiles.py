"""Work on some rows of some lanes, in a loop that runs only as long as they need.

A tile is a few rows of a few lanes. Its shape is fixed, so which rows it takes is data, and one
compiled loop serves every mask.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit.varying import varying_like
from squnitary._compiler.lower.targets import Target

_LEAST_ROWS = 4
_TILES_IN_A_BLOCK = 8  # at least; where one row needs the work, a tile's other rows are wasted


class Tile(NamedTuple):
    """With `lanes` and `rows` None, it is every row of every lane, and needs no gather."""

    selected: Array  # (lanes, rows): false for the rows that only fill the shape
    lanes: Array | None = None  # (lanes,)
    rows: Array | None = None  # (lanes, rows); past the end where not selected

    def of_lanes(self, tree: Any) -> Any:
        """The tile's entries of arrays that have one for each lane."""
        lanes = self.lanes
        if lanes is None:
            return tree
        return jax.tree.map(lambda array: jnp.take(array, lanes, 0, mode="clip"), tree)

    def take(self, table: Array, slots: Any = None) -> Array:
        """The tile's rows of a (slots, rows, …) table, at a slot for each of its lanes."""
        return table.at[self._index(slots)].get(mode="clip", wrap_negative_indices=False)

    def put(self, table: Array, slots: Any, values: Array) -> Array:
        return table.at[self._index(slots)].set(values, mode="drop", wrap_negative_indices=False)

    def add(self, table: Array, slots: Any, values: Array) -> Array:
        """Slots past the end of the table are left out."""
        return table.at[self._index(slots)].add(values, mode="drop", wrap_negative_indices=False)

    def _index(self, slots: Any) -> Any:
        """With no slots, the table has an entry for each of the tile's own lanes."""
        if self.rows is None:
            return ... if slots is None else slots
        return (jnp.arange(len(self.rows)) if slots is None else slots)[:, None], self.rows


def tile_shape(lanes: int, rows: int, flops: int, target: Target) -> tuple[int, int]:
    """Lanes and rows for work of `flops` a row, enough to outweigh the fixed cost of a step."""
    wanted = max(target.step_flops // flops, 1)
    most_rows = max(rows // _TILES_IN_A_BLOCK, _LEAST_ROWS)
    tile_rows = min(max(1 << wanted.bit_length(), _LEAST_ROWS), most_rows, rows)
    return min(max(wanted // (2 * tile_rows), 1), lanes), tile_rows


def for_tiles(
    selected: Array, shape: tuple[int, int] | None, body: Callable[[Any, Tile], Any], carry: Any
) -> Any:
    """Run `body` on tiles that cover `selected` (lanes, rows); with no shape, once on all."""
    if shape is None:
        return body(carry, Tile(selected))
    tile_lanes, tile_rows = shape
    past_the_end = selected.shape[1]

    def next_tile(state: tuple[Array, Any]) -> tuple[Array, Any]:
        remaining, carry = state
        _, lanes = jax.lax.top_k(remaining.max(1), tile_lanes)
        flags, rows = jax.lax.top_k(remaining[lanes], tile_rows)
        tile = Tile(flags > 0, lanes, jnp.where(flags > 0, rows, past_the_end))
        return tile.put(remaining, lanes, jnp.zeros_like(flags)), body(carry, tile)

    # The mask is held as float32, the one type for which XLA's CPU backend has a quick top-k.
    start = selected.astype(jnp.float32), varying_like(carry, selected)
    return jax.lax.while_loop(lambda state: state[0].max() > 0, next_tile, start)[1]
