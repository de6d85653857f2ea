"""Columns that are modelled by their gap from, or their ratio to, an expression of others.

Bins that are weeks wide cannot show that an end follows its start by days, nor that y stays within
1 of 2x. So the residual becomes a column of the model. It is worked out from the table, and never
written. An order is the case in which the residual has one sign, and its exceptions are the
residual's tail on the other side.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace

from squnitary.tables.columns.cells import SECONDS
from squnitary.tables.columns.column import Column, Values
from squnitary.tables.columns.grids import fit_grid
from squnitary.tables.columns.names import unused_name
from squnitary.tables.columns.numbers import AMOUNTS, Numbers
from squnitary.tables.columns.ordered import describe_values
from squnitary.tables.rules.expressions import LEAST_ROWS, Expression, Relation
from squnitary.tables.rules.orders import Order
from squnitary.tables.rules.rule import (
    PROVEN,
    Columns,
    Draft,
    Names,
    Rule,
    Terms,
    exception_rate,
    in_order,
    links,
    ordered,
)

# A gain is the entropy of a target less that of its residual, in nats.
_LEAST_GAIN = 2.0  # for a relation that is no order: the residual has about an eighth of the spread
_TIGHT_GAIN = 1.5
_CLOSE_GAIN = 4.5  # from which even a curve is better kept as a line and its misfit
_LEAST_CLARITY = 3  # or solving for a term would magnify the residual's noise
_CURVED = 0.9  # the rank correlation between the residuals of rows with neighbouring bases
_BONUS = 0.3  # by which the more natural of two rules may gain less
_LEVELS = np.linspace(0.01, 0.99, 15)  # of the quantiles that estimate an entropy
_LEAST_MASS = 1e-10  # below which the difference of two levels has too few digits


class Residual(Rule, frozen=True, tag="residual"):
    """target = base + sign · residual, or base · residual if the base is a product.

    Attributes:
        residual: The name of its column.
        is_tight: Whether the target and the residual tell an input better than its variable does.
    """

    target: str
    base: Expression
    residual: str
    sign: Literal[1, -1] = 1
    is_tight: bool = True

    def roles(self) -> tuple[Names, Names, Names]:
        return self.base.names, (self.target,), (self.residual,)

    @property
    def is_ratio(self) -> bool:
        """Whether the residual is a factor."""
        return self.base.operation == "product"

    def base_values(self, columns: Columns, values: Values) -> np.ndarray:
        """(rows,) with NaN at a hole or a sentinel."""
        base = self.base({n: ordered(columns, n).ordinary(values[n]) for n in self.inputs})
        return ordered(columns, self.target).on_steps(base) if self._is_rounded(columns) else base

    def residuals(self, columns: Columns, values: Values) -> np.ndarray:
        """(rows,) with NaN at a hole or a sentinel, and for a ratio to zero."""
        target = ordered(columns, self.target)
        found = target.ordinary(values[self.target])
        base = self.base_values(columns, values)
        if self.is_ratio:
            return found / np.where(base == 0, np.nan, base)
        gaps = self.sign * (found - base) + 0.0  # which turns −0 into 0
        if target.is_whole:
            return gaps.round()
        # Equal gaps must be equal floats to form a spike, and 0.3 − 0.1 is not 0.4 − 0.2.
        exact = () if self._is_rounded(columns) else self.inputs
        grids = [ordered(columns, name).grid for name in (self.target, *exact)]
        return gaps.round(max(grid.decimals for grid in grids if grid)) if all(grids) else gaps

    def deduce(self, columns: Columns, values: Values) -> Values:
        given = values[self.residual]  # which only a condition can give without its columns
        found = {self.residual: self.residuals(columns, values)}
        if np.any(np.isnan(found[self.residual]) & ~np.isnan(given)):
            found |= dict(self._solutions(columns, values, given, 0.5, self.inputs))
        return {n: np.where(np.isnan(values[n]), new, values[n]) for n, new in found.items()}

    def weigh(self, columns: Columns, values: Values, terms: Terms) -> None:
        target = ordered(columns, self.target)
        residuals = self.residuals(columns, values)
        has_residual = ~np.isnan(residuals)
        if not self.is_ratio:
            terms.replace(self.target, has_residual)
        else:
            base = self.base_values(columns, values)
            terms.replace(self.target, has_residual, self._log_jacobian(columns, residuals, base))
            terms.replace(self.target, (base == 0) & (values[self.target] == 0))
        if target.cdf.sentinels:  # its own variable still says that it is none of those
            cases = np.stack([np.ones(target.states), target.ordinary_bins])
            terms.partial[self.target] = cases, has_residual.astype(int)

    def decode(self, columns: Columns, draft: Draft) -> None:
        if draft.noise is None:  # each column has a best guess of its own
            return
        target = ordered(columns, self.target)
        if target.cdf.sentinels:
            proposals = draft.proposals[self.target]
            is_sentinel = target.cdf.is_sentinel(proposals)
            draft.settle(self.target, np.where(is_sentinel, proposals, np.nan))
        uniforms = draft.noise(f"{self.target} before rounding")
        residuals = draft.proposals[self.residual]
        solved = self.inputs if self.is_tight else ()
        for name, values in self._solutions(columns, draft.values, residuals, uniforms, solved):
            draft.settle(name, values)
        # The row's own residual may differ from the drawn one, and must meet its bounds too.
        draft.settle(self.residual, self.residuals(columns, draft.values))

    def describe(self) -> str:
        operator = "*" if self.is_ratio else "+-"[self.sign < 0]
        return f"{self.target!r} = {self.base} {operator} {self.residual!r}"

    def _is_rounded(self, columns: Columns) -> bool:
        """Whether the base is put on the target's steps, so that a gap counts whole steps."""
        is_pair = self.base.terms[0][1] == 1 and len(self.inputs) == 1 and not self.base.constant
        is_alike = columns[self.inputs[0]].kind == columns[self.target].kind
        return not self.is_ratio and not (is_pair and is_alike)

    def _solutions(
        self,
        columns: Columns,
        values: Values,
        residuals: np.ndarray,
        uniforms: np.ndarray | float,
        solved: Sequence[str],
    ) -> Iterator[tuple[str, np.ndarray]]:
        """The target and the `solved` inputs, each from the residuals and the other columns."""
        target = ordered(columns, self.target)
        if np.isnan(values[self.target]).any():
            base = self.base_values(columns, values)
            exact = base * residuals if self.is_ratio else base + self.sign * residuals
            yield self.target, target.on_steps(target.on_support(exact))
        found = target.ordinary(values[self.target])
        if self.is_ratio or self._is_rounded(columns):
            found = np.where(found == 0, 0, found + (uniforms - 0.5) * target.step)
        with np.errstate(all="ignore"):
            base = found / residuals if self.is_ratio else found - self.sign * residuals
        for column in (ordered(columns, name) for name in solved if np.isnan(values[name]).any()):
            exact = self.base.solve(column.name, base, values)
            yield column.name, column.on_steps(column.on_support(exact))

    def _log_jacobian(self, columns: Columns, ratios: np.ndarray, base: np.ndarray) -> np.ndarray:
        """What turns the density of a ratio into the density or probability of its target."""
        cdf = ordered(columns, self.residual).cdf
        with np.errstate(all="ignore"):
            result = np.where(np.isin(ratios, cdf.spikes), 0, -np.log(np.abs(base)))
            if not ordered(columns, self.target).is_whole:
                return result
            # An integer stands for all the ratios that round to it.
            lower, upper = cdf.interval(ratios - 0.5 / np.abs(base), ratios + 0.5 / np.abs(base))
            exact = np.log(upper - lower) - cdf.log_density(ratios)
        return np.where(upper - lower > _LEAST_MASS, exact, result)


