import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import oracle
import pytest

import squnitary as sq
from squnitary.training import checkpoints, run, steps

# Each is from `interrupt(3)`, which stops within the second epoch. Never rewrite one: all releases
# resume them.
KEPT = [f"version_{number}{kind}.npz" for number in (1, 2) for kind in ("", "_adam")]


def assert_same(result, expected):
    assert result[1] == expected[1]
    jax.tree.map(np.testing.assert_array_equal, result[0].weights, expected[0].weights)


@pytest.mark.parametrize("dispatches", range(6))
def test_a_run_stopped_anywhere_resumes_to_the_same_bits(fit, interrupt, tmp_path, dispatches):
    path = tmp_path / "new folder" / "checkpoint"
    interrupt(dispatches, checkpoint=path)
    assert_same(fit(checkpoint=path), fit())
    assert list(path.parent.iterdir()) == [path]


def test_a_finished_run_takes_no_more_steps(fit, tmp_path, monkeypatch):
    first = fit(checkpoint=tmp_path / "c.npz")
    monkeypatch.delattr(run.Descent, "_dispatch")
    assert_same(fit(checkpoint=tmp_path / "c.npz"), first)


@pytest.mark.parametrize("name", KEPT)
def test_a_kept_checkpoint_resumes_where_it_stopped(fit, model, free, tmp_path, monkeypatch, name):
    start = free if "adam" in name else model
    if "adam" not in name:  # the step that these were written with, so that one run is the oracle
        monkeypatch.setattr(steps, "descending", lambda *_: "landing_pc_plain")
    expected = fit(start)
    taken = []
    dispatch = run.Descent._dispatch

    def counting(self, position, batches, count):
        taken.extend((position.step + np.arange(count)) % 19)
        dispatch(self, position, batches, count)

    monkeypatch.setattr(run.Descent, "_dispatch", counting)
    model, history = fit(start, checkpoint=shutil.copy(Path(__file__).with_name(name), tmp_path))
    assert taken == [*range(16, 19), *range(19)]
    np.testing.assert_allclose(history.validation, expected[1].validation, rtol=1e-4)
    for weight, other in zip(model.weights, expected[0].weights, strict=True):
        np.testing.assert_allclose(weight, other, atol=1e-3)


@pytest.mark.parametrize("name", ["version_1.npz", "version_2.npz"])
def test_a_kept_checkpoint_goes_on_with_the_default_step(fit, tmp_path, name):
    _, history = fit(checkpoint=shutil.copy(Path(__file__).with_name(name), tmp_path))
    plain = fit(optimizer="landing_pc_plain")[1]
    assert history.validation[1] == pytest.approx(plain.validation[1], rel=1e-4)
    assert history.validation[-1] == pytest.approx(fit()[1].validation[-1], abs=0.03)


@pytest.mark.parametrize("name", ["version_1_mixture.npz", "version_2_mixture.npz"])
def test_a_kept_checkpoint_of_a_mixture_has_each_matrix_in_its_place(
    fit, rows, tmp_path, monkeypatch, name
):
    """Its components are of two circuits, in an order that is not that of its stacks.

    Its run amplifies rounding a thousand times, so the stored model is checked, and not later ones.
    """
    graph, basis = sq.regions.balanced_tree(4), sq.Categorical(3)
    widths = enumerate([2, 1, 2])
    parts = [sq.compile(graph, basis, width=width, key=jax.random.key(n)) for n, width in widths]
    start = sq.Mixture(parts, [0.2, 0.3, 0.5])
    path = shutil.copy(Path(__file__).with_name(name), tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(run.Descent, "is_finished", lambda *_: True)
        best, stored = fit(start, checkpoint=path)
    nats = -np.log(oracle.joint(best)[tuple(rows[600:].T)]).mean()
    assert (stored.best_epoch, nats) == (1, pytest.approx(stored.validation[1], rel=1e-5))
    _, history = fit(start, checkpoint=path)
    assert history.validation[:2] == stored.validation
    assert history.validation[3] < history.validation[1]


def test_a_checkpoint_holds_the_weights_in_layer_order(fit, tmp_path):
    trained, _ = fit(checkpoint=tmp_path / "c.npz", validation=False)
    with np.load(tmp_path / "c.npz", allow_pickle=False) as file:
        best = file["state_2"].view(np.complex64)
    by_layer = [weight.ravel() for weight in trained.layer_weights().values()]
    np.testing.assert_array_equal(best, np.concatenate(by_layer))


def test_an_optimiser_of_the_users_resumes_with_its_random_key(fit, interrupt, tmp_path):
    def at_a_random_pace(updates, key, params=None):
        key = jax.random.fold_in(key, 1)
        pace = 1 + jax.random.key_data(key)[0] % 2
        return jax.tree.map(lambda update: pace * update, updates), key

    paced = optax.GradientTransformation(lambda _: jax.random.key(0), at_a_random_pace)
    optimizer = optax.chain(paced, sq.landing(0.03))
    interrupt(1, checkpoint=tmp_path / "c.npz", optimizer=optimizer)
    resumed = fit(checkpoint=tmp_path / "c.npz", optimizer=optimizer)
    assert_same(resumed, fit(optimizer=optimizer))
    assert resumed[1].train[-1] < resumed[1].train[0] - 1


def test_the_checkpoint_of_another_run_is_refused_and_kept(fit, model, rows, tmp_path):
    path = tmp_path / "c.npz"
    fit(checkpoint=path)
    saved = path.read_bytes()
    graph, basis = sq.regions.balanced_tree(4), sq.Categorical(3)
    for options, message in [
        ({"epochs": 4}, "its epochs is 3, not 4"),
        ({"learning_rate": 0.011}, "its learning_rate"),
        ({"optimizer": "landing"}, "its optimizer is landing_pc, not landing"),
        ({"clip": None}, "its clip"),
        ({"key": jax.random.key(5)}, "its key"),
        ({"train": rows[1:601]}, "its training data"),
        ({"validation": False}, "its validation data"),
        ({"model": sq.compile(graph, basis, width=2)}, "its model is 99 parameters .*, not 44 "),
        ({"model": jax.tree.map(np.negative, model)}, "started from other weights"),
    ]:
        with pytest.raises(ValueError, match=f"another run: .*{message}"):
            fit(checkpoint=path, **options)
    assert path.read_bytes() == saved


def test_damaged_foreign_and_newer_files_are_named(fit, model, tmp_path, monkeypatch):
    path = tmp_path / "c.npz"
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT", checkpoints.FORMAT._replace(version=99))
        fit(checkpoint=path)
    with pytest.raises(ValueError, match="newer squnitary: it has format version 99"):
        fit(checkpoint=path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match="damaged, or is not a squnitary checkpoint"):
        fit(checkpoint=path)
    sq.save(model, path)
    with pytest.raises(ValueError, match="not a squnitary checkpoint"):
        fit(checkpoint=path)


def test_a_run_that_began_with_the_former_default_rate_of_landing_keeps_it(fit, tmp_path):
    options = {"optimizer": "landing", "checkpoint": tmp_path / "c.npz"}
    fit(learning_rate=0.05, callback=lambda *_: True, **options)
    former = fit(optimizer="landing", learning_rate=0.05)
    assert_same(fit(**options), former)
    assert fit(optimizer="landing")[1].validation[-1] < former[1].validation[-1]
