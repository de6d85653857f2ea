"""Parquet files and other libraries' frames: Arrow tables, of which only the holes are changed.

pandas sees a copy, and that only to ask the model. It has no type for a map or a decimal, and it
turns integers into floats beside a null.
"""

import decimal
import json
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from narwhals.typing import IntoDataFrame

from squnitary.files import replacing
from squnitary.tables.columns.cells import as_numbers, label
from squnitary.tables.columns.names import matching_names, with_names, with_text_names
from squnitary.tables.columns.times import as_durations
from squnitary.tables.notes import note

MAGIC = b"PAR1"  # a Parquet file starts and ends with it
_NULLABLE = {
    pa.bool_(): pd.BooleanDtype(),
    pa.string(): pd.StringDtype(),
    pa.large_string(): pd.StringDtype(),
    **{
        pa.type_for_alias(name.lower()): pd.api.types.pandas_dtype(name)
        for name in (
            *("Int8", "Int16", "Int32", "Int64", "UInt8", "UInt16", "UInt32", "UInt64"),
            *("Float32", "Float64"),
        )
    },
}
# Arrow can neither take rows from views, nor hand them to pandas as text.
_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_READ_AS = {**_WITHOUT_VIEWS, pa.time64("ns"): pa.string()}  # Python's times have no nanoseconds
_DECIMAL_DIGITS = decimal.Context(prec=100)  # Arrow has 76, and Python's default is 28


def is_parquet(path: str | os.PathLike[str] | None) -> bool:
    """Whether the path's suffix is that of a Parquet file."""
    return path is not None and Path(path).suffix.lower() in (".parquet", ".pq")


def read_parquet(content: bytes) -> tuple[pa.Table, pd.DataFrame]:
    """The table, and its values with the rows numbered from 1.

    Raises:
        ValueError: The file is damaged, or two columns have one name.
    """
    try:
        # Spark's old timestamps reach the year 9999, which would wrap round in nanoseconds.
        table = pq.ParquetFile(pa.BufferReader(content), coerce_int96_timestamp_unit="us").read()
        frame = _values(table)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"It is not a whole Parquet file: {error}") from error
    return table, frame.set_axis(frame.index + 1)


def is_frame(table: object) -> bool:
    """Whether this is a data frame of pandas, polars, pyarrow or the like."""
    return isinstance(table, pd.DataFrame) or nw.dependencies.is_into_dataframe(table)


def as_pandas(frame: IntoDataFrame) -> pd.DataFrame:
    """The values of any library's data frame."""
    if isinstance(frame, pd.DataFrame):
        return frame
    return _values(nw.from_native(frame, eager_only=True).to_arrow())


def filled_frame(frame: IntoDataFrame, fill: Callable[[pd.DataFrame], pd.DataFrame]) -> Any:
    """Any library's data frame, with the holes filled as `fill` fills those of its values."""
    if isinstance(frame, pd.DataFrame):
        return fill(frame)
    wrapped = nw.from_native(frame, eager_only=True)
    table = wrapped.to_arrow()
    values = _values(table)
    table = filled_table(table, values, fill(values))
    return nw.from_arrow(table, backend=wrapped.implementation).to_native()


def in_columns(frame: Any, names: list[str], needed: Collection[str]) -> Any:
    """Any library's data frame with just these columns, matched in any letter case.

    One that it lacks is added empty, unless it is `needed`, so that the model reports it.
    """
    if isinstance(frame, pd.DataFrame):
        frame = with_names(frame, names)
        return frame.reindex(columns=[n for n in names if n in frame.columns or n not in needed])
    wrapped = nw.from_native(frame, eager_only=True)
    wrapped = wrapped.rename(matching_names(wrapped.columns, names))
    absent = [name for name in names if name not in wrapped.columns and name not in needed]
    wrapped = wrapped.with_columns(nw.lit(None, nw.Float64).alias(name) for name in absent)
    return wrapped.select([name for name in names if name in wrapped.columns]).to_native()


def as_library(frame: Any, library: str) -> Any:
    """A data frame as one of "pandas" or "polars", with the type of each column kept."""
    wrapped = nw.from_native(frame, eager_only=True)
    return wrapped.to_pandas() if library == "pandas" else wrapped.to_polars()


def write_parquet(tables: list[pa.Table], path: str | os.PathLike[str]) -> None:
    """Write the tables one below the other, whole or not at all."""
    with replacing(path) as temporary:
        pq.write_table(pa.concat_tables(tables, promote_options="permissive"), temporary)


def filled_table(table: pa.Table, before: pd.DataFrame, after: pd.DataFrame) -> pa.Table:
    """The table with a value in each cell that is a hole in `before`, but not in `after`.

    Both frames hold its values. A column keeps its type, if that can hold the new ones.
    """
    for name in before.columns:
        new = (before[name].isna() & after[name].notna()).to_numpy()
        if not new.any():
            continue
        position = table.column_names.index(name)
        field = table.field(position)
        column = _filled_column(
            table.column(position), before.loc[:, name], after.loc[:, name], new
        )
        table = table.set_column(position, field.with_type(column.type), column)
        if column.type != field.type:
            table = _without_pandas_type(table, name)
    return table


