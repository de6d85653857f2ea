"""The smoothed distribution function of some values, for bases from data and for tables.

The values come as the `distinct` ones in order, with their `counts`. A point of the unit interval
is called a level. `margin` is half the step of values that are rounded, and otherwise 0.
"""

import numpy as np

TAIL_POWER = 3.0  # the mass beyond a distance d falls as d⁻³, so the mean and the variance exist
TAIL_VALUES = 5  # at each end, which decide the scale of its tail
_HISTOGRAMS = 4  # shifted against each other, and averaged
_WIDE_GAP = 2  # times the range of the middle four fifths of the rows
_NEIGHBOURS = 4  # gaps on each side, with which one is compared
_GROUP_GAP = 3  # times their sum. In a smooth density, about one gap in 3,000 is so long
_LEAST_GROUP_GAP = 0.4  # times the range of the middle four fifths of the values
ROWS_IN_GAP = 0.02  # the weight of all the values within a wide gap
_LONE_SPREAD = 0.05  # of the nearer gap, on each side of a value that stands alone


def smooth_cdf(
    distinct: np.ndarray, counts: np.ndarray, margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """(knots, levels). Smoothing stops at a wide gap, or an outlier would draw rows into it."""
    gaps = np.diff(distinct)
    starts = 1 + np.flatnonzero(are_wide(distinct, counts, margin))
    all_knots = []
    all_rows = []
    rows_below = 0.0
    for part in np.split(np.arange(len(distinct)), starts):
        if len(part) > 1:
            knots, levels = _averaged_histograms(distinct[part], counts[part], margin)
        else:
            spread = margin + _LONE_SPREAD * gaps[max(part[0] - 1, 0) : part[0] + 1].min()
            knots = distinct[part] + [-spread, spread]
            levels = np.array([0, 1])
        all_knots.append(knots.clip(distinct[0] - margin, distinct[-1] + margin))
        all_rows.append(rows_below + levels * counts[part].sum())
        rows_below = all_rows[-1][-1] + ROWS_IN_GAP
    return np.concatenate(all_knots), np.concatenate(all_rows) / all_rows[-1][-1]


def are_wide(distinct: np.ndarray, counts: np.ndarray, margin: float) -> np.ndarray:
    """Which gaps between neighbouring values part outliers, or a group, from the rest."""
    low, high = np.quantile(distinct, [0.1, 0.9], weights=counts, method="inverted_cdf")
    gaps = np.diff(distinct)
    is_wide = gaps > _WIDE_GAP * max(high - low, np.median(gaps), 2 * margin)
    return is_wide | part_groups(distinct)


def part_groups(distinct: np.ndarray) -> np.ndarray:
    """Which gaps are far longer than the span of the next few values, on either side."""
    spans = distinct[_NEIGHBOURS:] - distinct[:-_NEIGHBOURS]
    too_few = np.full(min(_NEIGHBOURS, len(distinct)), np.inf)
    beside = np.maximum(np.r_[too_few, spans][:-1], np.r_[spans, too_few][1:])
    # A gap that is short beside the whole column is often chance, and new rows would fall in it.
    least = _LEAST_GROUP_GAP * np.ptp(np.quantile(distinct, [0.1, 0.9]))
    return np.diff(distinct) > np.maximum(_GROUP_GAP * beside, least)


def _averaged_histograms(
    distinct: np.ndarray, counts: np.ndarray, margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """(knots, levels) of an average of shifted histograms, with fewer rows a bin near the ends."""
    positions = distinct.copy()
    positions[0] -= margin
    positions[-1] += margin
    ranks = (np.cumsum(counts) - counts / 2) / counts.sum()
    ranks[0] = 0
    ranks[-1] = 1

    bins = int(np.clip(counts.sum() ** 0.4, 2, 128))
    levels = (1 - np.cos(np.linspace(0, np.pi, bins * _HISTOGRAMS + 1))) / 2
    levels = np.delete(levels, [1, -2])  # a bin of less than a row would be all noise
    knots = np.interp(levels, ranks, positions)
    cdfs = []
    for shift in range(_HISTOGRAMS):
        edges = np.r_[0, 1 + shift : len(knots) - 1 : _HISTOGRAMS, -1]
        cdfs.append(np.interp(knots, knots[edges], levels[edges]))
    return knots, np.mean(cdfs, axis=0)


def lower_tail_scale(distinct: np.ndarray) -> float:
    """s in the mass (s / (s + d))³ beyond a distance d from the smallest value.

    That tail's mean distance is s / 2, which is matched to that among the few smallest values.
    """
    inner = min(TAIL_VALUES, len(distinct) - 1)
    return float(np.mean(distinct[inner] - distinct[:inner]) * (TAIL_POWER - 1))
