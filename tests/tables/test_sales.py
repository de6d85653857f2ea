"""A stored model with a rule of each kind, from Python and from the command line."""

import io
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from table_oracles import sales

import squnitary as sq
from squnitary import experiments, tables
from squnitary.cli import main
from squnitary.models.files import read

PATH = Path(__file__).with_name("version_3.npz")  # of `sales(500, 0)`. Never rewrite it
TABLE = sales(500, 0)
SIZES = ["small", "medium", "large"]


@pytest.fixture(scope="module")
def model():
    return tables.load(PATH)


@pytest.fixture(scope="module")
def holed():
    table = sales(60, 1)
    return table.astype(dict.fromkeys(SIZES, "boolean")).mask(
        np.random.default_rng(0).random(table.shape) < 0.3
    )


def rows(**columns):
    """Every combination of the values, with holes in the other columns, of a paid order."""
    table = pd.DataFrame(itertools.product(*columns.values()), columns=list(columns))
    return table.reindex(columns=TABLE.columns).assign(paid_on="2024-03-05")


def assert_rules_hold(table):
    assert (table.city.str[5:].astype(int) % 4 == table.region.str[7:].astype(int)).all()
    assert (table[SIZES].sum(axis=1) == 1).all()
    assert (table.paid_on.isna() == (table.status == "open")).all()
    assert (table.paid_on.dropna().dt.day_of_week < 5).all()
    np.testing.assert_allclose(table.total, table.price * table.quantity)


def test_a_file_of_version_3_gives_the_scores_it_gave_then(model):
    np.testing.assert_allclose(model.log_prob(TABLE[:3]), [-24.7104, -24.9549, -20.6913], atol=1e-3)
    assert "buyer" not in str(read(PATH)[1])


def test_draws_have_all_columns_and_keep_every_rule(model):
    drawn = model.sample(2000)
    assert drawn.columns.equals(TABLE.columns)
    assert drawn.email.is_unique and not drawn.email.isin(TABLE.email).any()
    assert_rules_hold(drawn)
    np.testing.assert_allclose(drawn[SIZES].mean(), TABLE[SIZES].mean(), atol=0.04)
    assert drawn.paid_on.isna().mean() == pytest.approx(TABLE.paid_on.isna().mean(), abs=0.04)


@pytest.mark.parametrize("method", ["mean", "median", "draw"])
def test_filled_cells_keep_every_rule(model, holed, method):
    result = model.impute(holed, method)
    assert_rules_hold(result)
    assert result.drop(columns=["email", "paid_on"]).notna().all(axis=None)
    assert (result.returns % 1 > 0).any() == (method == "mean")


@pytest.mark.parametrize("method", ["mean", "draw"])
def test_a_new_label_leaves_no_hole_in_what_it_would_determine(model, holed, method):
    with pytest.warns(tables.TableWarning, match="was not seen"):
        result = model.impute(holed.assign(city="Atlantis", region=None), method)
    assert result.region.isin(TABLE.region).all() and (result.city == "Atlantis").all()


def test_a_determined_cell_is_certain_and_an_interval_follows_its_formula(model):
    table = rows(city=["city 5"], price=[1.2], quantity=[8, None], small=[False], large=[False])
    ends = model.intervals(table)
    assert (ends[["region_probability", "medium_probability"]] == 1).all(axis=None)
    assert ends.total_low[0] == ends.total_high[0] == 9.6
    assert ends.total_high[1] == pytest.approx(1.2 * ends.quantity_high[1])


def test_cells_that_rules_link_are_summed_out_exactly(model):
    def mass(**columns):
        return np.exp(model.log_prob(rows(**columns))).sum()

    whole = mass(city=[None])
    cities = TABLE.city.unique()
    assert mass(city=cities, region=TABLE.region.unique()) == pytest.approx(whole, rel=3e-3)
    assert mass(city=cities, region=["region 1"]) == pytest.approx(mass(region=["region 1"]), 3e-3)
    assert mass(**dict.fromkeys(SIZES, (False, True))) == pytest.approx(whole, rel=1e-3)
    order = {"price": [12.5], "quantity": [2]}
    assert mass(**order, total=[25]) == pytest.approx(mass(**order), rel=1e-4)


def test_a_row_that_breaks_a_rule_is_strange_in_the_rules_cells(model):
    table = TABLE[TABLE.status == "paid"].iloc[[0] * 5].reset_index(drop=True)
    table.loc[1, "total"] += 0.01
    table.loc[2, "region"] = next(name for name in TABLE.region if name != table.region[0])
    table.loc[3, SIZES] = True
    table.loc[4, "status"] = "open"
    usual, *broken = model.log_prob(table)
    assert np.isfinite(broken).all() and max(broken) < usual - 10
    strange = [set(row.index[row > 10]) for _, row in model.explain(table).iterrows()]
    assert strange[:3] == [set(), {"price", "quantity", "total"}, {"city", "region"}]
    assert strange[3:] == [set(SIZES), {"status", "paid_on"}]


