"""Weights that are no longer unitary give normalised answers, directly and under any trace."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
import zoo
from statistics_of_draws import KEY

import squnitary as sq

log_prob = jax.jit(lambda model, x: model.log_prob(x))


def shaken(model, size, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda w: w + size * rng.standard_normal(w.shape, np.float32), model)


def normalised_logs(model):
    p = oracle.joint(model).ravel()
    return np.log(p / p.sum())


def test_adam_in_a_jitted_step_reaches_the_entropy_of_the_data_and_reports_it():
    teacher = sq.compile(sq.regions.chain(6), sq.Categorical(3), width=2, key=jax.random.key(1))
    x = zoo.states(teacher)
    p = oracle.joint(teacher).ravel()
    model: Any = sq.compile(sq.regions.chain(6), sq.Categorical(3), width=3)
    optimizer = optax.chain(sq.optim.conjugate(), optax.adam(0.03))

    @jax.jit
    def step(model, state):
        loss, gradient = jax.value_and_grad(lambda m: -m.log_prob(x) @ p)(model)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(model, updates), state, loss

    state = optimizer.init(model)
    for _ in range(400):
        model, state, _ = step(model, state)
    assert abs(model.log_norm()) > 0.1
    loss = float(step(model, state)[2])
    assert loss == pytest.approx(-normalised_logs(model) @ p, abs=1e-4)
    assert loss == pytest.approx(-np.log(p) @ p, abs=0.05)


@zoo.each("tree")
def test_the_gradient_includes_that_of_log_z(model):
    drifted = shaken(model, 0.2)
    x, _ = zoo.every_marginal(model)
    counts = np.random.default_rng(0).random(len(x))

    def expected(model):
        p = oracle.joint(model)
        return np.log(oracle.every_marginal(p / p.sum())[1]) @ counts

    gradient = jax.grad(lambda model: model.log_marginal(x) @ counts)
    for found in (gradient(drifted), jax.jit(gradient)(drifted)):
        zoo.assert_gradient(drifted, found, expected)


@zoo.each("real")
def test_a_mixtures_amplitudes_are_normalised_in_the_value_and_the_gradient(model):
    other = sq.compile(model.circuit, key=jax.random.key(1), dtype=model.dtype)
    mixture = sq.Mixture([model, other], [1, 3])
    longer = jax.tree.map(lambda w: 2 * w if w.ndim == 2 else w, mixture)
    x = zoo.states(model)
    zoo.assert_close(model, longer.probabilities, [0.25, 0.75])
    zoo.assert_close(model, longer.log_norm(), np.log(4))
    zoo.assert_close(model, log_prob(longer, x), np.log(oracle.joint(mixture).ravel()))
    slope = jax.jit(jax.grad(lambda m: m.log_prob(x).mean()))(longer).amplitudes
    assert abs((slope * longer.amplitudes).sum()) < 1e-5 < abs(slope).max()


@zoo.each("real")
@pytest.mark.parametrize("kind", ["one entry", "rows that cancel", "rows that lean"])
def test_drift_in_any_one_matrix_is_noticed(model, kind):
    x = zoo.states(model)
    for layer, weight in model.layer_weights().items():
        if kind == "one entry":
            weight[-1, abs(weight[-1]).argmax()] *= 1.002
        elif len(weight) > 1 and kind == "rows that cancel":  # in the trace of WW†
            weight[:2] *= np.sqrt([[1.01], [0.99]])
        elif len(weight) > 1:  # but keep their length
            weight[1] = np.cos(0.01) * weight[1] + np.sin(0.01) * weight[0]
        changed = sq.Model.from_layer_weights(
            model.circuit, model.layer_weights() | {layer: weight}
        )
        for logs in (changed.log_prob(x), log_prob(changed, x)):
            assert np.exp(np.asarray(logs, float)).sum() == pytest.approx(1, abs=1e-5)


@zoo.each("real")
def test_each_model_of_a_vmap_is_normalised_whether_the_others_have_drifted_or_not(model):
    models = [model, shaken(model, 0.3)]
    stacked = jax.tree.map(lambda *weights: jnp.stack(weights), *models)
    found = jax.vmap(log_prob, (0, None))(stacked, zoo.states(model))
    zoo.assert_close(model, found, np.array([normalised_logs(m) for m in models]))


@zoo.each("u4")
def test_where_z_is_intractable_near_drift_is_projected_and_far_drift_is_nan(model):
    x = zoo.states(model)
    near, far = shaken(model, 3e-4), shaken(model, 0.1)
    answers = jax.jit(lambda m: (m.log_prob(x), m.leave_one_out(x[:1]), m.sample(KEY, 2)))
    logs, left_out, _ = answers(near)
    assert abs(oracle.joint(near).sum() - 1) > 1e-5
    zoo.assert_close(model, logs, np.log(oracle.joint(near.project()).ravel()))
    zoo.assert_close(model, left_out, oracle.left_out(near.project(), x[:1]))
    logs, left_out, samples = answers(far)
    assert np.isnan(logs).all() and np.isnan(left_out).all() and (samples == -1).all()


@zoo.each("real")
def test_assume_unitary_checks_nothing(model):
    drifted = shaken(model, 0.1)
    found = log_prob(drifted.assume_unitary(), zoo.states(model))
    zoo.assert_close(model, np.exp(found), oracle.joint(drifted).ravel())


@pytest.mark.parametrize("dtype", ["complex64", "float32"])
def test_the_iterates_of_landing_count_as_unitary(dtype):
    model: Any = sq.compile(sq.regions.chain(300), sq.Categorical(4), width=4, dtype=dtype)
    optimizer = sq.landing_pc(0.2)
    state = optimizer.init(model)
    update = jax.jit(optimizer.update)
    for seed in range(20):
        updates, state = update(shaken(model, 1, seed), state, model)
        model = jax.tree.map(jnp.add, model, updates)
        assert model._normalised().groups[0].program.unitary


@zoo.each("real")
def test_a_copy_of_a_checked_model_is_checked_again(model):
    x = zoo.states(model)
    model.log_prob(x)
    zoo.assert_close(model, copy.deepcopy(model).log_prob(x), normalised_logs(model))
    weights = jax.tree.map(np.array, model)  # NumPy's arrays can change in place
    weights.log_prob(x)
    weights.weights[0][0, 0] *= 2
    zoo.assert_close(model, weights.log_prob(x), normalised_logs(weights))


@zoo.each("real", "free")
@pytest.mark.parametrize("factor", [np.nan, np.inf, 0])
def test_weights_that_define_no_distribution_give_no_plausible_answer(model, factor):
    weights = model.layer_weights()
    with np.errstate(invalid="ignore"):
        weights[0] *= factor
    broken = sq.Model.from_layer_weights(model.circuit, weights, unitary=model.unitary)
    with pytest.raises(ValueError, match="nothing can be drawn"):
        broken.sample(KEY, 3)
    samples, *others = _of_one_hole(broken)
    assert (samples == -1).all()
    assert all(np.isnan(answer).all() for answer in others)


@jax.jit
def _of_one_hole(model):
    row = np.array([[0, 1, np.nan, 1]])
    posterior = model.posterior(row)
    return [
        model.sample(KEY, 3),
        model.log_marginal(row),
        model.complete(KEY, row)[:, 2],
        posterior[2].probs,
        posterior[2].quantile(0.5),
    ]
