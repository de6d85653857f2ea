"""A team of threads takes the steps of the single program, which test_fit.py checks."""

import jax
import joblib
import numpy as np
import optax
import oracle
import pytest

import squnitary as sq
from squnitary._compiler.lower import division
from squnitary.training import Batch, Stepper
from squnitary.training.team import Solo, Team, quickest

ROWS, STEPS = 16, 3


@pytest.fixture
def cores(monkeypatch):
    """Divide even a tiny tree, between as many cores as the test says."""
    monkeypatch.setattr(division, "MIN_WORK", 1)
    monkeypatch.setattr(division, "MIN_EFFICIENCY", 0)
    division.divide.cache_clear()
    yield lambda count: monkeypatch.setattr(joblib, "cpu_count", lambda: count)
    division.divide.cache_clear()


def batches(model):
    rng, shape = np.random.default_rng(0), (STEPS, ROWS, model.num_variables)
    x = rng.integers(0, 3, shape).astype(np.finfo(model.dtype).dtype)
    x[:, 0, 1] = 3  # outside the interval, or a state without weight
    return Batch(x, np.arange(ROWS) < ROWS - np.arange(STEPS)[:, None])


def without_last_state(model):
    return jax.tree.map(lambda w: w.at[..., 3].set(0) if w.shape[-1] == 4 else w, model)


def assert_close(found, expected, tolerance):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("count", "graph", "basis", "options", "stepper"),
    [
        (
            3,
            sq.regions.random_tree(11, seed=1),
            sq.Categorical(4),
            {},
            Stepper("landing_pc", clip=1),
        ),
        (
            2,
            sq.regions.chain(5),
            sq.Fourier(4, -1, 2.5),
            {"product": "hadamard", "dtype": "complex128"},
            Stepper(sq.landing(optax.linear_schedule(0.1, 0.01, STEPS), momentum=0.5), clip=None),
        ),
        (
            4,
            sq.regions.quad_tree(3, 3),
            sq.Categorical(4),
            {"dtype": "float32"},
            Stepper("retraction"),
        ),
        (2, sq.regions.balanced_tree(4), sq.Categorical(4), {"width": 1}, Stepper("landing_pc")),
    ],
)
def test_a_team_takes_the_steps_of_one_program(cores, count, graph, basis, options, stepper):
    cores(count)
    with jax.enable_x64(double := options.get("dtype") == "complex128"):
        model = sq.compile(graph, basis, key=jax.random.key(0), **{"width": 3} | options)
        model = without_last_state(without_last_state(model).project())
        batch, team = batches(model), quickest(stepper, model, ROWS, 0)
        rates = np.array([0.1, 0.05, 0.02], batch.x.dtype)
        expected = stepper.run(stepper.begin(model), batch, None, rates, STEPS)
        state, *first = team.run(team.begin(model), batch, None, rates, 1)
        rest = Batch(batch.x[1:], batch.counted[1:])
        state, *later = team.run(team.resume(team.whole(state)), rest, None, rates[1:], STEPS - 1)
        figures = [np.concatenate([a[:1], b]) for a, b in zip(first, later, strict=True)]
        assert len(state) == count
        assert list(figures[1]) == [1] * STEPS
        assert_close((team.whole(state), *figures), expected, 1e-10 if double else 2e-4)
        psi = oracle.amplitude(model.circuit, model.layer_weights(), batch.x[0, 1:])
        assert figures[0][0] == pytest.approx(-np.log(np.abs(psi) ** 2).mean(), rel=1e-4)


def test_fit_resumes_to_the_same_bits_and_on_another_number_of_cores(
    cores, fit, interrupt, model, tmp_path, monkeypatch
):
    weights = jax.tree.map(np.array, model.weights)
    cores(1)
    alone = fit()
    cores(2)
    with monkeypatch.context() as patch:
        patch.delattr(Solo, "model")
        whole = fit()
        interrupt(2, checkpoint=tmp_path / "same.npz")
        resumed = fit(checkpoint=tmp_path / "same.npz")
    assert resumed[1] == whole[1]
    assert_close(resumed[0], whole[0], 0)
    assert_close(whole[0], alone[0], 1e-3)
    assert_close(model.weights, weights, 0)
    for before, after in (2, 1), (1, 2):
        cores(before)
        interrupt(2, checkpoint=tmp_path / f"{before}.npz")
        cores(after)
        assert_close(fit(checkpoint=tmp_path / f"{before}.npz")[0], alone[0], 1e-3)


def test_one_program_takes_the_steps_that_a_team_cannot(cores, model):
    cores(2)
    stepper, mesh = Stepper("landing_pc"), jax.make_mesh((2,), ("rows",))
    free = sq.compile(sq.regions.balanced_tree(4), sq.Categorical(3), width=3, unitary=False)
    clipped = optax.chain(optax.clip_by_global_norm(1), sq.landing(0.1))
    noise = optax.add_noise(0.01, 0.5, jax.random.key(0))
    noisy = sq.optim.matrixwise(optax.chain(noise, sq.optim.tangent(), sq.optim.land(0.1)))
    assert isinstance(quickest(stepper, model, 32, 0), Team)
    for arguments in [
        (stepper, model, 24, 8),
        (stepper, sq.Mixture([model, model], [0.5, 0.5]), 32, 0),
        (stepper, free, 32, 0),
        (Stepper(clipped), model, 32, 0),
        (Stepper(noisy), model, 32, 0),
        (Stepper("landing_pc", mesh), model, 32, 0),
    ]:
        assert isinstance(quickest(*arguments), Solo)
