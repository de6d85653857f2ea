import datetime
import decimal
import uuid

import msgspec
import numpy as np
import pandas as pd
import pytest

from squnitary.tables.columns.filling import filled
from squnitary.tables.columns.inference import infer_columns, with_most_states
from squnitary.tables.columns.names import matching_names
from squnitary.tables.notes import TableWarning

N = 60
COUNT = np.arange(N)


def column(values, name="x", kind=None):
    return infer_columns(pd.DataFrame({name: values}), {name: kind} if kind else {}, ())[0]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["a", "b", None] * 20, "categorical"),
        (["1", "2", "3", "4", "5+"] * 12, "categorical"),
        (["02134", "90210"] * 30, "categorical"),
        (["001", "003", "017", "101"] * 15, "categorical"),
        (["01", "06", "36", "48"] * 15, "categorical"),
        ([f"{month % 12 + 1:02}" for month in COUNT], "integer"),
        (["3845743086971319915", "3845743086971319916"] * 30, "categorical"),
        (2**62 + COUNT % 4, "categorical"),
        (2**62 + COUNT**2, "identifier"),
        (1e20 * np.sqrt(COUNT + 1), "continuous"),
        (pd.Categorical(COUNT % 3), "categorical"),
        ([[1], [2, 3]] * 30, "categorical"),
        (["Yes", "no", None] * 20, "boolean"),
        (COUNT % 2, "boolean"),
        (np.r_[np.nan, COUNT % 7], "integer"),
        (COUNT**2, "integer"),
        (COUNT / 7, "continuous"),
        ([decimal.Decimal(i) / 4 for i in range(N)], "continuous"),
        (pd.date_range("2020", periods=N), "date"),
        ([datetime.date(2020, 1, 1 + i % 28) for i in range(N)], "date"),
        (pd.date_range("2020", periods=N, freq="h", tz="Asia/Tokyo"), "time"),
        (["2020-01-01T10:00:00Z", "2020-01-01 12:30"], "time"),
        ([f"{8 + i // 6}:{i % 6}0" for i in COUNT], "duration"),
        (pd.to_timedelta(COUNT % 5, "min"), "duration"),
        (["06:00", "14:00", "22:00"] * 20, "categorical"),
        ([7.5] * N, "constant"),
        (["same", None], "constant"),
        ([None] * N, "empty"),
        (COUNT + 1, "identifier"),
        ([f"user{i}" for i in COUNT], "identifier"),
    ],
)
def test_kinds_are_inferred(values, kind):
    assert column(values).kind == kind


def test_a_name_marks_a_key_and_the_user_has_the_last_word():
    assert column(COUNT**2, "customer_id").kind == "identifier"
    assert column(COUNT % 5, "store_id").kind == "categorical"
    assert column(COUNT % 5, "uv_index").kind == "integer"
    assert column(COUNT**2, "paid").kind == "integer"
    assert column(COUNT, kind="continuous").kind == "continuous"
    assert column(COUNT % 5, kind="categorical").labels == (0, 1, 2, 3, 4)


