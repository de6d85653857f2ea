"""Rules are found, declared and kept. The proposals need no circuit: see `completed`."""

import numpy as np
import pandas as pd
import pytest
from table_oracles import completed, schema_of

from squnitary.tables.rules.formulas import Formula
from squnitary.tables.rules.residuals import Residual

N = 400


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def amounts(rng):
    a, b, c = rng.lognormal([[3], [2], [1]], 0.5, (3, N)).round(2)
    return pd.DataFrame({"a": a, "b": b, "c": c, "n": rng.integers(1, 9, N)})


def with_holes(frame, rng, share):
    return frame.mask(rng.random(frame.shape) < share)


def labels(columns, values):
    return values.assign(
        **{c.name: c.decode(values[c.name].to_numpy()) for c in columns if c.name in values}
    )


@pytest.mark.parametrize(
    "formulas",
    [
        {"x": "a + b"},
        {"x": "a - b"},
        {"x": "a + b - c + n"},
        {"x": "200 - a - b"},
        {"x": "a * n"},
        {"x": "a * b * n"},
        {"x": "a / b"},
        {"x": "100 * c / a"},
        {"x": "a * n", "y": "x - b"},
        {"x": "a * n", "y": "0.2 * x", "z": "x + y"},
    ],
)
@pytest.mark.parametrize("is_declared", [False, True])
def test_a_formula_holds_in_every_completion(amounts, rng, formulas, is_declared):
    for name, formula in formulas.items():
        amounts[name] = amounts.eval(formula).round(2)
    declared = [f"{name} = {formula}" for name, formula in formulas.items()] * is_declared
    schema = schema_of(with_holes(amounts, rng, 0.1), rules=declared, search=not is_declared)
    holed = with_holes(amounts[:150], rng, 0.5)
    holed[:30] = np.nan
    result = completed(schema, holed, rng)
    assert result.notna().all(axis=None)
    pd.testing.assert_frame_equal(result.where(holed.notna()), holed)
    for name, formula in formulas.items():
        np.testing.assert_allclose(result[name], result.eval(formula), atol=0.00501)
    assert (result.n % 1 == 0).all() and (result[["a", "b", "c"]] >= 0).all(axis=None)


def test_a_cell_that_its_row_determines_is_exact_even_beyond_the_range(amounts, rng):
    schema = schema_of(amounts.assign(x=(amounts.a * amounts.n).round(2)))
    rows = [[1.2, 8, None], [None, 8, 9.6], [1.2, None, 9.6], [5000.1, 30, None]]
    holed = pd.DataFrame(rows, columns=["a", "n", "x"]).assign(b=1, c=1)
    result = completed(schema, holed, rng)[["a", "n", "x"]]
    assert result.to_numpy().tolist() == [[1.2, 8, 9.6]] * 3 + [[5000.1, 30, 150_003]]


def test_a_total_alone_is_divided_into_whole_cents(amounts, rng):
    amounts["x"] = (amounts.a * amounts.n).round(2)
    result = completed(schema_of(amounts), amounts.assign(a=None, n=None), rng)
    np.testing.assert_array_equal(result.a, result.a.round(2))
    np.testing.assert_allclose(result.a * result.n, amounts.x)


def test_nights_count_the_days_between_two_dates_in_any_year(rng):
    nights = rng.integers(1, 8, N)
    start = pd.to_datetime(rng.integers(365, size=N), unit="D")
    frame = pd.DataFrame({"start": start, "end": start + pd.to_timedelta(nights, "D"), "n": nights})
    schema = schema_of(frame)
    later = frame.assign(start=frame.start + pd.Timedelta(days=300), end=None, n=None)
    result = completed(schema, later, rng)
    assert (result.end - result.start == result.n).all() and set(result.n) == set(nights)


def test_accidents_are_no_rules(amounts, rng):
    amounts["city"] = [f"c{number}" for number in rng.integers(150, size=N)]
    for number in range(8):
        amounts[f"rare {number}"] = rng.random(N) < 0.02
    assert not schema_of(with_holes(amounts, rng, 0.1)).rules


