"""Writing results in the style of the file they came from."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from squnitary.files import replacing
from squnitary.tables.columns.cells import SECONDS, as_numbers
from squnitary.tables.columns.kinds import Column, Numbers
from squnitary.tables.files.formulas import guarded
from squnitary.tables.files.parquet import is_parquet
from squnitary.tables.files.reading import Sheet


def write_table(
    frame: pd.DataFrame, path: str | os.PathLike[str] | None, like: Sheet | None = None
) -> None:
    """Write a table, whole or not at all.

    Args:
        frame: The table. Its index is left out.
        path: A Parquet or CSV file, by its suffix. None writes CSV to standard output.
        like: A sheet whose delimiter, decimal mark and date formats a CSV file takes.
    """
    if path is not None and is_parquet(path):
        with replacing(path) as temporary:
            frame.to_parquet(temporary, index=False)
        return
    delimiter = like.delimiter if like and like.delimiter else ","
    if Path(path or "").suffix.lower() == ".tsv":
        delimiter = "\t"
    # The columns go by position, because a query's answer may have two of one name.
    columns = [as_text(cells, like).map(guarded) for _, cells in frame.items()]
    header = [guarded(str(name)) for name in frame.columns]
    write_text(_as_csv(pd.DataFrame(dict(enumerate(columns))), header, delimiter), path)


def write_text(text: str, path: str | os.PathLike[str] | None) -> None:
    """Write UTF-8, whatever the locale, to a file or, for None, to standard output."""
    content = text.encode()
    if path is None:
        sys.stdout.flush()
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
    else:
        with replacing(path) as temporary:
            temporary.write_bytes(content)


def completed(
    sheet: Sheet, values: pd.DataFrame, columns: Sequence[Column], parquet: bool
) -> pd.DataFrame:
    """The sheet's own cells, and in its holes whatever `values` has there.

    Args:
        sheet: The table as it was read.
        values: `sheet.values`, perhaps with holes filled.
        columns: The model's columns.
        parquet: Whether the result is for a Parquet file, which takes types and not text.
    """
    if sheet.delimiter is None:
        return values
    if parquet:
        return _typed(values, columns)
    cells = sheet.cells.copy()
    new = sheet.values.isna() & values.notna()
    for name, guesses in _typed(values.where(new), columns).items():
        cells[name] = cells[name].mask(new[name], as_text(guesses, sheet))
    return cells


def as_text(cells: pd.Series, like: Sheet | None) -> pd.Series:
    """Cells as text, with the sheet's decimal mark and its format for this column's dates."""
    written_as = like.date_formats.get(str(cells.name)) if like else None
    if written_as and pd.api.types.is_datetime64_any_dtype(cells.dtype):
        text = cells.dt.strftime(written_as)
    else:
        text = cells.map(str) if cells.dtype == object else cells.astype(str)
    if like and pd.api.types.is_float_dtype(cells.dtype):
        text = text.str.replace(".", like.decimal, regex=False)
    return text.astype(object).where(cells.notna(), "")


def _typed(values: pd.DataFrame, columns: Sequence[Column]) -> pd.DataFrame:
    """Plain text as the types of the model's ordered columns. Other columns stay text."""
    result = values.map(str, na_action="ignore").astype("string")
    for column in columns:
        if not isinstance(column, Numbers):
            continue
        if column.kind in SECONDS:
            times = pd.to_datetime(result[column.name], format="ISO8601", utc=True)
            result[column.name] = times.dt.tz_localize(None)
        else:
            numbers = pd.Series(as_numbers(values.loc[:, column.name]), values.index)
            result[column.name] = numbers.convert_dtypes() if column.kind == "integer" else numbers
    return result


def _as_csv(text: pd.DataFrame, header: list[str], delimiter: str) -> str:
    """Lines end in LF, unless a cell holds a carriage return: only CRLF gets that one quoted."""
    content = text.to_csv(index=False, header=header, sep=delimiter, lineterminator="\n")
    if "\r" in content:
        return text.to_csv(index=False, header=header, sep=delimiter, lineterminator="\r\n")
    return content
