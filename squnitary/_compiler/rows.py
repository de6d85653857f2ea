"""The row batcher: how a batch of any size, wherever it lies, reaches a jitted query.

Concrete rows go in *pieces*, so that memory stays bounded and Ctrl-C is noticed between two of
them. Each size of piece is a compiled program, which keeps about a hundred memory maps for as long
as it is cached, and Linux allows 65,530. So pieces are padded to a few standard sizes.

An array in a CPU's memory is cut and padded by NumPy, which neither copies nor compiles. An array
on an accelerator stays there. Traced rows, and rows on several devices, go in one call.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.sharding import NamedSharding, PartitionSpec

from squnitary._compiler.blocks import by_blocks, count_rows
from squnitary._compiler.numbers import Array, namespace
from squnitary._jax import Tree, standard_promotion, varying_like

PIECE_VALUES = 1 << 22  # a larger batch is read and sent to the device piece by piece
MAX_PIECE_ROWS = 8192
_EXPORTED_ROWS = 64  # in a block of a batch whose size is symbolic
_LEAST_SIZE = 8  # after a single row

Query = Callable[[Tree, Tree], Tree]


def by_rows(query: Query, shared: Tree, per_row: Tree, most: int | None = None) -> Tree:
    """`query(shared, per_row)`, for a query that answers each row whatever the others are.

    Args:
        query: a jitted function, whose answer has the rows on the first axis of each array.
        shared: what all rows have in common, such as the weights.
        per_row: arrays with the rows on their first axis, or with one row that stands for all.
        most: a bound on the rows of a piece, beside that of `PIECE_VALUES`.

    Returns:
        The answer: in NumPy if it was computed in pieces on a CPU, and otherwise in JAX.
    """
    return join_rows(in_pieces(query, shared, per_row, most))


@standard_promotion
def in_pieces(query: Query, shared: Tree, per_row: Tree, most: int | None = None) -> list[Tree]:
    """As `by_rows`, for an answer so large that it is better left in its pieces."""
    rows = count_rows(per_row, 0)
    if is_symbolic_dim(rows):  # plans need a number of rows
        return [by_blocks(partial(query, shared), _EXPORTED_ROWS, per_row, 0, interleaved=False)]
    if not can_run_in_pieces((shared, per_row)):
        return [_in_one_program(query, shared, per_row)]
    per_row = on_host(per_row)
    pieces = -(-rows // min(_most_rows(per_row), most or rows))
    size = standard_size(-(-rows // pieces))

    def padded(whole: Array, piece: Array) -> Array:
        """Filled up with copies of the last row, which are as valid as it is."""
        if len(whole) == 1 or len(piece) == size:
            return piece
        return piece[np.minimum(np.arange(size), len(piece) - 1)]

    def answer(first: int, piece: Tree) -> Tree:
        arrays = query(shared, jax.tree.map(padded, per_row, piece))
        # Waiting for each piece keeps an accelerator's queue short, so that Ctrl-C ends the work.
        arrays = on_host(jax.block_until_ready(arrays) if pieces > 1 else arrays)
        return jax.tree.map(lambda array: array[: rows - first], arrays)

    return [answer(first, piece) for first, piece in runs(per_row, size)]


def runs(per_row: Tree, most: int | None = None) -> Iterator[tuple[int, Tree]]:
    """Consecutive runs of the rows, each after the number of its first row. They are not padded.

    A run has `most` rows, or by default about `PIECE_VALUES` values. An array of one row goes whole
    into every run.
    """
    rows = count_rows(per_row, 0)
    size = most or _most_rows(per_row)

    def cut(first: int, array: Array) -> Array:
        return array if len(array) == 1 else array[first : first + size]

    for first in range(0, rows, size):
        yield first, jax.tree.map(partial(cut, first), per_row)


def join_rows(pieces: list[Tree]) -> Tree:
    """Undo `in_pieces`."""
    if len(pieces) == 1:
        return pieces[0]
    return jax.tree.map(lambda *arrays: namespace(*arrays).concatenate(arrays), *pieces)


def standard_size(rows: int) -> int:
    """The least of 1, 8, 16, 24, 32, 48, 64, 96, 128, … that holds the rows."""
    if rows == 1:
        return 1
    step = max(_LEAST_SIZE, (1 << (rows - 1).bit_length()) // 4)
    return -(-rows // step) * step


def on_host(tree: Tree) -> Tree:
    """The tree with a NumPy view of each array that one CPU holds. Other arrays stay."""
    return jax.tree.map(lambda leaf: np.asarray(leaf) if is_on_host(leaf) else leaf, tree)


def to_device(tree: Tree) -> Tree:
    """The tree as JAX arrays. NumPy's go to the default device."""
    return jax.tree.map(lambda a: a if isinstance(a, jax.Array) else jax.device_put(a), tree)


def is_on_host(array: Array) -> bool:
    """Whether NumPy can read it without a transfer."""
    if not isinstance(array, jax.Array):
        return True
    return _is_known(array) and [device.platform for device in array.devices()] == ["cpu"]


def is_concrete(tree: Tree) -> bool:
    """Whether the values can be read now, by this process."""
    return all(map(_is_known, jax.tree.leaves(tree)))


def can_run_in_pieces(arguments: tuple[Tree, Tree]) -> bool:
    """Whether a query's shared arguments and its rows are concrete, each on a single device."""
    if not is_concrete(arguments) or not count_rows(arguments[1], 0):
        return False
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
    if any(len(array.devices()) > 1 for array in arrays):
        return False
    return not is_inside_jit()


def is_inside_jit() -> bool:
    """Whether a caller's `jit` is tracing, in which even an operation on constants is traced."""
    return not is_concrete(_zero())


def _is_known(leaf: object) -> bool:
    is_traced = isinstance(leaf, jax.core.Tracer)  # pyright: ignore[reportAttributeAccessIssue]
    return not is_traced and getattr(leaf, "is_fully_addressable", True)


@jax.jit
def _zero() -> jax.Array:
    return jnp.zeros((), jnp.int32)


def _most_rows(per_row: Tree) -> int:
    """Of a piece: a power of two."""
    values = max(math.prod(array.shape[1:]) for array in jax.tree.leaves(per_row))
    return min(max(1 << (PIECE_VALUES // max(values, 1)).bit_length() >> 1, 256), MAX_PIECE_ROWS)


def _in_one_program(query: Query, shared: Tree, per_row: Tree) -> Tree:
    """`query(shared, per_row)`, also inside `shard_map` and for arrays with explicit shardings."""
    arguments = varying_like((shared, per_row), (shared, per_row))
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
    sharded = [array for array in arrays if any(jax.typeof(array).sharding.spec)]
    if not sharded:
        return query(*arguments)
    # The kernels know nothing of sharding. So each device gets all weights, and answers its rows.
    first_axes = [jax.typeof(leaf).sharding.spec[0] for leaf in jax.tree.leaves(per_row)]
    divided = PartitionSpec(next(filter(None, first_axes), None))
    whole = PartitionSpec()
    specs = (
        jax.tree.map(lambda _: whole, shared),
        jax.tree.map(lambda leaf: whole if len(leaf) == 1 else divided, per_row),
    )
    # Only a traced array's type says where it lies.
    mesh = getattr(sharded[0], "sharding", jax.typeof(sharded[0]).sharding).mesh
    placed = jax.sharding.reshard(arguments, jax.tree.map(partial(NamedSharding, mesh), specs))
    mapped = jax.shard_map(query, mesh=mesh, in_specs=specs, out_specs=divided, check_vma=False)
    return mapped(*placed)
