"""Selections of a table's rows. The table is read a block at a time, and never copied whole."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from squnitary.models import Mixture, Model

BLOCK_VALUES = 2**20


@dataclass(frozen=True, eq=False)
class Rows:
    """The rows `index` of `source`, which may be memory-mapped. Errors call them `name`."""

    source: np.ndarray
    index: np.ndarray
    name: str

    @classmethod
    def of(cls, data: Any, name: str) -> Self:
        if isinstance(data, cls):
            return data
        if np.ma.is_masked(data):
            raise ValueError(f"{name} is a masked array. Mark missing values with NaN instead.")
        source = np.asarray(data)
        if source.dtype.kind not in "biuf":
            raise ValueError(f"{name} must hold real numbers, not values of type {source.dtype}.")
        if source.ndim != 2 or not source.size:
            raise ValueError(
                f"{name} has shape {source.shape}; it must be (rows, variables) with at least "
                "one row. Flatten images with x.reshape(len(x), -1)."
            )
        return cls(source, np.arange(len(source)), name)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, positions: slice | np.ndarray) -> Self:
        return type(self)(self.source, self.index[positions], self.name)

    def read(self) -> np.ndarray:
        return self.source[self.index]

    def blocks(self, size: int | None = None) -> Iterator[Self]:
        size = size or max(1, BLOCK_VALUES // self.source.shape[1])
        return (self[start : start + size] for start in range(0, len(self), size))

    def split(self, count: int, rng: np.random.Generator) -> tuple[Self, Self]:
        """`count` rows drawn at random, and the others. Both keep the order of the source."""
        drawn = np.zeros(len(self), bool)
        drawn[rng.choice(len(self), min(count, len(self)), replace=False)] = True
        return self[drawn], self[~drawn]

    def sample(self, count: int, rng: np.random.Generator) -> Self:
        return self.split(count, rng)[0]

    def digest(self) -> str:
        digest = hashlib.sha256()
        for block in self.blocks():
            digest.update(block.read().tobytes())
        return f"{len(self)} rows of {self.source.dtype} with hash {digest.hexdigest()[:16]}"


@dataclass(frozen=True)
class Strata:
    """Valid rows, divided by the query that they need: `log_prob` or the dearer `log_marginal`."""

    complete: Rows
    incomplete: Rows

    def __len__(self) -> int:
        return len(self.complete) + len(self.incomplete)


def stratify(rows: Rows, model: Model | Mixture) -> Strata:
    """Check every value against the model's bases, and find the rows that have a NaN."""
    holes = []
    for block in rows.blocks():
        values = block.read()
        try:
            model.validate(values)
        except ValueError:
            _raise_for_first_bad_row(block, model)
            raise
        holes.append(np.isnan(values).any(axis=1))
    incomplete = np.concatenate(holes)
    return Strata(rows[~incomplete], rows[incomplete])


def _raise_for_first_bad_row(rows: Rows, model: Model | Mixture) -> None:
    for row in rows.blocks(1):
        try:
            model.validate(row.read())
        except ValueError as error:
            raise ValueError(f"Row {row.index[0]} of {rows.name}: {error}") from None
