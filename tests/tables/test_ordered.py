"""Ordered columns come back as they were written. No circuit is needed to see that."""

import numpy as np
import pandas as pd
import pytest

from squnitary.tables.columns.filling import filled
from squnitary.tables.columns.inference import infer_columns
from squnitary.tables.columns.styles import iso_style
from squnitary.tables.model.marginals import Histogram

N = 600


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fitted(values, kind=None, bounds=None):
    frame = pd.DataFrame({"x": values})
    return infer_columns(frame, {"x": kind} if kind else {}, (), {"x": bounds} if bounds else {})[0]


def draws(column, condition=None):
    """From the column's own distribution."""
    rng = np.random.default_rng(1)
    states = rng.choice(column.states, 20_000, p=column.masses)
    return column.decode(column.draw(states, rng.random(20_000), condition and np.array(condition)))


def guess(column, probs=None):
    probs = column.masses if probs is None else probs
    return column.decode(Histogram(column, np.atleast_2d(probs)).guess("mean"))


def office_hours(rng):
    minutes = 1440 * rng.integers(365, size=N) + rng.integers(9 * 60, 17 * 60, N)
    return pd.Series(pd.Timestamp("2024") + pd.to_timedelta(minutes, "min"))


@pytest.mark.parametrize(
    ("step", "origin", "dtype"),
    [
        (0.01, 0, float),
        (0.01, 0, "float32"),
        (0.5, 0, float),
        (1, 0.99, float),
        (1000, 0, int),
        (2, 1, int),
    ],
)
def test_new_values_keep_the_step(rng, step, origin, dtype):
    column = fitted((origin + step * rng.lognormal(3, 1, N).round()).astype(dtype))
    ends = Histogram(column, column.masses[None]).certainty(0.9)
    for values in (draws(column).to_numpy(), guess(column).to_numpy(), np.ravel(ends)):
        np.testing.assert_array_equal(values, values.round(2))
        steps = (values - origin) / step
        np.testing.assert_allclose(steps, steps.round(), atol=1e-9)
    assert np.diff(np.unique(draws(column))).min() == pytest.approx(step)


def test_a_stray_value_does_not_hide_the_step(rng):
    column = fitted(np.r_[rng.integers(-9, 30, N), 29.66666667])
    assert set(draws(column)) == set(range(-9, 30))


def test_no_step_is_made_up(rng):
    assert fitted(np.r_[np.zeros(N), 1.25, 3.07]).grid.spacing == 0.01
    assert fitted(rng.normal(size=N)).grid is None
    assert fitted(rng.normal(size=N).astype("float32")).grid is None
    assert fitted([10, 20, 40]).grid is None
    assert fitted(rng.integers(9, size=N), "continuous").grid is None


def test_a_rounded_interval_holds_the_draws_that_it_claims(rng):
    column = fitted(5 * rng.normal(20, 4, 100).round())
    histogram = Histogram(column, column.masses[None])
    low, high = histogram.certainty(0.8).T
    inside = draws(column).between(low[0], high[0]).mean()
    assert inside == pytest.approx(histogram.mass(low, high)[0], abs=0.015)
    assert inside == pytest.approx(0.8, abs=0.04)


def test_weekly_dates_keep_their_weekday(rng):
    mondays = pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * rng.integers(200, size=N), "D")
    assert set(draws(fitted(mondays)).dt.day_of_week) == {0}


@pytest.mark.parametrize("weekend", [0, 0.1])
@pytest.mark.parametrize("has_clock", [False, True])
def test_weekdays_keep_their_shares(rng, weekend, has_clock):
    cells = office_hours(rng) if has_clock else office_hours(rng).dt.floor("D")
    cells = cells[(cells.dt.day_of_week < 5) | (rng.random(N) < weekend)]
    column = fitted(cells)
    share = (draws(column).dt.day_of_week >= 5).mean()
    assert share == pytest.approx((cells.dt.day_of_week >= 5).mean(), rel=0.3, abs=0)
    assert weekend or (guess(column, np.eye(column.states)).dt.day_of_week < 5).all()


