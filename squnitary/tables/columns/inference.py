"""Deciding what kind of column each one is, and fitting its description."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from squnitary.tables.columns.cells import (
    FEW_AMOUNTS,
    SPREADSHEET_ERROR,
    as_numbers,
    as_seconds,
    as_truths,
    distinct,
    is_numeric,
    label,
    map_labels,
)
from squnitary.tables.columns.kinds import MAX_STATES, Categories, Column, Ignored
from squnitary.tables.columns.names import require_column
from squnitary.tables.columns.ordered import LARGEST_INTEGER, fit_ordered
from squnitary.tables.columns.pairs import Pair, with_pairs
from squnitary.tables.columns.times import as_compact_seconds
from squnitary.tables.notes import first_cell, note

TYPES = ("categorical", "boolean", "integer", "continuous", "date")
MAX_COLUMNS = 1_000
_ALL_STATES = 1 << 15
_LEAST_LONG_CODE = 1e15  # nobody counts or measures to sixteen digits
_FEW_VALUES = 20  # so few that all may differ by chance
_ID_NAME = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[dD]$")
_KEY_NAME = re.compile(rf"{_ID_NAME.pattern}|(?i:(^|[\W_])(key|index))$|^Unnamed: \d+$")


def infer_columns(
    frame: pd.DataFrame,
    types: Mapping[str, str],
    drop: Collection[str],
    bounds: Mapping[str, Any] | None = None,
    at_most: Collection[Pair] = (),
) -> tuple[Column, ...]:
    """Describe each column of a table in its order, and then the gap of each ordered pair.

    Args:
        frame: The training rows. Its columns are named by text.
        types: For some columns, one of `TYPES` in place of the inferred kind.
        drop: Columns to leave out of the model.
        bounds: For some ordered columns, the (low, high) that new values stay within.
        at_most: (a, b) wherever column a never exceeds column b.

    Raises:
        ValueError: A name or a type is unknown, there are too many columns, or a cell does not fit
            the kind, the bounds or the order of its column.
    """
    names = list(frame.columns)
    bounds = bounds or {}
    for name in (*types, *drop, *bounds):
        require_column(name, names)
    for name, kind in types.items():
        if kind not in TYPES:
            raise ValueError(f"Column {name!r} cannot be {kind!r}. Choose from {', '.join(TYPES)}.")
    count = len(set(names) - set(drop))
    if count > MAX_COLUMNS:
        raise ValueError(
            f"The table has {count:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Drop some, or build a model with sq.compile."
        )
    # Every variable is padded to the most states that any has.
    most_states = int(np.clip(_ALL_STATES // max(count, 1), 64, MAX_STATES))
    columns: list[Column] = []
    for name in names:
        if name in drop:
            columns.append(Ignored(name, "dropped"))
        else:
            cells = frame.loc[:, name].dropna()
            column = _fit_column(name, cells, types.get(name), bounds.get(name))
            if isinstance(column, Categories):
                column = replace(column, most_states=most_states)
            columns.append(column)
    return with_pairs(columns, frame, at_most)


def _fit_column(name: str, cells: pd.Series, declared_kind: str | None, bounds: Any) -> Column:
    if cells.empty:
        return Ignored(name, "empty")
    # The kind is that of the other cells, so that parsing names a spreadsheet's error.
    kind = declared_kind or _infer_kind(name, _without_errors(cells))
    if kind in ("integer", "continuous", "date"):
        # Declaring a column continuous is the way to get values between its steps.
        column = fit_ordered(name, cells, kind, bounds, rounded=declared_kind != "continuous")
        return column or Categories(name, "constant", (_storable(cells.iloc[0]),), (len(cells),))
    if bounds is not None:
        raise ValueError(
            f"Column {name!r} cannot have bounds: it is read as {kind}. "
            "Declare its type as integer, continuous or date."
        )
    if kind == "identifier":
        return Ignored(name, "identifier")
    return _fit_categories(name, cells) if kind == "categorical" else _fit_boolean(name, cells)


def _without_errors(cells: pd.Series) -> pd.Series:
    if cells.dtype != object and not pd.api.types.is_string_dtype(cells.dtype):
        return cells
    errors = map_labels(cells, lambda labels: labels.str.fullmatch(SPREADSHEET_ERROR)) == 1
    return cells if errors.all() else cells.loc[~errors]


def _infer_kind(name: str, cells: pd.Series) -> str:
    """One of `TYPES`, or "identifier". The cells have no holes."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "categorical"
    if not np.isnan(as_truths(cells)).any():
        return "boolean"
    numbers = as_numbers(cells)
    if not np.isnan(numbers).any():
        return _infer_numeric_kind(name, cells, numbers)
    # A column that is nearly all dates or amounts is taken for one. Parsing it then names the
    # other cells, where taking it for labels would hide them.
    if _mostly_read(as_seconds(cells)):
        return "date"
    return "continuous" if _holds_amounts(cells) else _kind_of_labels(cells)


