"""Every answer is compared with sums of `log_prob` over a grid of rows."""

import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import squnitary as sq
from squnitary.models.files import read
from squnitary.tables import TableWarning, load

TOWNS = ["Oslo", "Rome", "=Bern"]
NAMES = ["town", "member", "age", "income", "joined"]


def rows(**columns):
    """Every combination of the values, with holes in the other columns."""
    table = pd.DataFrame(itertools.product(*columns.values()), columns=list(columns))
    return table.reindex(columns=NAMES)


def weighted(model, **columns):
    table = rows(**columns)
    p = np.exp(model.log_prob(table))
    return table.assign(p=p / p.sum())


def test_a_file_of_version_1_gives_the_scores_it_gave_then(stored):
    table = pd.DataFrame(
        [
            ["Rome", True, 41, 8.25, "2024-01-15"],
            ["Oslo", False, 19, 0.0, "2024-01-02"],
            [None, True, None, 500.0, None],
        ],
        columns=NAMES,
    )
    np.testing.assert_allclose(stored.log_prob(table), [-9.5023, -8.9591, -18.9165], atol=1e-3)
    kinds = ["identifier", "categorical", "boolean", "integer", "continuous", "date", "constant"]
    assert [column.kind for column in stored.columns] == kinds


def test_probabilities_and_densities_in_the_users_units_sum_to_one(stored):
    new_town = stored.columns[1].novelty
    discrete = np.exp(stored.log_prob(rows(town=TOWNS, age=range(-50, 250))))
    assert discrete.sum() + new_town == pytest.approx(1, abs=1e-4)
    incomes = np.geomspace(1e-3, 1e4, 3000)
    zero, *density = np.exp(stored.log_prob(rows(income=[0, *incomes])))
    assert zero + np.trapezoid(density, incomes) == pytest.approx(1, abs=3e-3)
    assert zero == pytest.approx(0.3, abs=0.06)


def test_a_hole_is_summed_out_and_columns_are_matched_by_name(stored):
    parts = np.exp(stored.log_prob(rows(member=[True, False], age=[30], income=[4.0])))
    holed = rows(age=[30], income=[4.0]).iloc[:, ::-1].assign(extra=1)
    assert np.exp(stored.log_prob(holed)) == pytest.approx(parts.sum(), rel=1e-4)
    with pytest.raises(ValueError, match="no column 'age'"):
        stored.log_prob(holed.drop(columns="age"))


def test_strange_rows_get_finite_low_scores(stored):
    usual, *strange = stored.log_prob(rows(age=[40, 500, -7, 10**12]))
    assert np.isfinite(strange).all() and max(strange) < usual - 7
    with pytest.warns(TableWarning, match="'Lima' was not seen"):
        new, hole = stored.log_prob(rows(town=["Lima", None], age=[40]))
    assert new - hole == pytest.approx(np.log(1 / 402), abs=1e-4)


def test_a_query_with_ranges_that_cut_bins(stored):
    grid = weighted(stored, town=TOWNS, age=range(31, 53), joined=["2024-01-08", "2024-01-09"])
    given = {"age": (31, 52), "joined": ("2024-01-08", "2024-01-09")}
    np.testing.assert_allclose(
        stored.query("town", given).sort_index(), grid.groupby("town").p.sum(), atol=1e-4
    )
    ages = grid.groupby("age").p.sum()
    answer = stored.query("age", given)
    mean = ages @ ages.index
    assert answer["mean"] == pytest.approx(mean, abs=0.01)
    assert answer["sd"] == pytest.approx(np.sqrt(ages @ (ages.index - mean) ** 2), abs=0.01)
    assert answer["25%"] == (ages.cumsum() >= 0.25).idxmax()


def test_samples_follow_the_conditional_distribution(stored):
    given = {"age": (31, 52), "member": True}
    drawn = stored.sample(6000, given, seed=3)
    grid = weighted(stored, town=TOWNS, member=[True], age=range(31, 53))
    for name in ("town", "age"):
        expected = 6000 * grid.groupby(name).p.sum()
        counts = drawn[name].value_counts().reindex(expected.index, fill_value=0)
        assert stats.chisquare(counts, expected).pvalue > 1e-3
    assert drawn.member.all() and (drawn.planet == "Earth").all() and "id" not in drawn
    assert drawn.age.dtype == np.int64 and drawn.joined.dtype.kind == "M"
    pd.testing.assert_frame_equal(stored.sample(5, given, seed=1), stored.sample(5, given, seed=1))
    assert stored.sample(20, {"income": (1e9, None)}).income.min() >= 1e9
    assert stored.sample(0, given).empty


def test_imputations_are_the_conditional_means_medians_and_intervals(stored):
    holed = rows(town=["Rome", None], income=[9.5]).assign(member=True).set_axis(["a", "b"])
    ages = weighted(stored, town=["Rome"], member=[True], income=[9.5], age=range(-50, 250))
    towns = weighted(stored, town=TOWNS, member=[True], income=[9.5])
    mean = stored.impute(holed)
    median = stored.impute(holed, "median")
    assert mean.age["a"] == round(ages.p @ ages.age)
    assert median.age["a"] == ages.age[(ages.p.cumsum() >= 0.5).idxmax()]
    assert mean.town["b"] == towns.town[towns.p.idxmax()]
    assert mean.notna().all(axis=None) and (mean.income == 9.5).all()
    intervals = stored.intervals(holed, 0.8)
    inside = ages.p[ages.age.between(intervals.age_low["a"], intervals.age_high["a"])].sum()
    assert inside == pytest.approx(0.8, abs=0.025)
    assert intervals.town_probability["b"] == pytest.approx(towns.p.max(), abs=1e-4)


def test_drawn_imputations_follow_the_conditional_distribution(stored):
    towns = weighted(stored, town=TOWNS, age=[31]).set_index("town").p
    drawn = stored.impute(rows(age=[31] * 2000), "draw")
    assert stats.chisquare(drawn.town.value_counts()[towns.index], 2000 * towns).pvalue > 1e-3
    assert (drawn.age == 31).all()


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("wage", {}, "no column 'wage'"),
        ("id", {}, "not modelled"),
        ("age", {"age": 3}, "both asked for and given"),
        ("age", {"town": "Lima"}, "never held 'Lima'"),
        ("age", {"town": ["Oslo", "Lima"]}, "never held 'Lima'"),
        ("town", {"age": (40, 30)}, "No value of 'age'"),
        ("town", {"age": "old"}, "'old' is not a finite number"),
        ("town", {"age": 3.5}, "holds integers"),
        ("income", {"income": (2.5, 2.5)}, "too narrow"),
    ],
)
def test_a_question_without_an_answer_says_why(stored, name, given, message):
    with pytest.raises(ValueError, match=message):
        stored.query(name, given)


def test_files_round_trip_and_wrong_ones_are_named(stored, tmp_path):
    path = tmp_path / "model.npz"
    stored.save(path)
    assert load(path).columns == stored.columns
    mixture, metadata = read(Path(__file__).with_name("version_1.npz"))
    table = metadata["table"]
    for changed, message in [
        (None, "no table's columns"),
        ({"table": table | {"version": 5}}, "newer format"),
        ({"table": table | {"columns": [{"type": "numbers"}]}}, "damaged"),
        ({"table": table | {"columns": table["columns"][::-1]}}, "do not match"),
    ]:
        sq.save(mixture, path, metadata=changed)
        with pytest.raises(ValueError, match=message):
            load(path)
