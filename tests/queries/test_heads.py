"""An output head is the enumerated model times exp(logits), normalised in each row."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import zoo

import squnitary as sq

KEY = jax.random.key(0)


def logits_for(model, rows=6, scale=1.5):
    shape = rows, model.num_variables, max(basis.states for basis in model.bases)
    return np.random.default_rng(0).normal(0, scale, shape)


def log_tilted(model, logits):
    """(rows, every row of the model)."""
    states = oracle.states(model)
    with np.errstate(divide="ignore"):
        logs = np.log(oracle.joint(model).ravel())
    logs = logs + logits[:, np.arange(states.shape[1]), states].sum(2)
    return logs - np.logaddexp.reduce(logs, 1, keepdims=True)


def marginals(model, logits):
    hot = np.eye(logits.shape[2])[oracle.states(model)]
    return np.einsum("rn,nvs->rvs", np.exp(log_tilted(model, logits)), hot)


def loss(model, logits, y):
    return model.tilt(logits).log_prob(y).sum()


@zoo.each("tree", "free", "real", portable=["real"])
def test_likelihoods_marginals_and_both_gradients(model):
    logits = logits_for(model)
    numbers = np.arange(len(logits)) * 2 + 1
    y = zoo.states(model)[numbers]

    def expected(model):
        return log_tilted(model, logits)[np.arange(len(y)), numbers].sum()

    total, (by_weights, by_logits) = jax.jit(jax.value_and_grad(loss, (0, 1)))(model, logits, y)
    zoo.assert_close(model, total, expected(model))
    zoo.assert_gradient(model, by_weights, expected, tangent=model.unitary)
    hot = np.eye(logits.shape[2])[y.astype(int)]
    zoo.assert_close(model, by_logits, hot - marginals(model, logits))


@zoo.each("tree", "free")
def test_direct_calls_and_partial_labels(model):
    logits = logits_for(model)
    head = model.tilt(logits)
    probs = marginals(model, logits)
    zoo.assert_close(model, head.probs, probs)
    y = np.full(model.num_variables, np.nan)
    y[2] = 1
    zoo.assert_close(model, head.log_prob(y), np.log(probs[:, 2, 1]))
    single = model.tilt(logits[0])
    assert single.probs.shape == logits.shape[1:] and single.log_prob(y).shape == ()


def test_the_gradient_by_logits_is_native():
    model = zoo.get("real")
    y = zoo.states(model)[:6]
    text = jax.jit(jax.grad(loss, (0, 1))).lower(model, logits_for(model), y).as_text()
    assert "counts = dense<[1," in text and "stablehlo.while" not in text


def test_a_mixture_has_samples_and_a_mode():
    graphs = sq.regions.chain(4), sq.regions.random_tree(4)
    model = sq.Mixture([sq.compile(graph, sq.Categorical(3), width=3) for graph in graphs], [1, 2])
    logits = logits_for(model)
    p = np.exp(log_tilted(model, logits))
    samples = np.asarray(model.tilt(logits[[0] * 4000]).sample(KEY))
    counts = np.bincount(np.ravel_multi_index(samples.T, (3,) * 4), minlength=81)
    assert (abs(counts - 4000 * p[0]) < 4.5 * np.sqrt(4000 * p[0]) + 1).all()
    mode = jax.jit(lambda z: model.tilt(z).mode())(logits)
    np.testing.assert_array_equal(mode, oracle.states(model)[p.argmax(1)])


def test_a_total_holds_under_logits_of_any_size():
    model = sq.compile(sq.regions.balanced_tree(6), sq.Categorical(2), width=4, total=2)
    logits = logits_for(model, scale=300)
    logits[0, :, 0] = -900  # every variable would rather be 1
    logits[1, 3, 0] = -np.inf
    head = model.tilt(logits)
    np.testing.assert_allclose(head.probs, marginals(model, logits), atol=1e-3)
    assert (head.sample(KEY).sum(1) == 2).all() and (head.mode().sum(1) == 2).all()
    best = log_tilted(model, logits).argmax(1)
    found = head.log_prob(oracle.states(model)[best])
    np.testing.assert_allclose(found, log_tilted(model, logits).max(1), atol=2e-3)
    logits[2, :3, 0] = -np.inf
    with pytest.raises(ValueError, match="row 2 has probability zero"):
        model.tilt(logits).sample(KEY)


def test_bad_logits_are_named_or_give_nan(x64):
    model = zoo.get("tree")
    logits = logits_for(model)
    logits[0, 2, 2] = np.nan  # variable 2 has two states, so nothing reads this
    logits[4, 1, 0] = np.nan
    for call, message in [
        (lambda: model.tilt(logits), "variable 1 in row 4"),
        (lambda: model.tilt(logits[:, :, 0]), r"shaped \(rows, 4, 3\)"),
        (lambda: zoo.get("curves").tilt(logits), "continuous"),
        (lambda: zoo.get("u4").tilt(np.zeros((4, 4))), "several inputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    logs = jax.jit(lambda z: model.tilt(z).log_prob(jnp.zeros(4)))(logits)
    assert np.isnan(logs).tolist() == [False] * 4 + [True, False]
