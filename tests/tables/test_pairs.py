"""Pairs of ordered columns, with proposals from each column's own distribution."""

import numpy as np
import pandas as pd
import pytest
from table_oracles import completed, schema_of

from squnitary.tables.rules.residuals import Residual

N = 500


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def chain(rng):
    """Days: b follows a by 1 to 14, and c follows b by 0 to 3."""
    a = rng.integers(1000, size=N)
    b = a + rng.integers(1, 15, N)
    return pd.DataFrame({"c": b + rng.integers(4, size=N), "a": a, "b": b})


def as_dates(days):
    return days.apply(lambda column: pd.to_datetime(column, unit="D"))


def gaps(schema):
    return {(*rule.inputs, rule.target) for rule in schema.of_kind(Residual)}


@pytest.mark.parametrize("dates", [False, True])
def test_a_chain_is_found_and_kept_whichever_cells_are_missing(chain, rng, dates):
    schema = schema_of(as_dates(chain) if dates else chain)
    assert gaps(schema) == {("a", "b"), ("b", "c")}
    holed = chain.mask(rng.random(chain.shape) < 0.5)
    result = completed(schema, as_dates(holed) if dates else holed, rng)
    pd.testing.assert_frame_equal(result.where(holed.notna()), holed)
    assert (result.a <= result.b).all()
    assert (result.b <= result.c).all()
    assert (result.c - result.a).max() <= 17
    assert (result.b - result.a).mean() == pytest.approx(7.5, abs=0.7)


@pytest.mark.parametrize("dates", [False, True])
@pytest.mark.parametrize("shift", [-3000, 400, 3000])
def test_a_chain_keeps_its_gaps_beyond_the_training_range(chain, rng, dates, shift):
    as_cells = as_dates if dates else pd.DataFrame
    schema = schema_of(as_cells(chain + 5000))
    for given in chain:
        holed = (chain + 5000 + shift)[[given]].reindex(columns=chain.columns)
        # Near their own greatest values, numbers are still held back by it.
        holed = holed if dates else holed[(holed[given] - 6000).abs() > 20]
        result = completed(schema, as_cells(holed), rng)
        assert (result.b - result.a).between(1, 14).all()
        assert (result.c - result.b).between(0, 3).all()
        assert (result.b - result.a).mean() == pytest.approx(7.5, abs=0.7)


def test_a_declared_bound_holds_beside_a_later_date(chain, rng):
    schema = schema_of(as_dates(chain), bounds={"b": (None, "1973-01-01")})
    holed = pd.DataFrame({"a": ["1972-12-30"] * 50, "b": None, "c": None})
    assert set(completed(schema, holed, rng).b) == {1095, 1096}


def test_an_end_keeps_to_working_days(rng):
    start = np.busday_offset("2024-01-01", rng.integers(500, size=N))
    frame = pd.DataFrame({"start": start, "end": np.busday_offset(start, rng.integers(1, 6, N))})
    schema = schema_of(frame)
    for name in frame:
        result = completed(schema, frame.assign(**{name: None}), rng)
        assert np.is_busday(result.to_numpy(int).astype("datetime64[D]")).all()
        assert (result.end - result.start).between(1, 7).all()


def test_a_range_on_one_column_carries_its_partners_along(chain, rng):
    schema = schema_of(chain)
    result = completed(schema, chain * np.nan, rng, {"c": (400, 420)})
    assert result.c.between(400, 420).all()
    assert (result.c - result.a).between(1, 17).all()


def test_unrelated_columns_and_separate_ranges_make_no_pair(rng):
    frame = pd.DataFrame(rng.normal([0, 0, 100], size=(N, 3)), columns=["a", "b", "far"])
    assert not schema_of(frame).rules


def test_a_few_dates_out_of_order_keep_the_gap_but_bind_nothing(chain):
    chain.loc[0, "b"] = chain.a[0] - 2
    schema = schema_of(as_dates(chain[["a", "b"]]))
    assert [type(rule) for rule in schema.rules] == [Residual]
    assert schema.columns[-1].bounds == (-2, 14)


def test_a_constant_gap_is_kept(chain, rng):
    frame = chain[["a"]].assign(b=chain.a + 30)
    result = completed(schema_of(frame), frame * np.nan, rng)
    assert set(result.b - result.a) == {30}


def test_a_declared_order_always_holds_within_the_bounds_and_on_the_steps(rng):
    seats = 10 * rng.integers(1, 9, N)
    sold = rng.integers(seats + 1)
    frame = pd.DataFrame({"seats": seats, "sold": sold, "staff": (seats * rng.random(N)).round(1)})
    schema = schema_of(frame, at_most=[("sold", "seats"), ("staff", "seats")])
    result = completed(schema, frame.mask(rng.random(frame.shape) < 0.6), rng)
    assert (result.sold <= result.seats).all()
    assert (result.staff <= result.seats).all()
    assert set(result.seats) == set(seats)
    assert result.sold.min() == 0


def test_an_end_days_later_keeps_its_office_hours(rng):
    days = rng.integers(365, size=N)
    clock = {"start": days, "end": days + rng.integers(2, 9, N)}
    seconds = pd.DataFrame(clock) * 86_400 + rng.integers(9 * 3600, 17 * 3600, (N, 2))
    times = seconds.apply(pd.to_datetime, unit="s")
    schema = schema_of(times)
    result = completed(schema, times.assign(end=None), rng)
    assert (result.end % 86_400 // 3600).between(9, 16).mean() > 0.99
    assert ((result.end - result.start) / 86_400).between(0.5, 9.5).all()


@pytest.mark.parametrize(
    ("at_most", "message"),
    [
        ([("b", "a")], "Column 'b', row 0: .* is more than 'a'"),
        ([("a", "z")], "no column 'z'"),
        ([("a", "text")], "'text' cannot be compared"),
        ([("a", "day")], "Both must hold numbers"),
        ([("a", "twin"), ("twin", "a")], "form a circle"),
        (("a", "b"), "holds pairs of columns"),
    ],
)
def test_a_wrong_declaration_is_named(chain, at_most, message):
    frame = chain.assign(text="x", twin=chain.a, day=pd.to_datetime(chain.a, unit="D"))
    with pytest.raises(ValueError, match=message):
        schema_of(frame, at_most=at_most)
