"""Each value's probability given the rest of its row equals a ratio of enumerated marginals."""

import jax
import numpy as np
import oracle
import pytest
import zoo

import squnitary as sq


@zoo.each("real", "u2")
def test_complete_rows(model):
    x = zoo.states(model)
    expected = np.exp(oracle.left_out(model, x))
    zoo.assert_close(model, np.exp(model.leave_one_out(x)), expected)


@zoo.each("free", "mixture")
def test_rows_with_any_holes(model):
    x, _ = zoo.every_marginal(model)
    np.testing.assert_allclose(model.leave_one_out(x), oracle.left_out(model, x), atol=1e-9)


@zoo.each("curves")
def test_continuous_values_have_their_conditional_density(model):
    row = np.array([0.3, 2, 4.1, 0.2])
    whole = oracle.integral(model, oracle.rules(model, row))
    without_each = np.where(np.eye(4), np.nan, row)
    rest = [oracle.integral(model, oracle.rules(model, each)) for each in without_each]
    zoo.assert_close(model, model.leave_one_out(row), np.log(whole / np.array(rest)))


@zoo.each("real")
def test_an_impossible_value_is_the_one_that_is_named(model):
    weights = model.layer_weights()
    [layer] = model.circuit.input_layers[0]
    weights[layer] = np.diag(np.float32([1, 1, 0]))
    gapped = sq.Model.from_layer_weights(model.circuit, weights)
    x = zoo.states(model)
    logs = np.asarray(gapped.leave_one_out(x))[x[:, 0] == 2]
    assert np.isneginf(logs[:, 0]).all()
    assert np.isnan(logs[:, 1:]).all()


def test_holes_that_would_need_cross_terms_are_refused():
    partitions = {
        "root": [["fork", 3]],
        "fork": [["left", 2], [0, "right"]],
        "left": [[0, 1]],
        "right": [[1, 2]],
    }
    graph = sq.regions.from_partitions(partitions)
    model = sq.compile(graph, sq.Categorical(4), width=1, witnesses="one")
    row = [0, 1, 2, np.nan]
    model.validate(row)
    with pytest.raises(ValueError, match="cross terms"):
        model.leave_one_out(row)


@zoo.each("real")
def test_the_pseudo_likelihood_has_a_gradient(model):
    x = zoo.states(model).astype(int)[::7]
    gradient = jax.jit(jax.grad(lambda m: m.leave_one_out(x).sum()))(model)
    zoo.assert_gradient(model, gradient, lambda m: oracle.left_out(m, x * 1.0).sum(), tangent=True)
