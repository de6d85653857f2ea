"""Parquet files go back out as they came, but for their holes."""

import datetime
import decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from squnitary.tables.columns.filling import filled
from squnitary.tables.columns.inference import infer_columns
from squnitary.tables.files.reading import Options, read_sheet
from squnitary.tables.files.writing import Result, write_results
from squnitary.tables.model.marginals import from_states

BIG = 2**62 + 1
DAYS = [datetime.date(2024, 1, day) for day in (1, 3, 5)]
TIMES = [datetime.datetime(2024, 1, 1, 9, minute, tzinfo=datetime.UTC) for minute in (0, 2, 4)]
AMOUNTS = [decimal.Decimal(text) for text in ("1.10", "1.20", "1.30")]
# Three values, of which the second is both the median and the commonest, and their type.
COLUMNS = {
    "decimal": (AMOUNTS, pa.decimal128(10, 2)),
    "date32": (DAYS, pa.date32()),
    "zoned": (TIMES, pa.timestamp("ms", "Asia/Tokyo")),
    "int8": ([2, 4, 6], pa.int8()),
    "float32": ([0.1, 0.2, 0.3], pa.float32()),
    "account": ([BIG, BIG + 2, BIG + 4], pa.int64()),
    "bool": ([False, True, True], pa.bool_()),
    "dictionary": (["z", "b", "a"], pa.dictionary(pa.int8(), pa.string(), ordered=True)),
    "binary": ([b"\xff", b"\0", b"a"], pa.binary()),
    "text view": (["z", "b", "a"], pa.string_view()),
    "binary view": ([b"\xff", b"\0", b"a"], pa.binary_view()),
    "duration": ([10, 20, 30], pa.duration("s")),
    "time": ([10, 20, 30], pa.time32("s")),
    "clock": ([1, 2, 3], pa.time64("ns")),
    "map": ([[("a", 1)], [("b", BIG)], []], pa.map_(pa.string(), pa.int64())),
    "list": ([[1], [BIG, None], []], pa.list_(pa.int64())),
    "record": ([{"n": None}, {"n": BIG}, {"n": 1}], pa.struct([("n", pa.int64())])),
}


def table_with(last):
    columns = {}
    for name, (values, kind) in COLUMNS.items():
        columns[name] = pa.array([*values, values[1], last(values)], kind)
    return pa.table(columns, metadata={"origin": "test"})


def saved(table, tmp_path, **options):
    pq.write_table(table, tmp_path / "in.parquet", **options)
    return read_sheet(tmp_path / "in.parquet", Options())


def written(sheet, values, tmp_path, name="out.parquet"):
    added = pd.DataFrame({"added": 1.5}, sheet.values.index)
    write_results(sheet, [Result(values, added)], (), {}, tmp_path / name)
    return tmp_path / name


def test_columns_that_are_not_filled_pass_through(tmp_path):
    sheet = saved(table_with(lambda values: None), tmp_path)
    result = pq.read_table(written(sheet, sheet.values, tmp_path))
    assert result.drop_columns("added").equals(pq.read_table(tmp_path / "in.parquet"))
    assert result.schema.metadata[b"origin"] == b"test"
    as_csv = pd.read_csv(written(sheet, sheet.values, tmp_path, "out.csv"), dtype=str)
    assert as_csv.loc[1, ["list", "record"]].tolist() == [f"[{BIG}, null]", f'{{"n": {BIG}}}']


def test_a_filled_column_keeps_its_type(tmp_path):
    sheet = saved(table_with(lambda values: None), tmp_path)
    values = sheet.values.copy()
    for column in infer_columns(values, {}, ()):
        cells = values[column.name]
        new = column.decode(from_states(column, column.masses[None]).guess("median"), cells)
        values[column.name] = filled(cells, cells.isna().to_numpy(), new)
    result = pq.read_table(written(sheet, values, tmp_path))
    expected = saved(table_with(lambda values: values[1]), tmp_path).arrow
    for name in COLUMNS:
        assert result[name].equals(expected[name]), name


def test_a_type_that_cannot_hold_the_new_value_is_widened(tmp_path):
    frame = pd.DataFrame({"n": pd.array([1, None], "Int8"), "nothing": None})
    sheet = saved(pa.Table.from_pandas(frame), tmp_path)
    values = sheet.values.assign(n=[1, 2.5], nothing="a")
    result = pd.read_parquet(written(sheet, values, tmp_path))
    assert result[["n", "nothing"]].to_numpy().tolist() == [[1, "a"], [2.5, "a"]]


def test_the_year_9999_survives_in_sparks_timestamps(tmp_path):
    times = [datetime.datetime(2024, 1, 1), datetime.datetime(9999, 12, 31)]
    sheet = saved(
        pa.table({"t": times}), tmp_path, use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert sheet.values["t"].tolist() == times
    assert pq.read_table(written(sheet, sheet.values, tmp_path))["t"].to_pylist() == times


def test_an_index_that_pandas_stored_is_a_column_and_stays_an_index(tmp_path):
    frame = pd.DataFrame({"key": ["a", "b"], "x": [1.5, 2.5]}).set_index("key")
    sheet = saved(pa.Table.from_pandas(frame), tmp_path)
    assert list(sheet.values) == ["key", "x"]
    result = pd.read_parquet(written(sheet, sheet.values, tmp_path))
    pd.testing.assert_frame_equal(result, frame.assign(added=1.5))


def test_an_index_may_also_be_a_column(tmp_path):
    frame = pd.DataFrame({"key": ["a", "b"], "x": [1.5, None]}).set_index("key", drop=False)
    sheet = saved(pa.Table.from_pandas(frame), tmp_path)
    result = pd.read_parquet(written(sheet, sheet.values.fillna({"x": 2.5}), tmp_path))
    pd.testing.assert_frame_equal(result, frame.assign(x=[1.5, 2.5], added=1.5))


def test_a_value_that_no_type_can_share_with_its_column_is_named(tmp_path):
    sheet = saved(pa.table({"day": [DAYS[0], None]}), tmp_path)
    with pytest.raises(ValueError, match="Column 'day' is of type date32"):
        written(sheet, sheet.values.assign(day=[DAYS[0], 2.5]), tmp_path)
