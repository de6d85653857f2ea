"""How strange each cell is, given the rest of its row, on one scale for all columns.

A density depends on its column's unit, and a probability on how finely the column is cut. So a
cell counts by the probability of its bin or label, less what is usual for its column.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from squnitary.tables.columns.kinds import Categories, Column, Ignored, Numbers
from squnitary.tables.columns.pairs import gap_columns, with_gaps
from squnitary.tables.model import inquiry
from squnitary.tables.model.evidence import Evidence, variables

_USUAL_ROWS = 512
_LEAST_TAIL = 1e-16  # a level cannot come nearer to 1


def usual_surprises(mixture: inquiry.Padded) -> np.ndarray:
    """(variables,) the mean of −log p(state | the other states), over the model's own draws."""
    anything = Evidence(np.full((1, mixture.components[0].num_variables), np.nan), np.zeros(1))
    states = inquiry.sample(mixture, anything, _USUAL_ROWS, np.random.default_rng(0))
    return -inquiry.log_without_each(mixture, Evidence(states, np.zeros(len(states)))).mean(axis=0)


def surprises(
    columns: Sequence[Column], mixture: inquiry.Padded, usual: np.ndarray, frame: pd.DataFrame
) -> dict[str, np.ndarray]:
    """For each modelled column that the frame has, (rows,) nats above the usual. NaN at holes."""
    logs = inquiry.log_without_each(mixture, Evidence.of_rows(columns, frame))
    names = [column.name for column in variables(columns)]
    # An unseen label has no state, and all its surprise is in its own factor.
    of_states = dict(zip(names, (-np.nan_to_num(logs) - usual).T, strict=True))
    frame = with_gaps(columns, frame)
    results = {}
    for column in columns:
        if not isinstance(column, Ignored) and column.name in frame.columns:
            cells = frame.loc[:, column.name]
            total = of_states.get(column.name, 0) - _log_share_of_state(column, cells)
            results[column.name] = np.where(cells.isna(), np.nan, total)
    for gap, *pair in gap_columns(columns):
        of_gap = results.pop(gap.name)
        for column in pair:  # either may be what made the gap strange
            results[column.name] = np.fmax(results[column.name], of_gap)
    return results


def _log_share_of_state(column: Categories | Numbers, cells: pd.Series) -> np.ndarray:
    """A label's share of its state. For a value far out in its bin, that of the tails beyond it."""
    states, log_factor = column.encode(cells)
    if isinstance(column, Categories):
        return log_factor
    values = column.parse(cells)
    first, last = column.cdf.ordinary_levels
    levels = column.cdf.level(values)
    tails = 2 * np.maximum(np.minimum(levels - first, last - levels), _LEAST_TAIL)
    shares = np.minimum(tails / column.masses[np.nan_to_num(states).astype(int)], 1)
    return np.where(column.cdf.is_sentinel(values), 0, np.log(shares))