PEOPLE = np.arange(240) % 40
NAMES = [
    f"{first} {last}"
    for first in ("Ann", "Bo", "Éva", "Li")
    for last in ["Aa", "Bb", "Cc", "Dd", "Ee", "Ff", "Gg", "Hh", "Ii", "Jj"]
]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", [f"someone{n % 3}@example.com" for n in PEOPLE]),
        ("x", pd.Categorical([f"someone{n}@example.com" for n in PEOPLE])),
        ("x", [f"(555) 010-{n:04}" for n in PEOPLE]),
        ("x", [f"+44 20 7946 {n:04}" for n in PEOPLE]),
        ("x", [f"+44207946{n:04}" for n in PEOPLE]),
        ("x", [str(uuid.UUID(int=int(n))) for n in PEOPLE]),
        ("x", [f"P{n:05}" for n in PEOPLE]),
        ("x", [f"{NAMES[n]} <someone{n}@example.com>" for n in PEOPLE]),
        ("tel", 4353780468 + 1001 * PEOPLE),
        ("x", 4 * 10**17 + 1001 * PEOPLE),
        ("name", [NAMES[n % 8] for n in PEOPLE]),
        ("Surname", [NAMES[n % 8][-2:] for n in PEOPLE]),
        ("patientID", PEOPLE % 6 + 17),
        ("Customer No.", 7 * PEOPLE),
        ("subject", PEOPLE),
        ("order_id", PEOPLE + 500.0),
        ("phone", 5550100 + PEOPLE),
    ],
)
def test_a_key_that_repeats_is_neither_stored_nor_drawn(name, values):
    key = column(values, name)
    assert key.kind == "identifier"
    stored = msgspec.json.encode(key).decode()
    assert not any(str(value) in stored for value in values if len(str(value)) > 2)
    drawn = key.draw(300)
    assert drawn.is_unique and not set(drawn) & set(values)
    assert column(values, name, "categorical").kind == "categorical"


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("city", [f"city{n}" for n in PEOPLE], "categorical"),
        ("country_name", [f"Land{n}" for n in PEOPLE], "categorical"),
        ("Name", ["setosa", "virginica"] * 30, "categorical"),
        ("phone", ["Android", "iPhone"] * 30, "categorical"),
        ("band", [f"{1000 * n}-{1000 * n + 999}" for n in PEOPLE], "categorical"),
        ("x", [f"{12345.6789 + n:.4f}" for n in PEOPLE], "continuous"),
        ("customers", PEOPLE, "integer"),
        ("minutes_per_user", PEOPLE, "integer"),
    ],
)
def test_other_columns_of_many_values_are_no_keys(name, values, kind):
    assert column(values, name).kind == kind


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", [NAMES[n] for n in PEOPLE]),
        ("x", [NAMES[n % 6].upper() for n in PEOPLE]),
        ("x", [f"{NAMES[n % 6][:3]} van der {NAMES[n % 6][-2:]}" for n in PEOPLE]),
        ("approved_by", [NAMES[n % 4].lower() for n in PEOPLE]),
        ("x", [NAMES[n].replace(" ", "").lower() for n in PEOPLE]),
        ("x", [f"{n % 9} Mill Road" for n in PEOPLE]),
        ("x", [f"東京 太郎{chr(0x4E00 + n)}" for n in PEOPLE]),
        ("x", [f"王{chr(0x4E00 + n)}明" for n in PEOPLE]),
        ("x", 4353780468 + 1001 * PEOPLE),
        ("category", ["someone@example.com", "open", "closed", "late"] * 9),
    ],
)
def test_labels_that_may_be_personal_get_pseudonyms(name, values):
    hidden = column(values, name)
    cells = pd.Series(values)
    stored = msgspec.json.encode(hidden).decode() + hidden.describe()
    assert hidden.kind == "categorical" and not any(str(value) in stored for value in values)
    positions = hidden.parse(cells)
    drawn = hidden.decode(positions)
    assert not set(drawn) & set(values) and drawn.nunique() == cells.nunique()
    np.testing.assert_array_equal(hidden.parse(drawn), positions)
    assert hidden.decode(positions, cells).tolist() == list(values)
    assert set(column(values, name, "categorical").labels) == set(values)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("job_title", [f"Sales Manager{'s' * n}" for n in PEOPLE]),
        ("native-country", [f"Land {n}" for n in PEOPLE]),
        ("cut", ["Fair", "Good", "Very Good", "Ideal"] * 9),
        ("x", [f"{chr(65 + n % 26)}{n // 26}" for n in PEOPLE]),
        ("x", [f"Store {n}" for n in PEOPLE]),
        ("Major_code", 1100 + 7 * np.arange(100) ** 2),
    ],
)
def test_harmless_labels_are_kept(name, values):
    assert set(column(values, name).labels) == set(values)


def test_what_belongs_to_a_person_reveals_the_key_and_is_not_learned_by_heart():
    rng = np.random.default_rng(0)
    born = pd.to_datetime(rng.integers(15_000, size=40), unit="D")[PEOPLE]
    frame = pd.DataFrame({"who": PEOPLE, "born": born, "alias": 99 - PEOPLE})
    who, day, alias = infer_columns(frame.astype({"who": "category", "alias": "category"}), {}, ())
    assert who.kind == alias.kind == "identifier"
    drawn = day.decode(day.draw(rng.choice(day.states, 2000, p=day.masses), rng.random(2000)))
    assert drawn.isin(born).mean() < 0.02


