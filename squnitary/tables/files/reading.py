"""CSV and Parquet files as sheets: the cells as they were written, and the values they mean."""

import csv
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from squnitary.tables.columns.cells import as_numbers, as_seconds, as_truths
from squnitary.tables.files import notation
from squnitary.tables.files.layout import read_cells

MAX_BYTES = 1 << 30
PARQUET_SUFFIXES = (".parquet", ".pq")
MISSING = ("na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "nat", "null", "\\n", "?", ".")
MISSING += ("-", "--", "–", "—")
_MISSING_AMONG_VALUES = ("none", "nil", "missing", "unknown")  # in text, these are categories
_GUARD = re.compile(r"^'(?=\s*[=+\-@])")


@dataclass(frozen=True)
class Options:
    """How to read a CSV file. None means that the file itself decides."""

    encoding: str = "utf-8-sig"
    header_row: int | None = None
    decimal: str | None = None
    date_format: str | None = None
    missing: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Sheet:
    """`values` has NaN in the holes of `cells`, decimal points and ISO dates.

    A Parquet file has no delimiter, and its cells are its values.
    """

    cells: pd.DataFrame
    values: pd.DataFrame
    delimiter: str | None = None
    decimal: str = "."
    date_formats: dict[str, str] = field(default_factory=dict)


def read_sheet(
    path: str | os.PathLike[str],
    options: Options,
    literal: Collection[str] = (),
    only: Collection[str] | None = None,
) -> Sheet:
    """Read a table. Columns in `literal`, or not in `only`, are not taken for numbers or dates."""
    with Path(path).open("rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise ValueError(
                f"{path} is larger than the limit of 1 GiB. Split it, or use a sample."
            )
        content = file.read()
    try:
        if Path(path).suffix.lower() in PARQUET_SUFFIXES or content[:4] == content[-4:] == b"PAR1":
            frame = _read_parquet(content)
            return Sheet(frame, frame)
        cells, delimiter = read_cells(_decode(content, options.encoding), options.header_row)
        cells = with_text_names(cells.rename(columns=lambda name: _GUARD.sub("", name)))
        parsed = [n for n in cells.columns if n not in literal and (only is None or n in only)]
        return _interpret(cells, delimiter, options, parsed)
    except (csv.Error, pd.errors.ParserError) as error:
        raise ValueError(
            f"Cannot read {path}: {error}. Look for a missing or unmatched quote."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot read {path}. {error}") from error


def with_text_names(frame: pd.DataFrame) -> pd.DataFrame:
    names = pd.Index([str(name) for name in frame.columns])
    if names.has_duplicates:
        raise ValueError(f"Two columns are named {names[names.duplicated()][0]!r}. Rename one.")
    return frame.set_axis(names, axis=1)


def _decode(content: bytes, encoding: str) -> str:
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except LookupError as error:
        raise ValueError(f"There is no text encoding called {encoding!r}.") from error
    except UnicodeDecodeError as error:
        raise ValueError(
            f"Byte {error.start} is not {error.encoding} text. Save the table as UTF-8 CSV or as "
            "Parquet, or name its encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from error


def _read_parquet(content: bytes) -> pd.DataFrame:
    import pyarrow as pa

    try:
        frame = pd.read_parquet(pa.BufferReader(content), dtype_backend="numpy_nullable")
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"It is not a whole Parquet file: {error}") from error
    frame = with_text_names(frame.reset_index(drop=not any(frame.index.names)))
    for name in frame.select_dtypes("floating").columns:  # Parquet tells NaN from null; we do not
        frame[name] = frame[name].mask(np.isnan(as_numbers(frame.loc[:, name])))
    return frame.set_axis(frame.index + 1)


def _interpret(cells: pd.DataFrame, delimiter: str, options: Options, parsed: list[str]) -> Sheet:
    present = {name: _present(cells.loc[:, name], options.missing) for name in cells.columns}
    candidates = {name: _without_words(present[name], options.missing) for name in parsed}
    marks = {name: notation.decimal_marks(column) for name, column in candidates.items()}
    evident = {mark for mark in marks.values() if len(mark) == 1}
    decimal = options.decimal or (evident.pop() if len(evident) == 1 else None)
    formats = {}
    for name, column in candidates.items():
        if written_as := notation.date_format(column, options.date_format):
            column, formats[name] = notation.plain_dates(column, written_as), written_as
        elif marks[name]:
            if len(marks[name]) == 2 and not decimal:
                notation.require_one_reading(column, ",." if delimiter == ";" else ",")
            mark = marks[name] if len(marks[name]) == 1 else decimal or "."
            column = notation.plain_numbers(column, mark)
        if marks[name] or _holds_values(column):
            present[name] = column
    values = pd.DataFrame(present, index=cells.index, columns=cells.columns, dtype=object)
    return Sheet(cells, values, delimiter, decimal or ".", formats)


def _present(cells: pd.Series, missing: tuple[str, ...] | None) -> pd.Series:
    """The cells that hold something, trimmed, and without the apostrophe that guards a formula."""
    cells = cells.str.replace(_GUARD, "", regex=True).str.strip()
    holes = cells.str.lower().isin(MISSING) if missing is None else cells.isin(missing)
    return cells.loc[~holes & (cells != "")]


def _without_words(cells: pd.Series, missing: tuple[str, ...] | None) -> pd.Series:
    return cells.loc[~cells.str.lower().isin(_MISSING_AMONG_VALUES)] if missing is None else cells


def _holds_values(cells: pd.Series) -> bool:
    return any(not np.isnan(read(cells)).any() for read in (as_truths, as_seconds))
