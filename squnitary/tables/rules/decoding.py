"""From the circuit's variables to whole rows, by the rules' changes of variables.

Some constraints are no change of variables: a total's bounds, a second order, a price in whole
cents that must give a known total. Rows are not adjusted to them. Each gets a measure of its
faults, and the caller rejects the faulty ones, which conditions the distribution on them.
"""

from dataclasses import replace

import numpy as np

from squnitary.tables.columns.cells import SECONDS
from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.rules.formulas import Formula
from squnitary.tables.rules.orders import Order, narrowed
from squnitary.tables.rules.rule import Conditions, Draft, in_order, links
from squnitary.tables.rules.schema import Schema

# Faults are added up, so each kind weighs more than any number of the next.
BROKEN = 1 << 32  # a rule, a condition or a firm bound
OFF_STEP = 1 << 16  # a value between two steps, or on a day or at an hour that does not occur
BEYOND = 1  # the range of the training rows
_LEAST_WITHIN = 0.1  # of a row's draws. With fewer, the row itself lies beyond the training range
_SECANT_STEPS = 3


def decode(schema: Schema, draft: Draft, conditions: Conditions) -> None:
    """Settle every open cell that applies and has a proposal, or follows from those that have.

    One column after another takes its proposals, and each time the rules give what they can.
    """
    _follow_rules(schema, draft)
    equations = {name for rule in schema.of_kind(Formula) for name in rule.members}
    for name in _turns(schema, conditions):
        if name not in draft.proposals or not draft.is_open(name).any():
            continue
        if name in equations:
            _settle_in_equations(schema, draft, schema.linked[name])
        else:
            draft.settle(name, draft.proposals[name])
            _follow_rules(schema, draft, name)


def faults(schema: Schema, draft: Draft, conditions: Conditions) -> np.ndarray:
    """(rows,) the sum of the faults of each row's new cells."""
    columns = schema.modelled
    total = np.zeros(len(next(iter(draft.values.values()))), np.int64)
    for rule in schema.rules:
        total += BROKEN * np.asarray(rule.is_broken(columns, draft), np.int64)
    for name, condition in conditions.items():
        total += BROKEN * ~columns[name].meets(draft.values[name], condition)
    # A table ends where it does only because time had not gone on. So a given date frees the rest.
    dates = [name for name, column in schema.linked.items() if column.kind in SECONDS]
    is_dated = np.any([~draft.is_new[name] | (name in conditions) for name in dates], axis=0)
    for name in {name for rule in schema.rules if rule.is_arithmetic for name in rule.members}:
        column = schema.linked[name]
        values = np.where(draft.is_new[name], column.ordinary(draft.values[name]), np.nan)
        # A value that a label gives may have been through single precision.
        slack = np.minimum(2e-7 * np.abs(values), column.step / 4)
        for fault, is_firm in ((BROKEN, column.is_written), (BEYOND, False)):
            low, high = column.limits(conditions.get(name), is_firm)
            is_binding = column.is_written if fault == BROKEN else ~(is_dated & (name in dates))
            total += fault * (((values + slack < low) | (values - slack > high)) & is_binding)
        is_off = np.abs(column.on_steps(values) - values) > slack
        if column.cdf.cycle is not None:
            is_off |= column.cdf.cycle.is_closed(values)
        is_mean = draft.noise is None and column.is_coarse
        total += OFF_STEP * (is_off & (column.is_written and not is_mean))
    return total


def accepted(all_faults: np.ndarray) -> np.ndarray:
    """Which of (rows, draws) count: those with the fewest faults that their row allows."""
    serious = all_faults // OFF_STEP
    is_best = serious == serious.min(axis=1, keepdims=True)
    is_within = is_best & (all_faults % OFF_STEP == 0)
    # Where all draws break a rule, those within the range are the ones that have not gone astray.
    least = np.where(all_faults.min(axis=1) >= BROKEN, 1, _LEAST_WITHIN * is_best.sum(axis=1))
    is_usual = is_within.sum(axis=1) >= least
    return np.where(is_usual[:, None], is_within, is_best)


