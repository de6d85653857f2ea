"""Finding the table in a CSV file: its delimiter, its header row and its cells, all as text."""

import csv
import io
import itertools
import re
from collections import Counter

import pandas as pd

from squnitary.tables.files.notation import NUMBER
from squnitary.tables.notes import note

_DELIMITERS = "\t;|,"  # a tie goes to the earlier one, since commas turn up inside cells
_TOTAL = r"(?i)\s*(grand )?totals?:?\s*"
_PEEK = 100  # rows that decide the layout


def read_cells(text: str, header_row: int | None) -> tuple[pd.DataFrame, str]:
    """The cells, indexed by their row in the file, and the delimiter. Row 0 means no header."""
    if "\0" in text:
        raise ValueError("It is not plain text. If it is UTF-16, pass --encoding utf-16.")
    stream = io.StringIO(text, newline="")
    delimiter = max(_DELIMITERS, key=lambda d: _regularity(_peek(stream, d, header_row), d))
    rows = _peek(stream, delimiter, header_row)
    if not rows:
        raise ValueError("It is empty." if not header_row else f"It ends before row {header_row}.")
    if header_row is None:
        header_row = _find_header(rows)
    elif header_row and header_row not in rows:
        raise ValueError(f"Row {header_row} is empty, so it cannot be the header.")
    first = next(iter(rows.values()))
    names = rows[header_row] if header_row else [f"x{i}" for i in range(len(first))]
    cells = _body(stream, delimiter, header_row, max(map(len, rows.values())))
    return _without_totals(_named(cells, [name.strip() for name in names])), delimiter


def _peek(stream: io.StringIO, delimiter: str, header_row: int | None) -> dict[int, list[str]]:
    """The first rows that hold something, by number."""
    stream.seek(0)
    numbered = enumerate(csv.reader(stream, delimiter=delimiter, skipinitialspace=True), 1)
    used = ((n, row) for n, row in numbered if n >= (header_row or 0) and "".join(row).strip())
    return dict(itertools.islice(used, _PEEK))


def _regularity(rows: dict[int, list[str]], delimiter: str) -> float:
    """The share of rows with the commonest number of cells. One column is read with commas."""
    if not rows:
        return 0
    width, count = max(Counter(map(len, rows.values())).items(), key=lambda item: item[::-1])
    return count / len(rows) if width > 1 else 1e-3 * (delimiter == ",")


def _find_header(rows: dict[int, list[str]]) -> int:
    """The first row that is not a title. A title leaves at least half of the columns empty."""
    filled = {n: sum(bool(cell.strip()) for cell in row) for n, row in rows.items()}
    width = max(Counter(filled.values()).items(), key=lambda item: item[::-1])[0]
    header = next(n for n in rows if 2 * filled[n] > width or (width == 2 and not rows[n][0]))
    names = [name.strip() for name in rows[header] if name.strip()]
    if all(re.fullmatch(NUMBER, name) for name in names):
        raise ValueError(
            f"Row {header} holds only numbers, not column names. Pass --header-row 0 if there is "
            f"no header, or --header-row {header} if this is it."
        )
    if header != next(iter(rows)):
        note(f"The header is row {header}; the text above it is left out.")
    return header


def _body(stream: io.StringIO, delimiter: str, header_row: int, width: int) -> pd.DataFrame:
    """The rows below the header. The slower parser is the one that tells short rows from holes."""
    stream.seek(0)
    for _ in itertools.islice(csv.reader(stream, delimiter=delimiter), header_row):
        pass
    # Made-up rows stand in for the title, so that pandas numbers the rows as the file does.
    above = (delimiter.join("x" * width) + "\n") * header_row
    cells = pd.read_csv(
        io.StringIO(above + stream.read(), newline=""),
        sep=delimiter,
        engine="python",
        names=list(range(width)),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
    )
    return cells.set_axis(cells.index + 1).iloc[header_row:]


def _named(cells: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Name the columns, and leave out empty rows and the empty columns that have no name."""
    used = cells.fillna("").apply(lambda column: column.str.strip() != "").astype(bool)
    if (long := used.iloc[:, len(names) :].any(axis=1)).any():
        raise ValueError(
            f"Row {long.idxmax()} has more cells than the {len(names)} of the header. "
            "Quote the cells that hold the delimiter, or pass --header-row."
        )
    kept = [i for i, name in enumerate(names) if name or used.iloc[:, i].any()]
    rows = used.any(axis=1)
    if holes := int((~rows & cells.notna().all(axis=1)).sum()):
        note(f"Empty rows are left out: {holes:,}.")
    cells = cells.loc[rows, kept]
    if (short := cells.isna().any(axis=1)).any():
        row = short.idxmax()
        raise ValueError(
            f"Row {row} ends after {cells.loc[row].count()} of the {len(kept)} columns. "
            "Complete the row or remove it."
        )
    return cells.set_axis([names[i] or f"Unnamed: {i}" for i in kept], axis=1)


def _without_totals(cells: pd.DataFrame) -> pd.DataFrame:
    """Leave out a last row that is labelled as the total, where no other row has that label."""
    for _, column in cells.iloc[-1:].items():
        labelled = re.fullmatch(_TOTAL, column.iloc[0]) if len(column) else None
        if labelled and cells.loc[:, column.name].isin(column).sum() == 1:
            note(f"Row {cells.index[-1]} is labelled {column.iloc[0]!r}, so it is left out.")
            return cells.iloc[:-1]
    return cells
