"""Writing CSV and Parquet files: a new table, or one that was read, with its holes filled."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace

from squnitary.files import replacing
from squnitary.tables.columns.cells import SECONDS, as_numbers, as_seconds
from squnitary.tables.columns.column import Column, Described, Ignored
from squnitary.tables.columns.names import matching_names
from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.columns.styles import NumberStyle, Style
from squnitary.tables.columns.times import as_clock_seconds, as_offsets, compact_digits
from squnitary.tables.files import parquet
from squnitary.tables.files.formulas import guarded
from squnitary.tables.files.parquet import is_parquet
from squnitary.tables.files.reading import Sheet, open_file


def write_table(
    frame: pd.DataFrame,
    path: str | os.PathLike[str] | None,
    like: Sheet | None = None,
    styles: Mapping[str, Style | None] | None = None,
) -> None:
    """Write a table, whole or not at all.

    Args:
        frame: The table. Its index is left out.
        path: A Parquet or CSV file, by its suffix. None writes CSV to standard output.
        like: A sheet whose delimiter, decimal mark and byte-order mark a CSV file takes.
        styles: How a CSV file writes some of the columns.
    """
    if path is not None and is_parquet(path):
        with replacing(path) as temporary:
            frame.to_parquet(temporary, index=False)
        return
    delimiter = like.delimiter if like and like.delimiter else ","
    if ".tsv" in Path(str(path).lower()).suffixes[-2:]:
        delimiter = "\t"
    # The columns go by position, because a query's answer may have two of one name.
    columns = [
        as_text(cells, (styles or {}).get(str(name)), like.decimal if like else ".").map(guarded)
        for name, cells in frame.items()
    ]
    header = [guarded(str(name)) for name in frame.columns]
    text = _as_csv(pd.DataFrame(dict(enumerate(columns))), header, delimiter)
    # Excel takes a file without the mark for one in its own code page.
    write_text("\ufeff" + text if like and like.byte_order_mark else text, path)


def write_text(text: str, path: str | os.PathLike[str] | None) -> None:
    """Write UTF-8, whatever the locale, to a file or, for None, to standard output."""
    content = text.encode()
    if path is None:
        sys.stdout.flush()
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
    else:
        with replacing(path) as temporary, open_file(temporary, "wb") as file:
            file.write(content)


def as_text(cells: pd.Series, style: Style | None, decimal: str) -> pd.Series:
    """Cells as text in a style, or else plainly with this decimal mark. A hole is empty."""
    present = cells.notna().to_numpy()
    values = cells.loc[present]
    if style is not None:
        texts = style.write(values.infer_objects())
    elif pd.api.types.is_float_dtype(cells.dtype):
        texts = values.astype(str).str.replace(".", decimal, regex=False).tolist()
    else:
        texts = (values.map(str) if cells.dtype == object else values.astype(str)).tolist()
    result = pd.Series("", cells.index, dtype=object)
    result.loc[present] = texts
    return result


def _as_csv(text: pd.DataFrame, header: list[str], delimiter: str) -> str:
    """Lines end in LF, unless a cell holds a carriage return: only CRLF gets that one quoted."""
    content = text.to_csv(index=False, header=header, sep=delimiter, lineterminator="\n")
    if "\r" in content:
        return text.to_csv(index=False, header=header, sep=delimiter, lineterminator="\r\n")
    return content


class Result(NamedTuple):
    """One copy of a sheet's rows. Both frames have the sheet's index.

    Attributes:
        values: The sheet's values, perhaps with holes filled.
        added: Columns to put on their right.
    """

    values: pd.DataFrame
    added: pd.DataFrame


def write_results(
    sheet: Sheet,
    results: Sequence[Result],
    columns: Described,
    training_styles: Mapping[str, Style],
    path: str | os.PathLike[str] | None,
) -> None:
    """Write the results one below the other, with every observed cell as the sheet has it.

    Args:
        sheet: The table as it was read.
        results: One or more.
        columns: The model's columns.
        training_styles: For a column in which the sheet has no cell to show its style.
        path: As for `write_table`.

    Raises:
        ValueError: The sheet already has a column that is to be added.
    """
    taken = results[0].added.columns.intersection(sheet.cells.columns)
    if len(taken):
        raise ValueError(f"The table already has a column {taken[0]!r}. Rename or remove it.")
    by_name = _columns_by_sheet_name(sheet, columns)
    styles = {}
    for name, column in by_name.items():
        if sheet.values.loc[:, name].count():
            styles[name] = sheet.styles.get(name)
        else:
            styles[name] = with_mark(training_styles.get(column.name), sheet.decimal)
    styles = {name: style for name, style in styles.items() if suits(style, by_name[name])}

    if sheet.arrow is not None and path is not None and parquet.is_parquet(path):
        tables = [parquet.filled_table(sheet.arrow, sheet.values, r.values) for r in results]
        wider = [parquet.with_columns(t, r.added) for t, r in zip(tables, results, strict=True)]
        parquet.write_parquet(wider, path)
        return
    frames = []
    for values, added in results:
        if sheet.arrow is not None:
            table = parquet.filled_table(sheet.arrow, sheet.values, values)
            frame = parquet.nested_as_text(table, values)
        elif parquet.is_parquet(path):
            frame = _typed(values, by_name)
        else:
            frame = _cells_with_new_text(sheet, values, styles)
        frames.append(pd.concat([frame, added], axis=1))
    interval_styles = {
        f"{by_name[name].name}_{end}": style
        for name, style in styles.items()
        for end in ("low", "high")
        if f"{by_name[name].name}_{end}" in results[0].added.columns
    }
    write_table(pd.concat(frames), path, sheet, interval_styles)


def suits(style: Style | None, column: Column | Ignored) -> bool:
    """Whether the column's new cells are to be written in this style. Labels are text already."""
    if style is None:
        return False
    if isinstance(column, Column) and column.kind == "constant":
        constant = column.decode(np.zeros(1))
        if isinstance(style, NumberStyle):
            return bool(abs(as_numbers(constant)[0]) < 1e15)  # a float would round a longer code
        return not np.isnan(as_seconds(constant)[0])
    return isinstance(column, Numbers)


