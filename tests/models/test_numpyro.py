"""A model is a NumPyro distribution, with NumPyro's shapes and its own support."""

import jax
import numpy as np
import numpyro
import oracle
import pytest
import zoo
from numpyro.distributions.transforms import biject_to

import squnitary as sq

KEY = jax.random.key(0)


def test_shapes_and_the_support_of_a_discrete_model():
    model = zoo.get("real")
    prior = sq.to_numpyro(model)
    x = prior.expand((2,)).sample(KEY, (3,))
    assert x.shape == (3, 2, 4) and prior.support(x).all() and prior.support.is_discrete
    expected = np.log(oracle.joint(model)[tuple(np.moveaxis(x, 2, 0))])
    zoo.assert_close(model, jax.jit(lambda d, x: d.log_prob(x))(prior, x), expected)
    unchecked = type(prior)(model, validate_args=False)
    assert np.isneginf(unchecked.log_prob(np.array([0, 1, 3, 0])))


def test_stacked_models_are_a_batch():
    models = [
        zoo.built(sq.regions.chain(2), sq.Categorical(3), "complex64", seed=s) for s in (0, 1)
    ]
    prior = sq.to_numpyro(jax.tree.map(lambda *w: np.stack(w), *models))
    assert prior.batch_shape == (2,) and prior.sample(KEY, (5,)).shape == (5, 2, 2)
    x = np.array([[[0, 1]], [[2, 2]], [[1, 0]]])
    expected = [[np.log(oracle.joint(model)[tuple(row)]) for model in models] for [row] in x]
    zoo.assert_close(models[0], prior.log_prob(x), expected)


@pytest.mark.slow
def test_nuts_finds_the_posterior_under_it_as_a_prior():
    bases = [sq.Legendre(3, 1, 4), sq.Hermite(3)]
    start = sq.compile(sq.regions.chain(2), bases, width=2)
    model = sq.initialize(start, np.random.default_rng(0).normal([2.5, 0], 0.5, (200, 2)))
    prior = sq.to_numpyro(model)
    far = biject_to(prior.support)(np.array([50.0, 50.0]))
    np.testing.assert_allclose(far, [4, 50], rtol=1e-6)  # NumPyro stays an epsilon inside

    def experiment():
        theta = numpyro.sample("theta", prior)
        numpyro.sample("y", numpyro.distributions.Normal(theta.sum(), 0.5), obs=4.0)

    chain = numpyro.infer.MCMC(
        numpyro.infer.NUTS(experiment), num_warmup=200, num_samples=1500, progress_bar=False
    )
    chain.run(KEY)
    rules = oracle.rules(model)
    grid = np.stack(np.meshgrid(rules[0][0], rules[1][0], indexing="ij"), 2).reshape(-1, 2)
    masses = abs(oracle.amplitude(model.circuit, model.layer_weights(), grid)) ** 2
    masses *= np.outer(rules[0][1], rules[1][1]).ravel() * np.exp(-2 * (grid.sum(1) - 4) ** 2)
    np.testing.assert_allclose(
        chain.get_samples()["theta"].mean(0), masses @ grid / masses.sum(), atol=0.08
    )
