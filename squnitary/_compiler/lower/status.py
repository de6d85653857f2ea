"""What a row asks of each node: a vector, a matrix, or nothing.

It follows from how many variables of the node's scope are missing. In depth-first order a scope
is an interval or a few, so each count is a difference of running sums.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from squnitary.regions.scopes import Scopes

PURE = 0  # its whole scope is observed: the value is a vector
MIXED = 1  # the value is a matrix of the row's own
PRUNED = 2  # its whole scope is integrated out in full: the value is the same in every row
STATUS_NAMES = ("pure", "mixed", "pruned")


def status_of(scopes: Scopes, missing: Any, free: Any = None) -> Any:
    """(nodes, rows) statuses, from (variables, rows) masks in NumPy or JAX.

    `free` marks the missing variables that no bound or set restricts; by default all.
    """
    xp = missing.__array_namespace__()
    counts = _count(scopes, missing)
    sizes = np.array([span.size for span in scopes.spans], np.int32)[:, None]
    is_pruned = (counts if free is None else _count(scopes, free)) == sizes
    return xp.where(counts == 0, PURE, xp.where(is_pruned, PRUNED, MIXED)).astype(np.int8)


def _count(scopes: Scopes, mask: Any) -> Any:
    """(nodes, rows): how many variables of each scope the mask holds."""
    xp = mask.__array_namespace__()
    starts, stops, ends = _intervals(scopes)
    before = _running_sum(xp, mask[scopes.items.astype(np.int32)])
    counts = before[stops] - before[starts]
    if len(counts) == len(scopes.spans):
        return counts
    return xp.diff(_running_sum(xp, counts)[ends], axis=0)


def _running_sum(xp: Any, values: Any) -> Any:
    return xp.cumulative_sum(values, axis=0, dtype=np.int32, include_initial=True)


@lru_cache(maxsize=64)
def _intervals(scopes: Scopes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The starts and stops of all intervals, and the edges between one node's and the next's."""
    starts: list[int] = []
    stops: list[int] = []
    ends = [0]
    for span in scopes.spans:
        if span.holes:
            positions = span.positions()
            gaps = np.flatnonzero(np.diff(positions) > 1)
            starts.extend([span.start, *positions[gaps + 1]])
            stops.extend([*positions[gaps] + 1, span.stop])
        else:
            starts.append(span.start)
            stops.append(span.stop)
        ends.append(len(starts))
    return np.array(starts, np.int32), np.array(stops, np.int32), np.array(ends, np.int32)
