"""The interface of a rule.

A rule gives its *targets* from its *inputs*, perhaps with a residual: a region from a city, a total
from its parts, an end from a start and a gap. The model's distribution is that of the columns that
are no rule's target, of the residuals, and of whether the row keeps each rule. Scoring changes a
row into those variables (`weigh`), and drawing changes them back (`decode`).

Most targets also keep a variable of their own. It stands in for the target wherever the rule cannot
be used: in a row that is an exception, and in one that has the target but lacks an input.

The fields of all rules are stored in model files.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import ClassVar

import msgspec
import numpy as np

from squnitary.tables.columns.column import Column, Values
from squnitary.tables.columns.numbers import Numbers

BREACH = 1e-6  # the probability at which a row is scored if it breaks a rule without exceptions
PROVEN = 1e-3  # a rate of exceptions below this counts as none, where a choice must be made
_MOST_EXCEPTIONS = 0.01  # of the rows. With more, the circuits learn the relation as any other
_LEAST_ROWS = 40  # beside which one exception is taken for a slip
_HABIT_RATE = 0.08
_HABIT_ODDS = 100

Columns = Mapping[str, Column]
Ordered = Mapping[str, Numbers]
Conditions = dict[str, np.ndarray]  # for some columns, as `Column.parse_condition` gives them
Names = tuple[str, ...]
Noise = Callable[[str], np.ndarray] | None
Cases = tuple[np.ndarray, np.ndarray]  # a row for each distinct case, and the (rows,) case of each


@dataclass
class Terms:
    """The factors of the probability of some rows, for each column.

    Attributes:
        states: The state that the circuit is given, or NaN if its variable is summed out.
        factors: What is added to the circuit's log probability.
        of_rules: The log probability of keeping the rules that a row keeps, and breaking the rest.
        partial: For a variable that is only narrowed down, the likelihoods of its states.
    """

    states: Values
    factors: Values
    of_rules: np.ndarray | float = 0.0
    partial: dict[str, Cases] = field(default_factory=dict)

    def replace(self, name: str, rows: np.ndarray, log_factor: np.ndarray | float = 0) -> None:
        """In the marked rows, count `log_factor` in place of the column's own variable."""
        self.states[name] = np.where(rows, np.nan, self.states[name])
        self.factors[name] = np.where(rows, log_factor, self.factors[name])


@dataclass
class Draft:
    """Rows on their way from the circuit's variables to the table's columns.

    Attributes:
        values: The values that are settled, with NaN for the others.
        is_new: For each column, the cells that were not given.
        proposals: What the circuit drew for each variable.
        noise: (rows,) uniform numbers for a purpose, the same on each call. None if the rows are
            best guesses and not draws.
        is_absent: For some columns, the rows to which they do not apply.
        room: Given a column's name, the least and the greatest value that it may take.
    """

    values: Values
    is_new: Values
    proposals: Values
    noise: Noise
    is_absent: Values = field(default_factory=dict)
    room: Callable[["Draft", str], np.ndarray | None] = lambda draft, name: None

    def is_open(self, name: str) -> np.ndarray:
        """(rows,) the cells that still need a value."""
        return np.isnan(self.values[name]) & ~self.is_absent.get(name, np.False_)

    def settle(self, name: str, values: np.ndarray) -> None:
        """Give the column's open cells these values. NaN leaves a cell open."""
        room = self.room(self, name)
        values = values if room is None else np.clip(values, *room)
        self.values[name] = np.where(self.is_open(name), values, self.values[name])

    def uniforms(self, purpose: str) -> np.ndarray | float:
        """The noise, or ½ for a best guess."""
        return 0.5 if self.noise is None else self.noise(purpose)

    def exceptions(self, target: str, rate: float) -> np.ndarray:
        """(rows,) the new cells of a target that do not follow their rule."""
        if self.noise is None or not rate:
            return np.zeros_like(self.is_new[target])
        return self.is_new[target] & (self.noise(f"{target} keeps its rule") < rate)

    def any_new(self, names: Collection[str]) -> np.ndarray:
        """(rows,) whether a cell of these columns is new."""
        return np.any([self.is_new[name] for name in names], axis=0)


