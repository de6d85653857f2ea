"""Finding the table in a CSV file: its delimiter, its header row and its cells, all as text."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable

import pandas as pd

from squnitary.tables.files.notation import NUMBER
from squnitary.tables.notes import note

_DELIMITERS = "\t;|,"  # a tie goes to the earlier one, since commas turn up inside cells
_TOTAL = r"(?i)\s*(grand )?totals?:?\s*"
_LAYOUT_ROWS = 100  # the rows that decide the layout

NumberedRows = dict[int, list[str]]


def read_cells(text: str, header_row: int | None) -> tuple[pd.DataFrame, str]:
    """The cells, indexed by their row in the file, and the delimiter.

    Args:
        text: The whole file.
        header_row: Counted from 1. 0 means that there is no header, and None finds it.

    Raises:
        ValueError: There is no table or no header, or a row has the wrong length.
    """
    if "\0" in text:
        raise ValueError("It is not plain text. If it is UTF-16, pass --encoding utf-16.")
    stream = io.StringIO(text, newline="")
    readings = {delimiter: _first_rows(stream, delimiter, header_row) for delimiter in _DELIMITERS}
    delimiter = max(readings, key=lambda delimiter: _regularity(readings[delimiter], delimiter))
    rows = readings[delimiter]
    if not rows:
        raise ValueError(f"It ends before row {header_row}." if header_row else "It is empty.")
    if header_row is None:
        header_row = _find_header(rows)
    elif header_row and header_row not in rows:
        raise ValueError(f"Row {header_row} is empty, so it cannot be the header.")
    if header_row:
        names = [name.strip() for name in rows[header_row]]
    else:
        names = [f"x{i}" for i in range(len(rows[min(rows)]))]
    stream = io.StringIO(_without_spaces_around_quotes(text, delimiter), newline="")
    cells = _read_body(stream, delimiter, header_row, max(map(len, rows.values())))
    return _without_totals(_under_header(cells, names)), delimiter


def _first_rows(stream: io.StringIO, delimiter: str, header_row: int | None) -> NumberedRows:
    """The first rows that hold something, from the header on."""
    stream.seek(0)
    numbered = enumerate(csv.reader(stream, delimiter=delimiter, skipinitialspace=True), 1)
    used = ((n, row) for n, row in numbered if n >= (header_row or 0) and "".join(row).strip())
    return dict(itertools.islice(used, _LAYOUT_ROWS))


def _commonest(widths: Iterable[int]) -> tuple[int, int]:
    """The commonest width, the larger in a tie, and how often it occurs."""
    counts = Counter(widths)
    width = max(counts, key=lambda width: (counts[width], width))
    return width, counts[width]


def _regularity(rows: NumberedRows, delimiter: str) -> float:
    """The fraction of the rows that have the commonest number of cells."""
    if not rows:
        return 0
    width, count = _commonest(map(len, rows.values()))
    if width == 1:
        # A delimiter that never occurs is perfectly regular. If none does, the comma wins.
        return 1e-3 if delimiter == "," else 0
    return count / len(rows)


def _find_header(rows: NumberedRows) -> int:
    """The first row that is not a title. A title leaves at least half of the columns empty."""
    used_cells = {n: sum(bool(cell.strip()) for cell in row) for n, row in rows.items()}
    width, _ = _commonest(used_cells.values())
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


def _read_body(stream: io.StringIO, delimiter: str, header_row: int, width: int) -> pd.DataFrame:
    """The rows below the header. A cell that a short row lacks is NaN, and an empty one is ""."""
    stream.seek(0)
    for _ in itertools.islice(csv.reader(stream, delimiter=delimiter), header_row):
        pass
    # Made-up rows stand in for the title, so that pandas numbers the rows as the file does.
    above = (delimiter.join("x" * width) + "\n") * header_row
    cells = pd.read_csv(
        io.StringIO(above + stream.read(), newline=""),
        sep=delimiter,
        engine="python",  # the faster parser cannot tell a short row from one with holes
        names=list(range(width)),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
    )
    return cells.set_axis(cells.index + 1).iloc[header_row:]


def _under_header(cells: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Name the columns, and leave out empty rows and the empty columns that have no name."""
    used = cells.fillna("").apply(lambda column: column.str.strip() != "").astype(bool)
    too_long = used.iloc[:, len(names) :].any(axis=1)
    if too_long.any():
        raise ValueError(
            f"Row {too_long.idxmax()} has more cells than the {len(names)} of the header. "
            "Quote the cells that hold the delimiter, or pass --header-row."
        )
    kept_columns = [i for i, name in enumerate(names) if name or used.iloc[:, i].any()]
    kept_rows = used.any(axis=1)
    # A blank line needs no note. A row of delimiters may have been meant as a row of holes.
    rows_of_holes = int((~kept_rows & cells.notna().all(axis=1)).sum())
    if rows_of_holes:
        note(f"Empty rows are left out: {rows_of_holes:,}.")
    cells = cells.loc[kept_rows, kept_columns]
    too_short = cells.isna().any(axis=1)
    if too_short.any():
        row = too_short.idxmax()
        raise ValueError(
            f"Row {row} ends after {cells.loc[row].count()} of the {len(kept_columns)} columns. "
            "Complete the row or remove it."
        )
    return cells.set_axis([names[i] or f"Unnamed: {i}" for i in kept_columns], axis=1)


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