def with_mark(style: Style | None, mark: str) -> Style | None:
    """The style, for a file with this decimal mark."""
    if not isinstance(style, NumberStyle) or style.mark == mark:
        return style
    return replace(style, mark=mark, grouping=style.grouping.replace(mark, ""))


def _columns_by_sheet_name(sheet: Sheet, columns: Described) -> dict[str, Column | Ignored]:
    by_name = {column.name: column for column in columns if column.is_written}
    names = list(sheet.cells.columns)
    model_name = {name: name for name in names if name in by_name}
    model_name |= matching_names(names, list(by_name))
    return {name: by_name[own] for name, own in model_name.items()}


def _cells_with_new_text(
    sheet: Sheet, values: pd.DataFrame, styles: Mapping[str, Style | None]
) -> pd.DataFrame:
    cells = sheet.cells.copy()
    for name in cells.columns:
        new = sheet.values.loc[:, name].isna() & values.loc[:, name].notna()
        if new.any():
            cells.loc[new, name] = as_text(values.loc[new, name], styles.get(name), sheet.decimal)
    return cells


def _typed(values: pd.DataFrame, columns: Mapping[str, Column | Ignored]) -> pd.DataFrame:
    """Plain text as the types of the model's ordered columns. Other columns stay text."""
    result = values.map(str, na_action="ignore").astype("string")
    for name, column in columns.items():
        if not isinstance(column, Numbers) or column.kind == "duration":
            continue
        cells = values.loc[:, name]
        if column.kind in SECONDS and not compact_digits(cells):
            result[name] = _as_times(cells, column).set_axis(values.index)
        else:
            numbers = pd.Series(as_numbers(cells), values.index)
            result[name] = numbers if column.kind == "continuous" else numbers.convert_dtypes()
    return result


def _as_times(cells: pd.Series, column: Numbers) -> pd.Series:
    """The very instants that the cells name, to the microsecond, in the column's zone."""
    seconds = as_clock_seconds(cells, None)
    whole, fraction = np.divmod(seconds, 1)  # apart, since a float has too few digits for both
    microseconds = np.round(1e6 * fraction).astype("timedelta64[us]")
    times = pd.Series(whole.astype("datetime64[s]") + microseconds)
    if column.form.zone is None:
        return times
    converted = times.dt.tz_localize("UTC").dt.tz_convert(column.form.zone.name)
    return converted.mask(np.isnan(as_offsets(cells)), column.form.zone.localize(times))
