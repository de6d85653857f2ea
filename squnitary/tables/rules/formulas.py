"""Columns that are exactly a sum, a product or an age, rounded to their own step."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec.structs import replace

from squnitary.tables.columns.cells import SECONDS
from squnitary.tables.columns.column import Values
from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.rules.expressions import LEAST_ROWS, MOST_COLUMNS, Expression, Relation
from squnitary.tables.rules.rule import (
    Columns,
    Draft,
    Names,
    Ordered,
    Rule,
    describe_rate,
    exception_rate,
    in_order,
    links,
    most_exceptions,
    ordered,
)

_YEARS = (0, 365.25, 365)  # the ways in which people count an age
_MOST_DATES = 12  # among which an age's two are sought


class Formula(Rule, frozen=True, tag="formula"):
    """target = expression. In an exception, the target has its own variable's value."""

    target: str
    expression: Expression
    exceptions: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0

    def roles(self) -> tuple[Names, Names, Names]:
        return self.expression.names, (self.target,), ()

    def rate(self, target: str) -> float:
        return self.exceptions

    def deduce(self, columns: Columns, values: Values) -> Values:
        return self._solutions(columns, values, None)

    def verdicts(self, columns: Columns, values: Values) -> Values:
        has_hole = np.isnan([values[name] for name in self.members]).any(axis=0)
        return {self.target: np.where(has_hole, np.nan, self._holds(columns, values))}

    def decode(self, columns: Columns, draft: Draft) -> None:
        was_drawn = ~np.isnan(draft.values[self.target]) & draft.is_new[self.target]
        offsets = draft.uniforms(f"{self.target} before rounding") - 0.5
        for name, solution in self._solutions(columns, draft.values, offsets).items():
            # A target that was only drawn from a range gives way to its inputs' steps.
            rows = draft.is_open(name) & ~np.isnan(solution) & was_drawn
            column = ordered(columns, name)
            draft.settle(name, np.where(rows, column.on_steps(solution), solution))
            if rows.any():
                exact = ordered(columns, self.target).on_steps(self.expression(draft.values))
                draft.values[self.target][rows] = exact[rows]
        rows = draft.exceptions(self.target, self.exceptions)
        if rows.any() and self.target in draft.proposals:
            rows &= ~np.isnan(self.expression(draft.values) + draft.values[self.target])
            draft.values[self.target][rows] = draft.proposals[self.target][rows]

    def misfit(self, columns: Columns, draft: Draft) -> np.ndarray:
        """(rows,) by how much the equation is missed, with its sign. 0 if it is met or is open."""
        errors = np.nan_to_num(draft.values[self.target] - self.expression(draft.values))
        is_met = self._holds(columns, draft.values) | draft.exceptions(self.target, self.exceptions)
        return np.where(is_met, 0, errors)

    def describe(self) -> str:
        return f"{self.target!r} = {self.expression}{describe_rate(self.exceptions)}"

    def _holds(self, columns: Columns, values: Values) -> np.ndarray:
        """Whether each target lies as near to its expression as rounding explains."""
        found = values[self.target]
        is_sum = self.expression.operation == "sum"
        size = np.abs([values[name] for name in (self.members if is_sum else self.targets)]).max(0)
        step = ordered(columns, self.target).step
        # A column without a step may have been through single precision.
        slack = step / 2 + 1e-14 * size if step else 1e-6 * size
        return np.abs(found - self.expression(values)) <= slack

    def _solutions(
        self, columns: Columns, values: Values, offsets: np.ndarray | float | None
    ) -> Values:
        """The columns that are the only hole of some row, with those holes filled.

        A rounded product or an age may leave an input several values. `offsets` then say where the
        target lay before rounding, in steps. If they are None, that hole stays.
        """
        target = ordered(columns, self.target)
        holes = np.isnan([values[name] for name in self.members])
        solutions = {}
        for name, is_only in zip(self.members, holes & (holes.sum(axis=0) == 1), strict=True):
            if not is_only.any():
                continue
            rows = {other: values[other][is_only] for other in self.members}
            solutions[name] = values[name].copy()
            if name == self.target:
                solutions[name][is_only] = target.on_steps(self.expression(rows))
                continue
            column = ordered(columns, name)
            shift = np.broadcast_to(0 if offsets is None else offsets, is_only.shape)[is_only]
            exact, first, last, shifted = (
                self.expression.solve(name, rows[self.target] + offset * target.step, rows)
                for offset in (0, -0.5, 0.5, shift)
            )
            is_certain = np.abs(last - first) <= column.step * (1 + 1e-6)
            if self.expression.operation != "sum":
                exact = np.where(is_certain, exact, np.nan if offsets is None else shifted)
            rounded = column.on_steps(exact)
            # The rule counts for more than the step.
            is_kept = self._holds(columns, {**rows, name: rounded})
            solutions[name][is_only] = np.where(is_kept, rounded, exact)
        return solutions


def age_expression(first: Numbers, last: Numbers, year: float = 0) -> Expression:
    """The whole years from one column of dates or times to another."""
    terms = tuple((column.name, SECONDS[column.kind] / SECONDS["date"]) for column in (last, first))
    return Expression("years", terms, year)


