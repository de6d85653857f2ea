"""What the table commands do: files in, a `TableModel` in the middle, files out.

Each command takes the arguments that squnitary/cli/tables.py declares, and `prepare_jax`, a
function to call before anything is compiled. JAX is imported late, so a bad file is reported soon.
"""

import dataclasses
import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from squnitary import tables
from squnitary.files import replacing
from squnitary.tables.columns.names import require_column, with_names
from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.columns.parsing import Options, Parsed, literal_columns, parse
from squnitary.tables.files.reading import Sheet, read_sheet
from squnitary.tables.files.writing import Result, with_mark, write_results, write_table, write_text
from squnitary.tables.notes import MAX_CELLS, TableWarning, note
from squnitary.tables.rules.schema import Schema

if TYPE_CHECKING:
    from squnitary.tables.model.table import TableModel

MAX_DRAWS = 1000
REPORT_ROWS = 5000  # the fewest that are drawn for a report


def run(name: str, arguments: Namespace) -> None:
    """Run the command of this name, and print its notes to standard error."""
    commands = {f.__name__: f for f in (fit, score, impute, sample, query, inspect)}
    with warnings.catch_warnings():
        warnings.simplefilter("default", TableWarning)
        warnings.showwarning = lambda message, *_: print(f"Note: {message}", file=sys.stderr)
        _require_separate_output(arguments)
        commands[name](arguments)


def fit(arguments: Namespace) -> None:
    """Learn a table, and write its model."""
    types = dict(_split_assignment(text, "--type", []) for text in arguments.type)
    options = _reading_options(arguments, None)
    literal = literal_columns(types, arguments.drop)
    sheet = read_sheet(arguments.table, options, literal=literal)
    table = Parsed(sheet.values, sheet.styles)
    if sheet.arrow is not None:
        table = parse(sheet.values, options, literal=literal)
    names = list(sheet.cells.columns)
    bounds = _bounds(arguments.bounds, names)
    at_most = [_split_assignment(text, "--at-most", names) for text in arguments.at_most]
    with replacing(arguments.output) as temporary:  # a bad path is reported before the work
        from squnitary.tables.model.learning import fit_table

        arguments.prepare_jax()
        plain = ("drop", "find_rules", "width", "components", "epochs")
        chosen = {name: getattr(arguments, name) for name in plain}
        chosen |= {"types": types, "bounds": bounds, "at_most": at_most, "rules": arguments.rule}
        model = fit_table(table, random_state=arguments.seed, verbose=not arguments.quiet, **chosen)
        dataclasses.replace(model, missing=options.missing).save(temporary)


def score(arguments: Namespace) -> None:
    """Write the table with a column of log probabilities."""
    model = _load_model(arguments)
    sheet, reader = _read_table(arguments, model, arguments.table)
    scores = pd.DataFrame({"log_prob": reader.log_prob(sheet.values).round(5)}, sheet.cells.index)
    if arguments.explain:
        surprises = reader.explain(sheet.values).dropna(axis=1, how="all")
        strangest = surprises.dropna(how="all").idxmax(axis=1) if surprises.size else None
        scores = scores.assign(strangest=strangest).join(surprises.round(2).add_suffix("_surprise"))
    results = [Result(sheet.values, scores)]
    write_results(sheet, results, model.columns, model.styles, arguments.output)


