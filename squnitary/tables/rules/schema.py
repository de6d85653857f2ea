"""A table's columns together with its rules: from cells to the circuit's evidence."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, TypeVar

import numpy as np
import pandas as pd

from squnitary.tables.columns.cells import as_numbers
from squnitary.tables.columns.column import Column, Ignored, Values, looked_up, modelled_columns
from squnitary.tables.columns.names import require_column
from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.notes import listed
from squnitary.tables.rules.blanks import Blank
from squnitary.tables.rules.formulas import Formula
from squnitary.tables.rules.lookups import Lookup
from squnitary.tables.rules.orders import Order
from squnitary.tables.rules.rule import Cases, Rule, Terms, in_order, links

Kind = TypeVar("Kind", bound=Rule)


@dataclass(frozen=True)
class Evidence:
    """The probability of a row is the circuit's, times exp(`log_factor`).

    Attributes:
        states: (rows, variables), with NaN where a variable is not fixed.
        log_factor: (rows,).
        partial: For a variable that is narrowed down, the likelihoods of its states.
    """

    states: np.ndarray
    log_factor: np.ndarray
    partial: Mapping[int, Cases] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        partial = {number: (cases, index[rows]) for number, (cases, index) in self.partial.items()}
        return type(self)(self.states[rows], self.log_factor[rows], partial)

    @property
    def likelihoods(self) -> dict[int, np.ndarray] | None:
        """(rows, states) for some variables, as a query takes them."""
        tables = {v: cases.astype(np.float32)[index] for v, (cases, index) in self.partial.items()}
        return tables or None


@dataclass(frozen=True)
class Schema:
    """The columns, with those that the rules add at the end, and the rules."""

    columns: tuple[Column | Ignored, ...]
    rules: tuple[Rule, ...] = ()

    @cached_property
    def modelled(self) -> dict[str, Column]:
        """The columns that are not left out, by name."""
        return modelled_columns(self.columns)

    @cached_property
    def variables(self) -> list[Column]:
        """The columns that the circuit has a variable for, in its order."""
        return [c for c in self.modelled.values() if c.kind != "constant" and not c.is_derived]

    @cached_property
    def places(self) -> dict[str, int]:
        """The number of each of those columns' variables."""
        return {column.name: place for place, column in enumerate(self.variables)}

    @cached_property
    def linked(self) -> dict[str, Numbers]:
        """The ordered columns that rules tie to others, whose distributions need draws."""
        names = {n for r in self.rules for n in (r.members if r.is_arithmetic else r.targets)}
        return {n: c for n, c in self.modelled.items() if n in names and isinstance(c, Numbers)}

    @cached_property
    def blanks(self) -> dict[str, Blank]:
        """The rule of each column whose holes may mean "does not apply"."""
        return {rule.target: rule for rule in self.of_kind(Blank)}

    def of_kind(self, kind: type[Kind]) -> list[Kind]:
        """The rules of one class."""
        return [rule for rule in self.rules if isinstance(rule, kind)]

    def column(self, name: str) -> Column:
        """The column of this name. Raises a ValueError if there is none, or it is left out."""
        by_name = {column.name: column for column in self.columns}
        require_column(name, list(by_name))
        if name not in self.modelled:
            raise ValueError(f"Column {name!r} is {by_name[name].describe()}.")
        return self.modelled[name]

    def require_sound(self) -> None:
        """Raise a ValueError unless stored rules suit their columns, and form no circle."""
        is_sound = all(rule.is_sound(self.modelled) for rule in self.rules)
        orders = [(order.low, order.high) for order in self.of_kind(Order)]
        is_sound &= None not in (in_order(links(self.of_kind(Formula))), in_order(orders))
        determined = {
            name
            for rule in self.of_kind(Lookup)
            for name, table in rule.tables.items()
            if rule.source in self.places and not np.isnan(table).any()
        }
        derived = {name for name, column in self.modelled.items() if column.is_derived}
        if not is_sound or not derived <= determined:
            raise ValueError("Its rules do not match its columns")

    def read(self, frame: pd.DataFrame) -> Values:
        """The values of every modelled column of a parsed frame, as far as they are written.

        Raises:
            ValueError: The frame lacks a column, or a cell is of the wrong kind.
        """
        values = {name: np.full(len(frame), np.nan) for name in self.modelled}
        for name, column in self.modelled.items():
            if column.is_written and name in frame.columns:
                cells = frame.loc[:, name]
                if name in self.blanks and column.stand_in is not None:
                    cells = cells.mask(as_numbers(cells) == column.stand_in)  # `Imputer` wrote it
                values[name] = column.read(cells)
            elif column.is_written and (column.kind != "constant" or name in self.blanks):
                raise ValueError(
                    f"The table has no column {name!r}, which the model needs. Rename or "
                    f"add it; it may be empty. The table has {listed(list(frame.columns))}."
                )
        for name, blank in self.blanks.items():
            values[blank.flag] = np.where(np.isnan(values[name]), np.nan, 0)
        return values

    def known(self, observed: Values, solve: bool = True) -> Values:
        """What `read` gave, with all that follows from it. Formulas fill holes only if `solve`."""
        values = self.deduced(observed, solve)
        # Where no label says that a column applies, and it has no other holes, a hole decides.
        certain = [blank.flag for blank in self.blanks.values() if not blank.has_strays]
        values |= {name: np.nan_to_num(values[name], nan=1) for name in certain}
        return self.deduced(values, solve) if certain else values

    def deduced(self, values: Values, solve: bool = True) -> Values:
        """The values with the residuals, and with the holes filled that the rules determine."""
        values = dict(values)
        rules = [rule for rule in self.rules if solve or not isinstance(rule, Formula)]
        before = None
        while before != (holes := sum(np.isnan(cells).sum() for cells in values.values())):
            before = holes
            for rule in rules:
                values |= rule.deduce(self.modelled, values)
        return values

    def states(self, known: Values) -> np.ndarray:
        """(rows, variables) with every variable that the rows give, the targets' own included."""
        states = [column.encode(known[column.name]).states for column in self.variables]
        return np.stack(states, axis=1, dtype=np.float32)

    def evidence(self, known: Values) -> Evidence:
        """What the circuit is told of rows, in every query. A target counts through its rule."""
        terms = Terms({}, {})
        for name, column in self.modelled.items():
            terms.states[name], terms.factors[name] = column.encode(known[name])
            if column.is_derived:  # it counts by itself where it breaks its rule
                terms.factors[name] += np.log(looked_up(column.masses, terms.states[name], 1))
        for rule in self.rules:
            rule.weigh(self.modelled, known, terms)
        return Evidence(
            np.stack([terms.states[name] for name in self.places], axis=1, dtype=np.float32),
            np.sum(list(terms.factors.values()), axis=0) + terms.of_rules,
            {self.places[n]: cases for n, cases in terms.partial.items() if n in self.places},
        )