@pytest.mark.parametrize("dtype", [object, "category"])
@pytest.mark.parametrize(
    "labels",
    [
        list(pd.cut([1, 5, 9], 3)),
        list(pd.cut([1, 5, 9], [0, 3, 6, 10], right=False)),
        list(pd.date_range("2024", periods=3, tz="UTC")),
        list(pd.period_range("2024", periods=3, freq="Q")),
        [b"\xff'", b"\\\n", b"a"],
        [datetime.time(6), datetime.time(14, 30), datetime.time(22)],
        [decimal.Decimal("1.10"), decimal.Decimal(2), decimal.Decimal(3)],
    ],
)
def test_labels_that_are_objects_come_back_as_objects(labels, dtype):
    cells = pd.Series([*labels, None], dtype=object).astype(dtype)
    new = column(cells, kind="categorical").decode(np.arange(3))
    assert set(new) == set(labels)
    for value in (new[1:2], new[1:2].map(str)):  # earlier models know only the text
        result = filled(cells, cells.isna().to_numpy(), value)
        assert result.dtype == cells.dtype and result.tolist() == [*labels, new[1]]


@pytest.mark.parametrize(
    ("values", "kind", "message"),
    [
        ([*map(str, COUNT), "about 3"], None, "row 60: 'about 3' is not a finite number"),
        ([f"${i}" for i in COUNT], None, r"row 0: '\$0' \(and 59 more\)"),
        ([1.5, np.inf], None, "'inf' is not a finite number"),
        (["2020-01-01"] * 9 + ["2020-02-30"], None, "'2020-02-30' is not a date"),
        ([1, 2.5], "integer", "'2.5' is not an integer"),
        (["yes", "maybe"], "boolean", "'maybe' is not true/false"),
        ([1, 2], "number", "Choose from categorical"),
    ],
)
def test_a_cell_that_does_not_fit_its_column_is_named(values, kind, message):
    with pytest.raises(ValueError, match=message):
        column(values, kind=kind)


@pytest.mark.parametrize("slip", ["OSLO", "Oslo.", "Ｏｓｌｏ"])
def test_labels_that_look_alike_stay_apart_with_a_note(slip):
    with pytest.warns(TableWarning, match=f"both 'Oslo' and '{slip}'"):
        assert column(["Oslo", "Oslo", "Rome", slip]).states == 3


def test_rare_labels_share_a_state_and_leave_room_for_new_ones():
    labels = [f"c{i}" for i in range(100)]
    fitted = column(np.repeat(labels, np.arange(1, 101)))
    assert with_most_states([fitted])[0].states == 100
    with pytest.warns(TableWarning, match="'other' was not seen"):
        state, log_factor = fitted.encode(
            fitted.read(pd.Series([*labels, "other", None], name="x"))
        )
    assert fitted.states == 64
    assert np.isnan(state[-2:]).all()
    assert log_factor[-1] == 0
    per_state = np.bincount(state[:100].astype(int), np.exp(log_factor[:100]))
    np.testing.assert_allclose(per_state + np.exp(log_factor[100]), 1)
    drawn = fitted.draw(np.full(5000, 63.0), np.random.default_rng(0).random(5000))
    assert set(fitted.decode(drawn)) == set(labels[:37])


@pytest.mark.parametrize(
    ("cells", "value", "expected"),
    [
        (pd.Series([2**60 + 1, None], dtype="Int64"), 3, 3),
        (pd.Series([1, None], dtype="Int64"), "3845743086971319915", 3845743086971319915),
        (pd.Series([1, None], dtype="UInt64"), 2**64 - 1, 2**64 - 1),
        (
            pd.Series([datetime.date(2020, 1, 1), None], dtype="date32[pyarrow]"),
            pd.Timestamp("2021"),
            datetime.date(2021, 1, 1),
        ),
        (pd.Series([0.1, None], dtype="float32"), 2.5, 2.5),
        (pd.Series([True, None], dtype="boolean"), "no", False),
        (pd.Series(["a", None], dtype="string"), 7, "7"),
        (
            pd.Series([datetime.date(2020, 1, 1), None]),
            pd.Timestamp("2021"),
            datetime.date(2021, 1, 1),
        ),
        (
            pd.Series(pd.to_datetime(["2020", None]).tz_localize("Asia/Tokyo")),
            pd.Timestamp("2021"),
            pd.Timestamp("2021", tz="UTC"),
        ),
    ],
)
def test_filling_keeps_the_type_and_the_observed_cells(cells, value, expected):
    result = filled(cells, np.array([False, True]), pd.Series([value]))
    assert result.dtype == cells.dtype
    assert result.tolist() == [cells[0], expected]


def test_names_match_in_another_case_only_where_there_is_no_choice():
    assert matching_names(["AGE", "town"], ["age", "town"]) == {"AGE": "age"}
    assert matching_names(["AGE", "age"], ["age"]) == {}
    assert matching_names(["AGE", "Age"], ["age"]) == {}
    assert matching_names(["AGE"], ["age", "Age"]) == {}
