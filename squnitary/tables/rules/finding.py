"""From a table's columns to its schema: the rules that the user declares, and those of the rows."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from squnitary.tables.columns.cells import SECONDS
from squnitary.tables.columns.column import Described, Values, modelled_columns
from squnitary.tables.columns.inference import with_most_states
from squnitary.tables.columns.names import require_column
from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.notes import first_cell, listed
from squnitary.tables.rules import lookups
from squnitary.tables.rules.blanks import add_blanks
from squnitary.tables.rules.expressions import Expression, find_relations
from squnitary.tables.rules.formulas import Formula, age_expression, find_formulas
from squnitary.tables.rules.lookups import MOST_LABELS
from squnitary.tables.rules.orders import Order, are_comparable, find_orders
from squnitary.tables.rules.residuals import add_residuals
from squnitary.tables.rules.rule import Columns, in_order, links
from squnitary.tables.rules.schema import Schema

_FORMS = (
    "'city -> region', 'one_hot(a, b, c)', 'optional(a)', 'net = gross - tax', "
    "'share = 100 * part / whole' or 'age = years(born, seen)'"
)
_NUMBER = r"\d+\.?\d*(?:e[+-]?\d+)?"


def find_schema(
    columns: Described,
    frame: pd.DataFrame,
    at_most: Collection[tuple[str, str]] = (),
    rules: Collection[str] = (),
    search: bool = True,
) -> Schema:
    """The columns with their rules.

    Args:
        columns: Those of `frame`, as inferred.
        frame: The training rows, parsed.
        at_most: (a, b) wherever column a never exceeds column b.
        rules: As `DensityEstimator` takes them.
        search: Whether to look for rules that are not declared.

    Raises:
        ValueError: A declared rule cannot be read, does not suit its columns, or a row breaks it.
    """
    modelled = modelled_columns(columns)
    values = {name: column.parse(frame.loc[:, name]) for name, column in modelled.items()}
    declared = Declared(modelled, frame, values)
    for pair in at_most:
        declared.add_order(pair)
    for text in rules:
        declared.add(text)
    pairs = [(order.low, order.high) for order in declared.orders]
    if None in (in_order(pairs), in_order(links(declared.formulas))):
        raise ValueError("The declared orders or formulas form a circle. Leave one out.")

    searched = {n: c for n, c in modelled.items() if search and isinstance(c, Numbers)}
    relations = find_relations(searched, values)
    formulas = find_formulas(searched, values, relations, declared.formulas)

    spoken_for = {name for names in (*declared.groups, *declared.lookups) for name in names}
    booleans = [
        n for n, c in modelled.items() if search and c.kind == "boolean" and n not in spoken_for
    ]
    entries = {}
    for group in declared.groups + lookups.find_groups(booleans, values):
        entries |= lookups.add_group(modelled, values, group, group in declared.groups)
    calculated = {formula.target for formula in formulas}
    targets = [name for name in modelled if search and name not in calculated]
    lookups.add_entries(modelled, values, entries, declared.lookups, targets)
    recorded = [{source, entry.target} for source in entries for entry in entries[source]]
    for source, name in declared.lookups:
        if {source, name} not in recorded:
            raise ValueError(f"Column {source!r} has too few labels to determine {name!r}.")
    blanks = add_blanks(modelled, values, entries, declared.optional, search)

    found = [*lookups.as_lookups(modelled, entries), *blanks, *formulas]
    orders = find_orders(searched, values)
    found += add_residuals(
        modelled, values, found, declared.orders, orders, relations, frame.columns
    )
    all_columns = {column.name: column for column in columns} | modelled
    return Schema(with_most_states(list(all_columns.values())), tuple(found))


@dataclass
class Declared:
    """The user's rules. A method raises a ValueError for one that is unfit or broken."""

    columns: Columns
    frame: pd.DataFrame
    values: Values
    orders: list[Order] = field(default_factory=list)
    formulas: list[Formula] = field(default_factory=list)
    lookups: list[tuple[str, str]] = field(default_factory=list)
    groups: list[list[str]] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)

    def add_order(self, pair: tuple[str, str]) -> None:
        """Add that the first column is at most the second."""
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(
                f"at_most holds pairs of columns, like ('start', 'end'), not {pair!r}."
            )
        low, high = (self._ordered(str(name), "compared") for name in pair)
        if not are_comparable(low, high):
            raise ValueError(
                f"Columns {low.name!r} and {high.name!r} cannot be compared. Both must hold "
                "numbers, or both dates or times, and in one time zone."
            )
        order = Order(low.name, high.name)
        broken = order.kept(self.columns, self.values) == 0
        self._require_none(broken, low.name, f"is more than {high.name!r}")
        self.orders.append(order)

    def add(self, text: str) -> None:
        """Add a rule in one of the forms that docs/tables.md lists."""
        # Names may hold spaces and signs, so the longest known one is taken. Each becomes an N.
        known = "|".join(map(re.escape, sorted(self.frame.columns, key=len, reverse=True)))
        tokens = re.findall(
            rf"(one_hot\(|optional\(|years\()|({known})(?!\w)|({_NUMBER})|(\S)", str(text)
        )
        shape = "".join(w or (n and "N") or (c and "1") or other for w, n, c, other in tokens)
        names = [name for _, name, _, _ in tokens if name]
        if len(set(names)) < len(names):
            raise ValueError(f"The rule {text!r} names a column twice.")
        for name in names:
            if name not in self.columns:
                raise ValueError(f"The rule {text!r} names {name!r}, which is not modelled.")
        if re.fullmatch(r"N->N(,N)*", shape):
            for name in names[1:]:
                self._add_lookup(names[0], name)
        elif re.fullmatch(r"one_hot\(N(,N)+\)", shape):
            self._add_group(names)
        elif re.fullmatch(r"optional\(N(,N)*\)", shape):
            self.optional += names
        elif shape == "N=years(N,N)":
            first, last = (self._ordered(name, "calculated") for name in names[1:])
            if first.kind not in SECONDS or last.kind not in SECONDS:
                raise ValueError(f"The rule {text!r} needs two columns of dates.")
            self._add_formula(text, names[0], age_expression(first, last))
        elif re.fullmatch(r"N=(-?[N1]([+-][N1])*|[N1]([*/][N1])*)", shape) and len(names) > 1:
            numbers = [float(number) for _, _, number, _ in tokens if number]
            self._add_formula(text, names[0], _expression(shape, names[1:], numbers))
        else:
            raise ValueError(
                f"Cannot read the rule {text!r}. Write it like {_FORMS}. "
                f"The columns are {listed(list(self.frame.columns))}."
            )

    def _add_lookup(self, source: str, name: str) -> None:
        column = self.columns[source]
        if isinstance(column, Numbers) or np.nanmax(self.values[source]) >= MOST_LABELS:
            raise ValueError(
                f"Column {source!r} cannot determine another. It must have the type categorical, "
                f"and at most {MOST_LABELS:,} labels."
            )
        cells = pd.Series(self.values[name])
        first = cells.groupby(self.values[source]).transform("first")
        broken = (cells - first).abs().to_numpy() > 0
        self._require_none(broken, name, f"differs from an earlier row with the same {source!r}")
        self.lookups.append((source, name))

    def _add_group(self, names: list[str]) -> None:
        for name in names:
            if self.columns[name].kind != "boolean" or any(name in g for g in self.groups):
                raise ValueError(f"Column {name!r} must be boolean, and in only one one-hot group.")
        so_far = np.nancumsum([self.values[name] for name in names], axis=0)
        for name, count in zip(names, so_far, strict=True):
            self._require_none(count > 1, name, "is the second of its one-hot group to be set")
        self.groups.append(names)

    def _add_formula(self, text: str, target: str, expression: Expression) -> None:
        for name in (target, *expression.names):
            self._ordered(name, "calculated")
        if any(formula.target == target for formula in self.formulas):
            raise ValueError(f"Column {target!r} has two formulas. Solve one for another.")
        formula = Formula(target, expression)
        broken = formula.verdicts(self.columns, self.values)[target] == 0
        self._require_none(broken, target, f"breaks the rule {text!r}")
        self.formulas.append(formula)

    def _ordered(self, name: str, use: str) -> Numbers:
        require_column(name, list(self.frame.columns))
        column = self.columns.get(name)
        if not isinstance(column, Numbers):
            raise ValueError(
                f"Column {name!r} cannot be {use}: it holds neither numbers nor dates."
            )
        return column

    def _require_none(self, broken: np.ndarray, name: str, fault: str) -> None:
        if broken.any():
            cell = first_cell(self.frame.loc[:, name], broken)
            raise ValueError(f"{cell} {fault}. Correct the row, or mark a cell as missing.")


def _expression(shape: str, names: list[str], numbers: list[float]) -> Expression:
    """From the shape of a formula, in which N stands for a name and 1 for a number."""
    is_product = bool(re.search(r"[*/]", shape))
    signs = {"N": [], "1": []}
    for sign, operand in re.findall(r"(.)([N1])", shape):
        signs[operand].append(-1 if sign in "-/" else 1)
    with np.errstate(divide="ignore"):
        product = np.prod(np.power(numbers, signs["1"]))
    constant = float(product if is_product else np.dot(numbers, signs["1"]))
    terms = tuple(zip(names, signs["N"], strict=True))
    return Expression("product" if is_product else "sum", terms, constant)
