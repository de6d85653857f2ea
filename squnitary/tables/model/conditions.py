"""What is given for a sample or a query: values, ranges, sets of labels and holes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from squnitary.tables.columns.column import Values, as_cell, is_several
from squnitary.tables.rules.lookups import Lookup
from squnitary.tables.rules.orders import Order, narrowed
from squnitary.tables.rules.rule import PROVEN, Conditions, require_possible
from squnitary.tables.rules.schema import Evidence, Schema


class Given(NamedTuple):
    """Conditions as one row of a table.

    Attributes:
        conditions: Those of the user, and what the rules make of them.
        observed: (1,) for each modelled column: the one value that it was given, or else NaN.
        known: The same, with all that follows from it.
        evidence: What the circuit is told.
    """

    conditions: Conditions
    observed: Values
    known: Values
    evidence: Evidence


def read_given(schema: Schema, given: Mapping[str, object]) -> Given:
    """Raises a ValueError if a column is not modelled, or no row can meet the conditions."""
    conditions = {}
    for name, condition in given.items():
        column = schema.column(name)
        is_hole = not is_several(condition) and bool(as_cell(name, condition).isna().any())
        if name in schema.blanks:
            conditions[schema.blanks[name].flag] = np.array([not is_hole, is_hole])
        elif is_hole:
            raise ValueError(
                f"Drawn rows have no holes in {name!r}. Leave the condition out, or fit with "
                f"the rule 'optional({name})'."
            )
        if not is_hole:
            conditions[name] = column.parse_condition(condition)
    for rule in reversed(schema.rules):  # a coarse source restricts the finer ones
        rule.restrict(schema.modelled, conditions)
    for name, (least, most) in narrowed(schema.modelled, schema.of_kind(Order), conditions).items():
        require_possible(least <= most, f"the orders leave no value for {name!r}")
    observed = {
        name: np.array([column.only_value(conditions[name]) if name in conditions else np.nan])
        for name, column in schema.modelled.items()
    }
    known = schema.deduced(observed)
    _require_consistent(schema, conditions, known)
    return Given(conditions, observed, known, _evidence(schema, conditions, known))


def _require_consistent(schema: Schema, conditions: Conditions, known: Values) -> None:
    for rule in schema.rules:
        for target, [kept] in rule.verdicts(schema.modelled, known).items():
            reason = f"{target!r} follows from {' and '.join(map(repr, rule.inputs))}"
            require_possible(kept != 0 or rule.rate(target) >= PROVEN, reason)
    for name, column in schema.linked.items():
        is_met = name not in conditions or column.meets(known[name], conditions[name])[0]
        [value] = known[name]
        is_met &= not (column.kind == "integer" and value % 1)
        require_possible(is_met or np.isnan(value), f"the others make {name!r} {value:g}")


def _evidence(schema: Schema, conditions: Conditions, known: Values) -> Evidence:
    """That of the known values, and of the ranges and sets, which cover their states in part."""
    evidence = schema.evidence(known)
    # These follow from their inputs, so their own variables would count the condition twice.
    followers = {
        name
        for rule in schema.rules
        for name in rule.targets
        if isinstance(rule, Lookup) or not np.isnan([known[other] for other in rule.inputs]).any()
    }
    partial = dict(evidence.partial)
    for name in conditions.keys() & schema.places.keys() - followers:
        if np.isnan(known[name][0]):
            fractions = schema.modelled[name].fractions(conditions[name])
            partial[schema.places[name]] = fractions[None], np.zeros(1, int)
    return Evidence(evidence.states, evidence.log_factor, partial)