def _infer_numeric_kind(name: str, cells: pd.Series, numbers: np.ndarray) -> str:
    if _has_leading_zeros(cells, numbers):
        return _kind_of_labels(cells)
    if not np.isfinite(numbers).all() or np.any(numbers % 1):
        return "continuous"
    if _are_long_codes(name, cells, numbers):
        return _kind_of_labels(cells)
    if np.any(np.abs(numbers) > LARGEST_INTEGER):
        return "continuous"
    if _is_key(name, numbers):
        return "identifier"
    if _ID_NAME.search(name):
        return _kind_of_labels(cells)
    return "date" if _are_compact_dates(cells, numbers) else "integer"


def _kind_of_labels(cells: pd.Series) -> str:
    _, values = distinct(cells)
    return "identifier" if len(values) > max(_FEW_VALUES, len(cells) / 2) else "categorical"


def _mostly_read(values: np.ndarray) -> bool:
    return bool(np.mean(~np.isnan(values)) >= 0.8)


def _holds_amounts(cells: pd.Series) -> bool:
    """Numbers with a typing error or a unit among them. A few, as in 1, 2, 3+, are labels."""
    amounts = map_labels(cells, lambda labels: as_numbers(labels.map(_without_symbols)))
    return _mostly_read(amounts) and len(np.unique(amounts)) > FEW_AMOUNTS


def _without_symbols(text: str) -> str:
    return re.sub(r"[$€£¥%,()\s]|-$", "", text)


def _has_leading_zeros(cells: pd.Series, numbers: np.ndarray) -> bool:
    """Codes such as 02139 or 017. Short ones that fill their range, like months, are numbers."""
    if is_numeric(cells):
        return False
    padded = map_labels(
        cells, lambda texts: [len(t) * bool(re.fullmatch(r"0\d+", t)) for t in texts]
    )
    if not padded.any():
        return False
    fills_range = len(np.unique(numbers)) >= 0.8 * (np.ptp(numbers) + 1)
    return padded.max() > 3 or not (fills_range or np.any(numbers % 1))


def _are_long_codes(name: str, cells: pd.Series, numbers: np.ndarray) -> bool:
    """Account numbers and the like, of which every digit counts."""
    if np.mean(np.abs(numbers) >= _LEAST_LONG_CODE) < 0.5:
        return False
    if pd.api.types.is_float_dtype(cells.dtype):
        # Any float of this size is whole, so it takes a name or repeats to mark a code.
        return bool(_KEY_NAME.search(name)) or len(np.unique(numbers)) <= len(numbers) / 10
    return bool(map_labels(cells, lambda labels: labels.str.fullmatch(r"[+-]?\d+")).all())


def _are_compact_dates(cells: pd.Series, numbers: np.ndarray) -> bool:
    """Integers such as 20240131. A narrow run of other numbers could pass by chance."""
    if np.median(numbers) < 1.8e7:
        return False
    is_date = ~np.isnan(as_compact_seconds(cells))
    return bool(is_date.mean() >= 0.95) and len(np.unique(numbers[is_date])) > 1


def _is_key(name: str, numbers: np.ndarray) -> bool:
    """Integers that never repeat, and either count the rows or are named as a key."""
    if len(numbers) <= _FEW_VALUES or len(np.unique(numbers)) < len(numbers):
        return False
    counts_rows = numbers[0] in (0, 1) and np.all(np.diff(numbers) == 1)
    return bool(counts_rows or _KEY_NAME.search(name))


def _fit_categories(name: str, cells: pd.Series) -> Categories:
    codes, values = distinct(cells)
    # Values with one label, such as 3 and "3", become one category, spelled as the first is.
    texts = np.array([label(value) for value in values], dtype=object)
    _, first, category_of = np.unique(texts, return_index=True, return_inverse=True)
    counts = np.bincount(category_of[codes])
    order = np.argsort(-counts, kind="stable")
    labels = tuple(_storable(value) for value in values[first][order])
    _note_lookalikes(name, labels)
    kind = "categorical" if len(labels) > 1 else "constant"
    return Categories(name, kind, labels, tuple(counts[order].tolist()))


def _note_lookalikes(name: str, labels: tuple[Any, ...]) -> None:
    """Labels that differ only in case, width or a full stop may be mistyped, or may be meant."""
    seen: dict[str, Any] = {}
    for value in labels:
        key = unicodedata.normalize("NFKC", str(value)).casefold().rstrip(".")
        if key in seen:
            note(f"Column {name!r} holds both {seen[key]!r} and {value!r}, as separate labels.")
            return
        seen[key] = value


def _fit_boolean(name: str, cells: pd.Series) -> Categories:
    truths = as_truths(cells)
    if np.isnan(truths).any():
        raise ValueError(
            f"{first_cell(cells, np.isnan(truths))} is not true/false, yes/no or 1/0. "
            "Correct it, mark it as missing, or make the column categorical."
        )
    _, first, counts = np.unique(truths, return_index=True, return_counts=True)
    labels = tuple(_storable(cells.iloc[row]) for row in first)
    kind = "boolean" if len(labels) == 2 else "constant"
    return Categories(name, kind, labels, tuple(counts.tolist()))


def _storable(value: Any) -> bool | int | float | str:
    """A label as JSON can hold it."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int) or (isinstance(value, float) and np.isfinite(value)):
        return value
    return label(value)
