"""Where the bins of ordered columns lie, on scales on which a cluster may be close to normal."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from squnitary.tables.columns.column import Column
from squnitary.tables.columns.numbers import Numbers

SCALES = ("ranks", "values", "mixed")
MOST_ORDERED = 64  # a sweep takes their square for each row and cluster. The rest count as labels
_FEW_VALUES = 25  # a column whose cells coincide as often as among this many has few
_BESIDE = 1e-8  # of a level, to step off the edge of a bin


def distinct_scales(columns: Sequence[Column]) -> dict[str, dict[int, np.ndarray]]:
    """`cuts_on` each scale, but for a scale that repeats an earlier one."""
    scales: dict[str, dict[int, np.ndarray]] = {}
    seen = set()
    for scale in SCALES:
        cuts = cuts_on(scale, columns)
        content = tuple((variable, edges.tobytes()) for variable, edges in cuts.items())
        if content not in seen:
            scales[scale] = cuts
        seen.add(content)
    return scales


def cuts_on(scale: str, columns: Sequence[Column]) -> dict[int, np.ndarray]:
    """For each variable that the scale orders, the (states + 1,) edges of its bins, from −∞ to ∞.

    Args:
        scale: "ranks" gives every column a normal distribution. "values" keeps a column's own
            unit, or its logarithm, and so the straight lines between columns. "mixed" is "ranks"
            without the columns of few values, which then count as labels.
        columns: The column of each variable.
    """
    cuts = {}
    for variable, column in enumerate(columns):
        if not isinstance(column, Numbers) or (scale == "mixed" and _has_few_values(column)):
            continue
        if len(cuts) == MOST_ORDERED:
            break
        if scale == "values" and _has_plain_values(column):
            cuts[variable] = np.r_[-np.inf, _value_cuts(column), np.inf]
        else:
            cuts[variable] = ndtri(column.edges)
    return cuts


def _has_few_values(column: Numbers) -> bool:
    """Few bins are not enough, for a column that is mostly holes has few as well."""
    bins = np.arange(column.states)
    first, last = (column.draw(bins, np.full(len(bins), level)) for level in (0.1, 0.9))
    values = 1 + (last - first) / column.step if column.step else np.where(first == last, 1, np.inf)
    return bool(np.sum(column.masses**2 / values) * _FEW_VALUES > 1)


def _has_plain_values(column: Numbers) -> bool:
    """Whether each bin has a length, and one that is comparable to the others'."""
    return column.states > 3 and not column.cdf.sentinels and not len(column.cdf.spikes)


def _value_cuts(column: Numbers) -> np.ndarray:
    """The inner edges, standardised. Positive ones are in logarithms if that skews them less."""
    values = column.cdf.stretch(column.cdf.inverse(np.array(column.edges[1:-1]) + _BESIDE))
    if column.is_whole:
        values -= 0.5
    masses = column.masses[:-1] + column.masses[1:]
    options = [values, np.log(values)] if values[0] > 0 else [values]
    options = [_standardised(option, masses) for option in options]
    return min(options, key=lambda option: abs(np.average(option**3, weights=masses)))


def _standardised(values: np.ndarray, masses: np.ndarray) -> np.ndarray:
    centred = values - np.average(values, weights=masses)
    centred /= np.abs(centred).max()  # or the square of a huge value would overflow
    return centred / np.sqrt(np.average(centred**2, weights=masses))
