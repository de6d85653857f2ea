"""Making the new values of a row agree with the gaps and the order of its pairs of columns.

The circuits propose a value for every hole, and for every gap. A column of a pair then takes its
partner's value plus or minus the gap, which is far sharper than its own proposal. That stands only
where the partner has no value yet, or where it is a sentinel.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from squnitary.tables.columns.daily import DAY
from squnitary.tables.columns.kinds import ANY_VALUE, Column, Numbers, Range
from squnitary.tables.columns.pairs import gap_columns

Values = Mapping[str, np.ndarray]  # (rows,) for each column, in its unit


def paired(columns: Sequence[Column]) -> list[Numbers]:
    """The columns that are part of a pair, in the table's order."""
    names = {name for pair in _pairs(columns) for name in pair}
    return [column for column in columns if isinstance(column, Numbers) and column.name in names]


def partners(columns: Sequence[Column], name: str) -> set[str]:
    """The other columns that a chain of pairs links to this one."""
    pairs = _pairs(columns)
    return _reachable(name, pairs + [(high, low) for low, high in pairs]) - {name}


def require_possible_order(columns: Sequence[Column], ranges: Mapping[str, Range]) -> None:
    """Raise a ValueError if the conditions put a column above one that it is at most."""
    orders = _orders(columns)
    for low in ranges:
        for high in _reachable(low, orders) & set(ranges):
            if ranges[low][0] > ranges[high][1]:
                raise ValueError(f"No row meets the conditions: {low!r} is at most {high!r}.")


def in_order(
    columns: Sequence[Column],
    known: Values,
    proposed: Values,
    ranges: Mapping[str, Range] | None = None,
    opposite: Values | None = None,
) -> dict[str, np.ndarray]:
    """`proposed`, with the paired columns made to agree.

    Args:
        columns: The model's columns.
        known: The observed values of each paired column, with NaN for a hole.
        proposed: Values for the holes of those columns and of their gaps.
        ranges: The conditions that some columns must meet.
        opposite: If `proposed` holds one end of each interval, the other end. A gap that is
            subtracted is taken from here.
    """
    if not known:
        return dict(proposed)
    rows = _Rows(columns, known, proposed, ranges or {}, opposite)
    rows.follow_gaps()
    # A column with a condition goes first, since its own proposal is sure to meet it.
    for column in sorted(paired(columns), key=lambda column: column.name not in (ranges or {})):
        rows.settle(column, ~rows.settled[column.name], rows.values[column.name])
        rows.follow_gaps()
    return {**proposed, **rows.values}


class _Rows:
    """The values of the paired columns, and which of them are final."""

    def __init__(
        self,
        columns: Sequence[Column],
        known: Values,
        proposed: Values,
        ranges: Mapping[str, Range],
        opposite: Values | None,
    ) -> None:
        self.columns = {column.name: column for column in paired(columns)}
        self.gaps = gap_columns(columns)
        self.orders = _orders(columns)
        self.proposed = proposed
        self.ranges = ranges
        self.opposite = opposite
        self.values = {}
        self.settled = {}
        for name, column in self.columns.items():
            holes = np.isnan(known[name])
            self.values[name] = np.where(holes, proposed.get(name, np.nan), known[name])
            self.settled[name] = ~holes | column.cdf.is_sentinel(self.values[name])

    def follow_gaps(self) -> None:
        """Settle every cell that a chain of gaps links to a settled one."""
        progress = True
        while progress:
            progress = False
            for gap, low, high in self.gaps:
                for source, target in ((low, high), (high, low)):
                    rows = ~np.isnan(self._final(source)) & ~self.settled[target.name]
                    if rows.any():
                        self.settle(target, rows, self._across(gap, source, target))
                        progress = True

    def settle(self, column: Numbers, rows: np.ndarray, values: np.ndarray) -> None:
        """Make `values` final in the marked rows, moved as far as bounds and order demand."""
        below = _reachable(column.name, [(high, low) for low, high in self.orders])
        above = _reachable(column.name, self.orders)
        # Leaving room for the bounds of the others keeps every later cell within its own.
        least = max(self._limits(name)[0] for name in below)
        most = min(self._limits(name)[1] for name in above)
        values = column.rounded(values, least, most)
        # Final values and conditions come last, so they win where a row lies beyond the bounds.
        least = np.max([self._firm_limit(name, 0) for name in below], axis=0)
        most = np.min([self._firm_limit(name, 1) for name in above], axis=0)
        self.values[column.name][rows] = column.rounded(values, least, most)[rows]
        self.settled[column.name] |= rows

    def _across(self, gap: Numbers, source: Numbers, target: Numbers) -> np.ndarray:
        """The target's value that the source and the gap give."""
        if gap.gap_of == (source.name, target.name):
            shift = self.proposed[gap.name]
        else:
            shift = -(self.opposite or self.proposed)[gap.name]
        values = self.values[source.name] + shift
        if target.daily is None or self.opposite is not None:
            return values
        # A gap of days knows nothing of office hours, so the hour is that of the own proposal.
        to_own_hour = (self.values[target.name] - values + DAY / 2) % DAY - DAY / 2
        return np.where(np.abs(shift) >= DAY, values + to_own_hour, values)

    def _final(self, column: Numbers) -> np.ndarray:
        """The settled values, with NaN elsewhere and for a sentinel, which binds nothing."""
        values = self.values[column.name]
        return np.where(self.settled[column.name] & ~column.cdf.is_sentinel(values), values, np.nan)

    def _limits(self, name: str) -> Range:
        return self.columns[name].limits(self.ranges.get(name, ANY_VALUE))

    def _firm_limit(self, name: str, end: int) -> np.ndarray:
        """A column's final value, or else the lower (0) or upper (1) end of its condition."""
        final = self._final(self.columns[name])
        return np.where(np.isnan(final), self.ranges.get(name, ANY_VALUE)[end], final)


def _orders(columns: Sequence[Column]) -> list[tuple[str, str]]:
    """(a, b) wherever a must be at most b."""
    return [(c.name, high) for c in columns if isinstance(c, Numbers) for high in c.at_most]


def _pairs(columns: Sequence[Column]) -> list[tuple[str, str]]:
    return _orders(columns) + [(low.name, high.name) for _, low, high in gap_columns(columns)]


def _reachable(start: str, links: list[tuple[str, str]]) -> set[str]:
    """`start`, and every name that the links lead to from it."""
    reached = {start}
    while more := {target for source, target in links if source in reached} - reached:
        reached |= more
    return reached
