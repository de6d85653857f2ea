import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest

import squnitary as sq
from squnitary.training import Batch, Diverged, Stepper, score


def probabilities(model, states):
    return np.abs(oracle.amplitude(model.circuit, model.layer_weights(), states)) ** 2


def divergence(truth, p):
    return np.sum(truth * np.log(truth / p))


def test_defaults_learn_the_distribution(model, rows, states, truth, capsys):
    trained, history = sq.fit(model, rows)
    p = probabilities(trained, states)
    assert p.sum() == pytest.approx(1, abs=1e-5)
    assert divergence(truth, p) < 0.1
    assert history.start == "initialized"
    assert (history.best.train.rows, history.best.validation.rows) == (630, 70)
    assert "validation" in capsys.readouterr().err


def test_the_best_projected_model_is_returned_and_reported(fit, rows):
    trained, history = fit(train=np.zeros((600, 4)), epochs=4, patience=None)
    assert history.best_epoch == np.argmin(history.validation) < 4
    expected = -np.log(probabilities(trained, rows[600:])).mean()
    assert history.best.validation.nats == pytest.approx(expected, rel=1e-4)
    assert history.best.validation.bits_per_dimension == pytest.approx(
        expected / 4 / np.log(2), rel=1e-4
    )


def test_patience_stops_a_run_that_gets_worse(fit):
    _, history = fit(train=np.zeros((600, 4)), epochs=50, patience=2)
    assert len(history.epochs) - 1 == history.best_epoch + 2 < 50


def test_without_validation_the_last_model_is_returned(fit, rows):
    trained, history = fit(validation=False)
    assert (history.best_epoch, history.validation) == (3, [])
    assert score(trained, rows[:600]).nats == pytest.approx(history.train[-1])


def test_auto_keeps_a_trained_model_and_restarts_a_random_one(fit, model):
    trained, first = fit(epochs=30, initialize=True, validation=False)
    _, restarted = fit(trained, initialize=True, epochs=0)
    assert first.train[-1] < restarted.train[0] - 0.02
    _, kept = fit(trained, initialize="auto", epochs=0)
    assert kept.start == "given"
    assert kept.train[0] == pytest.approx(first.train[-1], rel=1e-5)
    assert fit(model, initialize="auto", epochs=0)[1].start == "initialized"


def test_the_key_decides_the_run_and_the_given_model_survives(fit, model):
    before = jax.tree.map(np.array, model.weights)
    histories = [fit(key=jax.random.key(seed))[1] for seed in (1, 1, 2)]
    assert histories[0] == histories[1] != histories[2]
    jax.tree.map(np.testing.assert_array_equal, model.weights, before)


def test_one_compilation_serves_ragged_epochs_and_other_schedules(fit, rows, compilations):
    schedule = optax.cosine_decay_schedule(0.1, 50)
    fit(learning_rate=schedule)
    compilations.clear()
    fit(epochs=2, learning_rate=0.01)
    fit(train=rows[:590].astype(float), learning_rate=schedule)
    assert not compilations


def test_incomplete_rows_contribute_their_marginal(fit, holed, states, truth):
    trained, history = fit(train=holed[:600], validation=holed[600:], epochs=12, initialize=True)
    p = probabilities(trained, states)
    agrees = ((holed[:, None] == states) | np.isnan(holed[:, None])).all(axis=2)
    ours, true = -np.log(agrees @ p), -np.log(agrees @ truth)
    assert history.best.validation.total == pytest.approx(ours[600:].sum(), rel=1e-4)
    assert history.best.validation.values == np.isfinite(holed[600:]).sum()
    assert ours[:600].mean() < true[:600].mean() < history.train[0] - 0.3


def test_steps_equal_a_plain_loop_that_omits_impossible_and_spare_rows(model, rows):
    weights = model.layer_weights()
    for layer in model.circuit.input_layers[0]:
        weights[layer] = weights[layer] * [1, 1, 0]  # variable 0 is never 2
    model = sq.Model.from_layer_weights(model.circuit, weights, unitary=False, dtype=model.dtype)
    x = rows[:48].reshape(3, 16, 4).astype(np.float32)
    counted = np.arange(48).reshape(3, 16) % 5 > 0
    stepper = Stepper(optax.sgd(0.1))  # which it gives the conjugate
    rates = np.zeros(3, np.float32)
    (stepped, _), losses, skipped = stepper.run(
        stepper.begin(model), Batch(x, counted), None, rates, 2
    )

    gradient = jax.jit(jax.value_and_grad(lambda m, x, share: -m.log_prob(x) @ share))
    for step in range(2):
        kept = counted[step] & (x[step, :, 0] != 2)
        loss, grads = gradient(model, np.where(kept[:, None], x[step], 0), kept / kept.sum())
        model = jax.tree.map(lambda w, g: w - 0.1 * np.conj(g), model, grads)
        assert losses[step] == pytest.approx(float(loss), rel=1e-5)
        assert skipped[step] == (counted[step] & ~kept).sum() > 0
    for ours, plain in zip(stepped.weights, model.weights, strict=True):
        np.testing.assert_allclose(ours, plain, atol=1e-5)