def test_conditions_on_holes_sets_and_determined_columns(model):
    given = {"paid_on": None, "region": {"region 1", "region 2"}, "small": False, "total": (50, 60)}
    drawn = model.sample(300, given)
    assert_rules_hold(drawn)
    assert set(drawn.region) == given["region"] and drawn.total.between(50, 60).all()
    assert drawn.paid_on.isna().all() and not drawn.small.any()
    assert set(model.sample(100, {"total": 24.06}).quantity) <= {1, 2, 3}
    assert model.query("region", {"city": "city 5"})["region 1"] == 1
    assert model.query("total", {"price": 1.2, "quantity": 8})["mean"] == 9.6
    assert model.query("paid_on", {"status": "open"}).to_dict() == {"P(empty)": 1}
    assert model.query("paid_on")["P(empty)"] == pytest.approx(model.query("status")["open"])
    cities = model.query("city")[["city 1", "city 2"]]
    answer = model.query("city", {"city": list(cities.index)})
    np.testing.assert_allclose(answer[cities.index], cities / cities.sum(), atol=1e-4)
    region = model.query("region", {"city": list(cities.index)})["region 1"]
    assert region == pytest.approx(answer["city 1"])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"city": "city 5", "region": "region 2"}, "No row meets"),
        ({"small": True, "large": True}, "No row meets"),
        ({"status": "open", "paid_on": ("2024-03-01", None)}, "No row meets"),
        ({"price": 2, "quantity": 2, "total": 5}, "'total' follows from"),
        ({"price": 2, "total": 5}, "make 'quantity' 2.5"),
        ({"price": (1, 2), "quantity": 2, "total": (50, 60)}, "Hardly any row"),
        ({"price": None}, r"optional\(price\)"),
        ({"city": []}, "is empty"),
    ],
)
def test_conditions_that_no_row_meets_are_refused(model, given, message):
    with pytest.raises(ValueError, match=message):
        model.sample(1, given)


@pytest.mark.parametrize("library", [pl.from_arrow, pa.table])
def test_frames_of_other_libraries_come_back_with_their_types(model, holed, library):
    table = pa.Table.from_pandas(holed.astype({"region": "category"}))
    table = table.append_column("row_id", pa.array([2**62 + n for n in range(59)] + [None]))
    for name, kind in {"paid_on": pa.date32(), "quantity": pa.int8()}.items():
        table = table.set_column(table.column_names.index(name), name, table[name].cast(kind))
    times = pa.array(pd.to_datetime(holed["at"], format="%H:%M").dt.time, from_pandas=True)
    frame = library(table.set_column(table.column_names.index("at"), "at", times))
    result = model.impute(frame, "median")
    assert type(result) is type(frame) and result.schema == frame.schema
    assert result["row_id"].equals(frame["row_id"])
    expected = model.impute(holed, "median")
    np.testing.assert_array_equal(result["total"], expected.total)
    assert [str(time)[:5] for time in pa.table(result)["at"]] == expected["at"].tolist()
    np.testing.assert_allclose(model.log_prob(frame), model.log_prob(holed))


def test_the_commands_take_holes_and_sets_and_leave_what_does_not_apply(
    holed, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(experiments, "use_compilation_cache", lambda: None)

    def run(*arguments):
        assert main([arguments[0], str(PATH), *arguments[1:]]) == 0
        out, err = capsys.readouterr()
        return pd.read_csv(io.StringIO(out), parse_dates=["paid_on"]), err

    given = ["--given", "paid_on=", "--given", "city=city 1", "--given", "city=city 2"]
    drawn, _ = run("sample", "-n", "40", *given)
    assert set(drawn.city) == {"city 1", "city 2"} and set(drawn.status) == {"open"}
    holed.to_csv(tmp_path / "holes.csv.gz", index=False)
    filled, notes = run("impute", str(tmp_path / "holes.csv.gz"), "--intervals", "0.9")
    assert_rules_hold(filled)
    assert filled["at"].str.fullmatch(r"\d\d:\d\d").all() and "'paid_on' does not apply" in notes


@pytest.mark.parametrize(
    ("place", "damage"),
    [
        (1, {"determines": [["absent", [0] * 24]]}),
        (1, {"determines": [["region", [9] * 24]]}),
        (1, {"determines": [["region", [0]]]}),
        (3, {"determines": []}),
        (3, {"flag_of": "absent"}),
        (3, {"label_type": "code"}),
        (6, {"formula": {"is_product": True, "terms": [["total", 1]], "constant": 1}}),
        (6, {"formula": {"is_product": True, "terms": [["city", 1]], "constant": 1}}),
    ],
)
def test_damaged_rules_are_refused(tmp_path, place, damage):
    mixture, metadata = read(PATH)
    metadata["table"]["columns"][place] |= damage
    sq.save(mixture, tmp_path / "model.npz", metadata=metadata)
    with pytest.raises(ValueError, match="damaged"):
        tables.load(tmp_path / "model.npz")
