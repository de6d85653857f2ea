"""Putting values into the holes of a pandas column, without changing its type."""

import numpy as np
import pandas as pd
from pandas.api import types

from squnitary.tables.columns.cells import as_numbers, as_truths, distinct, is_numeric, label
from squnitary.tables.columns.styles import Style


def filled(
    cells: pd.Series, holes: np.ndarray, values: pd.Series, style: Style | None = None
) -> pd.Series:
    """`cells` with `values` in the holes. The type is kept if it can hold them.

    Args:
        cells: A column of any type.
        holes: (rows,) booleans.
        values: One for each hole, in the order of the rows.
        style: How a column of text writes its numbers or dates.
    """
    if not holes.any():
        return cells
    categorical = isinstance(cells.dtype, pd.CategoricalDtype)
    if style is None and values.dtype.kind != "M" and (categorical or cells.dtype == object):
        # The model may know a label only by its text.
        present = cells.cat.categories if categorical else distinct(cells)[1]
        by_label = {label(value): value for value in present}
        values = pd.Series([by_label.get(label(value), value) for value in values], dtype=object)
    if categorical:
        categories = set(cells.cat.categories)
        cells = cells.cat.add_categories([new for new in values.unique() if new not in categories])
    elif types.is_datetime64_any_dtype(cells.dtype):
        values = _as_times_like(cells, values)
    elif holes.all():
        pass  # the type of an empty column says nothing about what belongs in it
    elif is_numeric(cells):
        cells, values = _as_common_numbers(cells, values)
    elif types.infer_dtype(cells) == "string":
        values = _as_text(values, style)
    elif types.infer_dtype(cells) == "date":
        values = pd.to_datetime(values).dt.date

    # Objects carry large integers through unchanged, where floats would round them.
    merged = cells.to_numpy(object, copy=True)
    merged[holes] = values.to_numpy(object)
    result = pd.Series(merged, cells.index, name=cells.name, dtype=object)
    if holes.all() and not categorical:
        return result.infer_objects()
    try:
        return result.astype(cells.dtype)
    except (TypeError, ValueError, OverflowError):
        return result.infer_objects()


def _as_common_numbers(cells: pd.Series, values: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The values as numbers, and the cells widened to floats if a value has a fraction."""
    if types.is_integer_dtype(cells.dtype):
        labels = values.map(label)
        if labels.str.fullmatch(r"-?\d+").all():  # as floats, 19 digits would lose their last three
            return cells, pd.Series([int(text) for text in labels], dtype=object)
    numbers = as_numbers(values)
    values = pd.Series(np.where(np.isnan(numbers), as_truths(values), numbers))
    if types.is_bool_dtype(cells.dtype) and values.isin((0, 1)).all():
        return cells, values.astype(bool)
    if not types.is_float_dtype(cells.dtype) and np.any(values % 1 > 0):
        return cells.astype("Float64"), values
    return cells, values


def _as_times_like(cells: pd.Series, values: pd.Series) -> pd.Series:
    if isinstance(cells.dtype, pd.ArrowDtype) and str(cells.dtype).startswith("date"):
        return pd.to_datetime(values).dt.date
    if cells.dt.tz is None and isinstance(values.dtype, pd.DatetimeTZDtype):
        return values.dt.tz_localize(None)  # naive cells are read by the model's own clock
    return pd.to_datetime(values, utc=True).dt.tz_convert(cells.dt.tz)


def _as_text(values: pd.Series, style: Style | None) -> pd.Series:
    if style is not None:
        return pd.Series(style.write(values))
    if types.is_datetime64_any_dtype(values.dtype):
        return values.dt.tz_localize(None).astype(str)
    return values.map(str)
