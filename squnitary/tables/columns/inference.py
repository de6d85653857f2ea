"""Deciding what kind of column each one is, and fitting its description."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from squnitary.tables.columns import cells as read
from squnitary.tables.columns.kinds import Categories, Column, Ignored, Numbers, parse_ordered
from squnitary.tables.columns.transforms import fit_transform
from squnitary.tables.notes import first_cell, note

TYPES = ("categorical", "boolean", "integer", "continuous", "date")
MAX_COLUMNS = 1_000
_MAX_BINS = 128
_LARGEST_INTEGER = 2.0**51  # past it, doubles cannot hold the halves between integers
_KEY_NAME = re.compile(r"(?i:(^|[\W_])(id|key|index))$|[a-z]I[dD]$|^Unnamed: \d+$")


def infer_columns(
    frame: pd.DataFrame, types: Mapping[str, str], drop: Collection[str]
) -> tuple[Column, ...]:
    for name in (*types, *drop):
        require_column(name, list(frame.columns))
    for name, kind in types.items():
        if kind not in TYPES:
            raise ValueError(f"Column {name!r} cannot be {kind!r}. Choose from {', '.join(TYPES)}.")
    if (count := len(set(frame.columns) - set(drop))) > MAX_COLUMNS:
        raise ValueError(
            f"The table has {count:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Drop some, or build a model with sq.compile."
        )
    return tuple(
        Ignored(name, "dropped") if name in drop else _column(name, cells, types.get(name))
        for name, cells in zip(frame.columns, (c for _, c in frame.items()), strict=True)
    )


def require_column(name: str, names: list[str]) -> None:
    if name not in names:
        shown = ", ".join(map(repr, names[:12])) + (", …" if len(names) > 12 else "")
        raise ValueError(f"There is no column {name!r}. The columns are {shown}.")


def _column(name: str, cells: pd.Series, kind: str | None) -> Column:
    cells = cells.dropna()
    if cells.empty:
        return Ignored(name, "empty")
    kind = kind or _infer_kind(name, cells)
    if kind == "identifier":
        return Ignored(name, "identifier")
    if kind == "categorical":
        return _categories(name, cells)
    return _boolean(name, cells) if kind == "boolean" else _ordered(name, cells, kind)


def _infer_kind(name: str, cells: pd.Series) -> str:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "categorical"
    if not np.isnan(read.as_truths(cells)).any():
        return "boolean"
    numbers = read.as_numbers(cells)
    if not np.isnan(numbers).any() and not _has_leading_zeros(cells):
        if np.any(np.abs(numbers) > _LARGEST_INTEGER) or np.any(numbers % 1):
            return "continuous"
        return "identifier" if _is_key(name, numbers) else "integer"
    if _mostly(~np.isnan(read.as_seconds(cells))):
        return "date"
    amounts = read.convert(cells, lambda labels: read.as_numbers(labels.map(_without_symbols)))
    if _mostly(~np.isnan(amounts)) and len(np.unique(amounts)) > 10 and np.isnan(numbers).any():
        return "continuous"  # numbers with a slip or a unit among them, which parsing will name
    count = len(read.distinct(cells)[1])
    return "identifier" if count > max(20, len(cells) / 2) else "categorical"


def _without_symbols(text: str) -> str:
    return re.sub(r"[$€£¥%,()\s]|-$", "", text)


def _mostly(found: np.ndarray) -> bool:
    return bool(found.mean() >= 0.8)


def _has_leading_zeros(cells: pd.Series) -> bool:
    """Postcodes and the like. Short ones, such as the month 07, are numbers."""
    if read.is_numeric(cells):
        return False
    return bool(read.convert(cells, lambda labels: labels.str.fullmatch(r"0\d{3,}")).any())


def _is_key(name: str, numbers: np.ndarray) -> bool:
    """Integers that never repeat, and either count the rows or are named as a key."""
    if len(numbers) <= 20 or len(np.unique(numbers)) < len(numbers):
        return False
    counts_rows = numbers[0] in (0, 1) and np.all(np.diff(numbers) == 1)
    return bool(counts_rows or _KEY_NAME.search(name))


def _categories(name: str, cells: pd.Series) -> Categories:
    codes, values = read.distinct(cells)
    texts = np.array([read.label(value) for value in values], dtype=object)
    _, first, merged = np.unique(texts, return_index=True, return_inverse=True)
    counts = np.bincount(merged[codes])
    order = np.argsort(-counts, kind="stable")
    labels = tuple(_plain(value) for value in values[first][order])
    _note_lookalikes(name, labels)
    kind = "categorical" if len(labels) > 1 else "constant"
    return Categories(name, kind, labels, tuple(counts[order].tolist()))


def _note_lookalikes(name: str, labels: tuple[Any, ...]) -> None:
    """Labels that differ only in case, width or a full stop may be slips, or may be meant."""
    seen: dict[str, Any] = {}
    for value in labels:
        key = unicodedata.normalize("NFKC", str(value)).casefold().rstrip(".")
        if key in seen:
            note(f"Column {name!r} holds both {seen[key]!r} and {value!r}, as separate labels.")
            return
        seen[key] = value


def _boolean(name: str, cells: pd.Series) -> Categories:
    truths = read.as_truths(cells)
    if np.isnan(truths).any():
        raise ValueError(
            f"{first_cell(cells, np.isnan(truths))} is not true/false, yes/no or 1/0. "
            "Make the column categorical."
        )
    _, first, counts = np.unique(truths, return_index=True, return_counts=True)
    labels = tuple(_plain(cells.iloc[row]) for row in first)
    kind = "boolean" if len(labels) == 2 else "constant"
    return Categories(name, kind, labels, tuple(counts.tolist()))


def _ordered(name: str, cells: pd.Series, kind: Any) -> Column:
    values = parse_ordered(cells, kind)
    if kind == "date" and np.any(values % 1):
        kind, values = "time", parse_ordered(cells, "time")
    if kind == "integer" and (bad := (values % 1 > 0) | (np.abs(values) > _LARGEST_INTEGER)).any():
        raise ValueError(
            f"{first_cell(cells, bad)} is not an integer of at most 15 digits. "
            "Make the column continuous."
        )
    if values.min() == values.max():
        return Categories(name, "constant", (_plain(cells.iloc[0]),), (len(cells),))
    transform = fit_transform(values, integer=kind in ("integer", "date"))
    bins = int(np.clip(2 * np.sqrt(len(values)), 4, _MAX_BINS))
    return Numbers(name, kind, transform, transform.edges(bins))


def _plain(value: Any) -> bool | int | float | str:
    """A label as JSON can hold it."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bool | int) or (isinstance(value, float) and np.isfinite(value)):
        return value
    return read.label(value)
