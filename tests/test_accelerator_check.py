"""The command for a new accelerator runs in its small form, and can tell a wrong answer."""

import importlib
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from squnitary._compiler.portable import operations

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("accelerator")


@pytest.mark.slow
def test_the_small_form_passes_every_check_without_the_libraries_for_files():
    script = f"""
import runpy, sys
sys.modules.update(dict.fromkeys(["msgspec", "clevercsv", "pooch", "ruamel"]))
sys.argv[1:] = ["--small"]
runpy.run_path({str(BENCHMARKS / "accelerator.py")!r}, run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| two steps, 5% missing |" in done.stdout and "parameters: loss" in done.stdout


def test_a_fault_in_the_portable_program_alone_fails_the_check(accelerator, monkeypatch):
    def doubled(*arguments):
        root = roots(*arguments)
        return root._replace(exponent=root.exponent + 1)

    roots = operations.roots
    monkeypatch.setattr(operations, "roots", doubled)
    monkeypatch.setattr(sys, "argv", ["accelerator.py", "--small", "--only", "log_prob"])
    # This setting changes no number here, and keeps the faulty trace out of other tests' caches.
    with (
        jax.default_matmul_precision("float32"),
        pytest.raises(SystemExit, match="differ.*log_prob"),
    ):
        accelerator.main()


def test_a_wrong_number_a_nan_and_other_draws_fail(accelerator):
    expected = np.array([-1000.0, -np.inf])
    assert accelerator.compare("log_prob", expected + 0.1, expected)[1]
    for answer in (expected + 2, np.array([np.nan, -np.inf]), np.array([-1000.0, -5.0])):
        assert not accelerator.compare("log_prob", answer, expected)[1]
    first, second = np.random.default_rng(0).normal(size=(2, 256))
    assert accelerator.compare("draws of sample", first, second)[1]
    assert not accelerator.compare("draws of sample", first, second - 1)[1]
