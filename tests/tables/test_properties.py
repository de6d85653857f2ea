"""One distribution behind every answer, on generated tables with the default settings.

Each table has a column of every kind that has gone wrong before, with its sizes, shares and
notations drawn from the seed.
"""

import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from squnitary import experiments, tables
from squnitary.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::squnitary.tables.notes.TableWarning")

ROWS = 500
NUMBERS = ["x", "twice", "sparse", "rain", "level", "whole", "part", "total", "rent"]
STAFF = [f"{first} {last}" for first in ("Ann", "Bo", "Eva") for last in ("Aas", "Berg")]


def generate(seed, rows, stream):
    """`seed` fixes the distribution, and `stream` the rows."""
    shape = np.random.default_rng(seed)
    rng = np.random.default_rng([seed, stream])
    group = rng.choice(3, rows, p=[0.58, 0.4, 0.02])
    x = rng.normal(50, 10, rows).round(2)
    whole = rng.lognormal(6, 0.7, rows).round()
    is_renter = rng.random(rows) < shape.uniform(0.4, 0.7)
    start = pd.Timestamp("2024") + pd.to_timedelta(rng.integers(3 * 10**7, size=rows), "s")
    frame = pd.DataFrame(
        {
            "group": np.array(["a", "b", "far"])[group],
            "level": rng.normal(np.array([40, 50, shape.uniform(120, 300)])[group], 4).round(1),
            "x": x,
            "twice": (shape.uniform(1.5, 3) * x + rng.normal(0, 0.5, rows)).round(2),
            "sparse": rng.normal(x, 5).round(2),
            "rain": (
                rng.lognormal(0, 0.8, rows) * (rng.random(rows) < shape.uniform(0.1, 0.3))
            ).round(3),
            "whole": whole,
            "part": rng.binomial(whole.astype(int), rng.beta(5, 2, rows)),
            "total": (x + whole).round(2),
            "tenure": np.where(is_renter, "renter", "owner"),
            "rent": np.where(is_renter, rng.normal(900, 90, rows).round(), np.nan),
            "box": np.where(rng.random(rows) < shape.uniform(0.05, 0.3), "x", None),
            "month": 100 * rng.integers(2021, 2024, rows) + rng.integers(1, 13, rows),
            "status": rng.choice([200, 301, 404, 503], rows),
            "sent": start,
            "due": start.floor("D") + pd.to_timedelta(rng.integers(6, size=rows), "D"),
            "handled_by": rng.choice(STAFF, rows),
        }
    )
    return frame


@pytest.fixture(scope="module", params=range(2))
def case(request):
    train = generate(request.param, ROWS, 0)
    train["sparse"] = train["sparse"].where(train.index % 5 == 0)
    imputer = tables.Imputer().fit(train)
    model = imputer.model_
    new = generate(request.param, 300, 1)
    is_removed = np.random.default_rng(0).random(new.shape) < 0.3
    holed = new.mask(is_removed & ~new.columns.isin(["box", "tenure", "group"]))
    return SimpleNamespace(
        train=train, new=new, holed=holed, imputer=imputer, model=model, drawn=model.sample(8000)
    )


def test_samples_match_the_margins_and_the_group_means(case):
    train, drawn = case.train, case.drawn
    for name in NUMBERS:
        # Three standard errors of the data's own mean.
        assert drawn[name].mean() == pytest.approx(train[name].mean(), abs=3 * train[name].sem()), (
            name
        )
        assert drawn[name].std() == pytest.approx(train[name].std(), rel=0.2), name
        assert train[name].min() <= drawn[name].min() and drawn[name].max() <= train[name].max()
    assert (drawn.rain == 0).mean() == pytest.approx((train.rain == 0).mean(), abs=0.02)
    for name in ("box", "rent"):
        assert drawn[name].isna().mean() == pytest.approx(train[name].isna().mean(), abs=0.025)
    real, found = (table.groupby("group")["level"] for table in (train, drawn))
    np.testing.assert_allclose(found.mean(), real.mean(), atol=2)
    spreads = [groups.quantile(0.9) - groups.quantile(0.1) for groups in (found, real)]
    np.testing.assert_allclose(*spreads, rtol=0.4)


@pytest.mark.slow
def test_samples_keep_the_relations_and_invent_nothing(case):
    train, drawn = case.train, case.drawn
    slope = np.polyfit(train.x, train.twice, 1)[0]
    assert (drawn.twice - slope * drawn.x).std() == pytest.approx(0.5, rel=0.15)
    # Its hundred cells have a narrower range than x, and draws stay within that.
    assert (drawn["sparse"] - drawn.x)[drawn.x.between(35, 65)].std() == pytest.approx(5, rel=0.3)
    filled = [case.model.impute(case.holed, method) for method in ("mean", "draw")]
    for table in (drawn, *filled):
        np.testing.assert_allclose(table.total, table.x + table.whole)
        assert (table.part <= table.whole).all() and (table.sent.dt.floor("D") <= table.due).all()
        assert (table.rent.isna() == (table.tenure == "owner")).all()
        assert (table.month % 100).between(1, 12).all() and table.status.isin(train.status).all()
    assert not drawn.handled_by.isin(STAFF).any() and drawn.handled_by.nunique() == len(STAFF)
    for table in filled:
        assert table.handled_by.isin(STAFF).all() and table.box.equals(case.holed.box)


