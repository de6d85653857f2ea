"""CSV and Parquet files as sheets: the cells as they were written, and the values they mean.

In a CSV file, the dialect and the header row are found first.
"""

import bz2
import codecs
import csv
import gzip
import io
import itertools
import lzma
import os
import re
import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import clevercsv
import pandas as pd
import pyarrow as pa

from squnitary.tables.columns.names import with_text_names
from squnitary.tables.columns.notation import NUMBER
from squnitary.tables.columns.parsing import Options, parse
from squnitary.tables.columns.styles import Style
from squnitary.tables.files import parquet
from squnitary.tables.files.formulas import unguarded
from squnitary.tables.notes import note

MAX_BYTES = 1 << 30
_COMPRESSIONS = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_DELIMITERS = [",", ";", "\t", "|"]
_TOTAL = r"(?i)\s*(grand )?totals?:?\s*"
_LAYOUT_ROWS = 100  # the rows that decide the layout
_LAYOUT_CHARACTERS = 1 << 15
_LONGEST_CELL = 1 << 30

NumberedRows = dict[int, list[str]]


@dataclass(frozen=True)
class Sheet:
    """A table that was read from a file, indexed by its rows in that file.

    Attributes:
        cells: As they were written.
        values: The same with NaN in the holes, decimal points and ISO dates.
        delimiter: None for a Parquet file, whose cells are parsed as a data frame is.
        decimal: The file's decimal mark.
        styles: How each column of numbers or times is written.
        byte_order_mark: Whether the file starts with one.
        arrow: A Parquet file's own table.
    """

    cells: pd.DataFrame
    values: pd.DataFrame
    delimiter: str | None = None
    decimal: str = "."
    styles: dict[str, Style] = field(default_factory=dict)
    byte_order_mark: bool = False
    arrow: pa.Table | None = None


def read_sheet(path: str | os.PathLike[str], options: Options, **hints: Any) -> Sheet:
    """Read a table.

    Args:
        path: A Parquet file, known by its suffix or its content, or else a CSV file.
        options: For a CSV file.
        hints: `literal`, `columns` and `styles`, as `parse` takes them.

    Raises:
        ValueError: The file is too large, damaged or ambiguous. The message names it and the cause.
    """
    with open_file(path, "rb") as file:
        try:
            content = file.read(MAX_BYTES + 1)
        except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"Cannot read {path}: {error}.") from error
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of 1 GiB. Split it, or use a sample.")
    try:
        if parquet.is_parquet(path) or content[:4] == content[-4:] == parquet.MAGIC:
            table, frame = parquet.read_parquet(content)
            return Sheet(frame, frame, arrow=table)
        cells, delimiter = read_cells(_decode(content, options.encoding), options.header_row)
        cells = with_text_names(cells.rename(columns=unguarded))
        values, found, decimal = parse(cells.map(unguarded), options, delimiter=delimiter, **hints)
        marks = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return Sheet(cells, values, delimiter, decimal, found, content.startswith(marks))
    except csv.Error as error:
        raise ValueError(
            f"Cannot read {path}: {error}. Look for a missing or unmatched quote."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot read {path}. {error}") from error


def open_file(path: str | os.PathLike[str], mode: str) -> IO[bytes]:
    """Open a binary file, through the compression that its suffix names."""
    return _COMPRESSIONS.get(Path(path).suffix.lower(), io).open(path, mode)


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


def read_cells(text: str, header_row: int | None) -> tuple[pd.DataFrame, str]:
    """The cells, indexed by their row in the file, and the delimiter.

    Args:
        text: The whole file.
        header_row: Counted from 1. 0 means that there is no header, and None finds it.

    Raises:
        ValueError: There is no table or no header, or a row has the wrong length.
        csv.Error: A quote is not closed.
    """
    if "\0" in text:
        raise ValueError("It is not plain text. If it is UTF-16, pass --encoding utf-16.")
    csv.field_size_limit(_LONGEST_CELL)
    lines = text[:_LAYOUT_CHARACTERS].splitlines()[max((header_row or 0) - 1, 0) :]
    dialect = clevercsv.Sniffer().sniff("\n".join(lines[:_LAYOUT_ROWS]), _DELIMITERS)
    delimiter = (dialect and dialect.delimiter) or ","  # a single column has none
    # Apostrophes and backslashes are common in plain text, so they count as quotes and escapes only
    # if the usual reading fails, or if they enclose the names or many cells.
    boundary = re.escape(delimiter)
    enclosed = re.compile(rf"(?:^|{boundary}) *'[^'=+@-][^']*' *(?:$|{boundary})")
    is_enclosed = [bool(enclosed.search(line)) for line in lines[:_LAYOUT_ROWS]]
    is_single = dialect and dialect.quotechar == "'" and (is_enclosed[0] or sum(is_enclosed) >= 10)
    errors = []
    for quote, escape in itertools.product("'\"" if is_single else "\"'", ("", "\\")):
        if errors and not (quote in text + '"' and escape in text):
            continue
        try:
            return _table(_rows(text, delimiter, quote, escape), header_row), delimiter
        except (ValueError, csv.Error) as error:
            errors.append(error)
    raise errors[0]


def _rows(text: str, delimiter: str, quote: str, escape: str) -> NumberedRows:
    if escape:  # before any other character a backslash stands for itself, as in the hole \N
        special = delimiter + quote + "\\\r\n"
        text = re.sub(r"(?s)\\(.)", lambda m: m[0] if m[1] in special else "\\" + m[0], text)
    elif quote == '"':
        text = _without_spaces_around_quotes(text, delimiter)
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        quotechar=quote,
        escapechar=escape or None,
        skipinitialspace=bool(escape) or quote != '"',
        strict=True,
    )
    return dict(enumerate(reader, 1))