def test_each_bin_of_dates_with_a_weekly_pattern_sums_to_one(rng):
    column = fitted(np.busday_offset("2024-01-01", rng.integers(250, size=N)))
    assert len(column.cdf.cycle.closed) == 2
    states, log_factor = column.encode(np.arange(10_000.0, 30_000))
    assert np.isfinite(log_factor).all()
    np.testing.assert_allclose(np.bincount(states.astype(int), np.exp(log_factor)), 1, atol=1e-3)


@pytest.mark.parametrize(
    ("write", "pattern"),
    [
        (lambda times: times.dt.strftime("%H:%M"), r"(09|1[0-6]):\d\d"),
        (lambda times: times.dt.strftime("%H:%M:%S").str.lstrip("0"), r"(9|1[0-6]):\d\d:00"),
        (lambda times: times.dt.strftime("%I:%M %p"), r"(09|10|11):\d\d AM|(12|0[1-4]):\d\d PM"),
        (lambda times: times.dt.time, r"(09|1[0-6]):\d\d:00"),
        (lambda times: times - times.dt.floor("D"), r"0 days (09|1[0-6]):\d\d:00"),
    ],
)
def test_clock_times_and_durations_come_back_as_they_came(rng, write, pattern):
    times = office_hours(rng)
    cells = write(times)
    column = fitted(cells)
    np.testing.assert_array_equal(column.parse(cells), 3600 * times.dt.hour + 60 * times.dt.minute)
    drawn = draws(column)[:N]
    assert type(drawn[0]) is type(cells[0]) and drawn.map(str).str.fullmatch(pattern).all()
    assert column.parse(drawn).mean() == pytest.approx(13 * 3600, abs=900)


@pytest.mark.parametrize("outliers", [[1_250_000], [-900_000], [700_000, 3_000_000]])
@pytest.mark.parametrize("dtype", [int, float])
def test_an_outlier_keeps_its_own_share_and_no_more(rng, outliers, dtype):
    values = np.r_[rng.normal(50_000, 12_000, 300), outliers].astype(dtype)
    drawn = draws(fitted(values))
    assert np.mean(np.abs(drawn) > 150_000) == pytest.approx(len(outliers) / len(values), rel=0.3)
    assert drawn.mean() == pytest.approx(values.mean(), rel=0.03)


def test_the_mean_of_a_small_count_is_not_rounded(rng):
    counts = rng.poisson(0.45, N)
    assert guess(fitted(counts))[0] == pytest.approx(counts.mean(), abs=0.02)
    assert guess(fitted(rng.integers(18, 80, N))).dtype == np.int64


def test_draws_stay_in_the_range_of_the_data_and_do_not_pile_up_at_its_ends(rng):
    for values in (rng.beta(2, 0.7, N), 1 + rng.geometric(0.002, N), rng.normal(size=N)):
        drawn = draws(fitted(values))
        assert drawn.between(values.min(), values.max()).all()
    assert not drawn.isin([values.min(), values.max()]).any()


def test_declared_bounds_replace_those_of_the_data(rng):
    values = rng.uniform(0.2, 0.8, 30)
    drawn = draws(fitted(values, bounds=(0.15, None)))
    assert 0.15 <= drawn.min() < values.min()
    assert drawn.max() <= values.max()
    assert draws(fitted(values, bounds=("-inf", np.inf))).max() > 0.9
    days = pd.date_range("2024-02-01", periods=20)
    assert draws(fitted(days, bounds=("2024-01-31", None))).min() == pd.Timestamp("2024-01-31")


def test_a_condition_beyond_the_bounds_is_still_met(rng):
    column = fitted(rng.normal(size=N).round(1))
    assert draws(column, (50, np.inf)).min() >= 50
    assert draws(column, (0.12, 0.17)).between(0.12, 0.17).all()


