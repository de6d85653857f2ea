"""The notebooks run, in this process and at small sizes, and are committed with their pictures."""

import os
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pytest

os.environ.setdefault("NUMBA_DISABLE_JIT", "1")  # quimb compiles for longer than it would run

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


def run(name, **sizes):
    """The notebook's variables at its end. `sizes` replace those of its "parameters" cell."""
    variables = {}
    for number, cell in enumerate(cells(NOTEBOOKS / f"{name}.ipynb"), 1):
        exec(compile(cell.source, f"{name}.ipynb, cell {number}", "exec"), variables)
        if "parameters" in cell.metadata.get("tags", ()):
            assert sizes.keys() <= variables.keys()
            variables |= sizes
    plt.close("all")
    return variables


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_has_its_pictures_and_no_errors(path):
    outputs = [output for cell in cells(path) for output in cell.outputs]
    assert any(kind.startswith("image/") for output in outputs for kind in output.get("data", ()))
    assert not any(o.output_type == "error" or o.get("name") == "stderr" for o in outputs)


def test_the_compiler_shows_every_stage(capsys):
    plan = run("compiler", SIDE=6)["plan"]
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("U2 fails", "squnitary_sweep", "stablehlo.dot_general"))
    assert all(status in repr(plan) for status in ("pruned", "pure", "mixed"))


@pytest.mark.slow
def test_the_step_on_images_learns():
    losses = run("images", WIDTH=2, STEPS=40)["losses"]
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) - 2


@pytest.mark.slow
def test_a_circuit_fits_the_fringes_and_a_mixture_of_its_size_does_not():
    found = run("interference", COMPONENTS=[2])
    true, circuit, mixture = (-f(found["test"]).mean() for f in found["densities"].values())
    assert circuit < true + 0.05 and mixture > true + 0.15


def test_training_an_mps_moves_it_to_the_measured_state():
    found = run("mps", SITES=6, EPOCHS=2)
    before, after = (found["fidelity"](found[k], found["target"]) for k in ("model", "trained"))
    assert 1 - after < (1 - before) / 4


@pytest.mark.slow
def test_a_ground_state_is_found_and_then_learned_from_measurements():
    found = run("spins", SPINS=4, WIDTH=4, SHOTS=4000, SITES=3)
    assert found["energy"] == pytest.approx(found["exact"], rel=1e-4)
    assert found["fidelity"] > 0.98
    assert found["hubbard_energy"] == pytest.approx(found["hubbard_exact"], rel=1e-5)
    assert found["prepared_fidelity"] == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
def test_a_chain_learns_a_text_and_fills_its_gaps():
    found = run("text", WIDTH=12, EPOCHS=1)
    assert found["bits"] < 3.5  # single letters have 4.1
    assert found["filled"][20:23] == "the"
    assert all(
        known in ("_", own) for known, own in zip(found["phrase"], found["filled"], strict=True)
    )


@pytest.mark.slow
def test_bases_from_data_beat_a_gaussian_and_are_calibrated():
    found = run("continuous", EPOCHS=20)
    scale = found["scale"]
    gaussian_nats = -found["mixtures"][0].score(found["test"] / scale) + np.log(scale).sum()
    assert found["circuit_nats"] < gaussian_nats - 0.5
    assert abs((np.abs(found["uniform"] - 0.5) < 0.4).mean() - 0.8) < 0.06


@pytest.mark.slow
def test_constrained_digits_and_texts_keep_their_rules():
    found = run("constraints", WIDTH=12, EPOCHS=1)
    few, many = (drawn @ found["middle"] for drawn in found["drawn"].values())
    assert (few <= 5).all() and (many >= 17).all()
    assert all(" error " in text.partition(" class ")[2] for text in found["texts"])


@pytest.mark.slow
def test_a_head_breaks_no_rule_and_is_right_more_often_than_sigmoids():
    found = run("heads", EPOCHS=10)
    assert found["invalid"]["head"] == 0 < found["invalid"]["sigmoids"]
    assert found["right"]["head"] > found["right"]["sigmoids"]
