"""Rows and conditions in the circuit's terms: a state, or a run of states, for each variable."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from squnitary.tables.columns.kinds import Categories, Column, Ignored, Numbers, Range, as_cell
from squnitary.tables.columns.names import require_column
from squnitary.tables.columns.pairs import gap_columns, with_gaps
from squnitary.tables.notes import listed

MAX_CELLS = 100_000_000  # drawn at once
MAX_RANGES = 6  # each may triple the number of boxes
_NARROWEST_RANGE = 1e-8  # a range with less probability than this counts as a point


class _Run(NamedTuple):
    """Consecutive states, of each of which a condition covers the same fraction."""

    first: float
    last: float
    fraction: float = 1.0


def variables(columns: Sequence[Column]) -> list[Categories | Numbers]:
    """The columns that the circuit has a variable for, in its order."""
    return [c for c in columns if not isinstance(c, Ignored) and c.kind != "constant"]


@dataclass(frozen=True)
class Evidence:
    """Boxes of states. The probability of one is the circuit's, times exp(`log_factor`).

    Attributes:
        states: (boxes, variables), with NaN where a variable is not fixed.
        log_factor: (boxes,).
        lower: (boxes, variables), the first state of a variable that is not fixed, or None.
        upper: Its last state, likewise.
    """

    states: np.ndarray
    log_factor: np.ndarray
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None

    @classmethod
    def of_rows(cls, columns: Sequence[Column], frame: pd.DataFrame, scoring: bool = False) -> Self:
        """A box for each row.

        Args:
            columns: The model's columns.
            frame: The rows.
            scoring: Whether the boxes must give the rows' probabilities. The higher column of a
                pair then counts only through its gap, for the two say the same.

        Raises:
            ValueError: The frame lacks a variable's column, or a cell is of the wrong kind.
        """
        frame = with_gaps(columns, frame)
        for column in variables(columns):
            if column.name not in frame.columns:
                raise ValueError(
                    f"The table has no column {column.name!r}, which the model needs. Rename or "
                    f"add it; it may be empty. The table has {listed(list(frame.columns))}."
                )
        encoded = {
            column.name: column.encode(frame.loc[:, column.name])
            for column in columns
            if not isinstance(column, Ignored) and column.name in frame.columns
        }
        ordinary_only = {}  # for a column with sentinels, the rows where it is known to be none
        for gap, _, high in gap_columns(columns) if scoring else ():
            replaced = ~np.isnan(encoded[gap.name].states)
            encoded[high.name].states[replaced] = np.nan
            encoded[high.name].log_factor[replaced] = 0
            if high.sentinels:
                ordinary_only[high.name] = replaced
        by_variable = [encoded[column.name].states for column in variables(columns)]
        states = np.stack(by_variable, axis=1, dtype=np.float32)
        log_factor = np.sum([cells.log_factor for cells in encoded.values()], axis=0)
        if not ordinary_only:
            return cls(states, log_factor)
        lower = np.full_like(states, -np.inf)
        upper = np.full_like(states, np.inf)
        for variable, column in enumerate(variables(columns)):
            if isinstance(column, Numbers) and column.name in ordinary_only:
                bins = np.flatnonzero(column.ordinary_bins)
                lower[ordinary_only[column.name], variable] = bins[0]
                upper[ordinary_only[column.name], variable] = bins[-1]
        return cls(states, log_factor, lower, upper)

    @classmethod
    def of_conditions(cls, columns: Sequence[Column], given: Mapping[str, Any]) -> Self:
        """Disjoint boxes that make up the conditions: a range covers its end bins only in part.

        Raises:
            ValueError: A column is not modelled, it cannot meet its condition, or there are more
                than `MAX_RANGES` ranges.
        """
        given = _with_given_gaps(columns, given)
        runs = {name: _runs(modelled(columns, name), value) for name, value in given.items()}
        ranges = sum(map(is_range, given.values()))
        if ranges > MAX_RANGES:
            raise ValueError(f"There are {ranges} ranges, and the limit is {MAX_RANGES}.")
        all_states = [_Run(-np.inf, np.inf)]
        choices = [runs.get(column.name, all_states) for column in variables(columns)]
        boxes = np.array(list(itertools.product(*choices)))  # (boxes, variables, fields of a run)
        lower = boxes[..., 0].astype(np.float32)
        upper = boxes[..., 1].astype(np.float32)
        if not ranges:
            # Without bounds, the query uses the same compiled program as rows with holes do.
            return cls(np.where(lower == upper, lower, np.nan), np.zeros(1))
        return cls(np.full_like(lower, np.nan), np.log(boxes[..., 2]).sum(axis=1), lower, upper)

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, rows: Any) -> Self:
        bounds = {name: bound[rows] for name, bound in self.bounds.items()}
        return type(self)(self.states[rows], self.log_factor[rows], **bounds)

    @property
    def bounds(self) -> dict[str, Any]:
        """`lower` and `upper` as the keyword arguments of a query, if there are any."""
        return {} if self.lower is None else {"lower": self.lower, "upper": self.upper}


def modelled(columns: Sequence[Column], name: str) -> Categories | Numbers:
    """The column of this name. Raises a ValueError if there is none, or it is left out."""
    require_column(name, [column.name for column in columns])
    column = next(column for column in columns if column.name == name)
    if isinstance(column, Ignored):
        raise ValueError(f"Column {name!r} is {column.describe()}.")
    return column


def is_range(condition: Any) -> bool:
    """Whether a condition is a (low, high) pair, and not a value."""
    return isinstance(condition, tuple | list)


def parse_range(column: Numbers, condition: Any) -> Range:
    """A (low, high) pair in the column's unit. An end that is None is open.

    Raises:
        ValueError: It is not a pair of the column's kind, or no value lies in it.
    """
    if len(condition) != 2:
        raise ValueError(f"A range for {column.name!r} is (low, high), not {condition!r}.")
    low = _parse_end(column, condition[0], -np.inf)
    high = _parse_end(column, condition[1], np.inf)
    if column.transform.integer:
        low = np.ceil(low)
        high = np.floor(high)
    if not low <= high:
        raise ValueError(f"No value of {column.name!r} lies from {condition[0]} to {condition[1]}.")
    return float(low), float(high)


def range_levels(column: Numbers, condition: Any) -> tuple[float, float]:
    """The levels of the column's `cdf` between which a range lies. Equal for a point."""
    lower, upper = column.levels_of(parse_range(column, condition))
    return (lower, upper) if upper - lower > _NARROWEST_RANGE else (lower, lower)