@pytest.mark.parametrize("formula", ["a + b", "3 * a - 2.5 * b + 7", "1.8 * a + 32"])
def test_a_tight_relation_keeps_its_noise_in_either_direction(amounts, rng, formula):
    amounts["x"] = (amounts.eval(formula) + rng.normal(0, 0.1, N)).round(2)
    schema = schema_of(amounts)
    assert not schema.of_kind(Formula)
    for name in "xa":
        result = completed(schema, amounts.assign(**{name: None}), rng)
        assert (result.x - result.eval(formula)).std() == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("formula", ["exp(x / 60)", "x + x**2 / 100", "log(x)"])
def test_the_misfit_of_a_curve_is_no_residual(rng, formula):
    frame = pd.DataFrame({"x": rng.uniform(50, 200, N)})
    assert not schema_of(frame.assign(y=frame.eval(formula))).of_kind(Residual)


@pytest.mark.parametrize("formula", ["1.8 * x + 32", "x**1.5"])
def test_rounding_is_not_taken_for_the_misfit_of_a_curve(rng, formula):
    frame = pd.DataFrame({"x": rng.integers(70, 150, N)})
    assert schema_of(frame.assign(y=frame.eval(formula).round())).of_kind(Residual)


@pytest.mark.parametrize("slip", [0.01, 5, 5000])
def test_one_slip_loses_no_rule_and_gives_it_a_rate(amounts, rng, slip):
    amounts["x"] = (amounts.a + amounts.c).round(2) + slip * (amounts.index == 7)
    city = rng.integers(12, size=N)
    amounts["city"] = [f"c{number}" for number in city]
    amounts["land"] = [f"l{number}" for number in (city + (amounts.index == 9)) % 3]
    amounts["fee"] = amounts.b.where((city > 5) | (amounts.index == np.argmin(city)))
    schema = schema_of(amounts.drop(columns="b"))
    rates = {name: rule.rate(name) for rule in schema.rules for name in rule.targets}
    assert rates == pytest.approx(dict.fromkeys(["x", "land", "fee does not apply"], 1 / N), 0.01)
    holed = pd.concat([amounts.assign(x=None, land=None)] * 25, ignore_index=True).drop(columns="b")
    result = completed(schema, holed, rng)
    assert 10 < np.sum((result.x - result.a - result.c).abs() > 0.001) < 45  # 25 are expected


@pytest.mark.parametrize(("rows", "least", "most"), [(50, 0.02, 0.08), (400, 0, 0)])
def test_few_rows_prove_no_rule_for_certain(rng, rows, least, most):
    plan = rng.integers(3, size=rows)
    asked = rng.integers(100, 400, rows)
    frame = pd.DataFrame({"plan": np.array(["a", "b", "c"])[plan], "fee": 10 * 2**plan})
    frame = frame.assign(asked=asked, sold=(asked * rng.uniform(0.8, 1, rows)).round())
    schema = schema_of(frame)
    result = completed(schema, frame.sample(3000, replace=True).assign(fee=None, sold=None), rng)
    usual = result.groupby("plan").fee.transform("median")
    assert least <= np.mean(result.fee != usual) <= most
    assert least / 2 <= np.mean(result.sold > result.asked) <= most


