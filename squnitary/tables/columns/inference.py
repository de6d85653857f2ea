"""Deciding what kind of column each one is, and fitting its description."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from squnitary.tables.columns.cells import (
    as_numbers,
    as_seconds,
    as_truths,
    distinct,
    is_numeric,
    label,
    map_labels,
)
from squnitary.tables.columns.kinds import Categories, Column, Ignored, Numbers, parse_ordered
from squnitary.tables.columns.names import require_column
from squnitary.tables.columns.transforms import fit_transform
from squnitary.tables.notes import first_cell, note

TYPES = ("categorical", "boolean", "integer", "continuous", "date")
MAX_COLUMNS = 1_000
_MAX_BINS = 128
_LARGEST_INTEGER = 2.0**51  # past it, doubles cannot hold the halves between integers
_FEW_VALUES = 20  # so few that all may differ by chance
_KEY_NAME = re.compile(r"(?i:(^|[\W_])(id|key|index))$|[a-z]I[dD]$|^Unnamed: \d+$")


def infer_columns(
    frame: pd.DataFrame, types: Mapping[str, str], drop: Collection[str]
) -> tuple[Column, ...]:
    """Describe each column of a table, in its order.

    Args:
        frame: The training rows. Its columns are named by text.
        types: For some columns, one of `TYPES` in place of the inferred kind.
        drop: Columns to leave out of the model.

    Raises:
        ValueError: A name or a type is unknown, there are too many columns, or a cell does not fit
            the kind of its column.
    """
    names = list(frame.columns)
    for name in (*types, *drop):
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
    columns: list[Column] = []
    for name in names:
        if name in drop:
            columns.append(Ignored(name, "dropped"))
        else:
            columns.append(_fit_column(name, frame.loc[:, name].dropna(), types.get(name)))
    return tuple(columns)


def _fit_column(name: str, cells: pd.Series, kind: str | None) -> Column:
    if cells.empty:
        return Ignored(name, "empty")
    kind = kind or _infer_kind(name, cells)
    if kind == "identifier":
        return Ignored(name, "identifier")
    if kind == "categorical":
        return _fit_categories(name, cells)
    if kind == "boolean":
        return _fit_boolean(name, cells)
    return _fit_ordered(name, cells, kind)


def _infer_kind(name: str, cells: pd.Series) -> str:
    """One of `TYPES`, or "identifier". The cells have no holes."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "categorical"
    if not np.isnan(as_truths(cells)).any():
        return "boolean"
    numbers = as_numbers(cells)
    all_numbers = not np.isnan(numbers).any()
    if all_numbers and not _has_leading_zeros(cells):
        if np.any(np.abs(numbers) > _LARGEST_INTEGER) or np.any(numbers % 1):
            return "continuous"
        return "identifier" if _is_key(name, numbers) else "integer"
    # A column that is nearly all dates or amounts is taken for one. Parsing it then names the
    # other cells, where taking it for labels would hide them.
    if _mostly_read(as_seconds(cells)):
        return "date"
    if not all_numbers and _holds_amounts(cells):
        return "continuous"
    _, values = distinct(cells)
    return "identifier" if len(values) > max(_FEW_VALUES, len(cells) / 2) else "categorical"


def _mostly_read(values: np.ndarray) -> bool:
    return bool(np.mean(~np.isnan(values)) >= 0.8)


def _holds_amounts(cells: pd.Series) -> bool:
    """Numbers with a typing error or a unit among them. A few, as in 1, 2, 3+, are labels."""
    amounts = map_labels(cells, lambda labels: as_numbers(labels.map(_without_symbols)))
    return _mostly_read(amounts) and len(np.unique(amounts)) > 10


def _without_symbols(text: str) -> str:
    return re.sub(r"[$€£¥%,()\s]|-$", "", text)


def _has_leading_zeros(cells: pd.Series) -> bool:
    """Postcodes and the like. Short ones, such as the month 07, are numbers."""
    if is_numeric(cells):
        return False
    return bool(map_labels(cells, lambda labels: labels.str.fullmatch(r"0\d{3,}")).any())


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
            "Make the column categorical."
        )
    _, first, counts = np.unique(truths, return_index=True, return_counts=True)
    labels = tuple(_storable(cells.iloc[row]) for row in first)
    kind = "boolean" if len(labels) == 2 else "constant"
    return Categories(name, kind, labels, tuple(counts.tolist()))


def _fit_ordered(name: str, cells: pd.Series, kind: Any) -> Column:
    values = parse_ordered(cells, kind)
    if kind == "date" and np.any(values % 1):
        kind = "time"
        values = parse_ordered(cells, kind)
    not_integers = (values % 1 > 0) | (np.abs(values) > _LARGEST_INTEGER)
    if kind == "integer" and not_integers.any():
        raise ValueError(
            f"{first_cell(cells, not_integers)} is not an integer of at most 15 digits. "
            "Make the column continuous."
        )
    if values.min() == values.max():
        return Categories(name, "constant", (_storable(cells.iloc[0]),), (len(cells),))
    transform = fit_transform(values, integer=kind in ("integer", "date"))
    bins = int(np.clip(2 * np.sqrt(len(values)), 4, _MAX_BINS))
    return Numbers(name, kind, transform, transform.edges(bins))


def _storable(value: Any) -> bool | int | float | str:
    """A label as JSON can hold it."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int) or (isinstance(value, float) and np.isfinite(value)):
        return value
    return label(value)
