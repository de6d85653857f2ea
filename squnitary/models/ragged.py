"""Sequences of different lengths, stored end to end."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from jax import Array

from squnitary._compiler.rows import to_device
from squnitary.models.arguments import as_numpy, rank

Sequences = Any  # one sequence, a list of them, or a table in which NaN follows the end of a row

_LEAST_LENGTH = 16


def is_ragged(data: Any) -> bool:
    """Whether `data` holds its sequences one by one, as a list does, and is no table."""
    is_column = getattr(data, "dtype", None) == np.dtype(object) and data.ndim == 1
    return is_column or isinstance(data, list | tuple)


def is_batch(data: Any) -> bool:
    """Whether `data` is several sequences, and not one."""
    if is_ragged(data):
        return any(rank(first) for first, _ in zip(data, range(1), strict=False))
    return rank(data) > 1


def finish_sequences(answer: Any, x: Sequences) -> Array:
    """The answer as a JAX array, without its row axis if x is a single sequence."""
    return to_device(answer if is_batch(x) else answer[0])


@dataclass(frozen=True, eq=False)
class Ragged:
    """It reads as a lazy table whose rows are filled up with NaN.

    That table's length is a power of two, so that other data rarely needs another compilation.
    """

    symbols: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray  # up to each one's last symbol
    has_gap: np.ndarray  # whether NaN comes before that

    @classmethod
    def of(cls, name: str, data: Any) -> Self:
        """From one sequence, a list of them, or a table. NaN is a gap, or follows an end.

        Raises:
            ValueError: for anything but real numbers.
        """
        if not is_batch(data):
            data = [data]
        if is_ragged(data):
            rows = [
                _as_floats(f"Row {number} of {name}", row, 1) for number, row in enumerate(data)
            ]
            symbols = np.concatenate(rows)
            sizes = np.array([len(row) for row in rows])
        else:
            table = _as_floats(name, data, 2)
            symbols = table.ravel()
            sizes = np.full(len(table), table.shape[1])
        starts = np.cumsum(sizes) - sizes
        known = np.flatnonzero(~np.isnan(symbols))
        first, stop = np.searchsorted(known, [starts, starts + sizes])
        lengths = np.where(stop > first, np.append(-1, known)[stop] + 1 - starts, 0)
        return cls(symbols, starts, lengths, stop - first < lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def shape(self) -> tuple[int, int]:
        longest = int(self.lengths.max(initial=_LEAST_LENGTH))
        return len(self), 1 << (longest - 1).bit_length()

    @property
    def dtype(self) -> np.dtype:
        return self.symbols.dtype

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return self.window(rows, 0, self.shape[1])

    def window(self, rows: slice | np.ndarray, first: int, size: int) -> np.ndarray:
        """(rows, size): their symbols from the position `first` on."""
        positions = first + np.arange(size)
        is_inside = positions < self.lengths[rows, None]
        window = np.full(is_inside.shape, np.nan)
        window[is_inside] = self.symbols[(self.starts[rows, None] + positions)[is_inside]]
        return window

    def place(self, index: int) -> tuple[int, int]:
        """The row of `symbols[index]`, and its position there."""
        row = int(np.searchsorted(self.starts, index, side="right")) - 1
        return row, index - int(self.starts[row])


def _as_floats(name: str, value: Any, axes: int) -> np.ndarray:
    array = as_numpy(name, value)
    if array.dtype.kind not in "biufV":
        raise ValueError(
            f"{name} must hold real numbers, not {array.dtype}. For text, number its characters: "
            "[alphabet.index(character) for character in text]."
        )
    if array.ndim != axes:
        raise ValueError(f"{name} has shape {array.shape}, but a sequence has one axis.")
    return array.astype(float)
