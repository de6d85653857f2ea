import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

from squnitary import experiments
from squnitary.cli import main

ROOT = Path(__file__).parents[2]
DIGITS = str(ROOT / "configs" / "digits.yaml")


@pytest.fixture(autouse=True)
def no_compilation_cache(monkeypatch):
    monkeypatch.setattr(experiments, "use_compilation_cache", lambda: None)


@pytest.mark.parametrize(
    "arguments, status",
    [
        (["-m", "squnitary", "--help"], 0),
        ([ROOT / "scripts" / "train.py", "--help"], 0),
        ([ROOT / "scripts" / "train.py", DIGITS, "model.widht=3"], 1),
    ],
)
def test_help_and_mistakes_come_without_importing_jax(arguments, status):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status
    assert "argparse" in imported and "jax" not in imported


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["absent.yaml"], "squnitary: absent.yaml: No such file or directory.\n"),
        ([DIGITS, "sed=1"], "squnitary: override sed=1: sed: unknown key. Did you mean seed?\n"),
    ],
)
def test_an_error_is_one_line(capsys, arguments, message):
    assert main(["train", *arguments]) == 1
    assert capsys.readouterr() == ("", message)


def test_a_restart_does_not_remove_the_configuration(capsys, tmp_path):
    path = tmp_path / "metrics.json"
    path.write_text('{"data": {"name": "digits"}}')
    assert main(["train", str(path), f"output={tmp_path}", "--restart"]) == 1
    assert "would replace with its own metrics.json" in capsys.readouterr().err
    assert path.read_text() == '{"data": {"name": "digits"}}'


def test_a_folder_that_the_terminal_cannot_spell_is_no_failure(monkeypatch):
    metrics = {"parameters": 1, "epochs": 1, "wall_seconds": 1, "best_epoch": 1}
    metrics |= dict.fromkeys(["train", "validation", "test"])
    monkeypatch.setattr(experiments, "run", lambda *_, **__: metrics)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
    assert main(["train", DIGITS, "output=runs/Łódź"]) == 0
    assert b"runs/\\u0141" in sys.stdout.buffer.getvalue()


def test_ctrl_c_is_quiet(capsys, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(experiments, "load", interrupt)
    assert main(["train", DIGITS]) == 130
    assert capsys.readouterr() == ("", "")


def test_a_closed_pipe_is_quiet():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "squnitary", "--help"]
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, env=environment)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_train_takes_flags_between_overrides_and_prints_its_figures(capsys, tmp_path):
    overrides = ["data={name: rings, rows: 100}", "model={basis: {kind: hermite, size: 4}}"]
    more = ["fit={epochs: 0, initialize: false}", f"output={tmp_path}"]
    assert main(["train", DIGITS, *overrides, "--restart", *more]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[1:4]] == ["train", "validation", "test"]
    assert "bits per dimension" in lines[3] and (tmp_path / "model.npz").exists()
