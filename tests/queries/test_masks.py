"""Masks, conditionals, events over categories, and evidence of probability zero."""

import jax
import numpy as np
import oracle
import pytest
import zoo

import squnitary as sq


@zoo.each("tree")
def test_unobserved_values_are_ignored(model):
    x, expected = zoo.every_marginal(model)
    observed = ~np.isnan(x)
    for filler in (np.nan, np.inf, -7.5, 1):
        found = model.log_marginal(np.where(observed, x, filler), observed)
        zoo.assert_close(model, found, np.log(expected))


@zoo.each("tree")
def test_one_compilation_serves_all_masks_and_many_batch_sizes(model, caplog):
    x = np.nan_to_num(zoo.every_marginal(model)[0])
    p = oracle.joint(model)
    uniform = np.random.default_rng(0).random(x.shape)
    per_row = [uniform < fraction for fraction in (0.5, 0.2, 0.8, 0)]
    shared = [np.array(mask, bool) for mask in np.ndindex(2, 2, 2, 2)][:-1]
    cases = [(x, mask) for mask in per_row + shared] + [(x[:n], per_row[0][:n]) for n in (129, 170)]
    model.log_marginal(x, per_row[0])
    model.log_marginal(x, shared[1])
    with jax.log_compiles():
        answers = [model.log_marginal(*case) for case in cases]
        assert not caplog.records
        jax.jit(lambda a: a + 1)(1)
        assert caplog.records
    for logs, case in zip(answers, cases, strict=True):
        zoo.assert_close(model, logs, np.log(oracle.marginals(p, *case)))


@zoo.each("tree", "free", "mixture")
def test_masks_may_observe_nothing_or_everything(model):
    x, everything = zoo.states(model), np.ones(model.num_variables, bool)
    zoo.assert_close(model, model.log_marginal(x, ~everything), np.zeros(len(x)))
    zoo.assert_close(model, model.log_marginal(x, everything), np.log(oracle.joint(model).ravel()))


@zoo.each("tree")
def test_a_conditional_is_a_ratio_of_marginals(model):
    x, p = np.nan_to_num(zoo.every_marginal(model)[0]), oracle.joint(model)
    target, given = np.random.default_rng(0).random((2, *x.shape)) < 0.4
    expected = oracle.marginals(p, x, target | given) / oracle.marginals(p, x, given)
    zoo.assert_close(model, model.log_conditional(x, target, given), np.log(expected))

    x, given = zoo.states(model), np.array([True, False, True, True])
    expected = p / p.sum(1, keepdims=True)
    zoo.assert_close(model, model.log_conditional(x, ~given, given), np.log(expected.ravel()))


@zoo.each("tree")
def test_a_single_row_gives_a_scalar(model):
    row, p = [2, 0, 1, 1], oracle.joint(model)
    zoo.assert_close(model, model.log_prob(row), np.log(p[2, 0, 1, 1]))
    zoo.assert_close(model, model.log_prob([row]), np.log([p[2, 0, 1, 1]]))


@zoo.each("tree", "free")
def test_boxes_and_sets_given_evidence_equal_enumeration(model):
    x, evidence = zoo.every_marginal(model)
    generator, p, states = np.random.default_rng(0), oracle.joint(model), zoo.states(model)
    lower = generator.choice([-np.inf, -3, 0, 0.5, 1], x.shape)
    upper = generator.choice([np.inf, 7, 1, 1.5], x.shape)
    top = model.bases[3].states - 1
    inside = ((states >= lower[:, None]) & (states <= upper[:, None])).all(2)
    inside &= np.isin(states[:, 3], [0, top]) & (states[:, 0] == 1)
    agrees = ((states == x[:, None]) | np.isnan(x[:, None])).all(2)
    expected = (inside & agrees) @ p.ravel() / evidence
    found = model.log_box(lower, upper, sets={3: [0, top], 0: {1}}, x=x)
    zoo.assert_close(model, np.exp(found), expected)
    np.testing.assert_array_equal(np.isneginf(found), expected == 0)
    assert 0.1 < (expected == 0).mean() < 0.9


@zoo.each("hadamard")
def test_sets_alone_may_be_empty_or_full(model):
    p = oracle.joint(model)
    zoo.assert_close(model, model.log_box(sets={1: [0, 2], 2: [1]}), np.log(p[:, ::2, 1].sum()))
    zoo.assert_close(model, model.log_box(sets={1: range(3)}), 0.0)
    assert model.log_box(sets={1: []}) == -np.inf


@pytest.fixture
def gapped(model):
    """The model, changed so that variable 0 is never 2."""
    weights = model.layer_weights()
    [layer] = model.circuit.input_layers[0]
    weights[layer] = np.zeros_like(weights[layer])
    weights[layer][:2, :2] = np.eye(2)
    return sq.Model.from_layer_weights(model.circuit, weights)


@zoo.each("tree")
def test_impossible_rows_give_minus_infinity(model, gapped):
    for x in (zoo.states(model), zoo.every_marginal(model)[0]):
        logs = np.asarray(gapped.log_marginal(x))
        assert np.isneginf(logs[x[:, 0] == 2]).all()
        assert np.isfinite(logs[x[:, 0] != 2]).all()
    x = zoo.states(model)
    np.testing.assert_array_equal(np.isneginf(gapped.log_amplitude(x).real), x[:, 0] == 2)


@zoo.each("tree")
def test_impossible_rows_add_nothing_to_a_gradient(model, gapped):
    x = zoo.states(model)

    def expected(model):  # the gap leaves the weights far from unitary, so Z counts
        masses = oracle.joint(model)
        return np.log(masses[:2] / masses.sum()).sum()

    nothing = np.zeros(x.shape[1], bool)
    for query in (
        lambda m: m.log_prob(x),
        lambda m: m.log_marginal(x),
        lambda m: m.log_conditional(x, ~nothing, nothing),
    ):
        gradient = jax.jit(jax.grad(lambda m, query=query: query(m).sum()))(gapped)
        zoo.assert_gradient(gapped, gradient, expected)


@zoo.each("tree")
def test_impossible_evidence_is_reported(model, gapped):
    x, _ = zoo.every_marginal(model)
    message = f"row {np.argmax(x[:, 0] == 2)} has probability zero"
    with pytest.raises(ValueError, match=message):
        gapped.posterior(x)
    with pytest.raises(ValueError, match=message):
        gapped.log_conditional(np.nan_to_num(x), np.isnan(x) & (x == 0), ~np.isnan(x))
