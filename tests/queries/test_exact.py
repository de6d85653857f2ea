"""Likelihoods, marginals, posteriors and their gradients equal enumeration."""

import jax
import numpy as np
import oracle
import zoo

KINDS = ("tree", "hadamard", "real", "free", "u4", "mixture")


def weighted_sum(values):
    """Weigh each row differently, so that a gradient cannot be right in the sum alone."""
    return (values * np.cos(np.arange(len(values)))).sum()


@zoo.each(*KINDS)
def test_log_prob_equals_enumeration_and_sums_to_one(model):
    logs = model.log_prob(zoo.states(model))
    zoo.assert_close(model, logs, np.log(oracle.joint(model).ravel()))
    zoo.assert_close(model, np.exp(logs).sum(), 1.0)


@zoo.each(*KINDS)
def test_every_marginal_equals_enumeration(model):
    x, expected = zoo.every_marginal(model)
    zoo.assert_close(model, model.log_marginal(x), np.log(expected))


@zoo.each("tree", "hadamard", "free", "u4")
def test_a_shared_mask_equals_enumeration(model):
    x, observed = zoo.states(model), np.array([True, False, True, True])
    expected = oracle.marginals(oracle.joint(model), x, observed)
    zoo.assert_close(model, model.log_marginal(x, observed), np.log(expected))


@zoo.each("tree", "hadamard", "real", "free", "u4")
def test_the_gradient_of_log_prob_equals_finite_differences(model):
    x = zoo.states(model)
    gradient = jax.jit(jax.grad(lambda m: weighted_sum(m.log_prob(x))))(model)
    zoo.assert_gradient(model, gradient, lambda m: weighted_sum(np.log(oracle.joint(m).ravel())))


@zoo.each("hadamard", "u4")
def test_the_gradient_with_a_mask_per_row_equals_finite_differences(model):
    x, _ = zoo.every_marginal(model)
    gradient = jax.jit(jax.grad(lambda m: weighted_sum(m.log_marginal(x))))(model)
    zoo.assert_gradient(
        model, gradient, lambda m: weighted_sum(np.log(zoo.every_marginal(m)[1])), tangent=True
    )


@zoo.each("tree")
def test_the_gradient_with_a_shared_mask_equals_finite_differences(model):
    x, observed = zoo.states(model), np.array([True, False, True, True])

    def expected(m):
        return weighted_sum(np.log(oracle.marginals(oracle.joint(m), x, observed)))

    gradient = jax.jit(jax.grad(lambda m: weighted_sum(m.log_marginal(x, observed))))(model)
    zoo.assert_gradient(model, gradient, expected, tangent=True)


@zoo.each("tree", "hadamard", "u4")
def test_every_posterior_equals_enumeration(model):
    x, evidence = zoo.every_marginal(model)
    posterior = model.posterior(x)
    zoo.assert_close(model, posterior.log_evidence, np.log(evidence))
    for variable, conditional in enumerate(posterior):
        zoo.assert_close(model, conditional.probs, oracle.posteriors(model, x, variable))
