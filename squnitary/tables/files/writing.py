"""Writing results in the style of the file they came from, with no cell that runs as a formula."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from squnitary.files import replacing
from squnitary.tables.columns.cells import SECONDS, as_numbers
from squnitary.tables.columns.kinds import Column, Numbers
from squnitary.tables.files.notation import NUMBER
from squnitary.tables.files.reading import PARQUET_SUFFIXES, Sheet

_FORMULA = re.compile(r"\s*[=+\-@]")
_HARMLESS = re.compile(rf"\s*(?:-+|[+-][$€£¥]?(?:{NUMBER})\s?[%$€£¥]?)\s*")


def is_parquet(path: str | os.PathLike[str] | None) -> bool:
    return path is not None and Path(path).suffix.lower() in PARQUET_SUFFIXES


def write_table(
    frame: pd.DataFrame, path: str | os.PathLike[str] | None, like: Sheet | None = None
) -> None:
    """Write Parquet or CSV by the suffix of `path`, or CSV to standard output without one."""
    if path is not None and is_parquet(path):
        with replacing(path) as temporary:
            frame.to_parquet(temporary, index=False)
        return
    suffix = Path(path or "").suffix.lower()
    delimiter = "\t" if suffix == ".tsv" else (like and like.delimiter) or ","
    text = pd.DataFrame(
        {i: as_text(cells, like).map(_guarded) for i, (_, cells) in enumerate(frame.items())}
    )
    header = [_guarded(str(name)) for name in frame.columns]
    write_text(_as_csv(text, header, delimiter), path)


def write_text(text: str, path: str | os.PathLike[str] | None) -> None:
    """As UTF-8, whatever the locale."""
    content = text.encode()
    if path is None:
        sys.stdout.flush()
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()
    else:
        with replacing(path) as temporary:
            temporary.write_bytes(content)


def typed(values: pd.DataFrame, columns: Sequence[Column]) -> pd.DataFrame:
    """Plain text as the types of the model's ordered columns. Other columns stay text."""
    result = values.map(str, na_action="ignore").astype("string")
    for column in columns:
        if isinstance(column, Numbers):
            cells = values.loc[:, column.name]
            if column.kind in SECONDS:
                times = pd.to_datetime(result[column.name], format="ISO8601", utc=True)
                result[column.name] = times.dt.tz_localize(None)
            else:
                numbers = pd.Series(as_numbers(cells), values.index)
                whole = column.kind == "integer"
                result[column.name] = numbers.convert_dtypes() if whole else numbers
    return result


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


def _guarded(text: str) -> str:
    return "'" + text if _FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text


def _as_csv(text: pd.DataFrame, header: list[str], delimiter: str) -> str:
    """Lines end in LF, unless a cell holds a carriage return: only CRLF gets that one quoted."""
    content = text.to_csv(index=False, header=header, sep=delimiter, lineterminator="\n")
    if "\r" in content:
        return text.to_csv(index=False, header=header, sep=delimiter, lineterminator="\r\n")
    return content