class _Candidate(NamedTuple):
    gain: float
    rule: Residual
    order: Order | None = None


def add_residuals(
    columns: dict[str, Column],
    values: Values,
    rules: Sequence[Rule],
    declared: Sequence[Order],
    found: Sequence[Order],
    relations: Sequence[Relation],
    taken: Collection[str],
) -> list[Rule]:
    """The residuals that gain most, with their columns added to `columns`; then the orders.

    A column can be the target of only one rule, and the rules must form no circle.

    Args:
        columns: The modelled columns.
        values: Their values in the training rows.
        rules: The rules so far.
        declared: The user's orders.
        found: Other orders that the rows show.
        relations: Close regressions.
        taken: The names that a residual cannot have.
    """
    candidates = [
        c for o in dict.fromkeys([*declared, *found]) for c in _of_order(columns, values, o)
    ]
    candidates += [c for relation in relations for c in _of_relation(columns, values, relation)]
    # The user's orders go first. Of equal gains the last wins, whose target is the later column.
    candidates.reverse()
    candidates.sort(key=lambda c: (c.order not in declared, -round(c.gain, 1)))
    chosen: list[Rule] = []
    orders = list(declared)
    for gain, rule, order in candidates:
        earlier = [*rules, *chosen]
        members = {*rule.inputs, rule.target}
        is_repeated = any(
            len(members & set(other.members)) > 1 for other in earlier if other.is_arithmetic
        )
        is_free = all(rule.target not in other.targets for other in earlier)
        if is_repeated or not is_free or in_order(links([*earlier, rule])) is None:
            continue
        name = unused_name(rule.residual, {*taken, *columns})
        rule = replace(rule, residual=name, is_tight=bool(gain >= _TIGHT_GAIN))
        rate = exception_rate(order.kept(columns, values)) if order and order not in declared else 0
        columns[name] = _fit_residual(columns, values, rule, rate)
        chosen.append(rule)
        # Only an order within a rule binds new rows. Others that hold here may be accidents.
        for inner in (o for o in found if set(o.inputs) <= members and o not in orders):
            kept = inner.kept(columns, values)
            is_proven = exception_rate(kept) < PROVEN and not np.any(kept == 0)
            if is_proven and in_order([o.inputs for o in (*orders, inner)]) is not None:  # pyright: ignore[reportArgumentType]
                orders.append(inner)
    return [*chosen, *orders]


