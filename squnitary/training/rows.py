"""Selections of a table's rows, and batches of them. A table is never copied whole.

Every batch of a run has one shape, so that the run needs one compilation.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from squnitary._compiler.rows import runs
from squnitary.models.arguments import as_numpy, in_native_order
from squnitary.models.protocol import PyTree

BLOCK_VALUES = 2**20  # that are read at once
ALIGNMENT = 8  # rows lie on the minor axis of the kernels, so fill whole vector registers


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows `index` of `source`. Errors call them `name`.

    The source is an array, which may be memory-mapped or lazy. For a loss of the user's own it may
    be a tuple or a dictionary of such. `row_weights` has an entry for each row of the source.
    """

    source: PyTree
    index: np.ndarray
    name: str
    row_weights: np.ndarray | None = None

    @classmethod
    def of(cls, data: Any, name: str) -> Self:
        """A table (rows, variables)."""
        if isinstance(data, cls):
            return data
        source = _as_array(data, name, "biuf")
        if len(source.shape) != 2 or not math.prod(source.shape):
            raise ValueError(
                f"{name} has shape {source.shape}; it must be (rows, variables) with at least "
                "one row. Flatten images with x.reshape(len(x), -1)."
            )
        return cls(source, np.arange(source.shape[0]), name)

    @classmethod
    def of_any_shape(cls, data: PyTree, name: str) -> Self:
        """An array of rows, or a tuple or dictionary of such. A list is an array."""
        if isinstance(data, cls):
            return data
        arrays, structure = jax.tree.flatten(data, is_leaf=lambda node: isinstance(node, list))
        arrays = [_as_array(array, name, "biufc") for array in arrays]
        shapes = [array.shape for array in arrays]
        if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
            raise ValueError(
                f"The arrays of {name} have the shapes {shapes}. They must all have the same "
                "number of rows, and at least one."
            )
        return cls(structure.unflatten(arrays), np.arange(shapes[0][0]), name)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, positions: slice | np.ndarray) -> Self:
        return replace(self, index=self.index[positions])

    @property
    def row_size(self) -> int:
        """Numbers in one row."""
        return max(1, sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(self.source)))

    @property
    def counted(self) -> np.ndarray:
        """For each row True, or its weight."""
        if self.row_weights is None:
            return np.ones(len(self), bool)
        return self.row_weights[self.index]

    def weighted(self, weights: ArrayLike | None, name: str) -> Self:
        """The rows whose weight is not zero, with those weights. With None, all as they are."""
        if weights is None:
            return self
        weights = as_numpy(name, weights)
        if weights.shape != (len(self),) or weights.dtype.kind not in "biuf":
            raise ValueError(
                f"{name} must hold one real number for each of the {len(self):,} rows of "
                f"{self.name}, not {weights.dtype} of shape {weights.shape}."
            )
        for row in np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))[:1]:
            raise ValueError(f"{name} holds {weights[row]} for row {row}; it must be at least 0.")
        if not weights.any():
            raise ValueError(f"{name} is zero for every row.")
        row_weights = np.zeros(self.index.max() + 1)
        row_weights[self.index] = weights / weights.max()
        return replace(self, row_weights=row_weights)[weights > 0]._normalised()

    def read(self) -> PyTree:
        """The values, in memory."""
        return jax.tree.map(lambda leaf: _read(leaf, self.index), self.source)

    def blocks(self, size: int | None = None) -> Iterator[Self]:
        """The rows in order, `size` at a time or as many as hold `BLOCK_VALUES` numbers."""
        size = size or max(1, BLOCK_VALUES // self.row_size)
        return (replace(self, index=index) for _, index in runs(self.index, size))

    def split(self, count: int, rng: np.random.Generator) -> tuple[Self, Self]:
        """`count` rows drawn at random, and the others. Both keep the order of the source."""
        drawn = np.zeros(len(self), bool)
        drawn[rng.choice(len(self), min(count, len(self)), replace=False)] = True
        return self[drawn]._normalised(), self[~drawn]._normalised()

    def sample(self, count: int, rng: np.random.Generator) -> Self:
        """Up to `count` rows, drawn at random."""
        return self.split(count, rng)[0]

    def digest(self) -> str:
        """The text by which a checkpoint knows these rows."""
        digest = hashlib.sha256()
        for block in self.blocks():
            for values in jax.tree.leaves(block.read()):
                digest.update(values.tobytes())
        weighted = ""
        if self.row_weights is not None:
            digest.update(self.counted.astype(np.float32).tobytes())
            weighted = "weighted "
        dtypes = " and ".join(str(leaf.dtype) for leaf in jax.tree.leaves(self.source))
        return f"{len(self)} {weighted}rows of {dtypes} with hash {digest.hexdigest()[:16]}"

    def _normalised(self) -> Self:
        """With weights of mean 1, so that a sum over the rows divided by their number is a mean."""
        if self.row_weights is None or not len(self):
            return self
        return replace(self, row_weights=self.row_weights / self.counted.mean())


class Strata(NamedTuple):
    """Checked rows, divided by whether a value is missing. Complete rows take a quicker pass."""

    complete: Rows
    incomplete: Rows


class Batch(NamedTuple):
    """The rows of several steps, as `Stepper.run` takes them.

    Attributes:
        x: (steps, rows, variables). For a loss of your own, any pytree of (steps, rows, …).
        counted: (steps, rows), false for the rows that only fill the shape. Numbers in its place
            weigh the rows.

    Example:
        >>> Batch(x[:128].reshape(4, 32, -1), counted=np.ones((4, 32), bool))
    """

    x: PyTree
    counted: Any


def fill(
    groups: Sequence[Rows], steps: int, size: int, spare: Rows, dtype: np.dtype | None
) -> Batch:
    """One group of rows for each step, filled up to `size` with copies of the first of `spare`."""
    index = np.full((steps, size), spare.index[0])
    counted = np.zeros((steps, size), bool if spare.row_weights is None else np.float32)
    for step, group in enumerate(groups):
        index[step, : len(group)] = group.index
        counted[step, : len(group)] = group.counted

    def by_step(values: np.ndarray) -> np.ndarray:
        return in_native_order(np.asarray(values, dtype)).reshape(steps, size, *values.shape[1:])

    # One read serves all the steps, which spares a lazy array.
    return Batch(jax.tree.map(by_step, replace(spare, index=index.ravel()).read()), counted)


def round_up(rows: int, devices: int) -> int:
    """The least number of rows that is aligned, and that the devices can divide."""
    multiple = math.lcm(ALIGNMENT, devices)
    return -(-rows // multiple) * multiple


def _as_array(data: Any, name: str, kinds: str) -> Any:
    """A NumPy array, or a lazy one such as HDF5's or Zarr's, which stays unread."""
    is_lazy = isinstance(getattr(data, "dtype", None), np.dtype) and hasattr(data, "__getitem__")
    in_memory = isinstance(data, np.ndarray | jax.Array) or hasattr(data, "iloc")
    array = data if is_lazy and not in_memory else as_numpy(name, data)
    first = np.asarray(array[:1]) if array.shape else array
    if first.dtype.kind not in kinds:
        raise ValueError(f"{name} must hold real numbers, not values of type {first.dtype}.")
    return array


def _read(array: Any, index: np.ndarray) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array[index]
    # HDF5 takes each row once and in order, and is far quicker with a slice.
    distinct, places = np.unique(index, return_inverse=True)
    pieces = [np.empty((0, *array.shape[1:]), array.dtype)]
    for block in Rows(array, distinct, "").blocks():
        first = int(block.index[0])
        stop = int(block.index[-1]) + 1
        if stop - first <= 2 * len(block):
            pieces.append(np.asarray(array[first:stop])[block.index - first])
        else:
            pieces.append(np.asarray(array[block.index]))
    return np.concatenate(pieces)[places]
