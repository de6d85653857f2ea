"""Pairs of ordered columns, with proposals from each column's own distribution."""

import numpy as np
import pandas as pd
import pytest

from squnitary.tables.columns.inference import infer_columns
from squnitary.tables.model.ordering import in_order, paired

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


def gaps(columns):
    return {column.gap_of for column in columns if getattr(column, "gap_of", None)}


def completed(columns, holed, rng, ranges=None):
    known = {column.name: holed[column.name].to_numpy(float) for column in paired(columns)}
    proposed = {}
    for column in columns:
        states = rng.choice(column.states, len(holed), p=column.masses)
        proposed[column.name] = column.draw(
            states, rng, *filter(None, [(ranges or {}).get(column.name)])
        )
    return pd.DataFrame(in_order(columns, known, proposed, ranges))[holed.columns]


@pytest.mark.parametrize("dates", [False, True])
def test_a_chain_is_found_and_kept_whichever_cells_are_missing(chain, rng, dates):
    columns = infer_columns(as_dates(chain) if dates else chain, {}, ())
    assert gaps(columns) == {("a", "b"), ("b", "c")}
    holed = chain.mask(rng.random(chain.shape) < 0.5)
    result = completed(columns, holed, rng)
    pd.testing.assert_frame_equal(result.where(holed.notna()), holed)
    assert (result.a <= result.b).all()
    assert (result.b <= result.c).all()
    assert (result.c - result.a).max() <= 17
    assert (result.b - result.a).mean() == pytest.approx(7.5, abs=0.7)


def test_a_range_on_one_column_carries_its_partners_along(chain, rng):
    columns = infer_columns(chain, {}, ())
    result = completed(columns, chain * np.nan, rng, {"c": (400, 420)})
    assert result.c.between(400, 420).all()
    assert (result.c - result.a).between(1, 17).all()


def test_unrelated_columns_and_separate_ranges_make_no_pair(rng):
    frame = pd.DataFrame(rng.normal([0, 0, 100], size=(N, 3)), columns=["a", "b", "far"])
    assert not paired(infer_columns(frame, {}, ()))


def test_a_few_dates_out_of_order_keep_the_gap_but_bind_nothing(chain):
    chain.loc[0, "b"] = chain.a[0] - 2
    a, _, gap = infer_columns(as_dates(chain[["a", "b"]]), {}, ())
    assert a.at_most == ()
    assert gap.bounds == (-2, 14)


def test_a_constant_gap_is_kept(chain, rng):
    frame = chain[["a"]].assign(b=chain.a + 30)
    result = completed(infer_columns(frame, {}, ()), frame * np.nan, rng)
    assert set(result.b - result.a) == {30}


def test_a_declared_order_always_holds_within_the_bounds_and_on_the_steps(rng):
    seats = 10 * rng.integers(1, 9, N)
    sold = rng.integers(seats + 1)
    frame = pd.DataFrame({"seats": seats, "sold": sold, "staff": (seats * rng.random(N)).round(1)})
    columns = infer_columns(frame, {}, (), at_most=[("sold", "seats"), ("staff", "seats")])
    result = completed(columns, frame.mask(rng.random(frame.shape) < 0.6), rng)
    assert (result.sold <= result.seats).all()
    assert (result.staff <= result.seats).all()
    assert set(result.seats) == set(seats)
    assert result.sold.min() == 0


def test_an_end_days_later_keeps_its_office_hours(rng):
    days = rng.integers(365, size=N)
    clock = {"start": days, "end": days + rng.integers(2, 9, N)}
    seconds = pd.DataFrame(clock) * 86_400 + rng.integers(9 * 3600, 17 * 3600, (N, 2))
    columns = infer_columns(seconds.apply(pd.to_datetime, unit="s"), {}, ())
    result = completed(columns, seconds.assign(end=np.nan), rng)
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
        infer_columns(frame, {}, (), at_most=at_most)