def _of_order(columns: Columns, values: Values, order: Order) -> Iterator[_Candidate]:
    """The ways to model one of the pair by the other that keep the order."""
    low, high = (ordered(columns, name) for name in order.inputs)
    gap = f"{high.name} - {low.name}"
    options = []  # each with what it is worth beyond its gain
    if {low.kind, high.kind} == set(SECONDS):
        # The date is the time's day and a whole number more. Rounding takes the half day off.
        time, date = (low, high) if low.kind == "time" else (high, low)
        day = Expression("sum", ((time.name, 1 / SECONDS["date"]),), 1e-6 - 0.5)
        options.append((Residual(date.name, day, gap, 1 if date is high else -1), 0))
    else:
        options.append((Residual(high.name, Expression("sum", ((low.name, 1),), 0), gap), 0))
        lower = Residual(low.name, Expression("sum", ((high.name, 1),), 0), gap, -1)
        ratio = Residual(
            low.name, Expression("product", ((high.name, 1),), 1), f"{low.name} / {high.name}"
        )
        least = low.cdf.training_range[0] if low.kind in AMOUNTS else -np.inf
        # Subtracting a gap could take a positive column below zero, which a ratio never does.
        if 0 <= least < np.nanmax(lower.residuals(columns, values), initial=0):
            options.append((ratio, _BONUS))
        else:
            options += [(lower, -_BONUS)] + [(ratio, -_BONUS)] * int(least >= 0)
    for rule, bonus in options:
        if np.isfinite(gain := _gain(columns, values, rule)):
            yield _Candidate(gain + bonus, rule, order)


