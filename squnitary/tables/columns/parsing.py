"""The one parser: from the text in a file or a data frame to holes, plain numbers and ISO dates.

Columns then read plain cells only (see cells.py). The parser also reports how each column was
written, so that new cells can be written alike, and a later batch of few rows is read alike.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace

from squnitary.tables.columns import notation
from squnitary.tables.columns.categories import Categories
from squnitary.tables.columns.cells import as_numbers, as_seconds, as_truths, distinct
from squnitary.tables.columns.column import Column, Described, modelled_columns
from squnitary.tables.columns.names import matching_names
from squnitary.tables.columns.styles import DateStyle, NumberStyle, Style, iso_style, number_style
from squnitary.tables.columns.times import as_durations
from squnitary.tables.notes import first_cell, note

# pandas reads the first as holes by itself, so a frame that has one among its labels means it.
_USUAL_HOLES = ("na", "n/a", "#n/a", "#na", "<na>", "nan", "null")
_OTHER_HOLES = ("n.a.", "nat", "\\n", "?", ".", "-", "--", "–", "—")
_MISSING_WORDS = ("none", "nil", "missing", "unknown")  # holes among values, but labels among text


@dataclass(frozen=True)
class Options:
    """How to read a table, as the command line's flags say. None lets the table decide."""

    encoding: str = "utf-8-sig"
    header_row: int | None = None
    decimal: str | None = None
    date_format: str | None = None
    missing: tuple[str, ...] | None = None


class Parsed(NamedTuple):
    """A table with plain cells.

    Attributes:
        values: The table, with NaN in the holes, decimal points and ISO dates.
        styles: How each column of numbers or dates was written.
        decimal: The table's decimal mark.
    """

    values: pd.DataFrame
    styles: dict[str, Style]
    decimal: str = "."


def parse(
    frame: pd.DataFrame,
    options: Options | None = None,
    *,
    delimiter: str | None = None,
    literal: Collection[str] = (),
    columns: Described | None = None,
    styles: Mapping[str, Style] | None = None,
) -> Parsed:
    """Read the columns of text. Those of any other type stay as they are.

    Args:
        frame: The table, with its columns named by text.
        options: What the user has said about it.
        delimiter: That of its file, or None for a data frame.
        literal: Columns that are not to be taken for numbers or dates.
        columns: If the table is for a fitted model, that model's columns. They say which hold
            numbers or dates, and none of their labels is a hole.
        styles: That model's styles, which settle what a few cells leave ambiguous.

    Raises:
        ValueError: A column can be read in two ways.
    """
    options = options or Options()
    trained = modelled_columns(columns or ())
    other_case = matching_names(list(frame.columns), list(trained))
    model_names = {name: str(other_case.get(name, name)) for name in frame.columns}
    texts = {}
    candidates = {}
    for name in frame.columns:
        cells = frame.loc[:, name]
        column = trained.get(model_names[name])
        is_wanted = name not in literal and (columns is None or column is not None)
        if delimiter is None and not (is_wanted and _is_text(cells)):
            continue
        # The index of a frame may repeat, so the cells go by position, and errors by their row.
        texts[name] = cells.astype(object).str.strip()
        if is_wanted and (column is None or _holds_values(column)):
            markers = (*_USUAL_HOLES, *_OTHER_HOLES, *_MISSING_WORDS)
            candidates[name] = _are_present(texts[name], options.missing, markers)
    present = {name: texts[name].loc[rows] for name, rows in candidates.items()}
    earlier = {name: (styles or {}).get(model_names[name]) for name in present}
    plain, found, decimal = _plain_columns(
        present, options, delimiter, earlier, columns is not None
    )
    values = frame.copy()
    for name, cells in texts.items():
        result = np.full(len(frame), np.nan, object)
        if name in plain:
            result[candidates[name]] = plain[name].to_numpy(object)
        else:
            column = trained.get(model_names[name])
            rows = _are_labels(cells, options.missing, delimiter is not None, column)
            result[rows] = cells.to_numpy(object)[rows]
        values[name] = pd.Series(result, frame.index, dtype=object)
    return Parsed(values, found, decimal or ".")


def literal_columns(types: Mapping[str, str], drop: Collection[str]) -> list[str]:
    """The columns that the user's options keep from being read as numbers or dates."""
    return [*drop, *(name for name, kind in types.items() if kind == "categorical")]


def _is_text(cells: pd.Series) -> bool:
    return cells.dtype != "category" and pd.api.types.infer_dtype(cells) == "string"


