"""Rows and conditions in the circuit's terms: a state, or a run of states, for each variable."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from squnitary.tables.columns.inference import require_column
from squnitary.tables.columns.kinds import Categories, Column, Ignored, Numbers

MAX_CELLS = 100_000_000  # drawn at once
MAX_RANGES = 6  # each may triple the number of boxes
_BLOCK_ROWS = 256  # every batch has this size, so that a query compiles once
_NARROW = 1e-8  # a range with less probability than this counts as a point

Run = tuple[float, float, float]  # the first and the last state, and the share of each that counts


def variables(columns: Sequence[Column]) -> list[Categories | Numbers]:
    """The columns that the circuit has a variable for, in its order."""
    return [c for c in columns if not isinstance(c, Ignored) and c.kind != "constant"]


def blocks(rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some of the row numbers at a time, and the same repeated to fill a batch."""
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = rows[start : start + _BLOCK_ROWS]
        yield block, np.resize(block, _BLOCK_ROWS)


@dataclass(frozen=True)
class Evidence:
    """Boxes of states. The probability of one is the circuit's, times exp(`log_factor`).

    `states` is (boxes, variables), and NaN where a variable is not fixed. Such a variable runs from
    `lower` to `upper`, if there are bounds.
    """

    states: np.ndarray
    log_factor: np.ndarray
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None

    @classmethod
    def of_rows(cls, columns: Sequence[Column], frame: pd.DataFrame) -> Self:
        """A box for each row."""
        if absent := [c.name for c in variables(columns) if c.name not in frame.columns]:
            raise ValueError(
                f"The table has no column {absent[0]!r}, which the model needs. Rename or add it; "
                f"it may be empty. The table has {', '.join(map(repr, frame.columns[:12]))}."
            )
        used = [c for c in columns if not isinstance(c, Ignored) and c.name in frame.columns]
        encoded = {c.name: c.encode(frame.loc[:, c.name]) for c in used}
        states = np.stack([encoded[c.name].states for c in variables(columns)], 1, dtype=np.float32)
        return cls(states, np.sum([cells.log_factor for cells in encoded.values()], axis=0))

    @classmethod
    def of_conditions(cls, columns: Sequence[Column], given: Mapping[str, Any]) -> Self:
        """Disjoint boxes that make up the conditions: a range covers its end bins only in part."""
        runs = {name: _runs(modelled(columns, name), value) for name, value in given.items()}
        if (ranges := sum(map(is_range, given.values()))) > MAX_RANGES:
            raise ValueError(f"There are {ranges} ranges, and the limit is {MAX_RANGES}.")
        choices = [runs.get(c.name, [(-np.inf, np.inf, 1.0)]) for c in variables(columns)]
        lower, upper, shares = np.array(list(itertools.product(*choices))).transpose(2, 0, 1)
        lower, upper = lower.astype(np.float32), upper.astype(np.float32)
        if ranges:
            return cls(np.full_like(lower, np.nan), np.log(shares).sum(axis=1), lower, upper)
        return cls(np.where(lower == upper, lower, np.nan), np.zeros(1))

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, rows: Any) -> Self:
        bounds = {name: bound[rows] for name, bound in self.bounds.items()}
        return type(self)(self.states[rows], self.log_factor[rows], **bounds)

    @property
    def bounds(self) -> dict[str, Any]:
        return {} if self.lower is None else {"lower": self.lower, "upper": self.upper}


def modelled(columns: Sequence[Column], name: str) -> Categories | Numbers:
    require_column(name, [column.name for column in columns])
    column = next(column for column in columns if column.name == name)
    if isinstance(column, Ignored):
        raise ValueError(f"Column {name!r} is {column.describe()}.")
    return column


def is_range(value: Any) -> bool:
    return isinstance(value, tuple | list)


def parse_range(column: Numbers, value: Any) -> tuple[float, float]:
    """A (low, high) pair in the column's unit. An end that is None is open."""
    if len(value) != 2:
        raise ValueError(f"A range for {column.name!r} is (low, high), not {value!r}.")
    low, high = (
        default if end is None or end == default else column.parse(_cell(column, end))[0]
        for end, default in zip(value, (-np.inf, np.inf), strict=True)
    )
    if column.transform.integer:
        low, high = np.ceil(low), np.floor(high)
    if not low <= high:
        raise ValueError(f"No value of {column.name!r} lies from {value[0]} to {value[1]}.")
    return float(low), float(high)


def range_levels(column: Numbers, value: Any) -> tuple[float, float]:
    """The levels of the column's transform between which a range lies."""
    low, high = np.array(parse_range(column, value))[:, None]
    lower, upper = np.clip(column.transform.interval(low, high), 0, 1)[:, 0].tolist()
    return (lower, upper) if upper - lower > _NARROW else (lower, lower)


def _runs(column: Categories | Numbers, value: Any) -> list[Run]:
    if not is_range(value):
        state = _state(column, value)
        return [(state, state, 1.0)]
    if isinstance(column, Categories):
        raise ValueError(f"Column {column.name!r} is {column.kind}: give it one value.")
    lower, upper = range_levels(column, value)
    if lower == upper:
        state = float(np.searchsorted(column.edges[1:-1], lower))
        return [(state, state, 1.0)]
    shares = np.diff(np.clip(column.edges, lower, upper)) / column.masses
    runs = [list(run) for _, run in itertools.groupby(range(len(shares)), shares.__getitem__)]
    return [(run[0], run[-1], shares[run[0]]) for run in runs if shares[run[0]] > 0]


def _state(column: Categories | Numbers, value: Any) -> float:
    cell = _cell(column, value)
    if cell.isna().any():
        raise ValueError(f"The condition on {column.name!r} has no value. Leave it out.")
    if isinstance(column, Categories) and np.isnan(column.parse(cell)[0]):
        raise ValueError(
            f"Column {column.name!r} never held {value!r} in training, so nothing is known given "
            f"it. Its values are {column.describe()}."
        )
    if column.kind == "integer" and column.parse(cell)[0] % 1:
        raise ValueError(f"Column {column.name!r} holds integers, and {value} is not one.")
    return float(column.encode(cell).states[0])


def _cell(column: Column, value: Any) -> pd.Series:
    return pd.Series([value], pd.Index([None], dtype=object), name=column.name, dtype=object)
