"""CSV and Parquet files as sheets: the cells as they were written, and the values they mean."""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa

from squnitary.tables.columns.column import Column, Ignored
from squnitary.tables.columns.names import with_text_names
from squnitary.tables.columns.parsing import Options, parse
from squnitary.tables.columns.styles import Style
from squnitary.tables.files import parquet
from squnitary.tables.files.formulas import unguarded
from squnitary.tables.files.layout import read_cells

MAX_BYTES = 1 << 30
_COMPRESSIONS = {".gz": gzip, ".bz2": bz2, ".xz": lzma}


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


def read_sheet(
    path: str | os.PathLike[str],
    options: Options,
    literal: Collection[str] = (),
    columns: Sequence[Column | Ignored] | None = None,
    styles: Mapping[str, Style] | None = None,
) -> Sheet:
    """Read a table.

    Args:
        path: A Parquet file, known by its suffix or its content, or else a CSV file.
        options: For a CSV file.
        literal, columns, styles: As `parse` takes them.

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
        values, found, decimal = parse(
            cells.map(unguarded),
            options,
            delimiter=delimiter,
            literal=literal,
            columns=columns,
            styles=styles,
        )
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