def room_in_orders(schema: Schema, draft: Draft, name: str) -> np.ndarray | None:
    """(2, rows) between which the orders, the settled cells and the firm bounds keep a column."""
    orders = schema.of_kind(Order)
    ranges = {}
    for other in {other for order in orders for other in order.inputs}:
        limits = schema.linked[other].limits(firm=True)[:, None]
        ranges[other] = np.where(np.isnan(draft.values[other]), limits, draft.values[other])
    return narrowed(schema.modelled, orders, ranges)[name] if name in ranges else None


def _turns(schema: Schema, conditions: Conditions) -> list[str]:
    """The order in which columns take their proposals. A rule's inputs come before its targets."""
    ranks = {name: rank for rank, name in enumerate(in_order(links(schema.rules)) or ())}
    targets = {name for rule in schema.rules for name in rule.targets}

    def turn(name: str) -> tuple[float, ...]:
        column = schema.linked.get(name)
        rank = ranks.get(name, 0) if name in targets else -1
        if column is None:  # labels say which columns apply
            return 0, rank
        # Of a formula's inputs the last is solved for, so that is the one with the most values. A
        # column with a range goes first, since its own proposal is sure to lie in it.
        span = float(np.ptp(column.cdf.training_range))
        return 1, name not in conditions, rank, span / (column.step or 1e-7 * span), span

    residuals = {name for name, column in schema.linked.items() if not column.is_written}
    return sorted((name for name in schema.modelled if name not in residuals), key=turn)


def _follow_rules(schema: Schema, draft: Draft, changed: str | None = None) -> None:
    """Let the rules settle what they can: all of them, or those that a changed column wakes.

    The earliest goes first each time. So a formula, which leaves no choice, beats a residual.
    """
    members = [{*rule.inputs, *rule.targets} for rule in schema.rules]
    waiting = {place for place, names in enumerate(members) if changed is None or changed in names}
    while waiting:
        place = min(waiting)
        before = {name: np.isnan(draft.values[name]).sum() for name in members[place]}
        schema.rules[place].decode(schema.modelled, draft)
        filled = {name for name in before if np.isnan(draft.values[name]).sum() < before[name]}
        waiting |= {other for other, names in enumerate(members) if names & filled}
        waiting.remove(place)


def _settle_in_equations(schema: Schema, draft: Draft, column: Numbers) -> None:
    """Settle a column of a formula, by its proposal unless the formulas together determine it.

    No single one of tax = net / 5 and gross = net + tax gives net from gross. The proposal then
    misses an equation, and the secant method finds the value that meets it.
    """

    def attempt(values: np.ndarray) -> tuple[Draft, np.ndarray]:
        trial = replace(draft, values={name: cells.copy() for name, cells in draft.values.items()})
        trial.settle(column.name, values)
        _follow_rules(schema, trial, column.name)
        return trial, _misfit(schema, trial) - before

    before = _misfit(schema, draft)
    values = draft.proposals[column.name]
    trial, errors = attempt(values)
    if errors.any():
        change = np.abs(values) / 8 + 8 * column.step
        slopes = (attempt(values + change)[1] - errors) / change
        for _ in range(_SECANT_STEPS):
            shifts = np.divide(errors, slopes, out=np.zeros_like(errors), where=slopes != 0)
            values = column.on_steps(values - shifts)
            trial, errors = attempt(values)
        if errors.any():  # where it finds no solution, it may have gone anywhere
            trial, _ = attempt(np.where(errors == 0, values, draft.proposals[column.name]))
    draft.values = trial.values


def _misfit(schema: Schema, draft: Draft) -> np.ndarray:
    """(rows,) the sum over the formulas of which the row is no exception."""
    return np.sum([rule.misfit(schema.modelled, draft) for rule in schema.of_kind(Formula)], axis=0)
