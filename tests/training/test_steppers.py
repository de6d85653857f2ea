"""Threads and meshes take the steps of the single program, which test_fit.py checks."""

import jax
import joblib
import numpy as np
import optax
import oracle
import pytest

import squnitary as sq
from squnitary._compiler.emit import row_classes
from squnitary._compiler.lower import division
from squnitary._compiler.parallel import forest_threads
from squnitary.training import Batch, Stepper, steppers
from squnitary.training.steppers import ByForests, ByRows, SingleProgram, select_stepper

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
        (
            2,
            sq.regions.balanced_tree(6),
            sq.Categorical(4),
            {"width": 5, "product": "hadamard", "unitary": False},
            Stepper("adam"),
        ),
        (
            2,
            sq.regions.balanced_tree(7),
            sq.Categorical(4),
            {},
            Stepper("landing_pc", jax.make_mesh((2, 2), ("rows", "folds"))),
        ),
    ],
)
def test_forests_take_the_steps_of_one_program(cores, count, graph, basis, options, stepper):
    cores(count)
    with jax.enable_x64(double := options.get("dtype") == "complex128"):
        model = sq.compile(graph, basis, key=jax.random.key(0), **{"width": 3} | options)
        model = without_last_state(without_last_state(model).project())
        batch, forests = batches(model), select_stepper(stepper, model, ROWS, 0)
        rates = np.array([0.1, 0.05, 0.02], batch.x.dtype)
        alone = Stepper(stepper.optimizer, None, stepper.clip)
        expected = alone.run(alone.begin(model), batch, None, rates, STEPS)
        state, *first = forests.run(forests.begin(model), batch, None, rates, 1)
        rest = Batch(batch.x[1:], batch.counted[1:])
        state, *later = forests.run(
            forests.resume(forests.whole(state)), rest, None, rates[1:], STEPS - 1
        )
        figures = [np.concatenate([a[:1], b]) for a, b in zip(first, later, strict=True)]
        assert isinstance(forests, ByForests)
        assert len(forests._trees[0].division.forests) == count
        assert list(figures[1]) == [1] * STEPS
        trained, moments = forests.whole(state)
        trained = stepper.devices.take_model(trained, model)
        assert_close(((trained, moments), *figures), expected, 1e-10 if double else 2e-4)
        psi = oracle.amplitude(model.circuit, model.layer_weights(), batch.x[0, 1:])
        if not model.unitary:
            psi /= np.linalg.norm(oracle.dense(model.circuit, model.layer_weights()))
        assert figures[0][0] == pytest.approx(-np.log(np.abs(psi) ** 2).mean(), rel=1e-4)


def test_forests_of_a_mixture_take_the_steps_of_one_program_on_rows_with_holes(
    cores, rows, holed, monkeypatch
):
    cores(2)
    monkeypatch.setattr(row_classes, "_TILED_STEPS", 0)
    graph = sq.regions.balanced_tree(4)
    parts = [sq.compile(graph, sq.Categorical(3), width=2, key=jax.random.key(n)) for n in (0, 1)]
    mixture = sq.Mixture(parts, [0.3, 0.7])
    incomplete = holed[np.isnan(holed).any(1)]
    counted = np.ones((2, 16), bool)
    batches = [Batch(x[:32].reshape(2, 16, 4).astype("f"), counted) for x in (rows, incomplete)]
    rates = np.float32([0.1, 0.05])
    stepper = Stepper("landing", clip=1.5)
    forests = select_stepper(stepper, mixture, 16, 16)
    assert type(forests) is ByForests
    state = forests.resume(forests.whole(forests.begin(mixture)))
    state, *figures = forests.run(state, *batches, rates, 2)
    monkeypatch.setattr(row_classes, "_TILED_STEPS", np.inf)
    expected = stepper.run(stepper.begin(mixture), *batches, rates, 2)
    assert_close((forests.whole(state), *figures), expected, 2e-4)


def test_fit_resumes_to_the_same_bits_and_on_another_number_of_cores(
    cores, fit, interrupt, model, tmp_path, monkeypatch
):
    weights = jax.tree.map(np.array, model.weights)
    cores(1)
    alone = fit()
    cores(2)
    with monkeypatch.context() as patch:
        patch.delattr(SingleProgram, "model")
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


def test_rows_are_divided_where_a_tree_cannot_be(cores, model, free, monkeypatch):
    cores(2)
    monkeypatch.setattr(steppers, "MIN_WORK", 1)
    stepper = Stepper("landing_pc")
    clipped = optax.chain(optax.clip_by_global_norm(1), sq.landing(0.1))
    noise = optax.add_noise(0.01, 0.5, jax.random.key(0))
    noisy = sq.optim.matrixwise(optax.chain(noise, sq.optim.tangent(), sq.optim.land(0.1)))
    assert type(select_stepper(stepper, model, 64, 0)) is ByForests
    for arguments in [
        (Stepper("adam"), free, 56, 8),
        (stepper, sq.Mixture([model] * 9), 64, 0),
        (Stepper(clipped), model, 64, 0),
        (Stepper(noisy), model, 64, 0),
    ]:
        assert type(select_stepper(*arguments)) is ByRows
    on_mesh = Stepper("landing_pc", jax.make_mesh((2,), ("rows",)))
    assert type(select_stepper(on_mesh, model, 64, 0)) is SingleProgram
    assert type(select_stepper(Stepper(clipped), model, 32, 0)) is SingleProgram


def test_threads_for_uneven_parts_of_the_rows_take_the_steps_of_one_program(model, rows):
    stepper = Stepper("landing_pc")
    complete = Batch(rows[:80].reshape(2, 40, 4).astype("f"), np.arange(80).reshape(2, 40) % 7 > 0)
    arguments = complete, None, np.float32([0.1, 0.05]), 2
    threads = ByRows(stepper, 3)
    expected = stepper.run(stepper.begin(model), *arguments)
    assert_close(threads.run(threads.begin(model), *arguments), expected, 2e-4)


def test_an_error_in_one_thread_reaches_the_caller_and_frees_the_others():
    meeting = forest_threads._Meeting(3)

    def work(number):
        if number == 2:
            raise KeyError("the last thread")
        return meeting.all_gather(number, np.zeros(1))

    with pytest.raises(KeyError, match="the last thread"):
        meeting.run(work)
