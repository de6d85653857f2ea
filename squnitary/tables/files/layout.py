"""Finding the table in a CSV file: its dialect, its header row and its cells, all as text."""

import csv
import io
import itertools
import re
from collections import Counter

import clevercsv
import pandas as pd

from squnitary.tables.columns.notation import NUMBER
from squnitary.tables.notes import note

_DELIMITERS = [",", ";", "\t", "|"]
_TOTAL = r"(?i)\s*(grand )?totals?:?\s*"
_LAYOUT_ROWS = 100  # the rows that decide the layout
_LAYOUT_CHARACTERS = 1 << 15
_LONGEST_CELL = 1 << 30

NumberedRows = dict[int, list[str]]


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