def _table(all_rows: NumberedRows, header_row: int | None) -> pd.DataFrame:
    rows = {n: row for n, row in all_rows.items() if "".join(row).strip()}
    if not rows:
        raise ValueError("It is empty.")
    if header_row is None:
        header_row = _find_header(dict(itertools.islice(rows.items(), _LAYOUT_ROWS)))
    elif header_row and header_row not in rows:
        raise ValueError(f"Row {header_row} is empty, so it cannot be the header.")
    if header_row:
        names = [name.strip() for name in rows[header_row]]
    else:
        names = [f"x{i}" for i in range(len(rows[min(rows)]))]
    # A blank line needs no note. A row of delimiters may have been meant as a row of holes.
    empty_rows = sum(len(all_rows[n]) > 1 for n in all_rows.keys() - rows.keys() if n > header_row)
    if empty_rows:
        note(f"Empty rows are left out: {empty_rows:,}.")
    body = {n: row for n, row in rows.items() if n > header_row}
    return _without_totals(_under_header(body, names))


def _find_header(rows: NumberedRows) -> int:
    """The first row that is not a title. A title leaves at least half of the columns empty."""
    used_cells = {n: sum(bool(cell.strip()) for cell in row) for n, row in rows.items()}
    counts = Counter(used_cells.values())
    width = max(counts, key=lambda width: (counts[width], width))
    # One name over two columns is a header too, if the first column is an unnamed index.
    header = next(n for n in rows if 2 * used_cells[n] > width or (width == 2 and not rows[n][0]))
    names = [name.strip() for name in rows[header] if name.strip()]
    if all(re.fullmatch(NUMBER, name) for name in names):
        raise ValueError(
            f"Row {header} holds only numbers, not column names. Pass --header-row 0 if there is "
            f"no header, or --header-row {header} if this is it."
        )
    if header != min(rows):
        note(f"The header is row {header}; the text above it is left out.")
    return header


def _without_spaces_around_quotes(text: str, delimiter: str) -> str:
    """Make `1, "x, z" , 2` three cells. A parser could skip spaces, but in unquoted cells too."""
    if ' "' not in text and '" ' not in text:
        return text
    boundary = re.escape(delimiter) + r"\r\n"
    # Every quoted cell is matched whole, so nothing inside one is taken for the start of another.
    return re.sub(rf'(?<![^{boundary}]) *+("(?:[^"]++|"")*+") *+(?![^{boundary}])', r"\1", text)


def _under_header(rows: NumberedRows, names: list[str]) -> pd.DataFrame:
    """Name the columns, and leave out the empty ones that have no name."""
    kept = [
        i
        for i, name in enumerate(names)
        if name or any("".join(row[i : i + 1]).strip() for row in rows.values())
    ]
    for number, row in rows.items():
        if "".join(row[len(names) :]).strip():
            raise ValueError(
                f"Row {number} has more cells than the {len(names)} of the header. "
                "Quote the cells that hold the delimiter, or pass --header-row."
            )
        if len(row) <= kept[-1]:
            raise ValueError(
                f"Row {number} ends after {len(row)} of the {kept[-1] + 1} columns. "
                "Complete the row or remove it."
            )
    cells = [[row[i] for i in kept] for row in rows.values()]
    header = pd.Index([names[i] or f"Unnamed: {i}" for i in kept])
    return pd.DataFrame(cells, pd.Index(list(rows), dtype=int), header, dtype=object)


def _without_totals(cells: pd.DataFrame) -> pd.DataFrame:
    """Leave out a last row that is labelled as the total, where no other row has that label."""
    if cells.empty:
        return cells
    for _, column in cells.items():
        last = column.iloc[-1]
        if re.fullmatch(_TOTAL, last) and (column == last).sum() == 1:
            note(f"Row {cells.index[-1]} is labelled {last!r}, so it is left out.")
            return cells.iloc[:-1]
    return cells
