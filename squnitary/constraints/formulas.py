"""Constraints that read the variables in any order: linear bounds, and clauses."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from squnitary._checks import is_integer
from squnitary.constraints.base import Constraint, Context, Shape, Summariser

MAX_WEIGHT = 2**31

Clause = frozenset[tuple[int, int]]
Open = dict[int, Clause]  # by the number of a clause that a region reads, its literals outside


def linear(
    weights: ArrayLike, at_least: float | None = None, at_most: float | None = None
) -> Constraint:
    """at_least ≤ Σᵥ weights[v] · xᵥ ≤ at_most.

    A region has a state for each partial sum that is still undecided.

    Args:
        weights: an integer for each variable, which must be 0 for a continuous one.
        at_least, at_most: the bounds, of which at least one is needed.

    Raises:
        ValueError: if a weight is no integer, or the bounds are missing or in the wrong order.

    Example:
        >>> exactly_two = sq.constraints.linear([1, 1, 1, 1], at_least=2, at_most=2)
    """
    array = np.asarray(weights)
    is_vector = array.ndim == 1 and array.size and array.dtype.kind in "biuf"
    if not is_vector or not ((np.abs(array * 1.0) < MAX_WEIGHT) & (array == array // 1)).all():
        raise ValueError(
            f"weights must list one integer below 2³¹ for each variable, not {weights!r}. Multiply "
            "fractions, and the bounds, by their common denominator."
        )
    if at_least is None and at_most is None:
        raise ValueError("A linear constraint needs at_least, at_most or both.")
    low = -math.inf if at_least is None else at_least
    high = math.inf if at_most is None else at_most
    if not (isinstance(low, Real) and isinstance(high, Real) and float(low) <= float(high)):
        raise ValueError(f"The bounds must be numbers in order, not {at_least!r} and {at_most!r}.")
    return _Linear(tuple(array.astype(int).tolist()), low, high)


@dataclass(frozen=True, eq=False)
class _Linear(Constraint):
    weights: tuple[int, ...]
    low: float
    high: float

    def __repr__(self) -> str:
        return f"linear({len(self.weights)} weights, from {self.low} to {self.high})"

    def _summariser(self, shape: Shape) -> Summariser:
        """A summary is the region's sum, and a context the least and the most that it can be."""
        if len(self.weights) != len(shape.states):
            raise ValueError(
                f"The constraint has {len(self.weights)} weights for {len(shape.states)} variables."
            )
        shape.require_discrete(np.flatnonzero(self.weights))
        largest = np.multiply(self.weights, np.maximum(shape.states, 1) - 1)
        ranges = np.sort([0 * largest, largest], axis=0).T

        def keys(context: np.ndarray, sums: np.ndarray) -> np.ndarray:
            least, most = (sums + (ranges.sum(0) - context)).T  # of the whole row
            is_lost = (least > self.high) | (most < self.low)
            is_sure = (least >= self.low) & (most <= self.high)
            return np.stack([np.where(is_lost | is_sure, 0, sums[:, 0]), is_lost, is_sure], 1)

        return Summariser(
            lambda _, v: (ranges[v], self.weights[v] * shape.values(v)[:, None]),
            lambda _, of_left, left, of_right, right: (of_left + of_right, left + right),
            lambda _, sums: (sums[:, 0] >= self.low) & (sums[:, 0] <= self.high),
            keys,
        )


def clauses(clauses: Iterable[Iterable[tuple[int, int]]]) -> Constraint:
    """In each clause, some variable has the value that is listed with it.

    A region has a state for each set of demands that it can make of the other variables.

    Args:
        clauses: each is a list of pairs (variable, value).

    Raises:
        ValueError: if a clause is empty, or holds anything but such pairs.

    Example:
        >>> child_needs_parent = sq.constraints.clauses([[(1, 0), (0, 1)], [(2, 0), (0, 1)]])
    """
    checked = []
    for number, clause in enumerate(clauses):
        literals = list(clause) if isinstance(clause, Iterable) else []
        pairs = [list(pair) if isinstance(pair, Iterable) else [] for pair in literals]
        if not pairs or not all(len(pair) == 2 and all(map(_is_index, pair)) for pair in pairs):
            raise ValueError(
                f"Clause {number} is {clause!r}. It must list at least one pair (variable, value) "
                "of integers from 0 on, as in [(0, 1), (3, 0)]."
            )
        checked.append(frozenset((int(variable), int(value)) for variable, value in pairs))
    return _Clauses(tuple(checked))


def _is_index(value: object) -> bool:
    return isinstance(value, bool | np.bool) or (is_integer(value) and value >= 0)  # pyright: ignore


@dataclass(frozen=True, eq=False)
class _Clauses(Constraint):
    clauses: tuple[Clause, ...]

    def __repr__(self) -> str:
        return f"clauses({len(self.clauses)})"

    def _summariser(self, shape: Shape) -> Summariser:
        """A summary says whether a clause has failed, and then which open ones are unmet."""
        by_variable = defaultdict(set)
        for number, clause in enumerate(self.clauses):
            for variable, value in clause:
                shape.require_discrete([variable])
                if value >= shape.states[variable]:
                    raise ValueError(
                        f"Clause {number} gives variable {variable} the value {value}, but its "
                        f"values are 0 to {shape.states[variable] - 1}."
                    )
                by_variable[variable].add(number)

        def at_leaf(_: int, variable: int) -> tuple[Open, np.ndarray]:
            read = {number: self.clauses[number] for number in by_variable[variable]}
            outside = {n: frozenset(p for p in read[n] if p[0] != variable) for n in read}
            unmet = [
                [False, *((variable, value) not in clause for clause in read.values())]
                for value in shape.values(variable).tolist()
            ]
            return _closed(outside, np.array(unmet))

        def join(_: int, a: Open, left: np.ndarray, b: Open, right: np.ndarray) -> Context:
            outside = a | {number: rest & a.get(number, rest) for number, rest in b.items()}
            places = {number: place for place, number in enumerate(outside, 1)}
            unmet = np.ones((len(left), right.shape[1], 1 + len(outside)), bool)
            unmet[..., 0] = left[..., 0] | right[..., 0]
            unmet[..., 1 : 1 + len(a)] = left[..., 1:]
            unmet[..., [places[number] for number in b]] &= right[..., 1:]
            return _closed(outside, unmet)

        return Summariser(at_leaf, join, lambda _, unmet: ~unmet[:, 0], _demands)


def _closed(outside: Open, unmet: np.ndarray) -> tuple[Open, np.ndarray]:
    """Without the clauses that have no literal left outside. If one is unmet, it has failed."""
    is_open = np.array([False, *map(bool, outside.values())])
    has_failed = unmet[..., ~is_open].any(-1, keepdims=True)
    still_open = {number: rest for number, rest in outside.items() if rest}
    return still_open, np.concatenate([has_failed, unmet[..., is_open]], -1)


def _demands(outside: Open, unmet: np.ndarray) -> np.ndarray:
    """Clauses with the same literals outside make one demand, as ten labels of one parent do."""
    columns = defaultdict(list)
    for column, rest in enumerate(outside.values(), 1):
        columns[rest].append(column)
    groups = [[0], *([0, *group] for group in columns.values())]  # all failures are alike
    return np.stack([unmet[:, group].any(1) for group in groups], 1)
