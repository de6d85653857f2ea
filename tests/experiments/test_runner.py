import json
import os
import runpy
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import oracle
import pytest

import squnitary as sq
from squnitary import experiments
from squnitary.experiments import load, run
from squnitary.training import Diverged
from squnitary.training.settings import Settings

ROOT = Path(__file__).parents[2]
ROWS = np.random.default_rng(0).integers(0, 2, (400, 2)).cumsum(axis=1)
EXPERIMENT = """
data: {path: rows.npz}
model: {width: 2}
fit: {epochs: 4, batch_size: 32, initialize: false, patience: null, progress: false}
output: out
"""
# The command, with a process 0 that takes its time over the output folder.
SLOW_CLAIM = """
import sys, time
from squnitary import cli
from squnitary.experiments import runner
claim = runner.claim
runner.claim = lambda *arguments: (time.sleep(1.5), claim(*arguments))
sys.exit(cli.main())
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    np.savez(tmp_path / "rows.npz", train=ROWS[:300], test=ROWS[300:])
    (tmp_path / "run.yaml").write_text(EXPERIMENT)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def command(tmp_path_factory):
    """Starts `squnitary train run.yaml` in a process of its own, and reaps it afterwards."""
    processes = []
    cache = tmp_path_factory.getbasetemp() / "cache"

    def command(*overrides, program=("-m", "squnitary"), **variables):
        arguments = [sys.executable, *program, "train", "run.yaml", *overrides]
        environment = os.environ | {"SQUNITARY_CACHE": str(cache), "JAX_PLATFORMS": "cpu"}
        processes.append(subprocess.Popen(arguments, env=environment | variables))
        return processes[-1]

    yield command
    for process in processes:
        process.kill()
        process.wait()


def train(*overrides, **options):
    return run(load("run.yaml", overrides), **options)


def test_a_run_writes_true_figures_and_files_from_which_it_is_repeated_or_grown(folder):
    metrics = train("seed=3")
    assert json.loads((folder / "out/metrics.json").read_text()) == metrics
    model = sq.load("out/model.npz")
    amplitudes = oracle.amplitude(model.circuit, model.layer_weights(), ROWS[300:])
    nats = -2 * np.log(np.abs(amplitudes)).mean()
    assert metrics["test"]["nats"] == pytest.approx(nats, rel=1e-5)
    assert metrics["test"]["bits_per_dimension"] == pytest.approx(nats / np.log(4), rel=1e-5)
    assert [metrics[part]["rows"] for part in ("train", "validation", "test")] == [270, 30, 100]
    assert (metrics["seed"], metrics["parameters"]) == (3, model.num_parameters)
    assert (folder / "out/curve.png").read_bytes().startswith(b"\x89PNG")
    again = run(load("out/resolved.yaml", ["output=again"]))
    assert again["curve"] == metrics["curve"]

    grown = train("seed=3", "model=null", "start={path: out/model.npz, grow: 3}", "output=grown")
    assert grown["parameters"] > metrics["parameters"]
    start = grown["curve"]["validation_nats"][0]
    assert start == pytest.approx(metrics["validation"]["nats"], rel=1e-4)


def test_a_finished_run_can_be_scored_later_and_is_replaced_only_when_asked(folder):
    tuned = train("test=false")
    final = train()
    assert tuned["test"] is None and final["test"]["rows"] == 100
    assert final["cpu_seconds"] == tuned["cpu_seconds"]  # read from the checkpoint

    before = {path: path.read_bytes() for path in (folder / "out").iterdir()}
    with pytest.raises(ValueError, match="holds another run: its fit.epochs is 4, not 5"):
        train("fit.epochs=5")
    assert {path: path.read_bytes() for path in before} == before
    assert train("fit.epochs=5", restart=True)["epochs"] == 5


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "overrides, key, name",
    [
        (["model=null", "start.path=out/model.npz"], "start.path", "model.npz"),
        (["model=null", "start.path=link/../out/model.npz"], "start.path", "model.npz"),
        (["data.path=link/checkpoint.npz"], "data.path", "checkpoint.npz"),
        (["data.test_path=out/model.npz", "output=link"], "data.test_path", "model.npz"),
        (["model.graph=[{kind: file, path: out/metrics.json}]"], "graph.path", "metrics.json"),
    ],
)
def test_a_run_never_replaces_a_file_that_it_reads(folder, overrides, key, name, restart):
    (folder / "out").mkdir()
    (folder / "link").symlink_to("out")
    (folder / "out" / name).write_bytes(b"the only copy")
    with pytest.raises(ValueError, match=f"{key} is .*would replace with its own {name}"):
        train(*overrides, restart=restart)
    assert [path.read_bytes() for path in (folder / "out").iterdir()] == [b"the only copy"]


def test_a_diverging_run_leaves_its_last_good_model(monkeypatch):
    monkeypatch.setattr(Settings, "rates", lambda _, steps: np.where(steps < 12, 0.1, np.nan))
    with pytest.raises(Diverged, match="last_good_model.npz"):
        train()
    assert sq.load("out/last_good_model.npz").log_norm() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    "override, message",
    [
        ("model.basis={kind: categorical, states: 2}", r"Row \d+ of the training data"),
        ("model.graph.kind=quad_tree", "Give data.shape"),
        ("data.rows=301", "only 300 rows"),
        ("fit.optimizer=adam", "cannot train unitary weights"),
        ("fit.learning_rate=.inf", "positive number"),
        ("model.basis={kind: hermite, size: 4, center: 90, scale: 1}", "but its basis Hermite"),
        ("mesh.rows=64", "JAX sees"),
    ],
)
def test_impossible_experiments_are_refused_before_anything_is_written(folder, override, message):
    with pytest.raises(ValueError, match=message):
        train(override)
    assert not (folder / "out").exists()


def test_a_killed_process_resumes_to_the_same_result(folder, command):
    process = command("fit.epochs=150")
    while not (folder / "out/checkpoint.npz").exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.kill()
    assert process.wait() != 0 and not (folder / "out/model.npz").exists()
    resumed = train("fit.epochs=150")
    whole = train("fit.epochs=150", "output=whole")
    assert not list((folder / "out").glob(".*"))
    assert (resumed["curve"], resumed["test"]) == (whole["curve"], whole["test"])


@pytest.mark.slow
def test_two_processes_restart_together_and_give_the_single_device_result(folder, command):
    (folder / "out").mkdir()
    (folder / "out/checkpoint.npz").write_bytes(b"of an earlier run")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [
        command(
            "mesh={rows: 2, folds: 2}",
            f"mesh.distributed={{coordinator: '{address}', processes: 2, process: {process}}}",
            "--restart",
            program=("-c", SLOW_CLAIM),
            JAX_NUM_CPU_DEVICES="2",
            JAX_COORDINATOR_BIND_ADDRESS=address,
            no_proxy="127.0.0.1",
        )
        for process in range(2)
    ]
    assert [process.wait(timeout=300) for process in processes] == [0, 0]
    shared = json.loads((folder / "out/metrics.json").read_text())
    alone = train("output=alone")
    assert shared["curve"]["train_nats"] == pytest.approx(alone["curve"]["train_nats"], rel=1e-4)
    assert train()["test"] == pytest.approx(alone["test"], rel=1e-4)  # from their checkpoint


def test_the_density_script_draws_marginals_that_integrate_to_one(folder, monkeypatch):
    monkeypatch.setattr(experiments, "use_compilation_cache", lambda: None)
    script = runpy.run_path(str(ROOT / "scripts" / "draw_density.py"))
    overrides = ["data.rows=300", "fit.epochs=0", "output=out", "--picture", "rings.png"]
    script["main"]([str(ROOT / "configs" / "rings.yaml"), *overrides])
    assert (folder / "rings.png").read_bytes().startswith(b"\x89PNG")
    figure = script["draw"](sq.load("out/model.npz"), np.array([[-3.5, -3.5], [3.5, 3.5]]))
    areas = [np.trapezoid(*line.get_data()[::-1]) for axes in figure.axes for line in axes.lines]
    assert areas == pytest.approx([1, 1], abs=0.02)


def test_generated_weights_give_an_ordinary_model_that_can_start_a_narrower_run():
    metrics = train("model.generated={}", "model.unitary=false", "fit.initialize=true")
    model = sq.load("out/model.npz")
    nats = -np.log(oracle.joint(model)[*ROWS[300:].T]).mean()
    assert metrics["test"]["nats"] == pytest.approx(nats, rel=1e-5)
    assert metrics["validation"]["bits_per_dimension"] == pytest.approx(1, abs=0.1)
    train("model=null", "start={path: out/model.npz, compress: 1}", "fit.epochs=0", "output=next")
    narrowed = sq.load("next/model.npz")
    assert narrowed.unitary
    assert set(narrowed.circuit.widths) == {1}
