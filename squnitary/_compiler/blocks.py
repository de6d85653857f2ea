"""Loops over rows inside a program, so that neither memory nor wasted work grows with the batch.

`by_blocks` takes all rows, in a loop of known length. `for_tiles` takes only those that are
selected, in a loop that runs as long as they need. A GPU waits for the host after each such trip.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.export import is_symbolic_dim

from squnitary._jax import Tree, varying_like

Carry = TypeVar("Carry")
Length = Any  # an integer, or a symbolic one under `jax.export`


def by_blocks(
    function: Callable[[Tree], Tree],
    rows: int,
    arguments: Tree,
    axis: int = -1,
    interleaved: bool = True,
) -> Tree:
    """Apply `function` to blocks of `rows` rows.

    Arguments have their rows on `axis`, or length 1 there if all rows agree. Results have them on
    their first. An interleaved block takes every n-th row, which leaves rows sharded as they
    were. Blocks of consecutive rows spare a copy of large arguments and results.
    """
    batch = count_rows(arguments, axis)
    if not batch:
        return _without_rows(function, arguments, axis)
    if not is_symbolic_dim(batch) and batch <= rows:
        return function(arguments)
    blocks = -(-batch // rows)
    per_row, shared = eqx.partition(arguments, lambda array: array.shape[axis] == batch)

    def cut(array: Array) -> Array:
        position = axis % array.ndim
        array = _resized(array, position, blocks * rows)
        split = (rows, blocks) if interleaved else (blocks, rows)
        array = array.reshape(*array.shape[:position], *split, *array.shape[position + 1 :])
        return jnp.moveaxis(array, position + 1 if interleaved else position, 0)

    def join(result: Array) -> Array:
        result = result.swapaxes(0, 1) if interleaved else result
        return _resized(result.reshape(blocks * rows, *result.shape[2:]), 0, batch)

    results = jax.lax.map(
        lambda block: function(eqx.combine(block, shared)), jax.tree.map(cut, per_row)
    )
    return jax.tree.map(join, results)


def sum_by_blocks(
    add: Callable[[Carry, Array], Carry], size: int, rows: int, start: Carry
) -> Carry:
    """`total = add(total, tile)` for all tiles of `size` consecutive rows. See `first_rows`."""
    tiles = jnp.arange(-(-rows // size) * size, dtype=jnp.int32).reshape(-1, size)
    return jax.lax.scan(lambda total, tile: (add(total, tile), None), start, tiles)[0]


def first_rows(selected: Array, size: int) -> Array:
    """A *tile*: the numbers (…, size) of the first rows that are `selected` (…, rows).

    Where there are too few, it is filled with distinct numbers past the last row. A gather clips
    those to the last row, and a scatter drops them.
    """
    numbers = jnp.arange(selected.shape[-1], dtype=jnp.int32)
    return jnp.sort(jnp.where(selected, numbers, len(numbers) + numbers))[..., :size]


def after(tile: Array, rows: int) -> Array:
    """(…, rows): which rows come after those of a tile."""
    return jnp.arange(rows, dtype=jnp.int32) > tile[..., -1:]


def for_tiles(
    selected: Array,
    size: int,
    body: Callable[[Carry, Array], Carry],
    carry: Carry,
    groups: Array | None = None,
) -> Carry:
    """`carry = body(carry, tile)` for tiles that cover the `selected` (…, rows).

    With `groups` (rows,), all rows of a tile are in one group.
    """

    def next_tile(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        remaining, carry = state
        eligible = remaining
        if groups is not None:
            eligible &= groups == groups[jax.lax.argmax(remaining, 0, jnp.int32)]
        tile = first_rows(eligible, size)
        return remaining & (~eligible | after(tile, selected.shape[-1])), body(carry, tile)

    start = selected, varying_like(carry, selected)
    return jax.lax.while_loop(lambda state: state[0].any(), next_tile, start)[1]


def count_rows(tree: Tree, axis: int = -1) -> int:
    """Of arrays that each have either all the rows, or one that all share."""
    lengths = {leaf.shape[axis] for leaf in jax.tree.leaves(tree)} - {1}
    return lengths.pop() if lengths else 1


def rows_of(tree: Tree, tile: Array) -> Tree:
    """A tile's rows of arrays that have theirs on the last axis, or one for all."""

    def take(array: Array) -> Array:
        return array if array.shape[-1] == 1 else jnp.take(array, tile, axis=-1, mode="clip")

    return jax.tree.map(take, tree)


def with_rows(tree: Tree, tile: Array, new: Tree) -> Tree:
    """Arrays that have their rows on the first axis, with those of a tile replaced."""

    def put(array: Array, rows: Array) -> Array:
        return array.at[tile].set(rows, mode="drop", unique_indices=True)

    return jax.tree.map(put, tree, new)


def _resized(array: Array, axis: int, length: Length) -> Array:
    """Cut, or filled up with copies of the last row, which cost what it does and are as valid."""
    if is_symbolic_dim(length):
        return jnp.take(array, jnp.arange(length), axis, mode="clip")
    extra = [(0, 0)] * array.ndim
    extra[axis] = 0, max(length - array.shape[axis], 0)
    return jax.lax.slice_in_dim(jnp.pad(array, extra, mode="edge"), 0, length, axis=axis)


def _without_rows(function: Callable[[Tree], Tree], arguments: Tree, axis: int) -> Tree:
    """Empty results, shaped like those for one row."""

    def one_row(array: Array) -> jax.ShapeDtypeStruct:
        shape = list(array.shape)
        shape[axis] = 1
        return jax.ShapeDtypeStruct(shape, array.dtype)

    shapes = jax.eval_shape(function, jax.tree.map(one_row, arguments))
    return jax.tree.map(lambda like: jnp.zeros((0, *like.shape[1:]), like.dtype), shapes)
