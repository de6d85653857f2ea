"""Cells of any pandas type, or plain text, as numbers, times or truth values. Missing is NaN."""

import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

ISO_DATE = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d.*)?"
SECONDS = {"date": 86_400, "time": 1}
_TRUTH = dict.fromkeys(("0", "0.0", "false", "f", "no", "n"), 0.0)
_TRUTH |= dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), 1.0)


def is_numeric(cells: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(cells.dtype)


def label(value: Any) -> str:
    """The text by which a category is matched, so that 3, 3.0 and "3" are one category."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return unicodedata.normalize("NFC", str(value).strip())


def distinct(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """(codes, values) with cells = values[codes]. A missing cell has the code −1."""
    try:
        codes, values = pd.factorize(cells)
    except (TypeError, NotImplementedError):  # lists and records count as their text
        codes, values = pd.factorize(cells.astype(object).map(str, na_action="ignore"))
    return codes, np.asarray(values.astype(object))


def convert(cells: pd.Series, function: Callable[[pd.Series], Any]) -> np.ndarray:
    """Apply `function` to the distinct cells' labels, and spread its numbers over the rows."""
    codes, values = distinct(cells)
    labels = pd.Series([label(value) for value in values], dtype=object)
    return np.append(np.asarray(function(labels), float), np.nan)[codes]


def as_numbers(cells: pd.Series) -> np.ndarray:
    if is_numeric(cells):
        return cells.to_numpy(float, na_value=np.nan)
    return convert(cells, lambda labels: [_number(text) for text in labels])


def _number(text: str) -> float:
    try:
        return np.nan if "_" in text else float(text)
    except ValueError:
        return np.nan


def as_truths(cells: pd.Series) -> np.ndarray:
    if is_numeric(cells):
        numbers = as_numbers(cells)
        return np.where((numbers == 0) | (numbers == 1), numbers, np.nan)
    return convert(cells, lambda labels: [_TRUTH.get(text.lower(), np.nan) for text in labels])


def as_seconds(cells: pd.Series) -> np.ndarray:
    """Seconds since 1970, from times or ISO 8601 text. A time without a zone counts as UTC."""
    if pd.api.types.is_datetime64_any_dtype(cells.dtype):
        return _seconds(pd.to_datetime(cells, utc=True))

    def parse(labels: pd.Series) -> np.ndarray:
        shaped = labels.where(labels.str.fullmatch(ISO_DATE).astype(bool))
        return _seconds(pd.to_datetime(shaped, format="ISO8601", errors="coerce", utc=True))

    return convert(cells, parse)


def _seconds(times: pd.Series) -> np.ndarray:
    instants = times.to_numpy("datetime64[us]", na_value=np.datetime64("NaT", "us"))
    return (instants - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def filled(cells: pd.Series, holes: np.ndarray, values: pd.Series) -> pd.Series:
    """`cells` with `values` in the holes. The type is kept if it can hold them."""
    if not holes.any():
        return cells
    if isinstance(cells.dtype, pd.CategoricalDtype):
        new = pd.Index(values.dropna().unique()).difference(cells.cat.categories)
        cells = cells.cat.add_categories(new)
    elif pd.api.types.is_datetime64_any_dtype(cells.dtype):
        values = pd.to_datetime(values, utc=True).dt.tz_convert(cells.dt.tz)
    elif is_numeric(cells) and not holes.all():
        numbers = as_numbers(values)
        values = pd.Series(np.where(np.isnan(numbers), as_truths(values), numbers))
        if pd.api.types.is_bool_dtype(cells.dtype) and values.isin((0, 1)).all():
            values = values.astype(bool)
        elif not pd.api.types.is_float_dtype(cells.dtype) and np.any(values % 1 > 0):
            cells = cells.astype("Float64")
    elif pd.api.types.infer_dtype(cells) == "string" and not holes.all():
        values = values.astype(str)
    elif pd.api.types.infer_dtype(cells) == "date":
        values = pd.to_datetime(values).dt.date
    merged = cells.to_numpy(object, copy=True)
    merged[holes] = values.to_numpy(object)
    result = pd.Series(merged, cells.index, name=cells.name, dtype=object)
    if holes.all() and not isinstance(cells.dtype, pd.CategoricalDtype):
        return result.infer_objects()
    try:
        return result.astype(cells.dtype)
    except (TypeError, ValueError, OverflowError):
        return result.infer_objects()
