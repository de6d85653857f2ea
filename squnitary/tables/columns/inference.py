"""Deciding what kind of column each one is, and fitting its description."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from squnitary.tables.columns import keys
from squnitary.tables.columns.categories import MAX_STATES, Categories, fit_boolean, fit_categories
from squnitary.tables.columns.cells import (
    FEW_AMOUNTS,
    SPREADSHEET_ERROR,
    as_numbers,
    as_seconds,
    as_truths,
    is_numeric,
    label,
    map_labels,
)
from squnitary.tables.columns.column import Column, Described, Ignored
from squnitary.tables.columns.names import require_column
from squnitary.tables.columns.ordered import LARGEST_INTEGER, fit_ordered
from squnitary.tables.columns.times import as_compact_seconds, as_durations

_ORDERED = ("integer", "continuous", "date", "duration")
TYPES = ("categorical", "boolean", *_ORDERED)
MAX_COLUMNS = 1_000
_ALL_STATES = 1 << 15
_LEAST_LONG_CODE = 1e15  # nobody counts or measures to sixteen digits


def infer_columns(
    frame: pd.DataFrame,
    types: Mapping[str, str],
    drop: Collection[str],
    bounds: Mapping[str, Any] | None = None,
) -> tuple[Column | Ignored, ...]:
    """Describe each column of a table, in its order.

    Args:
        frame: The training rows, parsed. Its columns are named by text.
        types: For some columns, one of `TYPES` in place of the inferred kind.
        drop: Columns to leave out of the model.
        bounds: For some ordered columns, the (low, high) that new values stay within.

    Raises:
        ValueError: A name or a type is unknown, there are too many columns, or a cell does not fit
            the kind or the bounds of its column.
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
    observed = {name: frame.loc[:, name].dropna() for name in names if name not in drop}
    # The kind is that of the other cells, so that parsing names a spreadsheet's error.
    kinds = {
        name: types.get(name) or _infer_kind(name, _without_errors(cells))
        for name, cells in observed.items()
        if len(cells)
    }
    for name, key in _owners(frame, kinds, types).items():
        if kinds[name] in _ORDERED:
            # A birth date counts once for its person, or its repeats would be stored and drawn.
            both = frame.loc[:, [key, name]].dropna(subset=[name]).set_axis(["key", "cell"], axis=1)
            is_first = ~both.astype(str).duplicated().to_numpy() | both.key.isna().to_numpy()
            observed[name] = observed[name].loc[is_first]
    columns: list[Column | Ignored] = []
    for name in names:
        if name not in kinds:
            columns.append(Ignored(name, "dropped") if name in drop else Ignored(name, "empty", ""))
        else:
            cells = observed[name]
            columns.append(_fit_column(name, cells, kinds[name], name in types, bounds.get(name)))
    return tuple(columns)