def test_rows_outside_the_support_are_counted_and_left_out():
    model = sq.compile(sq.regions.chain(2), sq.Legendre(3), width=2, key=jax.random.key(0))
    x = np.random.default_rng(0).uniform(-0.5, 0.5, (40, 2))
    x[:3, 0] = 5
    options = {"validation": x, "epochs": 10, "initialize": False, "progress": False}
    _, history = sq.fit(model, x, **options)
    assert (history.best.skipped, history.best.validation.impossible) == (3, 3)
    assert history.best.validation.nats < history.validation[0]
    blind = jax.tree.map(jnp.zeros_like, sq.compile(model.circuit, unitary=False))
    with pytest.raises(ValueError, match="starting model's loss is not finite"):
        sq.fit(blind, x, **options)


def test_a_diverging_run_raises_with_the_last_good_model(fit, rows):
    schedule = optax.join_schedules([lambda _: 0.1, lambda _: jnp.nan], [25])
    with pytest.raises(Diverged, match=r"loss is nan at step 27\. Lower the learning") as raised:
        fit(learning_rate=schedule)
    assert raised.value.history.best_epoch == 1
    expected = raised.value.history.best.validation.nats
    assert score(raised.value.model, rows[600:]).nats == pytest.approx(expected, rel=1e-5)


def test_free_complex_weights_train_with_adam(fit, free, states, truth):
    p = probabilities(fit(free, epochs=20)[0], states)
    assert divergence(truth, p / p.sum()) < 0.15


@pytest.mark.parametrize("name", ["landing", "retraction"])
def test_a_named_optimiser_takes_the_step_of_its_transformation(model, name):
    weight = model.weights[0][0]
    grads = weight[::-1] * (1 + 2j)
    updates = [
        jax.jit(optimizer.update)(grads, optimizer.init(weight), weight)[0]
        for optimizer in (Stepper(name).transformation(0.1), getattr(sq.optim, name)(0.1))
    ]
    np.testing.assert_allclose(*updates, atol=1e-6)
    assert np.abs(updates[0]).max() > 0.01


def test_a_mixture_learns_its_probabilities(fit):
    parts = [
        sq.compile(sq.regions.chain(2), sq.Categorical(3), width=1, key=jax.random.key(seed))
        for seed in range(2)
    ]
    x = np.repeat([[0, 0], [1, 1]], [450, 150], axis=0)
    mixture, history = fit(sq.Mixture(parts), x, validation=False, epochs=10)
    assert sorted(np.asarray(mixture.probabilities)) == pytest.approx([0.25, 0.75], abs=0.03)
    assert history.train[-1] == pytest.approx(0.5623, abs=0.02)  # the entropy of (1/4, 3/4)


def test_memory_mapped_rows_are_not_copied(fit, rows, tmp_path, monkeypatch):
    monkeypatch.setattr("squnitary.training.rows.BLOCK_VALUES", 2**12)
    wide = np.tile(rows, (12, 16)).astype(float)
    np.save(tmp_path / "wide.npy", wide)
    model = sq.compile(sq.regions.chain(64), sq.Categorical(3), width=1, key=jax.random.key(0))
    options = {"validation": False, "epochs": 1}
    _, in_memory = fit(model, wide, **options)
    tracemalloc.start()
    _, mapped = fit(model, np.load(tmp_path / "wide.npy", mmap_mode="r"), **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert mapped == in_memory
    assert peak < wide.nbytes / 3


@pytest.mark.parametrize(
    "options, message",
    [
        ({"train": np.zeros(5)}, r"train has shape \(5,\)"),
        ({"train": np.zeros((0, 4))}, "at least one row"),
        ({"train": [["a"] * 4]}, "real numbers"),
        ({"train": np.ma.masked_equal(np.eye(4), 1)}, "NaN instead"),
        ({"train": [[0, 0, 0, 0], [0, 0, 3.7, 0]]}, r"Row 1 of train: .*3\.7"),
        ({"validation": np.full((2, 4), 9)}, "Row 0 of validation"),
        ({"optimizer": "adam"}, "cannot train unitary weights"),
        ({"optimizer": optax.sgd(0.1), "learning_rate": 0.1}, "own learning rate"),
        ({"learning_rate": 0}, "positive number"),
        ({"clip": 0.5}, "clip must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"epochs": 1.5}, "epochs must be"),
        ({"initialize": "yes"}, "initialize must be"),
    ],
)
def test_bad_options_are_named(fit, options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)


def test_fine_tuning_keeps_a_model_that_is_worse_on_the_new_rows_than_their_start(fit, rows):
    trained, _ = fit(initialize="auto", epochs=10)
    others = (rows[:600] + np.arange(4)) % 3  # a value now seldom stays
    options = {"train": others, "validation": False, "epochs": 0}
    _, restarted = fit(trained, initialize=True, **options)
    _, kept = fit(trained, initialize="auto", **options)
    expected = -np.log(probabilities(trained, others)).mean()
    assert kept.train[0] == pytest.approx(expected, rel=1e-4) and expected > restarted.train[0] + 1


def test_a_score_is_of_the_distribution_that_drifted_weights_have(model, rows, states):
    drifted = jax.tree.map(lambda w: w * np.linspace(0.5, 2, w.shape[-1], dtype="f"), model)
    p = probabilities(drifted, rows) / probabilities(drifted, states).sum()
    assert score(drifted, rows).nats == pytest.approx(-np.log(p).mean(), rel=1e-5)