def _parse_end(column: Numbers, end: Any, open_end: float) -> float:
    if end is None or end == open_end:
        return open_end
    return column.parse(as_cell(column.name, end))[0]


def _runs(column: Categories | Numbers, condition: Any) -> list[_Run]:
    if not is_range(condition):
        state = _state(column, condition)
        return [_Run(state, state)]
    if isinstance(column, Categories):
        raise ValueError(f"Column {column.name!r} is {column.kind}: give it one value.")
    lower, upper = range_levels(column, condition)
    if lower == upper:
        state = float(np.searchsorted(column.edges[1:-1], lower))
        return [_Run(state, state)]
    fractions = np.diff(np.clip(column.edges, lower, upper)) / column.masses
    runs = []
    for fraction, group in itertools.groupby(range(column.states), fractions.__getitem__):
        states = list(group)
        if fraction > 0:
            runs.append(_Run(states[0], states[-1], fraction))
    return runs


def _state(column: Categories | Numbers, value: Any) -> float:
    cell = as_cell(column.name, value)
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


def _with_given_gaps(columns: Sequence[Column], given: Mapping[str, Any]) -> dict[str, Any]:
    """The conditions, and the gap of each pair whose two values are given."""
    values = {name: value for name, value in given.items() if not is_range(value)}
    cells = pd.DataFrame({name: as_cell(name, value) for name, value in values.items()})
    row = with_gaps(columns, cells)
    gaps = [gap.name for gap, _, _ in gap_columns(columns) if gap.name in row.columns]
    return {**given, **{name: row[name].iloc[0] for name in gaps if row.loc[:, name].count()}}