@pytest.mark.parametrize(
    ("values", "bounds", "message"),
    [
        ([0.5, 1.5], (0, 1), "row 1: '1.5' lies outside the column's bounds"),
        ([0.5, 1.5], (2, 0), "No value of 'x' lies from 2 to 0"),
        ([0.5, 1.5], ("low", 2), "The bound 'low' of 'x' is not a number"),
        ([0.5, 1.5], 3, r"are \(low, high\)"),
        (["a", "b"], (0, 1), "cannot have bounds"),
    ],
)
def test_wrong_bounds_are_named(values, bounds, message):
    with pytest.raises(ValueError, match=message):
        fitted(values, bounds=bounds)


@pytest.mark.parametrize(
    ("written", "pattern"),
    [
        ("%Y-%m-%dT%H:%M:%S+09:00", r"2024-\d\d-\d\dT(09|1[0-6]):\d\d:00\+09:00"),
        ("%Y-%m-%d %H:%M-0330", r"2024-\d\d-\d\d (09|1[0-6]):\d\d-0330"),
        ("%Y-%m-%dT%H:%M:%S.000Z", r"2024-\d\d-\d\dT(09|1[0-6]):\d\d:00\.000Z"),
        ("%Y-%m-%d %H:%M", r"2024-\d\d-\d\d (09|1[0-6]):\d\d"),
    ],
)
def test_new_times_have_the_offset_and_the_hours_of_their_column(rng, written, pattern):
    cells = office_hours(rng).dt.strftime(written)
    column = fitted(cells)
    new = pd.concat([guess(column), draws(column)[: N - 2]])
    holes = np.arange(N) > 0
    texts = filled(cells.mask(holes), holes, new, iso_style(cells))
    assert texts.str.fullmatch(pattern)[1]
    assert texts.str.fullmatch(pattern).mean() > 0.995


def test_office_hours_follow_summer_time_and_each_cells_own_offset(rng):
    clock = office_hours(rng)
    in_berlin = clock.dt.tz_localize("Europe/Berlin")
    offsets = rng.choice(["-05:00", "+02:00"], N, p=[0.7, 0.3])
    for cells, zone in ((in_berlin, "Europe/Berlin"), (clock.astype(str) + offsets, "UTC-05:00")):
        drawn = draws(fitted(cells))
        assert str(drawn.dt.tz) == zone
        assert drawn.dt.hour.between(9, 16).mean() > 0.995
    column = fitted(in_berlin)
    np.testing.assert_array_equal(column.parse(in_berlin.dt.tz_convert("UTC")), column.parse(clock))


def test_the_density_of_times_with_a_daily_pattern_sums_to_one(rng):
    column = fitted(office_hours(rng))
    start = pd.Timestamp("2023-06-01").timestamp()
    hours = start + 1800 + 3600 * np.arange(24 * 800)
    density = np.exp(column.cdf.log_density(hours)).reshape(-1, 24)
    assert 3600 * density.sum() == pytest.approx(1, abs=1e-3)
    assert density[:, 9:17].sum() > 0.999 * density.sum()
    assert fitted(pd.to_datetime(rng.integers(10**8, size=N), unit="s")).cdf.cycle is None


@pytest.mark.parametrize(("written", "kind"), [("%Y%m%d", "date"), ("%Y%m%d%H%M%S", "time")])
@pytest.mark.parametrize("dtype", [str, int])
def test_compact_dates_come_back_as_compact_dates(rng, written, kind, dtype):
    column = fitted(office_hours(rng).dt.strftime(written).astype(dtype))
    assert column.kind == kind
    assert set(pd.to_datetime(draws(column).astype(str), format=written).dt.year) == {2024}


@pytest.mark.parametrize("frequency", ["MS", "ME", "QS", "QE", "YS"])
@pytest.mark.parametrize("repeats", [1, 9])
def test_months_quarters_and_years_keep_their_day(frequency, repeats):
    days = pd.date_range("1990", periods=40, freq=frequency)
    column = fitted(days.repeat(repeats))
    assert set(draws(column)) == set(days) and guess(column)[0] in days


