"""Strange cells and rows. Beside test_table_model.py, these reuse its programs."""

import numpy as np
import pandas as pd
import pytest
from table_oracles import TOWNS, members

from squnitary.tables import TableWarning

MODELLED = ["town", "member", "age", "income", "joined"]


@pytest.mark.parametrize("income", [8.25, None])
def test_a_surprise_is_the_conditional_probability_less_a_constant_of_its_column(stored, income):
    rows = pd.DataFrame(
        [(town, True, age, income, "2024-01-15") for age in (25, 41) for town in TOWNS],
        columns=MODELLED,
    )
    p = np.exp(stored.log_prob(rows)).reshape(2, 3)
    expected = -np.log(p / p.sum(axis=1, keepdims=True)).ravel()
    usual = expected - stored.explain(rows).town
    np.testing.assert_allclose(usual, usual[0], atol=1e-3)
    assert 0 < usual[0] < np.log(3)


def test_real_cells_are_no_surprise_and_a_corrupted_one_is_named(stored):
    table = members(300, 5)
    surprises = stored.explain(table)
    assert surprises.columns.equals(table.columns)
    assert surprises.id.isna().all() and surprises.planet.between(0, 0.01).all()
    assert surprises[MODELLED].mean().abs().max() < 0.5

    # Any of these ages is usual in another town.
    swapped = table[(table.town != "Rome") & table.member].copy()
    swapped["age"] = np.where(swapped.town == "Oslo", 60, 20)
    assert (stored.explain(swapped)[MODELLED].idxmax(axis=1) == "age").mean() > 0.9


def test_a_hole_has_no_surprise_and_a_new_label_or_a_far_value_a_large_one(stored):
    table = members(3, 5).assign(member=True, age=[40, None, 40], income=[7.0, 7.0, 1e6])
    table["town"] = ["Lima", "Rome", "Rome"]
    with pytest.warns(TableWarning, match="'Lima' was not seen"):
        surprises = stored.explain(table.rename(columns=str.upper))
    assert surprises.TOWN[0] > 5 and np.isnan(surprises.AGE[1]) and surprises.INCOME[2] > 10


def test_both_columns_of_a_pair_answer_for_its_gap(stored_orders):
    rows = pd.DataFrame({"placed": 20230601, "shipped": [20230605, 20240605], "state": "done"})
    surprises = stored_orders.explain(rows.assign(price=400.0, called=None))
    assert surprises.loc[0].max() < 3 and surprises.loc[1, ["placed", "shipped"]].min() > 5