@pytest.mark.slow
@pytest.mark.parametrize("given", [{}, {"group": "b", "twice": None}, {"part": 100}])
def test_sample_query_and_impute_agree(case, given):
    given = {
        name: case.train[name].median() if value is None else value for name, value in given.items()
    }
    model = case.model
    drawn = model.sample(4000, given, seed=1)
    # An empty box or rent would say that it does not apply, so these rows say that they do.
    fixed = {"box": "x", "tenure": "renter"}
    row = pd.DataFrame([given | fixed]).reindex(columns=case.train.columns)
    mean = model.impute(row)
    ends = model.intervals(row, 0.5)
    alike = model.sample(4000, given | fixed, seed=1)
    for name in {"level", "x", "part", "total"} - set(given):
        sd = drawn[name].std()
        assert model.query(name, given)["mean"] == pytest.approx(drawn[name].mean(), abs=0.06 * sd)
        # A linked column's guess comes from 128 draws, whose mean errs by sd / 11.
        assert mean[name][0] == pytest.approx(alike[name].mean(), abs=0.32 * sd), name
        inside = alike[name].between(ends[f"{name}_low"][0], ends[f"{name}_high"][0])
        assert inside.mean() == pytest.approx(0.5, abs=0.15), name
    shares = drawn.tenure.value_counts(normalize=True)
    np.testing.assert_allclose(model.query("tenure", given)[shares.index], shares, atol=0.03)


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_intervals_have_their_coverage(case, level):
    ends = case.model.intervals(case.holed, level)
    covered = {}
    for name in ("x", "twice", "sparse", "level", "whole", "part", "total", "rent", "sent"):
        low, high = ends[f"{name}_low"], ends[f"{name}_high"]
        covered[name] = case.new[name].between(low, high)[(low < high).fillna(False)].astype(float)
        error = np.sqrt(level * (1 - level) / len(covered[name]))
        assert covered[name].mean() == pytest.approx(level, abs=3.5 * error + 0.02), name
    assert pd.concat(covered).mean() == pytest.approx(level, abs=0.06)


@pytest.mark.parametrize("method", ["mean", "draw"])
def test_a_rows_result_does_not_depend_on_its_batch(case, method):
    imputer = case.imputer.set_params(method=method)
    together = imputer.transform(case.holed[:40])
    backwards = imputer.transform(case.holed[:40][::-1])[::-1]
    alone = pd.concat([imputer.transform(case.holed[row : row + 1]) for row in range(4)])
    pd.testing.assert_frame_equal(backwards, together)
    pd.testing.assert_frame_equal(alone.astype(together.dtypes), together[:4])


def test_a_file_of_version_4_gives_the_scores_it_gave_then():
    model = tables.load(Path(__file__).with_name("version_4.npz"))  # of generate(0, 300, 0)
    assert len({type(rule) for rule in model.rules}) == 5
    scores = model.log_prob(generate(0, 300, 0)[:3])
    np.testing.assert_allclose(scores, [-54.5781, -48.7107, -52.8133], atol=1e-3)


@pytest.mark.parametrize("seed", range(2))
def test_a_file_and_its_data_frame_give_one_model(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(experiments, "use_compilation_cache", lambda: None)
    table = generate(seed, 120, 0)[["group", "x", "whole", "month", "due", "status", "handled_by"]]
    written = table.assign(
        x=table.x.map(["${:.2f}M", "{:.2f} kg"][seed].format),
        whole=table.whole.map("{:,.1f}".format).mask(table.index % 9 == 0, "?"),
        group=table.group.mask(table.index % 7 == 0, "-"),
        due=table.due.dt.strftime(["%m/%d/%Y", "%d %b %Y"][seed]),
    ).to_csv(index=False)
    (tmp_path / "table.csv").write_text(written)
    path = str(tmp_path / "model.npz")
    assert main(["fit", str(tmp_path / "table.csv"), "-q", "--epochs", "0", "-o", path]) == 0
    frame = pd.read_csv(io.StringIO(written))
    of_file, of_frame = tables.load(path), tables.DensityEstimator(epochs=0).fit(frame).model_
    assert (of_file.columns, of_file.rules) == (of_frame.columns, of_frame.rules)
    assert [column.kind for column in of_file.columns[2:5]] == ["integer", "date", "date"]
    np.testing.assert_allclose(of_file.log_prob(frame), of_frame.log_prob(frame), atol=1e-4)
    assert not any(name in str(of_file.columns) for name in STAFF)
    filled = of_file.impute(frame)
    assert filled.whole.str.fullmatch(r"[\d,]+\.0").all() and filled.due.equals(frame.due)
