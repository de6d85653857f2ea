"""Weights that networks generate."""

import shutil
from pathlib import Path

import jax
import numpy as np
import oracle
import pytest
import zoo

import squnitary as sq


def start(**options):
    return zoo.built(sq.regions.chain(6), sq.Categorical(4), "complex64", 4, **options)


@pytest.mark.slow
@pytest.mark.parametrize("unitary", [True, False])
def test_it_starts_as_the_model_and_trains_to_a_normalised_one(unitary, tmp_path):
    model = start(unitary=unitary)
    generated = sq.GeneratedModel(model, features=2)
    assert generated.num_parameters < 0.9 * model.num_parameters
    np.testing.assert_allclose(oracle.joint(generated.model()), oracle.joint(model), atol=1e-7)
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (600, 6)).cumsum(1) % 4
    holes = np.where((rng.random(x.shape) < 0.1) & (np.arange(600) < 4)[:, None], np.nan, x)
    trained, history = sq.fit(generated, holes, epochs=60, learning_rate=0.05, progress=False)
    assert all(map(np.array_equal, trained.start, generated.start))
    sq.save(trained.model(), tmp_path / "model.npz")
    p = oracle.joint(sq.load(tmp_path / "model.npz"))
    assert p.sum() == pytest.approx(1, abs=1e-4)
    expected = np.log(oracle.marginals(p, holes, ~np.isnan(holes)))
    zoo.assert_close(model, trained.log_prob(holes), expected)
    zoo.assert_close(model, jax.jit(sq.GeneratedModel.log_prob)(trained, holes), expected)
    assert history.best.validation.nats < 6 * np.log(4) - 1  # which independent variables have


@pytest.mark.slow
@pytest.mark.parametrize("clip", [None, 1.0])
def test_fit_bounds_the_gradient_as_it_is_told(clip):
    generated = sq.GeneratedModel(start(), features=2)
    x = np.random.default_rng(0).integers(0, 4, (32, 6))
    options = {"epochs": 2, "validation": False, "progress": False, "learning_rate": 0.05}
    found, _ = sq.fit(generated, x, clip=clip, **options)
    expected, _ = sq.fit(
        generated, x, loss=lambda own, x: -own.model().log_prob(x, clip=clip), **options
    )
    np.testing.assert_allclose(
        oracle.joint(found.model()), oracle.joint(expected.model()), rtol=1e-3, atol=1e-7
    )


def test_misuse_is_named(tmp_path):
    with pytest.raises(TypeError, match="takes a Model"):
        sq.GeneratedModel(sq.Mixture([start()]))
    with pytest.raises(ValueError, match="features"):
        sq.GeneratedModel(start(), features=0)
    with pytest.raises(TypeError, match=r"Save its \.model"):
        sq.save(sq.GeneratedModel(start()), tmp_path / "model.npz")


@pytest.mark.slow
def test_it_keeps_a_total_and_has_a_gradient():
    model = sq.compile(sq.regions.chain(6), sq.Categorical(2), width=4, total=2)
    rng = np.random.default_rng(0)
    moved = jax.tree.map(
        lambda leaf: leaf + 0.3 * rng.standard_normal(leaf.shape, np.float32),
        sq.GeneratedModel(model, features=2),
    )
    rows = np.argwhere(np.indices((2,) * 6).sum(0) == 2)
    generated = moved.model()
    amplitudes = oracle.amplitude(generated.circuit, generated.layer_weights(), rows)
    assert np.square(np.abs(amplitudes)).sum() == pytest.approx(1, abs=1e-5)
    assert sq.check(generated).u3_error < 1e-5

    def loss(generated):
        return -generated.model().log_prob(rows).mean()

    def after(step):
        stepped = jax.tree.map(lambda w, g: w - step * np.conj(g), moved, gradient).model()
        return -np.log(oracle.joint(stepped)[*rows.T]).mean()

    gradient = jax.jit(jax.grad(loss))(moved)
    squared = sum(np.square(np.abs(leaf)).sum() for leaf in jax.tree.leaves(gradient))
    assert not any(map(np.any, gradient.start))
    assert (after(-1e-4) - after(1e-4)) / 2e-4 == pytest.approx(squared, rel=0.02)


@pytest.mark.slow
def test_a_kept_checkpoint_from_when_its_likelihood_was_a_loss_resumes(tmp_path):
    """Never rewrite the file. It stopped after 2 of 4 epochs."""
    rows = np.random.default_rng(0).integers(0, 2, (64, 6)).cumsum(1) % 4
    model = sq.compile(sq.regions.chain(6), sq.Categorical(4), width=4)
    generated = sq.GeneratedModel(model, features=2)
    path = shutil.copy(Path(__file__).with_name("version_2_generated.npz"), tmp_path)
    _, resumed = sq.fit(generated, rows, epochs=4, checkpoint=path, progress=False)
    _, whole = sq.fit(generated, rows, epochs=4, progress=False)
    assert not resumed.epochs[2].train.is_likelihood
    np.testing.assert_allclose(resumed.train, whole.train, rtol=1e-4)


def test_weights_that_a_network_moves_stay_normalised_with_a_total():
    """By either recipe of the manual, though `semi_unitary` knows nothing of the sectors."""
    model = sq.compile(sq.regions.chain(3), sq.Categorical(2), width=2, total=1)
    rng = np.random.default_rng(0)
    moved = jax.tree.map(lambda w: w + rng.standard_normal(w.shape, np.float32), model)

    @jax.jit
    def masses(moved):
        recipes = jax.tree.map(sq.optim.semi_unitary, moved), moved.project()
        return [jax.numpy.exp(recipe.log_prob(np.eye(3))).sum() for recipe in recipes]

    np.testing.assert_allclose(masses(moved), 1, rtol=1e-5)
