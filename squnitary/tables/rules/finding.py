"""From a table's columns to its schema: the declared rules, and those that the rows show."""

from collections.abc import Collection, Sequence

import pandas as pd

from squnitary.tables.columns.column import Column, Ignored, modelled_columns
from squnitary.tables.columns.inference import with_most_states
from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.rules import lookups
from squnitary.tables.rules.blanks import add_blanks
from squnitary.tables.rules.declared import Declared
from squnitary.tables.rules.expressions import find_relations
from squnitary.tables.rules.formulas import find_formulas
from squnitary.tables.rules.orders import find_orders
from squnitary.tables.rules.residuals import add_residuals
from squnitary.tables.rules.rule import in_order, links
from squnitary.tables.rules.schema import Schema


def find_schema(
    columns: Sequence[Column | Ignored],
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