def test_months_that_are_written_as_integers_stay_months(rng):
    months = 100 * rng.integers(2019, 2024, 90) + rng.integers(1, 13, 90)
    column = fitted(months)
    for values in (draws(column), guess(column, np.eye(column.states))):
        assert (values % 100).between(1, 12).all() and values.between(201901, 202312).all()


def test_no_value_is_made_up_in_a_column_that_has_shown_them_all(rng):
    codes = [200, 201, 301, 404, 500, 503]
    column = fitted(rng.choice(codes, 200, p=[0.4, 0.02, 0.1, 0.3, 0.15, 0.03]))
    assert set(draws(column)) == set(codes) and guess(column)[0] in codes
    sizes = rng.choice([1.5, 2.0, 3.7, 8.0], 200)
    assert set(draws(fitted(sizes))) == set(sizes)
    assert guess(fitted(sizes))[0] == pytest.approx(sizes.mean(), abs=0.06)


def test_other_integers_of_eight_digits_are_no_dates(rng):
    assert fitted(rng.integers(19_000_000, 21_000_000, N)).kind == "integer"
    assert fitted([20240131, 20240201], "integer").kind == "integer"
    with pytest.raises(ValueError, match="'20240230' is not a date"):
        fitted([*range(20240101, 20240131), 20240230])


@pytest.mark.parametrize("sentinels", [[999], [-999], [-9999, 997, 999]])
def test_a_sentinel_is_a_value_of_its_own(rng, sentinels):
    ages = rng.integers(18, 80, N)
    column = fitted(np.r_[ages, np.repeat(sentinels, 60)])
    frequency = 60 / (N + 60 * len(sentinels))
    drawn = draws(column)
    assert set(drawn) - set(range(18, 80)) == set(sentinels)
    assert np.mean(drawn == sentinels[0]) == pytest.approx(frequency, abs=0.01)

    integers = np.arange(-12_000.0, 12_000)
    states, log_factor = column.encode(integers)
    np.testing.assert_allclose(np.bincount(states.astype(int), np.exp(log_factor)), 1, atol=1e-6)
    own_state = states[integers == sentinels[0]]
    assert np.sum(states == own_state) == 1

    assert guess(column)[0] == pytest.approx(ages.mean(), abs=1)
    likely = 0.4 * column.masses + 0.6 * (np.arange(column.states) == own_state)
    assert guess(column, likely)[0] == sentinels[0]
    answer = Histogram(column, column.masses[None]).describe()
    assert answer["sd"] == pytest.approx(ages.std(), abs=1)
    assert answer[f"P({sentinels[0]})"] == pytest.approx(frequency)


@pytest.mark.parametrize("never", ["9999-12-31", "9999-12-31T23:59:59-05:00"])
def test_the_last_day_of_time_is_a_sentinel_even_once(rng, never):
    written = "%Y-%m-%d" if len(never) == 10 else "%Y-%m-%dT%H:%M:%S-05:00"
    column = fitted([*office_hours(rng).dt.strftime(written), never])
    assert set(draws(column).dt.year) == {2024, 9999}
    assert guess(column)[0].year == 2024
    assert column.texts(column.cdf.sentinel_values) == [never.replace("T", " ")]


def test_outliers_and_zeros_are_no_sentinels(rng):
    assert not fitted(np.r_[rng.normal(size=N), 1234.5]).cdf.sentinels
    assert not fitted(np.r_[rng.integers(1000, 1100, N), [0] * 50]).cdf.sentinels


def test_a_well_known_sentinel_stands_out_among_few_values():
    assert fitted([1, 2, 999] * 20).cdf.sentinel_values.tolist() == [999]
    assert not fitted([1, 2, 100] * 20).cdf.sentinels


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Tokyo"])
def test_a_far_sentinel_keeps_its_clock_in_a_named_zone(rng, zone):
    clock = office_hours(rng).astype("datetime64[s]")
    clock[:5] = pd.Timestamp("9999-12-31")
    cells = clock.dt.tz_localize(zone)
    assert draws(fitted(cells)).max() == cells[0]