def _holds_values(column: Column) -> bool:
    """Whether training read the column as numbers, dates or truth values, and not as text."""
    if not isinstance(column, Categories):
        return True
    if column.kind == "categorical":
        return all(str(label).isdecimal() for label in column.labels)
    labels = pd.Series(column.labels)
    return any(not np.isnan(read(labels)).any() for read in (as_numbers, as_seconds, as_truths))


def _are_present(
    cells: pd.Series, missing: tuple[str, ...] | None, markers: tuple[str, ...]
) -> np.ndarray:
    """(rows,) false at holes: the user's `missing`, or else the `markers` in any letter case."""
    codes, texts = distinct(cells)
    holes = [text.lower() in markers if missing is None else text in missing for text in texts]
    return np.append(~np.array(holes, bool) & (texts != ""), False)[codes]


def _are_labels(
    cells: pd.Series, missing: tuple[str, ...] | None, is_file: bool, column: Column | None
) -> np.ndarray:
    """`_are_present` for a column of labels."""
    rows = _are_present(cells, missing, _OTHER_HOLES + _USUAL_HOLES * is_file)
    if column is not None and column.kind in ("categorical", "constant"):
        rows[~rows] = ~np.isnan(column.parse(cells.loc[~rows]))
    is_marked = ~rows & (cells.fillna("") != "").to_numpy()
    if column is None and not is_file and is_marked.any():
        note(f"{first_cell(cells, is_marked)} is a hole. Make the column categorical to keep it.")
    return rows


def _plain_columns(
    columns: Mapping[str, pd.Series],
    options: Options,
    delimiter: str | None,
    earlier: Mapping[str, Style | None],
    kinds_known: bool,
) -> tuple[dict[str, pd.Series], dict[str, Style], str | None]:
    """The columns without holes that hold values, made plain; their styles; the decimal mark.

    Unless `kinds_known`, some may turn out to be labels, and are left out.
    """
    amounts = {name: notation.split_unit(cells, kinds_known) for name, cells in columns.items()}
    marks = {}
    for name, amount in amounts.items():
        marks[name] = notation.decimal_marks(amount.numbers)
        if marks[name] and not kinds_known and notation.are_labels(amount.numbers):
            marks[name] = ""
    # A column that reads with either mark follows the others, if those agree.
    evident = {mark for mark in marks.values() if len(mark) == 1}
    decimal = options.decimal or (evident.pop() if len(evident) == 1 else None)
    plain = {}
    styles: dict[str, Style] = {}
    for name, cells in columns.items():
        before = earlier[name]
        usual = before.format if isinstance(before, DateStyle) else None
        written_as = notation.date_format(cells, options.date_format, usual, kinds_known)
        if written_as:
            styles[name] = DateStyle(written_as)
            cells = notation.plain_dates(cells, written_as)
        elif marks[name]:
            is_telling = isinstance(before, NumberStyle) and (before.grouping or before.mark == ",")
            fallback = decimal or (before.mark if is_telling else None)  # pyright: ignore
            mark = _choose_mark(amounts[name].numbers, marks[name], fallback, delimiter)
            cells, styles[name] = _plain_amounts(amounts[name], mark)
        elif style := iso_style(cells):
            styles[name] = style
        if marks[name] or _holds_truths_or_times(cells):
            plain[name] = cells
    return plain, styles, decimal


def _plain_amounts(amounts: notation.Amounts, mark: str) -> tuple[pd.Series, NumberStyle]:
    numbers = notation.plain_numbers(amounts.numbers, mark)
    grouping = notation.grouping_mark(amounts.numbers, mark)
    unit = {"prefix": amounts.prefix, "suffix": amounts.suffix, "power": amounts.power}
    style = replace(number_style(numbers), mark=mark, grouping=grouping, **unit)
    if amounts.powers is not None:
        numbers = numbers + [f"e{power}" if power else "" for power in amounts.powers]
    return numbers, style


def _choose_mark(cells: pd.Series, possible: str, usual: str | None, delimiter: str | None) -> str:
    if len(possible) == 1:
        return possible
    if usual:
        return usual
    # Semicolons suggest a locale in which 1.234 may be a thousand, too.
    notation.require_one_reading(cells, ",." if delimiter == ";" else ",")
    return "."


def _holds_truths_or_times(cells: pd.Series) -> bool:
    return any(not np.isnan(read(cells)).any() for read in (as_truths, as_seconds, as_durations))
