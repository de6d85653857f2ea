"""What the table commands do: files in, a `TableModel` in the middle, files out."""

import dataclasses
import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from squnitary import tables
from squnitary.files import replacing
from squnitary.tables.columns.kinds import Numbers
from squnitary.tables.files.reading import Options, Sheet, read_sheet
from squnitary.tables.files.writing import as_text, is_parquet, typed, write_table, write_text
from squnitary.tables.model.evidence import MAX_CELLS, modelled
from squnitary.tables.notes import TableWarning, note

if TYPE_CHECKING:
    from squnitary.tables.model.table import TableModel

MAX_DRAWS = 1000


def run(name: str, arguments: Namespace) -> None:
    commands = {f.__name__: f for f in (fit, score, impute, sample, query, inspect)}
    with warnings.catch_warnings():
        warnings.simplefilter("default", TableWarning)
        warnings.showwarning = lambda message, *_: print(f"Note: {message}", file=sys.stderr)
        _check_output(arguments)
        commands[name](arguments)


def fit(arguments: Namespace) -> None:
    types = dict(_assignment(text, "--type", []) for text in arguments.type)
    literal = [*arguments.drop, *(name for name in types if types[name] == "categorical")]
    options = _options(arguments, None)
    sheet = read_sheet(arguments.table, options, literal=literal)
    with replacing(arguments.output) as temporary:  # a bad path is reported before the work
        from squnitary.tables.fitting.learning import fit_table

        arguments.prepare_jax()
        model = fit_table(
            sheet.values,
            types=types,
            drop=arguments.drop,
            width=arguments.width,
            components=arguments.components,
            epochs=arguments.epochs,
            seed=arguments.seed,
            progress=not arguments.quiet,
        )
        dataclasses.replace(model, missing=options.missing).save(temporary)


def score(arguments: Namespace) -> None:
    model, sheet = _open(arguments)
    added = pd.DataFrame({"log_prob": model.log_prob(sheet.values).round(5)}, sheet.cells.index)
    table = _for_output(model, sheet, sheet.values, arguments.output)
    write_table(_beside(table, added), arguments.output, sheet)


def impute(arguments: Namespace) -> None:
    model, sheet = _open(arguments)
    level, draws = arguments.intervals, arguments.draws
    if draws and draws > (most := max(1, min(MAX_DRAWS, MAX_CELLS // max(sheet.cells.size, 1)))):
        raise ValueError(f"--draws can be at most {most:,} for a table of this size.")
    extra = sheet.cells.iloc[:, :0] if level is None else model.intervals(sheet.values, level)
    method = "draw" if draws else "median" if arguments.median else "mean"
    seeds = [arguments.seed << 32 | draw for draw in range(draws or 1)]
    completions = [model.impute(sheet.values, method, seed) for seed in seeds]
    for name in sheet.values.columns[completions[0].isna().any()]:
        note(f"Column {name!r} is not modelled, so its holes are left as they are.")
    copies = []
    for number, filled in enumerate(completions, 1):
        added = extra.assign(draw=number) if len(seeds) > 1 else extra
        copies.append(_beside(_for_output(model, sheet, filled, arguments.output), added))
    write_table(pd.concat(copies), arguments.output, sheet)


def sample(arguments: Namespace) -> None:
    model = _load(arguments)
    drawn = model.sample(arguments.rows, _conditions(model, arguments.given), arguments.seed)
    write_table(drawn, arguments.output)


def query(arguments: Namespace) -> None:
    model = _load(arguments)
    answer = model.query(arguments.column, _conditions(model, arguments.given))
    shown = answer.map(lambda value: float(f"{value:.7g}") if isinstance(value, float) else value)
    write_table(shown.reset_index(allow_duplicates=True), arguments.output)


def inspect(arguments: Namespace) -> None:
    from squnitary.tables.model.summary import describe_model

    write_text(describe_model(_load(arguments)) + "\n", None)


def _load(arguments: Namespace) -> "TableModel":
    arguments.prepare_jax()
    return tables.load(arguments.model)


def _check_output(arguments: Namespace) -> None:
    """A model must not replace its table, nor a table its model."""
    output = getattr(arguments, "output", None)
    source = getattr(arguments, "model", None) or arguments.table
    if output and Path(output).resolve() == Path(source).resolve():
        raise ValueError(f"The output would overwrite {source}. Choose another name.")


def _options(arguments: Namespace, missing: tuple[str, ...] | None) -> Options:
    return Options(
        arguments.encoding,
        arguments.header_row,
        arguments.decimal,
        arguments.date_format,
        tuple(arguments.missing) or missing,
    )


def _open(arguments: Namespace) -> tuple["TableModel", Sheet]:
    model = _load(arguments)
    kinds = ("integer", "continuous", "date", "time", "boolean", "constant")
    parsed = [column.name for column in model.columns if column.kind in kinds]
    return model, read_sheet(arguments.table, _options(arguments, model.missing), only=parsed)


def _for_output(model: "TableModel", sheet: Sheet, values: pd.DataFrame, path: Any) -> pd.DataFrame:
    """The sheet's own cells, and in its holes whatever `values` has there."""
    if sheet.delimiter is None:
        return values
    if is_parquet(path):
        return typed(values, model.columns)
    cells = sheet.cells.copy()
    new = sheet.values.isna() & values.notna()
    for name, guesses in typed(values.where(new), model.columns).items():
        cells[name] = cells[name].mask(new[name], as_text(guesses, sheet))
    return cells


def _beside(table: pd.DataFrame, added: pd.DataFrame) -> pd.DataFrame:
    if len(taken := added.columns.intersection(table.columns)):
        raise ValueError(f"The table already has a column {taken[0]!r}. Rename or remove it.")
    return pd.concat([table, added], axis=1)


def _conditions(model: "TableModel", texts: list[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for text in texts:
        name, value = _assignment(text, "--given", [column.name for column in model.columns])
        if name in given:
            raise ValueError(f"--given names {name!r} twice. Write a range as {name}=LOW..HIGH.")
        low, dots, high = value.partition("..")
        ranged = dots and isinstance(modelled(model.columns, name), Numbers)
        given[name] = (low.strip() or None, high.strip() or None) if ranged else value
    return given


def _assignment(text: str, option: str, names: list[str]) -> tuple[str, str]:
    """Split NAME=VALUE after a known name, or else at the last sign: either may hold one."""
    known = [name for name in names if text.startswith(f"{name}=")]
    name = max(known, key=len, default=text.rpartition("=")[0])
    if not name:
        raise ValueError(f"{option} {text} has no '='. Write it as {option} COLUMN=VALUE.")
    return name.strip(), text[len(name) + 1 :].strip()
