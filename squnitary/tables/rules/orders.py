"""Pairs of columns of which one is at most the other, such as a start and an end.

The pair's gap or ratio is modelled as a residual (see residuals.py), which keeps the order by
itself. `Order` is the constraint for the other cases: rows that have only the target, and columns
with several partners. Draws that break it are rejected.
"""

from collections.abc import Collection

import numpy as np
import pandas as pd

from squnitary.tables.columns.cells import SECONDS
from squnitary.tables.columns.column import Values
from squnitary.tables.columns.numbers import AMOUNTS, Numbers
from squnitary.tables.rules.rule import (
    Columns,
    Conditions,
    Draft,
    Names,
    Ordered,
    Rule,
    most_exceptions,
    ordered,
    require_possible,
)

_LEAST_ROWS = 30  # with both cells, to find a pair by itself
_LEAST_VALUES = 20  # in each column. The circuits learn the order of fewer as it is
_SCREENED_ROWS = 100  # rule out nearly every pair, before all the rows are compared
# The order says something only if unrelated rows would often break it. Dates are nearly always
# meant to be compared, so they need less of that than numbers do.
_LEAST_OVERLAP_OF_DATES = 0.01
_LEAST_OVERLAP_OF_NUMBERS = 0.25
_DAY = SECONDS["date"]


class Order(Rule, frozen=True, tag="order"):
    """low ≤ high. A time is compared with a date by its day. Sentinels are exempt."""

    low: str
    high: str

    def roles(self) -> tuple[Names, Names, Names]:
        return (self.low, self.high), (), ()

    def compared(self, columns: Columns, values: Values) -> tuple[np.ndarray, np.ndarray]:
        """The two columns in one unit, with NaN for a sentinel."""
        pair = [ordered(columns, name) for name in self.inputs]
        low, high = (column.ordinary(values[column.name]) for column in pair)
        kinds = (pair[0].kind, pair[1].kind)
        low = np.floor(low / _DAY) if kinds == ("time", "date") else low
        return low, np.floor(high / _DAY) if kinds == ("date", "time") else high

    def kept(self, columns: Columns, values: Values) -> np.ndarray:
        """1 where a row keeps the order, 0 where it breaks it, or else NaN."""
        low, high = self.compared(columns, values)
        return np.where(np.isnan(low + high), np.nan, low <= high)

    def restrict(self, columns: Columns, conditions: Conditions) -> None:
        ranges = narrowed(columns, [self], conditions)
        is_possible = all(least <= most for least, most in ranges.values())
        require_possible(is_possible, f"{self.low!r} is at most {self.high!r}")

    def is_broken(self, columns: Columns, draft: Draft) -> np.ndarray:
        return (self.kept(columns, draft.values) == 0) & draft.any_new(self.inputs)

    def describe(self) -> str:
        return f"{self.low!r} is at most {self.high!r}"


def narrowed(columns: Columns, orders: Collection[Order], ranges: Values) -> Values:
    """(2, …) for each column of the orders, the range that they and the given ranges leave it.

    An end that is NaN or a sentinel is open.
    """
    result = {}
    for name in {name for order in orders for name in order.inputs}:
        least, most = ordered(columns, name).ordinary(ranges.get(name, np.full(2, np.nan)))
        result[name] = np.array([np.fmax(least, -np.inf), np.fmin(most, np.inf)])
    for order in [*orders] * len(orders):  # enough for the longest chain
        low, high = (result[name] for name in order.inputs)
        kinds = tuple(columns[name].kind for name in order.inputs)
        least, most = low[0], high[1]
        if kinds == ("time", "date"):
            least, most = np.floor(least / _DAY), (most + 1) * _DAY - 1
        elif kinds == ("date", "time"):
            least, most = least * _DAY, np.floor(most / _DAY)
        high[0] = np.maximum(high[0], least)
        low[1] = np.minimum(low[1], most)
    return result


def are_comparable(first: Numbers, second: Numbers) -> bool:
    """Whether both hold numbers, both durations, or both dates or times by one clock."""
    if {first.kind, second.kind} == set(SECONDS):
        return True  # a date has no zone
    zones = {column.form.zone and column.form.zone.name for column in (first, second)}
    return len(zones) == 1 and (
        first.kind == second.kind or {first.kind, second.kind} == set(AMOUNTS)
    )


def find_orders(columns: Ordered, values: Values) -> list[Order]:
    """The pairs of one kind whose order holds in the rows, and not just from their ranges."""
    names = [name for name in columns if len(pd.unique(values[name])) > _LEAST_VALUES]
    scaled = {name: columns[name].ordinary(values[name]) for name in names}
    scaled = [v // _DAY if columns[name].kind == "time" else v for name, v in scaled.items()]
    first_rows = np.array([cells[:_SCREENED_ROWS] for cells in scaled])
    tenths = np.array([np.nanquantile(cells, [0.1, 0.9]) for cells in scaled])
    orders = []
    for place, name in enumerate(names):
        low = columns[name]
        possible = np.sum(first_rows[place] > first_rows, axis=1) <= _SCREENED_ROWS / 10
        if low.kind not in SECONDS:
            # Columns that overlap only in their outer tenths overlap too little.
            possible &= tenths[place, 1] > tenths[:, 0]
        for high in (columns[names[other]] for other in np.flatnonzero(possible) if other != place):
            order = Order(name, high.name)
            is_alike = low.kind == high.kind or low.kind in SECONDS
            if is_alike and are_comparable(low, high) and _is_shown(order, columns, values):
                orders.append(order)
    return orders


def _is_shown(order: Order, columns: Ordered, values: Values) -> bool:
    low, high = order.compared(columns, values)
    complete = ~np.isnan(low + high)
    low, high = low[complete], high[complete]
    are_dates = columns[order.low].kind in SECONDS
    # Two correlated numbers often come close to an order without having one.
    slips = most_exceptions(len(low) if are_dates else len(low) // 3)
    if len(low) < _LEAST_ROWS or np.sum(low > high) > slips:
        return False
    # The chance that the lower cell of one row exceeds the higher cell of another.
    overlap = np.searchsorted(np.sort(high), low).mean() / len(high) - np.mean(low > high)
    return overlap >= (_LEAST_OVERLAP_OF_DATES if are_dates else _LEAST_OVERLAP_OF_NUMBERS)