@pytest.mark.parametrize("is_declared", [False, True])
def test_an_age_is_that_of_its_dates_whichever_is_missing(rng, is_declared):
    def age(born, seen):
        return (
            seen.dt.strftime("%Y%m%d").astype(int) - born.dt.strftime("%Y%m%d").astype(int)
        ) // 10_000

    days = pd.DataFrame(
        {"born": rng.integers(-9000, 9000, N), "seen": rng.integers(18_000, 20_000, N)}
    )
    frame = days.apply(pd.to_datetime, unit="D")
    frame["age"] = age(frame.born, frame.seen)
    schema = schema_of(
        frame, rules=["age = years(born, seen)"] * is_declared, search=not is_declared
    )
    result = completed(schema, with_holes(frame, rng, 0.5), rng)
    dates = result[["born", "seen"]].apply(pd.to_datetime, unit="D")
    assert (age(dates.born, dates.seen) == result.age).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_a_time_and_a_date_keep_their_order(rng, sign):
    time = pd.Series(pd.to_datetime(rng.integers(3 * 10**7, size=N), unit="s"))
    frame = pd.DataFrame(
        {
            "time": time,
            "day": time.dt.floor("D") + pd.to_timedelta(sign * rng.integers(5, size=N), "D"),
        }
    )
    result = completed(schema_of(frame), with_holes(frame, rng, 0.6), rng)
    assert set(sign * (result.day - result.time // 86_400)) == set(range(5))


def test_the_probabilities_of_a_part_given_its_whole_sum_to_one(rng):
    whole = rng.lognormal(5, 1, N).round() + 1
    schema = schema_of(
        pd.DataFrame({"whole": whole, "part": rng.binomial(whole.astype(int), rng.beta(3, 1, N))})
    )
    [rule] = schema.of_kind(Residual)
    assert rule.is_ratio
    for size in (4, 90, 2000):
        rows = pd.DataFrame({"whole": size, "part": np.arange(size + 1)})
        evidence = schema.evidence(schema.known(schema.read(rows)))
        of_whole = schema.variables[0].encode(np.array([size])).log_factor
        masses = schema.variables[-1].masses[evidence.states[:, -1].astype(int)]
        assert masses @ np.exp(evidence.log_factor - of_whole) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("share", [0, 0.2])
def test_labels_determine_labels_and_numbers_down_a_chain(rng, share):
    code = rng.integers(90, size=N)
    frame = pd.DataFrame({"land": code % 3, "zip": code, "city": code % 30, "twin": 29 - code % 30})
    frame = frame.map("label {}".format).assign(fee=code % 3 * 2.5 + 1)
    schema = schema_of(with_holes(frame, rng, share))
    holed = with_holes(frame, rng, 0.6).assign(zip=None)
    result = labels(schema.columns, completed(schema, holed, rng))
    assert ((result == holed) | holed.isna()).all(axis=None)
    real = set(frame.drop(columns="zip").itertuples(index=False))
    assert set(result.drop(columns="zip").itertuples(index=False)) <= real
    assert share or set(result.itertuples(index=False)) <= set(frame.itertuples(index=False))


def test_two_labels_may_determine_the_same_one(rng):
    land = rng.integers(3, size=N)
    frame = pd.DataFrame({"land": land, "city": land + 3 * rng.integers(4, size=N)})
    frame = frame.assign(airline=land + 3 * rng.integers(2, size=N)).map("label {}".format)
    schema = schema_of(frame)
    result = labels(schema.columns, completed(schema, with_holes(frame, rng, 0.7), rng))
    assert set(result.itertuples(index=False)) == set(frame.itertuples(index=False))


@pytest.mark.parametrize("drop_first", [False, True])
def test_a_one_hot_group_is_one_variable(rng, drop_first):
    frame = pd.DataFrame(
        {"u": rng.choice(5, N, p=[0.2, 0.4, 0.01, 0.2, 0.19]), "v": rng.choice(3, N)}
    )
    frame = pd.get_dummies(frame.astype(str), drop_first=drop_first, dtype=int)
    frame["other"] = rng.integers(2, size=N)
    schema = schema_of(with_holes(frame, rng, 0.1))
    assert [column.states for column in schema.variables] == [2, 5, 3]
    holed = with_holes(frame, rng, 0.5)
    result = completed(schema, holed, rng)
    pd.testing.assert_frame_equal(result.where(holed.notna()), holed)
    for group in "uv":
        assert set(result.filter(like=f"{group}_").sum(axis=1)) == {1, 1 - drop_first}


@pytest.mark.parametrize("strays", [0, 0.2])
def test_a_column_stays_empty_only_where_it_does_not_apply(amounts, rng, strays):
    amounts["status"] = rng.choice(["open", "paid", "late"], N)
    is_open = amounts.status == "open"
    amounts["a"] = amounts.a.mask(is_open | (rng.random(N) < strays))
    amounts["b"] = amounts.b.mask(rng.random(N) < 0.3)
    schema = schema_of(amounts)
    assert list(schema.blanks) == ["a"]
    result = completed(schema, amounts.assign(a=None), rng)
    assert (result.a.isna() == is_open).all() and result.b.notna().all()
    result = completed(schema, amounts.assign(status=None), rng)
    assert (result.a.isna() == (labels(schema.columns[4:5], result).status == "open")).all()
    assert strays or (result.a.isna() == is_open).all()
    assert not schema_of(amounts, search=False).rules


def test_a_declared_rule_needs_no_evidence(rng):
    frame = pd.DataFrame({"my city": list("abbcdd"), "a-b": list("xyyxyy"), "x": [1, 2, None] * 2})
    frame = frame.assign(u=[1, 0] * 3, v=[0, 1] * 3)
    assert not schema_of(frame).rules
    declared = ["my city->a-b", "one_hot(u, v)", "optional(x)"]
    schema = schema_of(frame, rules=declared)
    result = completed(
        schema, frame.sample(50, replace=True).assign(**{"a-b": None, "u": None}), rng
    )
    assert (result.u + result.v == 1).all() and result.x.isna().any()
    assert len(result[["my city", "a-b"]].drop_duplicates()) == 4


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (["a = b + c"], "Column 'a', row 0: .* breaks the rule"),
        (["x = a + b", "a = x - b"], "form a circle"),
        (["x = a + b", "x = b + a"], "two formulas"),
        (["x = a * b + c"], "Cannot read the rule"),
        (["x = a + z"], "Cannot read the rule"),
        (["x = a + a"], "names a column twice"),
        (["x = a + even"], "'even' cannot be calculated"),
        (["even -> a"], "Column 'a', row .* differs from an earlier row"),
        (["n -> even"], "must have the type categorical"),
        (["one_hot(even, big)"], "is the second of its one-hot group"),
        (["one_hot(even, n)"], "'n' must be boolean"),
        (["optional(c)"], "'c', which is not modelled"),
    ],
)
def test_a_wrong_declaration_is_named(amounts, declared, message):
    frame = amounts.assign(x=amounts.a + amounts.b, even=amounts.n % 2 == 0, big=amounts.n > 4)
    with pytest.raises(ValueError, match=message):
        schema_of(frame, ["c"] if "optional(c)" in declared else [], rules=declared)