def impute(arguments: Namespace) -> None:
    """Write the table with its holes filled: once, or once for each draw."""
    model = _load_model(arguments)
    sheet, reader = _read_table(arguments, model, arguments.table)
    count = arguments.draws or 1
    most = max(1, min(MAX_DRAWS, MAX_CELLS // max(sheet.cells.size, 1)))
    if count > most:
        raise ValueError(f"--draws can be at most {most:,} for a table of this size.")
    added = pd.DataFrame(index=sheet.cells.index)
    if arguments.intervals is not None:
        added = reader.intervals(sheet.values, arguments.intervals)
    method = "median" if arguments.median else "mean"
    if arguments.draws:
        method = "draw"
    # The draw's number goes in the low bits, so that no two --seed values share a draw.
    seeds = [arguments.seed << 32 | draw for draw in range(count)]
    completions = [reader.impute(sheet.values, method, seed) for seed in seeds]
    remaining = with_names(completions[0], [column.name for column in model.columns])
    blanks = Schema(model.columns, model.rules).blanks
    for name in remaining.columns[remaining.isna().any()]:
        reason = "does not apply to some rows" if name in blanks else "is not modelled"
        note(f"Column {name!r} {reason}, so its holes are left there.")
    results = [
        Result(values, added.assign(draw=number) if count > 1 else added)
        for number, values in enumerate(completions, 1)
    ]
    write_results(sheet, results, model.columns, model.styles, arguments.output)


def sample(arguments: Namespace) -> None:
    """Write new rows."""
    model = _load_model(arguments)
    given = _conditions(model, arguments.given)
    drawn = model.sample(arguments.rows, given, arguments.seed)
    if arguments.report:
        _write_report(
            arguments, model, model.sample(max(len(drawn), REPORT_ROWS), given, arguments.seed)
        )
    elif arguments.real:
        raise ValueError("--real names the rows that --report shows. Add --report PAGE.html.")
    styles = {name: with_mark(style, ".") for name, style in model.styles.items()}
    write_table(drawn, arguments.output, styles=styles)


def query(arguments: Namespace) -> None:
    """Write the distribution of one column."""
    model = _load_model(arguments)
    answer = model.query(arguments.column, _conditions(model, arguments.given))
    # The circuits compute in single precision, which has seven digits.
    shown = answer.map(lambda value: float(f"{value:.7g}") if isinstance(value, float) else value)
    write_table(shown.reset_index(allow_duplicates=True), arguments.output)


def inspect(arguments: Namespace) -> None:
    """Print a description of the model."""
    from squnitary.tables.model.summary import describe_model

    write_text(describe_model(_load_model(arguments)) + "\n", None)


def _write_report(arguments: Namespace, model: "TableModel", drawn: pd.DataFrame) -> None:
    from squnitary.tables.files import report
    from squnitary.tables.model.tallies import shown_columns, tally

    if Path(arguments.report).suffix.lower() not in report.SUFFIXES:
        raise ValueError(f"The name of a report ends in one of {', '.join(report.SUFFIXES)}.")
    real = model.tallies
    if arguments.real:
        sheet, reader = _read_table(arguments, model, arguments.real)
        table = reader._parsed(sheet.values).values
        for column in shown_columns(model.columns):
            require_column(column.name, list(table.columns))
        real = tally(model.columns, table)
    if real is None:
        raise ValueError(f"{arguments.model} keeps no counts of its table. Add --real TABLE.")
    title = f"{len(drawn):,} rows drawn from {Path(arguments.model).name}"
    if arguments.given:
        title += f" given {', '.join(arguments.given)}, beside all the real rows"
    counts = tally(model.columns, drawn, real)
    with replacing(arguments.report) as temporary:
        report.write_report(temporary, model.columns, real, counts, title)


def _load_model(arguments: Namespace) -> "TableModel":
    arguments.prepare_jax()
    return tables.load(arguments.model)


def _read_table(arguments: Namespace, model: "TableModel", path: str) -> tuple[Sheet, "TableModel"]:
    """The table, and the model for its values: those of a CSV file must not be parsed again."""
    options = _reading_options(arguments, model.missing)
    sheet = read_sheet(path, options, columns=model.columns, styles=model.styles)
    if sheet.arrow is not None:
        return sheet, dataclasses.replace(model, missing=options.missing)
    return sheet, dataclasses.replace(model, missing=(), styles={})


def _reading_options(arguments: Namespace, missing: tuple[str, ...] | None) -> Options:
    flags = (arguments.encoding, arguments.header_row, arguments.decimal, arguments.date_format)
    return Options(*flags, tuple(arguments.missing) or missing)


def _require_separate_output(arguments: Namespace) -> None:
    """A model must not replace its table, nor a table its model, nor a report any other file."""
    paths = vars(arguments)
    source = "model" if "model" in paths else "table"
    for written, kept in {
        "output": (source, "real"),
        "report": ("model", "real", "output"),
    }.items():
        for other in filter(None, map(paths.get, kept)) if paths.get(written) else ():
            if _is_same_file(Path(paths[written]), Path(other)):
                raise ValueError(f"The {written} would overwrite {other}. Choose another name.")


def _is_same_file(first: Path, second: Path) -> bool:
    # Paths that differ can name one file, as where the file system ignores letter case.
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()


def _conditions(model: "TableModel", texts: list[str]) -> dict[str, Any]:
    """The `given` of a query, from the texts of --given."""
    names = [column.name for column in model.columns]
    given: dict[str, Any] = {}
    for text in texts:
        name, value = _split_assignment(text, "--given", names)
        is_ordered = isinstance(Schema(model.columns).column(name), Numbers)
        if name not in given:
            # A label may hold two dots of its own.
            given[name] = _split_range(value) if is_ordered and ".." in value else value or None
        elif is_ordered:
            raise ValueError(f"--given names {name!r} twice. Write a range as {name}=LOW..HIGH.")
        else:
            earlier = given[name] if isinstance(given[name], list) else [given[name]]
            given[name] = [*earlier, value]
    return given


def _bounds(texts: list[str], names: list[str]) -> dict[str, tuple[str | None, str | None]]:
    bounds = {}
    for text in texts:
        name, value = _split_assignment(text, "--bounds", names)
        if ".." not in value or name in bounds:
            raise ValueError(f"Give the bounds of {name!r} once, as --bounds {name}=LOW..HIGH.")
        bounds[name] = _split_range(value)
    return bounds


def _split_range(text: str) -> tuple[str | None, str | None]:
    low, _, high = text.partition("..")
    return low.strip() or None, high.strip() or None


def _split_assignment(text: str, option: str, names: list[str]) -> tuple[str, str]:
    """Split NAME=VALUE after a known name, or else at the last sign: either may hold one."""
    known = [name for name in names if text.startswith(f"{name}=")]
    name = max(known, key=len, default=text.rpartition("=")[0])
    if not name:
        raise ValueError(f"{option} {text} has no '='. Write it as {option} COLUMN=VALUE.")
    return name.strip(), text[len(name) + 1 :].strip()
