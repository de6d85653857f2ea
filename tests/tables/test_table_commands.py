"""The commands on the stored model. Beside test_table_model.py, they reuse its programs."""

import io
import shutil
from pathlib import Path

import pandas as pd
import pytest

from squnitary import experiments, tables
from squnitary.cli import main

HOLES = """\
id;town;member;age;income;joined;remark
007;Rome;TRUE;NA;8,50;15.01.2024;=1+1
008;;FALSE;61;0;;-3
009; Oslo;TRUE;20;;02.01.2024;
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(experiments, "use_compilation_cache", lambda: None)
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).with_name("version_1.npz"), "model.npz")
    Path("holes.csv").write_text(HOLES)

    def run(command, status=0):
        assert main(command.split()) == status
        return capsys.readouterr()

    return run


def cells(text, delimiter=","):
    return pd.read_csv(io.StringIO(text), sep=delimiter, dtype=str, keep_default_na=False)


def test_fit_reports_its_columns_and_takes_overrides(run):
    lines = [f"{n},{n % 4},{n * 0.37 % 5:.2f},x,{n % 3}" for n in range(40)]
    Path("data.csv").write_text("\n".join(["id,grade,size,same,secret", *lines]))
    out, err = run("fit data.csv -o new.npz --type grade=categorical --drop secret --epochs 0")
    kinds = ["identifier", "categorical", "continuous", "constant", "dropped"]
    assert [column.kind for column in tables.load("new.npz").columns] == kinds
    assert out == "" and all(kind in err for kind in kinds) and "Note: Column 'id'" in err
    report = run("inspect new.npz").out
    assert all(part in report for part in ("] grade", "holds  U3", "Plan", "parameters"))


def test_impute_changes_only_the_holes_and_writes_in_the_files_style(run):
    out, err = run("impute model.npz holes.csv --intervals 0.9")
    written = cells(out, ";")
    given = cells(HOLES.replace("=1", "'=1"), ";")
    holes = given.isin(["", "NA"]).assign(remark=False)
    pd.testing.assert_frame_equal(written[given.columns].mask(holes), given.mask(holes))
    assert int(written.age_low[0]) < int(written.age[0]) < int(written.age_high[0])
    assert written.town[1] == "'=Bern" and written.joined[1].endswith(".01.2024")
    assert "," in written.income[2] and 2 < float(written.income[2].replace(",", ".")) < 6
    assert "'remark' is not modelled" in err


def test_draws_go_to_parquet_with_their_types(run):
    assert run("impute model.npz holes.csv --draws 3 -o out.parquet").out == ""
    written = pd.read_parquet("out.parquet")
    assert written.draw.tolist() == [1, 1, 1, 2, 2, 2, 3, 3, 3] and written.income[2::3].is_unique
    assert [written[name].dtype.kind for name in ("age", "income", "joined")] == ["i", "f", "M"]
    assert len(cells(run("score model.npz out.parquet").out).log_prob) == 9


def test_score_adds_the_models_log_probability(run):
    written = cells(run("score model.npz holes.csv").out, ";").log_prob.str.replace(",", ".")
    row = {"town": "Rome", "member": True, "age": None, "income": 8.5, "joined": "2024-01-15"}
    expected = tables.load("model.npz").log_prob(pd.DataFrame([row]))
    assert float(written[0]) == pytest.approx(expected[0], abs=1e-4)


def test_explain_names_the_strangest_cell_of_each_row(run):
    Path("odd.csv").write_text(HOLES.replace("Oslo;TRUE;20", "Oslo;TRUE;200") + "010;;;;;;x\n")
    written = cells(run("score model.npz odd.csv --explain").out, ";")
    assert written.strangest[2:].tolist() == ["age", ""]
    assert written.age_surprise[0] == "" and float(written.age_surprise[2].replace(",", ".")) > 7
    assert "id_surprise" not in written


def test_sample_and_query_take_values_and_ranges(run):
    drawn = cells(run("sample model.npz -n 50 --given town==Bern --given age=..45").out)
    assert len(drawn) == 50 and set(drawn.town) == {"'=Bern"} and drawn.age.astype(int).max() <= 45
    answer = cells(run("query model.npz town --given age=35..42 --given member=yes").out)
    assert answer.town[0] == "Rome" and float(answer.probability[0]) > 0.8


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit absent.csv -o out.csv", "absent.csv: No such file"),
        ("fit holes.csv -o holes.csv", "would overwrite"),
        ("fit holes.csv -o nowhere/out.csv", "does not exist"),
        ("fit holes.csv -o out.csv --type age=number", "Choose from"),
        ("fit holes.csv -o out.csv --bounds age=0..50", "row 3: '61' lies outside"),
        ("fit holes.csv -o out.csv --bounds age=5", "age=LOW..HIGH"),
        ("fit holes.csv -o out.csv --at-most age=income", "'61' is more than 'income'"),
        ("score holes.csv holes.csv -o out.csv", "not a squnitary model"),
        ("impute model.npz holes.csv --intervals 90 -o out.csv", "between 0 and 1"),
        ("impute model.npz holes.csv --draws 5000 -o out.csv", "at most 1,000"),
        ("sample model.npz --given town -o out.csv", "COLUMN=VALUE"),
        ("sample model.npz -n 999999999999 -o out.csv", "number of rows"),
        ("query model.npz wage -o out.csv", "no column 'wage'"),
    ],
)
def test_an_error_is_one_line_and_leaves_no_file(run, command, message):
    out, err = run(command, status=1)
    assert out == "" and message in err and err.count("\n") == 1
    assert sorted(path.name for path in Path().iterdir()) == ["holes.csv", "model.npz"]


@pytest.mark.parametrize("command", ["fit holes.csv", "sample model.npz -n many", "guess"])
def test_a_mistake_in_the_arguments_is_one_line(run, capsys, command):
    with pytest.raises(SystemExit, match="2"):
        run(command)
    err = capsys.readouterr().err
    assert err.count("\n") == 1 and "--help" in err


@pytest.mark.parametrize(
    "command", ["score", "score --explain", "impute", "impute --draws 2 --intervals 0.9"]
)
def test_a_table_without_rows_gives_its_header(run, command):
    header = HOLES.splitlines()[0]
    Path("none.csv").write_text(header)
    [line] = run(f"{command} model.npz none.csv").out.splitlines()
    assert line.startswith(header)


def test_headers_in_another_case_give_the_same_cells(run):
    header, rest = HOLES.split("\n", 1)
    Path("upper.csv").write_text(f"{header.upper()}\n{rest}")
    for command in ("score", "impute"):
        clean = run(f"{command} model.npz holes.csv").out
        assert run(f"{command} model.npz upper.csv").out == clean.replace(header, header.upper())


@pytest.mark.parametrize(
    "command",
    [
        "fit holes.csv -o ./holes.csv",
        "fit holes.csv -o link.csv",
        "fit link.csv -o holes.csv",
        "score model.npz holes.csv -o model.npz",
        "impute model.npz holes.csv -o model.npz",
        "sample model.npz -o model.npz",
        "query model.npz age -o model.npz",
        "impute model.npz holes.csv --intervals 90 -o holes.csv",
    ],
)
def test_no_command_destroys_its_input(run, command):
    Path("link.csv").symlink_to("holes.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    run(command, status=1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_table_may_be_filled_in_place(run):
    expected = run("impute model.npz holes.csv").out
    run("impute model.npz holes.csv -o holes.csv")
    assert Path("holes.csv").read_text() == expected