def find_formulas(
    columns: Ordered, values: Values, relations: Sequence[Relation], declared: Sequence[Formula]
) -> list[Formula]:
    """The declared formulas, and those that hardly a row breaks."""
    formulas = {formula.target: formula for formula in declared}
    for candidates in _candidates(columns, values, relations, formulas):
        best = None
        for target, expression in candidates:
            earlier = formulas.get(target)
            others = [formula for formula in formulas.values() if formula is not earlier]
            if earlier in declared or (earlier and not _replaces(expression, earlier.expression)):
                continue
            if in_order(links([*others, Formula(target, expression)])) is None:
                continue
            count, formula = _with_exceptions(columns, values, Formula(target, expression))
            if formula is not None and (best is None or count < best[0]):
                best = count, formula
            if best and not best[0]:
                break
        if best is not None:
            formulas[best[1].target] = best[1]
    return list(formulas.values())


def _replaces(new: Expression, old: Expression) -> bool:
    """As a last resort, gross = net + tax replaces gross = 1.2 * net, which it implies."""
    return (new.operation, old.operation) == ("sum", "product") and old.constant != 1


def _candidates(
    columns: Ordered, values: Values, relations: Sequence[Relation], formulas: Mapping[str, Formula]
) -> Iterator[Iterator[tuple[str, Expression]]]:
    """Groups of (target, expression) of which one may hold, the most natural first.

    `formulas` grows meanwhile.
    """
    dates = [column for column in columns.values() if column.kind in SECONDS][:_MOST_DATES]
    counts = [name for name in columns if columns[name].kind == "integer"][:MOST_COLUMNS]
    for first, last in itertools.permutations(dates, 2):
        ages = age_expression(first, last)(values)
        for name in counts:
            if np.sum(np.abs(ages - values[name]) <= 1) > 0.9 * np.sum(
                ~np.isnan(ages + values[name])
            ):
                yield ((name, age_expression(first, last, year)) for year in _YEARS)
    # Products come first: any column of a sum can be its result, but only one of a rounded product.
    groups = [(key, list(found)) for key, found in itertools.groupby(relations, lambda r: r[:2])]
    groups.sort(key=lambda group: (group[0][0], len(group[1][-1].weights)))  # and the shortest
    for (operation, target), found in groups:
        choices = []
        for relation in found:
            signs = {n: round(w) for n, w in relation.weights.items() if abs(w) > 0.1}
            signs = {name: sign for name in columns if (sign := (signs | {target: -1}).get(name))}
            is_near = all(abs(w - signs.get(n, 0)) < 0.1 for n, w in relation.weights.items())
            is_plain = len(signs) > 1 and set(signs.values()) <= {1, -1}
            # A formula that is already known is found again from each of its columns.
            is_new = all(set(formula.members) != set(signs) for formula in formulas.values())
            if is_near and is_plain and is_new and signs not in choices:
                choices.append(signs)
        yield itertools.chain.from_iterable(
            _arrangements(columns, values, signs, operation == "product", formulas)
            for signs in choices
        )


def _arrangements(
    columns: Ordered,
    values: Values,
    signs: Mapping[str, int],
    is_product: bool,
    formulas: Mapping[str, Formula],
) -> Iterator[tuple[str, Expression]]:
    """Each of the related columns in terms of the others, with ever more digits in the constant."""

    def preference(name: str) -> tuple[bool, float, int, int]:
        # The finest column loses least to rounding. A total stands alone on its side.
        column = columns[name]
        size = np.nanmean(np.abs(values[name])) if is_product else 1
        fineness = 0 if column.kind in SECONDS else column.step
        alike = list(signs.values()).count(signs[name])
        return name in formulas, float(fineness / size), alike, -list(signs).index(name)

    for name in sorted(signs, key=preference):
        terms = [(other, -sign * signs[name]) for other, sign in signs.items() if other != name]
        terms.sort(key=lambda term: -term[1])
        plain = Expression("product" if is_product else "sum", tuple(terms), float(is_product))
        with np.errstate(all="ignore"):
            constants = values[name] / plain(values) if is_product else values[name] - plain(values)
        constants = constants[np.isfinite(constants)]
        if len(constants):
            middle = np.median(constants)
            rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 8))
            for constant in dict.fromkeys([plain.constant, *rounded]):
                yield name, replace(plain, constant=constant)


def _with_exceptions(
    columns: Ordered, values: Values, formula: Formula
) -> tuple[int, Formula | None]:
    """The number of rows that break the formula, and it with its rate if the rows prove it."""
    kept = formula.verdicts(columns, values)[formula.target]
    found = values[formula.target][kept == 1]
    _, counts = np.unique(found, return_counts=True)
    telling = len(found) - counts.max(initial=0)
    broken = int(np.sum(kept == 0))
    if broken > most_exceptions(telling) or telling < LEAST_ROWS:
        return broken, None
    # Rounding to a few values would hide much.
    if len(counts) < LEAST_ROWS and not np.allclose(formula.expression(values)[kept == 1], found):
        return broken, None
    return broken, replace(formula, exceptions=exception_rate(kept))