def test_a_row_pays_for_a_broken_rule_even_if_another_gives_the_same_column(rng):
    land = rng.integers(3, size=N)
    frame = pd.DataFrame({"land": land, "city": land + 3 * rng.integers(4, size=N)})
    frame = frame.assign(airline=land + 3 * rng.integers(2, size=N)).map("label {}".format)
    schema = schema_of(frame, rules=["city -> land", "airline -> land"], search=False)
    rows = pd.DataFrame({"land": 0, "city": [0, 1, 0], "airline": [0, 0, 1]}).map("label {}".format)
    usual, *broken = schema.evidence(schema.known(schema.read(rows))).log_factor
    np.testing.assert_allclose(broken, usual + np.log(1e-6))


def test_a_formula_holds_where_residuals_give_each_of_its_terms(amounts, rng):
    frame = amounts[["a", "b"]].assign(x=(amounts.a + amounts.b).round(2))
    noise = rng.normal(0, 0.05, (2, N))
    frame = frame.assign(u=(2 * frame.a + noise[0]).round(2), v=(3 * frame.b + noise[1]).round(2))
    result = completed(schema_of(frame), frame.assign(a=None, b=None), rng)
    np.testing.assert_allclose(result.a + result.b, frame.x)
    assert (result.a - frame.a).abs().max() < 0.3
