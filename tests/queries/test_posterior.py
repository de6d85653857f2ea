"""What a posterior offers for a discrete variable."""

import jax
import numpy as np
import oracle
import pytest
import zoo

import squnitary as sq


@pytest.fixture
def pair(model):
    """Variable 1 given every possible evidence, as the model has it and as a table."""
    x, _ = zoo.every_marginal(model)
    return model.posterior(x)[1], oracle.posteriors(model, x, 1)


@zoo.each("free", "mixture")
def test_free_weights_and_mixtures_have_posteriors(model):
    x, _ = zoo.every_marginal(model)
    x = x[np.isnan(x[:, 0])]  # a witness for the mixture's non-structured component
    zoo.assert_close(model, model.posterior(x)[1].probs, oracle.posteriors(model, x, 1))


@zoo.each("tree")
def test_moments(model, pair):
    (conditional, table), values = pair, np.arange(3)
    zoo.assert_close(model, conditional.mean(), table @ values)
    zoo.assert_close(model, conditional.variance(), table @ values**2 - (table @ values) ** 2)


@zoo.each("tree")
def test_log_prob_and_cdf_at_any_value(model, pair):
    conditional, table = pair
    values = np.array([-np.inf, -1, 0, 0.5, 1, 2, 3, np.inf])[:, None]
    zoo.assert_close(model, np.exp(conditional.log_prob(values)), (values == range(3)) @ table.T)
    zoo.assert_close(model, conditional.cdf(values), (values >= range(3)) @ table.T)
    assert np.isnan(conditional.cdf(values * np.nan)).all()
    assert np.isnan(conditional.log_prob(values * np.nan)).all()


@zoo.each("tree")
def test_a_quantile_is_the_least_value_whose_cdf_reaches_it(model, pair):
    conditional, table = pair
    levels = np.random.default_rng(0).random(len(table))
    expected = (table.cumsum(1) < levels[:, None]).sum(1)
    np.testing.assert_array_equal(conditional.quantile(levels), expected)
    np.testing.assert_array_equal(conditional.quantile(0), (table > 0).argmax(1))
    np.testing.assert_array_equal(conditional.quantile(1), 2 - (table > 0)[:, ::-1].argmax(1))


@zoo.each("tree")
def test_bad_arguments_are_named(model, pair):
    for level in (-0.1, 1.5, np.nan):
        with pytest.raises(ValueError, match="between 0 and 1"):
            pair[0].quantile(level)
    with pytest.raises(ValueError, match="as a column"):
        pair[0].cdf([0, 1, 2])
    posterior = model.posterior(zoo.every_marginal(model)[0])
    np.testing.assert_array_equal(posterior[-3].probs, pair[0].probs)
    with pytest.raises(IndexError, match="no variable 4"):
        posterior[4]


def test_moments_of_many_rows_are_found_in_blocks():
    model = sq.compile(sq.regions.chain(2), sq.Legendre(32), width=32)
    x = jax.ShapeDtypeStruct((20_000, 2), np.float32)
    conditional = jax.eval_shape(lambda m, x: m.posterior(x)[0], model, x)
    memory = jax.jit(lambda c: c.mean()).lower(conditional).compile().memory_analysis()
    # Cutting the environments into blocks copies them twice. All rows' masses would take 2.6 GB.
    assert memory.temp_size_in_bytes < 2.5 * memory.argument_size_in_bytes < 2**28


@zoo.each("tree", "mixture")
def test_all_variables_at_once_are_each_variable_alone(model):
    x, _ = zoo.every_marginal(model)
    probs = np.asarray(model.posterior(x).probs)
    for variable, basis in enumerate(model.bases):
        zoo.assert_close(
            model, probs[:, variable, : basis.size], oracle.posteriors(model, x, variable)
        )
        assert not probs[:, variable, basis.size :].any()


def test_all_variables_at_once_keep_an_unlikely_state_that_their_own_evidence_leaves():
    circuit = sq.circuit.build(sq.regions.chain(2), sq.Categorical(3), width=3)
    weights = dict.fromkeys(circuit.weight_shapes, np.eye(3))
    weights[circuit.root] = np.diag([1, 1e-25, 2e-25]).reshape(1, 9)
    model = sq.Model.from_layer_weights(circuit, weights, dtype="float32")
    x = np.full((1, 2), np.nan)
    for evidence in ({"sets": {0: [1, 2]}}, {"likelihoods": {1: [0, 1, 1]}}, {"lower": [1, 0]}):
        probs = model.posterior(x, **evidence).probs
        np.testing.assert_allclose(probs, [[[0, 0.2, 0.8]] * 2], rtol=1e-4)


@pytest.mark.slow
@zoo.each("tree")
def test_all_variables_at_once_have_the_gradient_of_each_alone(model):
    x, _ = zoo.every_marginal(model)
    found = jax.jit(jax.grad(lambda m: m.posterior(x).probs[:, 1, 0].mean()))(model)
    expected = jax.jit(jax.grad(lambda m: m.posterior(x)[1].probs[:, 0].mean()))(model)
    for own, other in zip(found.weights, expected.weights, strict=True):
        np.testing.assert_allclose(own, other, atol=1e-5)