def _of_relation(columns: Columns, values: Values, relation: Relation) -> Iterator[_Candidate]:
    """The residual of a regression, if it is tight. Round weights win a tie."""
    target = ordered(columns, relation.target)
    is_product = relation.operation == "product"
    members = [ordered(columns, name) for name in (target.name, *relation.weights)]
    # A gap would smear the target's spikes, and a power needs positive numbers.
    is_suited = (
        all(c.limits()[0] > 0 for c in members) if is_product else not len(target.cdf.spikes)
    )
    if relation.clarity < _LEAST_CLARITY or target.states < LEAST_ROWS / 2 or not is_suited:
        return
    best = None
    for digits in (1, 2, 3, 6):
        terms = tuple((name, float(f"{w:.{digits}g}")) for name, w in relation.weights.items())
        base = Expression(relation.operation, terms, float(is_product))
        if not is_product:
            constant = np.nanmedian(target.ordinary(values[target.name]) - base(values))
            base = replace(base, constant=float(f"{constant:.{digits + 6}g}"))
        rule = Residual(target.name, base, f"residual of {target.name}")
        gain = _gain(columns, values, rule)
        if gain >= _LEAST_GAIN and (best is None or gain > best.gain + 0.05):
            best = _Candidate(gain, rule)
    if best and (best.gain > _CLOSE_GAIN or not _follows_curve(columns, values, best.rule)):
        # Each weight was fitted, and an order of the same pair says more.
        yield best._replace(gain=best.gain - 0.1 * len(members) - _BONUS)


def _follows_curve(columns: Columns, values: Values, rule: Residual) -> bool:
    """Whether the residual is no noise, but the misfit of a curve such as y = exp(x).

    Clusters would be spent on following it. On the scale of ranks, that curve is a straight line.
    """
    # Rows with equal inputs would make mere rounding look like a smooth curve.
    _, in_order_of_base = np.unique(rule.base(values), return_index=True)
    residuals = pd.Series(rule.residuals(columns, values)[in_order_of_base]).dropna()
    return residuals.nunique() > LEAST_ROWS and residuals.rank().autocorr() > _CURVED


def _gain(columns: Columns, values: Values, rule: Residual) -> float:
    """How many nats less a row's target costs as a residual than by itself."""
    residuals = rule.residuals(columns, values)
    rows = ~np.isnan(residuals)
    if rows.sum() < 2:
        return -np.inf
    target = ordered(columns, rule.target)
    step = target.step or 1e-6 * np.ptp(target.cdf.training_range)
    sizes = np.abs(rule.base_values(columns, values)[rows]) if rule.is_ratio else 1
    scale = np.exp(np.mean(np.log(sizes)))
    # The entropy of a histogram whose bins hold equally many rows, and are at least a step wide.
    before, after = (
        np.log(np.maximum(np.diff(np.quantile(cells, _LEVELS)), step / len(_LEVELS))).mean()
        for cells in (values[rule.target][rows], scale * residuals[rows])
    )
    return float(before - after)


def _fit_residual(columns: Columns, values: Values, rule: Residual, rate: float) -> Numbers:
    """Its column. Until the rows prove an order, the share `rate` lies beyond the closest pair."""
    residuals = rule.residuals(columns, values)
    residuals = residuals[~np.isnan(residuals)]
    grid = None if rule.is_ratio else fit_grid(residuals)
    ends = np.array([residuals.min(), residuals.max()])
    tails = [0.0, 0.0]
    is_kept = ends[1] <= 1 if rule.is_ratio else ends[0] >= 0
    if rate >= PROVEN and is_kept:
        side = int(rule.is_ratio)
        ends[side] = (-np.inf, np.inf)[side]
        tails[side] = rate
    if np.ptp(residuals) == 0:
        # A transform needs two values. The bounds keep the made-up one out of every draw.
        residuals = np.append(residuals, residuals[0] + (-1 if rule.is_ratio else 1))
    is_whole = ordered(columns, rule.target).is_whole and not rule.is_ratio
    kind = "integer" if is_whole else "continuous"
    shape = {"tails": tuple(tails), "spikes": (0, 1) if rule.is_ratio else ()}
    return replace(
        describe_values(rule.residual, kind, residuals, grid, ends, **shape), is_written=False
    )