def with_most_states(columns: Described) -> tuple[Column | Ignored, ...]:
    """The columns with their states limited, since all variables are padded to the largest."""
    count = sum(column.is_written and column.kind != "dropped" for column in columns)
    most = int(np.clip(_ALL_STATES // max(count, 1), 64, MAX_STATES))
    return tuple(replace(c, most_states=most) if isinstance(c, Categories) else c for c in columns)


def _owners(
    frame: pd.DataFrame, kinds: dict[str, str], declared: Collection[str]
) -> dict[str, str]:
    """The repeated key that each column belongs to. Marks in `kinds` the keys that this reveals."""
    dates = [name for name in kinds if kinds[name] == "date"]
    labels = [name for name in kinds if kinds[name] == "categorical" and name not in declared]
    for name in labels:  # whatever has a date of its own, such as of birth, is an individual
        cells = frame.loc[:, name]
        if any(keys.belongs_to(cells, frame.loc[:, date], keys.FEW_VALUES) for date in dates):
            kinds[name] = "identifier"
    owners = {}
    for key in [name for name in kinds if kinds[name] == "identifier"]:
        for name in kinds:
            if name != key and keys.belongs_to(frame.loc[:, key], frame.loc[:, name]):
                owners[name] = key
    kinds.update({name: "identifier" for name in labels if name in owners})
    return owners


def _fit_column(
    name: str, cells: pd.Series, kind: str, is_declared: bool, bounds: Any
) -> Column | Ignored:
    if kind in _ORDERED:
        # Declaring a column continuous is the way to get values between its steps.
        column = fit_ordered(name, cells, kind, bounds, not (is_declared and kind == "continuous"))
        return column or replace(fit_categories(name, cells.iloc[:1]), counts=(len(cells),))
    if bounds is not None:
        raise ValueError(
            f"Column {name!r} cannot have bounds: it is read as {kind}. "
            "Declare its type as integer, continuous or date."
        )
    if kind == "identifier":
        return keys.describe_key(name, cells)
    if not is_declared and cells.dtype == object:
        # As pandas would read them, so that a file and its frame give one model.
        are_integers = map_labels(cells, lambda texts: texts.str.fullmatch(r"0|-?[1-9]\d{0,17}"))
        cells = cells.map(label).astype(np.int64) if are_integers.all() else cells
    if kind == "boolean":
        return fit_boolean(name, cells)
    return fit_categories(name, cells, not is_declared and keys.is_unclear(name, cells))


def _without_errors(cells: pd.Series) -> pd.Series:
    if cells.dtype != object and not pd.api.types.is_string_dtype(cells.dtype):
        return cells
    errors = map_labels(cells, lambda labels: labels.str.fullmatch(SPREADSHEET_ERROR)) == 1
    return cells if errors.all() else cells.loc[~errors]


def _infer_kind(name: str, cells: pd.Series) -> str:
    """One of `TYPES`, or "identifier". The cells have no holes."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return _kind_of_labels(name, cells)
    if cells.dtype.kind == "m":
        return "duration"
    if not np.isnan(as_truths(cells)).any():
        return "boolean"
    if not is_numeric(cells) and keys.are_personal(cells):  # +4712345678 is no number
        return "identifier"
    numbers = as_numbers(cells)
    if not np.isnan(numbers).any():
        return _infer_numeric_kind(name, cells, numbers)
    # A column that is nearly all dates or amounts is taken for one. Parsing it then names the
    # other cells, where taking it for labels would hide them.
    if _mostly_read(as_seconds(cells)):
        return "date"
    durations = as_durations(cells)
    # A few times of day, such as the starts of three shifts, are labels.
    if _mostly_read(durations) and len(np.unique(durations)) > keys.FEW_VALUES:
        return "duration"
    is_amount = _holds_amounts(cells) and not keys.is_code_name(name)
    return "continuous" if is_amount else _kind_of_labels(name, cells)


def _infer_numeric_kind(name: str, cells: pd.Series, numbers: np.ndarray) -> str:
    if _has_leading_zeros(cells, numbers):
        return _kind_of_labels(name, cells)
    if not np.isfinite(numbers).all() or np.any(numbers % 1):
        return "continuous"
    if _are_long_codes(name, cells, numbers):
        return _kind_of_labels(name, cells)
    if np.any(np.abs(numbers) > LARGEST_INTEGER):
        return "continuous"
    if keys.is_row_key(name, numbers):
        return "identifier"
    if keys.is_code_name(name):
        return _kind_of_labels(name, cells)
    if _are_compact_dates(cells, numbers):
        return "date"
    return _kind_of_labels(name, cells) if keys.are_long_labels(numbers) else "integer"


def _kind_of_labels(name: str, cells: pd.Series) -> str:
    return "identifier" if keys.is_key(name, cells) else "categorical"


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
        return keys.is_code_name(name) or len(np.unique(numbers)) <= len(numbers) / 10
    return bool(map_labels(cells, lambda labels: labels.str.fullmatch(r"[+-]?\d+")).all())


def _are_compact_dates(cells: pd.Series, numbers: np.ndarray) -> bool:
    """Integers such as 20240131 or 202401. A narrow run of other numbers could pass by chance."""
    if not (1.8e5 < np.median(numbers) < 2.2e5 or np.median(numbers) > 1.8e7):
        return False
    is_date = ~np.isnan(as_compact_seconds(cells))
    return bool(is_date.mean() >= 0.95) and len(np.unique(numbers[is_date])) > 1
