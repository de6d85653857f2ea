"""Small groups of rows that lie far from all others. Each gets a component of its own.

Clusters borrow their spread and their labels from each other. That suits neighbours, but it would
pull ten rows at 150 towards a thousand at 50.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr, ndtri

from squnitary.tables.columns.column import Column, looked_up
from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.fitting.frequencies import Counts, smoothed

_GROUP_ROWS = 3, 50  # fewer prove nothing, and more make clusters by themselves
_MOST_SHARE = 0.1  # of the rows, in all such groups together
_FEW_STATES = 32  # an ordered column with so few may number the groups
_DISTANCE = 4  # standard deviations around a group, within which hardly any other row lies
_PRIOR_ROWS = 3  # that a whole column counts for, in a group's spread
_STRAY_ROWS = 0.005  # of a group, that are expected in the bins where it has none


def separate_groups(columns: Sequence[Column], states: np.ndarray) -> list[tuple[int, int]]:
    """The (variable, state) of each label whose rows stand apart in some ordered column."""
    places = [v for v, column in enumerate(columns) if isinstance(column, Numbers)]
    values = np.array([_middles(columns[v], states[:, v]) for v in places])
    ranked = np.sort(values, axis=-1)
    groups = []
    is_taken = np.zeros(len(states), bool)
    for variable, column in enumerate(columns if places else ()):
        counts = np.bincount(states[:, variable][~np.isnan(states[:, variable])].astype(int))
        is_label = variable not in places or (
            column.states <= _FEW_STATES and column.kind == "integer"
        )
        for state in np.flatnonzero(
            (_GROUP_ROWS[0] <= counts) & (counts <= _GROUP_ROWS[1]) & is_label
        ):
            rows = states[:, variable] == state
            others = [place for place, other in enumerate(places) if other != variable]
            if not is_taken[rows].any() and any(
                _is_apart(values[p, rows], ranked[p]) for p in others
            ):
                groups.append((variable, int(state)))
                is_taken |= rows
    return groups if is_taken.mean() <= _MOST_SHARE else []


def group_margins(
    columns: Sequence[Column], rows: np.ndarray, rest: np.ndarray
) -> list[np.ndarray]:
    """Each variable's (states,) probabilities in a group, from its rows and all the others."""
    margins = []
    for column, states, elsewhere in zip(columns, rows.T, rest.T, strict=True):
        counts = np.bincount(states[~np.isnan(states)].astype(int), minlength=column.states)
        prior = column.masses
        if isinstance(column, Numbers):
            # A normal distribution of the ranks, which takes few rows to estimate.
            scores = ndtri(np.array(column.edges[1:]) - column.masses / 2)
            mean = counts @ scores / (counts.sum() + 1)
            squares = counts @ (scores - mean) ** 2 + _PRIOR_ROWS
            variance = squares / (counts.sum() + _PRIOR_ROWS - 1)
            prior = np.diff(ndtr((ndtri(column.edges) - mean) / np.sqrt(variance))) + 1e-10
        is_apart = np.isin(elsewhere, np.flatnonzero(counts)).sum() < counts.sum() >= _GROUP_ROWS[0]
        if is_apart:
            margins.append((counts + _STRAY_ROWS * prior) / (counts.sum() + _STRAY_ROWS))
        else:
            margins.append(smoothed(Counts(counts[None], counts[None]), prior)[0])
    return margins


def _middles(column: Column, states: np.ndarray) -> np.ndarray:
    """(rows,) the middle value of each row's bin."""
    middles = column.draw(np.arange(column.states), np.full(column.states, 0.5))
    return looked_up(middles, states)


def _is_apart(group: np.ndarray, ranked: np.ndarray) -> bool:
    """Whether few of all rows' sorted values lie near a group's, besides its own."""
    group = group[~np.isnan(group)]
    if len(group) < _GROUP_ROWS[0]:
        return False
    reach = _DISTANCE * group.std()
    last = np.searchsorted(ranked, group.mean() + reach, "right")
    return bool(last - np.searchsorted(ranked, group.mean() - reach) <= 1.2 * len(group))
