"""From a data frame to a `TableModel`."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from squnitary.tables.columns.categories import Categories
from squnitary.tables.columns.inference import infer_columns
from squnitary.tables.columns.names import with_text_names
from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.columns.parsing import Parsed, literal_columns, parse
from squnitary.tables.files.writing import suits
from squnitary.tables.fitting.learning import Options, learn
from squnitary.tables.model.summary import describe_schema
from squnitary.tables.model.table import TableModel
from squnitary.tables.model.tallies import tally
from squnitary.tables.notes import note
from squnitary.tables.rules.finding import find_schema
from squnitary.tables.rules.schema import Schema


@dataclass(kw_only=True, repr=False, eq=False)
class TableOptions:
    """How to learn a table. `DensityEstimator` describes each."""

    width: int | None = None
    components: int | None = None
    epochs: int | None = None
    types: Mapping[Any, str] | None = None
    drop: Collection[Any] = ()
    bounds: Mapping[Any, tuple[Any, Any]] | None = None
    at_most: Collection[tuple[Any, Any]] = ()
    rules: Collection[str] = ()
    find_rules: bool = True
    random_state: Any = 0
    verbose: bool = False


def fit_table(
    table: pd.DataFrame | Parsed, validation: pd.DataFrame | None = None, **options: Any
) -> TableModel:
    """Learn a table.

    Args:
        table: The training rows. Those of a file have been parsed already.
        validation: Rows on which to choose the settings. None holds out some of `table`.
        options: Those of `TableOptions`, with an integer for `random_state`.

    Raises:
        ValueError: An option is out of range, a cell does not fit its column, or no column varies.
    """

    def say(text: str) -> None:
        if given.verbose:
            print(text, file=sys.stderr, flush=True)

    given = TableOptions(**options)
    settings = Options(given.width, given.components, given.epochs, given.random_state, say)
    # The columns of an array are named by their positions. One name or rule may come by itself.
    types = {str(name): kind for name, kind in (given.types or {}).items()}
    bounds = {str(name): ends for name, ends in (given.bounds or {}).items()}
    drop, rules = (
        [t] if isinstance(t, str) else list(map(str, t)) for t in (given.drop, given.rules)
    )
    if not isinstance(table, Parsed):
        table = parse(with_text_names(table), literal=literal_columns(types, drop))
    frame = table.values
    columns = infer_columns(frame, types, drop, bounds)
    schema = find_schema(columns, frame, given.at_most, rules, given.find_rules)
    _report_columns(schema, len(frame))
    say(f"{len(frame):,} rows\n{describe_schema(schema)}")
    styles = {c.name: table.styles[c.name] for c in columns if suits(table.styles.get(c.name), c)}

    held_out = None
    if validation is not None:
        parsed = parse(with_text_names(validation), columns=columns, styles=styles)
        held_out = schema.known(schema.read(parsed.values))
    mixture, fits = learn(schema, schema.known(schema.read(frame)), held_out, settings)
    tallies = tally(schema.columns, frame)
    return TableModel(schema.columns, mixture, None, None, styles, fits, tallies, schema.rules)


def _report_columns(schema: Schema, row_count: int) -> None:
    """Note what is not modelled as it stands. Raises a ValueError if nothing is left."""
    if not schema.variables:
        # scikit-learn's checks look for the words "1 sample".
        samples = "1 sample" if row_count == 1 else f"{row_count:,} samples"
        raise ValueError(
            f"There is nothing to learn from {samples}: "
            "every column is constant, empty, an identifier or dropped."
        )
    for column in schema.columns:
        start = f"Column {column.name!r}"
        blank = schema.blanks.get(column.name)
        if column.kind == "constant" and blank:
            note(f"{start} is either {column.describe()} or empty, so its holes are not filled.")
        elif column.kind == "constant":
            note(f"{start} is constant: it only holds {column.describe()}.")
        elif column.kind in ("empty", "identifier"):
            note(f"{start} is {column.describe()}.")
        elif blank and schema.modelled[blank.flag].is_derived:
            note(
                f"{start} is always empty for some labels of another, so it is taken not to "
                "apply to them, and stays empty there."
            )
        if isinstance(column, Categories) and column.salt:
            note(
                f"{start} may identify people, so the model holds only hashes of its labels, and "
                "draws get pseudonyms. Give it the type categorical to keep them, or drop it."
            )
        elif isinstance(column, Numbers) and column.cdf.sentinels:
            far = " and ".join(column.texts(column.cdf.sentinel_values))
            note(f"{start} holds {far}, far from the rest and so never averaged.")
