"""Far values that stand for "never" or "unknown", such as 9999-12-31, or an age of 999."""

import itertools
import re

import msgspec
import numpy as np

from squnitary.tables.columns.cells import SECONDS

_LEAST_DISTANCE = 3  # from the ordinary values, in multiples of their whole range
_LEAST_ORDINARY = 5  # distinct values, beside which an unfamiliar one can be called far
_MOST_AT_ONE_END = 3  # as in 997, 998 and 999
_YEAR_9999 = float(np.datetime64("9999-01-01", "s").astype(np.int64))
_YEAR_2 = float(np.datetime64("0002-01-01", "s").astype(np.int64))


class Sentinel(msgspec.Struct, frozen=True):
    """A value of its own, which has a state to itself and takes part in no average.

    Attributes:
        value: In the column's unit.
        mass: Its probability, with nothing else known.
    """

    value: float
    mass: float


def fit_sentinels(values: np.ndarray, kind: str) -> tuple[Sentinel, ...]:
    """The sentinels among (rows,) values of an ordered `kind`, in increasing order.

    A sentinel lies far beyond all the other values. To tell it from an outlier, it must also
    repeat, or be a well-known one.
    """
    distinct, counts = np.unique(values, return_counts=True)
    # The most at both ends first: with sentinels at both, neither is far from all the rest.
    ends = range(_MOST_AT_ONE_END, -1, -1)
    for below, above in itertools.product(ends, ends):
        last = len(distinct) - above
        if last - below < 2:
            continue
        low = distinct[below]
        high = distinct[last - 1]
        outer = [*range(below), *range(last, len(distinct))]
        distances = np.maximum(low - distinct[outer], distinct[outer] - high)
        far = np.all(distances > _LEAST_DISTANCE * (high - low))
        # Zero is a real amount, however far the others are from it.
        repeats = (counts > 1) & ((distinct != 0) | (kind in SECONDS))
        repeats &= last - below >= _LEAST_ORDINARY
        if far and all(repeats[i] or _is_well_known(distinct[i], kind) for i in outer):
            return tuple(
                Sentinel(float(distinct[i]), float(counts[i] / len(values))) for i in outer
            )
    return ()


def _is_well_known(value: float, kind: str) -> bool:
    if kind in SECONDS:
        return not _YEAR_2 <= value * SECONDS[kind] < _YEAR_9999
    return bool(re.fullmatch(r"-?9{3,}\.[09]+", str(value)))