class Rule(msgspec.Struct, frozen=True, dict=True, omit_defaults=True):
    """A relation between columns. Each method does nothing, unless a kind of rule overrides it.

    Attributes:
        is_arithmetic: Whether it ties ordered columns together. Only draws can then give their
            distributions, which mix several variables.
    """

    is_arithmetic: ClassVar[bool] = True

    def roles(self) -> tuple[Names, Names, Names]:
        """The columns that it reads, those that it gives, and any others that it involves."""
        raise NotImplementedError

    @cached_property
    def inputs(self) -> Names:
        """The first of `roles`."""
        return self.roles()[0]

    @cached_property
    def targets(self) -> Names:
        """The second."""
        return self.roles()[1]

    @cached_property
    def members(self) -> Names:
        """All three."""
        return sum(self.roles(), ())

    def is_sound(self, columns: Columns) -> bool:
        """Whether it suits these columns, which a damaged file's rule may not."""
        return all(isinstance(columns.get(name), Numbers) for name in self.members)

    def deduce(self, columns: Columns, values: Values) -> Values:
        """Some columns, with each hole filled that has only one value if the row keeps the rule."""
        return {}

    def verdicts(self, columns: Columns, values: Values) -> Values:
        """For each target, 1 where a row keeps the rule, 0 where it breaks it, or else NaN."""
        return {}

    def rate(self, target: str) -> float:
        """The probability that a row is an exception."""
        return 0.0

    def allowed(self, columns: Columns, values: Values) -> dict[str, Cases]:
        """For an input of labels, those of them that agree with the targets in each row."""
        return {}

    def weigh(self, columns: Columns, values: Values, terms: Terms) -> None:
        """Change the terms of rows from the table's columns to the model's variables."""
        for target, kept in self.verdicts(columns, values).items():
            rate = self.rate(target)
            terms.replace(target, kept == 1)
            terms.of_rules += np.select(
                [kept == 1, kept == 0], list(np.log([1 - rate, rate or BREACH]))
            )

    def restrict(self, columns: Columns, conditions: Conditions) -> None:
        """Add what follows from the conditions. Raises a ValueError if no row meets them."""

    def decode(self, columns: Columns, draft: Draft) -> None:
        """Settle the open cells that follow from the settled ones."""

    def is_broken(self, columns: Columns, draft: Draft) -> np.ndarray | bool:
        """(rows,) where new cells break the rule, in a row that was not drawn as an exception."""
        broken = False
        for target, kept in self.verdicts(columns, draft.values).items():
            is_bound = draft.any_new([target, *self.inputs])
            broken |= (kept == 0) & is_bound & ~draft.exceptions(target, self.rate(target))
        return broken

    def describe(self) -> str:
        """The rule, in a line of text."""
        raise NotImplementedError


def most_exceptions(rows: int) -> int:
    """How many of so many telling rows may break a rule that is found."""
    return 0 if rows < _LEAST_ROWS else max(int(_MOST_EXCEPTIONS * rows), 1)


def exception_rate(kept: np.ndarray) -> float:
    """The chance that a new row breaks a rule that was found, from the verdicts on training rows.

    If no row breaks it, this is a posterior mean under three hypotheses: the rule is exact; its
    rate is uniform (Laplace); or it is a mere habit, as most regularities of a few rows are. That
    gives 5% after 50 rows, 0.2% after 100, and about 1 / rows² from 200 on.
    """
    rows = int(np.sum(~np.isnan(kept)))
    if np.any(kept == 0):
        return float(np.sum(kept == 0) / (rows + 1))
    weights = [1, 1 / (rows + 1), _HABIT_ODDS * (1 - _HABIT_RATE) ** rows]
    return float(np.average([0, 1 / (rows + 2), _HABIT_RATE], weights=weights))


def describe_rate(rate: float) -> str:
    """The end of a rule's description."""
    return f", but for {rate:.1%} of the rows" if rate >= PROVEN else ""


def ordered(columns: Columns, name: str) -> Numbers:
    """A column that a sound rule knows to be ordered."""
    column = columns[name]
    assert isinstance(column, Numbers)
    return column


def links(rules: Collection[Rule]) -> list[tuple[str, str]]:
    """(input, target) for each pair of those in each rule."""
    return [(name, target) for rule in rules for name in rule.inputs for target in rule.targets]


def in_order(arrows: Collection[tuple[str, str]]) -> list[str] | None:
    """The names, each after all that have an arrow to it. None if the arrows form a circle."""
    graph = TopologicalSorter()
    for first, second in arrows:
        graph.add(second, first)
    try:
        return list(graph.static_order())
    except CycleError:
        return None


def require_possible(is_possible: bool | np.bool, reason: str) -> None:
    """Raise the ValueError for conditions that contradict each other."""
    if not is_possible:
        raise ValueError(f"No row meets the conditions: {reason}.")
