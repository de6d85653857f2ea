import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from table_oracles import members

import squnitary as sq
from squnitary import experiments, tables
from squnitary.cli import main
from squnitary.models.files import read
from squnitary.tables.columns.inference import infer_columns
from squnitary.tables.files.report import write_report
from squnitary.tables.model.tallies import tally

STORED = Path(__file__).with_name("version_2_fits.npz")  # of `members(400, 0)`. Never rewrite it


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(experiments, "use_compilation_cache", lambda: None)
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()

    return run


def texts(path):
    return [html.unescape(t) for t in re.findall(r">([^<]+)</text>", Path(path).read_text("utf-8"))]


def distances(path):
    found = (re.fullmatch(r"(\w+): ([\d.]+)% apart", text) for text in texts(path))
    return {match[1]: float(match[2]) for match in found if match}


def test_tallies_count_columns_and_the_pair_that_depends_most():
    table = members(400, 0).drop(columns=["id", "planet"])
    table.loc[:9, "town"] = None
    columns = infer_columns(table, {}, ())
    tallies = tally(columns, table)
    assert list(tallies.columns[0].counts) == table.town.value_counts().tolist()
    ages = pd.cut(table.age, [-np.inf, *tallies.columns[2].cuts, np.inf])
    assert list(tallies.columns[2].counts) == ages.value_counts(sort=False).tolist()
    first = tallies.pairs[0]
    assert (first.first, first.second) == (0, 2)
    crossed = pd.crosstab(table.town, ages, dropna=False).loc[list(columns[0].labels)]
    np.testing.assert_array_equal(first.counts, crossed)


def test_a_users_text_stays_text(tmp_path):
    labels = ["<script>x", r"$\frac$ &", "a\x07b", "東京"]
    table = pd.DataFrame({"</svg>$x^$": labels * 10, "n": np.arange(40) % 7})
    columns = infer_columns(table, {}, ())
    counts = tally(columns, table)
    write_report(tmp_path / "page.html", columns, counts, counts, "<b>title")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "<script" not in page and "<b>" not in page and page.count("</svg>") == 1
    assert {labels[0], labels[1], labels[3], "</svg>$x^$"} <= set(texts(tmp_path / "page.html"))


def test_a_report_compares_draws_with_the_training_rows_or_with_others(run):
    out = run("sample", STORED, "-n", 3, "--report", "page.html").out
    assert out == run("sample", STORED, "-n", 3).out
    assert distances("page.html")["town"] < 5
    members(400, 1).assign(town="Rome").to_csv("real.csv", index=False)
    run("sample", STORED, "--report", "page.svg", "--real", "real.csv")
    assert distances("page.svg")["town"] == pytest.approx(66.7, abs=6)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (STORED, ["--report", "page.docx"], "ends in one of"),
        (STORED, ["--real", "real.csv"], "Add --report"),
        (STORED, ["--report", "a.html", "-o", "a.html"], "would overwrite"),
        (STORED.with_name("version_1.npz"), ["--report", "page.html"], "Add --real"),
    ],
)
def test_a_report_that_cannot_be_made_says_why(run, model, options, message):
    out, err = run("sample", model, *options, status=1)
    assert out == "" and message in err and not list(Path().iterdir())


def test_stored_fits_and_counts_open_whole_and_damaged_ones_are_named(tmp_path):
    model = tables.load(STORED)
    rows = [["Rome", True, 41, 8.25, "2024-01-15"], [None, True, None, 500.0, None]]
    table = pd.DataFrame(rows, columns=["town", "member", "age", "income", "joined"])
    np.testing.assert_allclose(model.log_prob(table), [-9.3102, -19.6616], atol=1e-3)
    assert model.fits.rows == sum(model.tallies.columns[0].counts) == 400
    model.save(tmp_path / "again.npz")
    again = tables.load(tmp_path / "again.npz")
    assert (again.fits, again.tallies) == (model.fits, model.tallies)
    mixture, metadata = read(STORED)
    table = metadata["table"]
    for damage in (
        {"fits": {"rows": 400, "sizes": [[1]]}},
        {"tallies": table["tallies"] | {"columns": table["tallies"]["columns"][1:]}},
    ):
        sq.save(mixture, tmp_path / "bad.npz", metadata={"table": table | damage})
        with pytest.raises(ValueError, match="do not match"):
            tables.load(tmp_path / "bad.npz")
