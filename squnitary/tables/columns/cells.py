"""Cells of any pandas type, or plain text, as numbers, times or truth values.

Each `as_…` function takes a column and returns (rows,) floats, with NaN for a hole and for a cell
that cannot be read in that way.
"""

import datetime
import decimal
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

SECONDS = {"date": 86_400, "time": 1}  # in the unit of each kind of column
ISO_DATE = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d.*)?"
# What a spreadsheet shows for a formula that failed, in any language: #DIV/0!, #NAME?, Err:502.
SPREADSHEET_ERROR = r"#[¡¿]?[^\W\da-z][^\sa-z]*[!?]|Err:\d{3}|#{4,}"
FEW_AMOUNTS = 10  # a column with fewer distinct numbers, and text among them, holds labels
_TRUTHS = {
    **dict.fromkeys(("0", "0.0", "false", "f", "no", "n"), 0.0),
    **dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), 1.0),
}


def is_numeric(cells: pd.Series) -> bool:
    """Whether the column's type is a numeric or a boolean one."""
    return pd.api.types.is_numeric_dtype(cells.dtype)


def label(value: Any) -> str:
    """The text by which a category is matched, so that 3, 3.0 and "3" are one category."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return unicodedata.normalize("NFC", str(value).strip())


def distinct(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """(codes, values) with cells = values[codes]. A hole has the code −1."""
    try:
        codes, values = pd.factorize(cells)
    except (TypeError, NotImplementedError):
        # Lists and records cannot be hashed, so they count as their text.
        codes, values = pd.factorize(cells.astype(object).map(str, na_action="ignore"))
    return codes, np.asarray(values.astype(object))


def map_labels(cells: pd.Series, function: Callable[[pd.Series], Any]) -> np.ndarray:
    """A float for each row, and NaN for a hole.

    Args:
        cells: A column of any type.
        function: Maps the labels of the distinct cells to one number each.
    """
    codes, values = distinct(cells)
    labels = pd.Series([label(value) for value in values], dtype=object)
    numbers = np.asarray(function(labels), float)
    # The code of a hole is −1, which picks the NaN at the end.
    return np.append(numbers, np.nan)[codes]


def as_numbers(cells: pd.Series) -> np.ndarray:
    """Numbers, from numbers or from text with a decimal point."""
    if is_numeric(cells):
        return cells.to_numpy(float, na_value=np.nan)
    return map_labels(cells, lambda labels: [_parse_number(text) for text in labels])


def as_truths(cells: pd.Series) -> np.ndarray:
    """1 and 0, from true/false, yes/no, their initials, or 1/0."""
    if is_numeric(cells):
        numbers = as_numbers(cells)
        return np.where((numbers == 0) | (numbers == 1), numbers, np.nan)
    return map_labels(cells, lambda labels: [_TRUTHS.get(text.lower(), np.nan) for text in labels])


def as_seconds(cells: pd.Series) -> np.ndarray:
    """Seconds since 1970, from times or ISO 8601 text. A time without a zone counts as UTC."""
    if pd.api.types.is_datetime64_any_dtype(cells.dtype):
        return _seconds_since_1970(pd.to_datetime(cells, utc=True))
    return map_labels(cells, _parse_seconds)


def _parse_interval(text: str) -> pd.Interval:
    left, right = (pd.to_numeric(end) for end in text[1:-1].split(", "))
    closed: Any = {"(]": "right", "[)": "left", "[]": "both", "()": "neither"}[text[0] + text[-1]]
    return pd.Interval(left, right, closed)  # pyright: ignore[reportArgumentType]


# JSON holds these labels as text. The keys are those of pandas' `infer_dtype`.
LABEL_TYPES: dict[str, Callable[[str], object]] = {
    "bytes": lambda text: text[2:-1].encode().decode("unicode_escape").encode("latin-1"),
    "date": datetime.date.fromisoformat,
    "datetime": pd.Timestamp,
    "decimal": decimal.Decimal,
    "interval": _parse_interval,
    "period": pd.Period,
    "time": datetime.time.fromisoformat,
    "timedelta": pd.Timedelta,
}


def _parse_number(text: str) -> float:
    if "_" in text:  # Python reads 1_000 as a number, but in a table it is a code
        return np.nan
    try:
        return float(text)
    except ValueError:
        return np.nan


def _parse_seconds(labels: pd.Series) -> np.ndarray:
    # Without the pattern, pandas would take a bare year such as 2024 for a date.
    dates = labels.where(labels.str.fullmatch(ISO_DATE).astype(bool))
    return _seconds_since_1970(pd.to_datetime(dates, format="ISO8601", errors="coerce", utc=True))


def _seconds_since_1970(times: pd.Series) -> np.ndarray:
    # Microseconds reach the year 9999, where nanoseconds stop at 2262.
    instants = times.to_numpy("datetime64[us]", na_value=np.datetime64("NaT", "us"))
    return (instants - np.datetime64(0, "us")) / np.timedelta64(1, "s")