def with_columns(table: pa.Table, added: pd.DataFrame) -> pa.Table:
    """The table with further columns on its right."""
    for name, cells in added.items():
        table = table.append_column(name, pa.array(cells))
    return table


def nested_as_text(table: pa.Table, values: pd.DataFrame) -> pd.DataFrame:
    """`values`, with the table's lists, records and maps as JSON."""
    values = values.copy()
    for field, column in zip(table.schema, table.columns, strict=True):
        if pa.types.is_nested(field.type):
            values[field.name] = [
                None if cell is None else json.dumps(cell, default=str, ensure_ascii=False)
                for cell in column.to_pylist()
            ]
    return values


def _values(table: pa.Table) -> pd.DataFrame:
    fields = [field.with_type(_READ_AS.get(field.type, field.type)) for field in table.schema]
    readable = table.cast(pa.schema(fields, table.schema.metadata))
    frame = readable.to_pandas(types_mapper=_NULLABLE.get)
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = with_text_names(frame.reset_index(levels).reset_index(drop=True))
    # Arrow tells NaN from null. Here both are holes.
    for name in frame.select_dtypes("floating").columns:
        frame[name] = frame[name].mask(np.isnan(as_numbers(frame.loc[:, name])))
    return frame


def _filled_column(column: Any, before: pd.Series, after: pd.Series, new: np.ndarray) -> Any:
    kind = column.type
    if kind in _WITHOUT_VIEWS:
        return _filled_column(column.cast(_WITHOUT_VIEWS[kind]), before, after, new).cast(kind)
    if pa.types.is_dictionary(kind):
        decoded = column.cast(kind.value_type)
        return _encoded_like(_filled_column(decoded, before, after, new), column)
    rows = np.arange(len(column))
    values = after.loc[new]
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        rows[new] = _rows_with_labels(before, values)
        return column.take(pa.array(rows, mask=rows < 0))
    try:
        additions = _as_arrow(values, kind)
    except (pa.ArrowException, ArithmeticError):
        # Such as a fraction among integers, or anything in a column of nulls.
        additions = pa.array(values.infer_objects())
        try:
            column = column.cast(additions.type)
        except pa.ArrowException as error:
            raise ValueError(
                f"Column {before.name!r} is of type {kind}, which cannot hold the model's value "
                f"{values.iloc[0]!r}. Give it the type that it had in training."
            ) from error
    rows[new] = len(column) + np.arange(len(values))
    return pa.chunked_array([*column.chunks, additions]).take(rows)


def _as_arrow(values: pd.Series, kind: Any) -> pa.Array:
    if pa.types.is_time(kind):
        nanoseconds = np.round(1e9 * as_durations(values)).astype(np.int64)
        return pa.array(nanoseconds, pa.time64("ns")).cast(kind)
    if not pa.types.is_decimal(kind):
        return pa.array(values).cast(kind)
    unit = decimal.Decimal(1).scaleb(-kind.scale)
    exact = [
        decimal.Decimal(str(value)).quantize(unit, context=_DECIMAL_DIGITS) for value in values
    ]
    return pa.array(exact, kind)


def _rows_with_labels(cells: pd.Series, labels: pd.Series) -> list[int]:
    """For each label a row to copy, or −1. The model knows a list or a record only by its text."""
    observed = np.flatnonzero(cells.notna()).tolist()
    row_of = {label(cell): row for row, cell in zip(observed, cells.iloc[observed], strict=True)}
    rows = [row_of.get(label(value), -1) for value in labels]
    if -1 in rows:
        note(f"Column {cells.name!r} keeps some holes: their values occur nowhere in this file.")
    return rows


def _encoded_like(column: Any, original: Any) -> pa.Array:
    """The column with the original's dictionary, in its order, and new labels after that."""
    known = original.combine_chunks().dictionary.cast(column.type)
    dictionary = pa.concat_arrays([known, *column.drop_null().chunks]).unique()
    index_type = original.type.index_type if len(dictionary) == len(known) else pa.int32()
    encoded = pa.concat_arrays([dictionary, *column.chunks]).dictionary_encode()
    indices = encoded.indices[len(dictionary) :].cast(index_type)
    return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=original.type.ordered)


def _without_pandas_type(table: pa.Table, name: str) -> pa.Table:
    """pandas would otherwise try to read the column back as the type that it had."""
    described = table.schema.pandas_metadata
    if described is None:
        return table
    for entry in described["columns"]:
        if entry.get("field_name") == name:
            entry.update(pandas_type="object", numpy_type="object", metadata=None)
    return table.replace_schema_metadata(
        {**table.schema.metadata, b"pandas": json.dumps(described)}
    )
