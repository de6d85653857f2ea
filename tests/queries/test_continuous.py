"""Continuous variables beside categorical ones, against quadrature."""

import numpy as np
import oracle
import pytest
import zoo

nan, inf = np.nan, np.inf
ROWS = np.array(
    [[nan] * 4, [0.3, 2, 4.1, 0.2], [nan, 1, nan, 1.9], [-1, nan, 5, nan], [nan, nan, 0.7, nan]]
)
LOWER = np.array(
    [[-inf] * 4, [0, 1, 4, 0], [0.4, 0, -9, 1.2], [-5, 1, 2.5, -inf], [1.1, -inf, 0, 0.9]]
)
UPPER = np.array(
    [[inf] * 4, [1, 2, 4.5, 0.5], [inf, 1.5, 1, inf], [0, 1, 9, 0.8], [1.2, 0, 0.5, 2.0]]
)


def integrals(model, *arguments):
    rows = zip(*arguments, strict=True)
    return np.array([oracle.integral(model, oracle.rules(model, *row)) for row in rows])


@zoo.each("curves")
def test_the_density_is_zero_outside_the_domain(model):
    x = np.tile(ROWS[1], (5, 1))
    x[1, 0], x[2, 2], x[3, 3], x[4, 0] = 2.001, -0.001, inf, 2
    expected = np.abs(oracle.amplitude(model.circuit, model.layer_weights(), x[[0, 4]])) ** 2
    found = np.asarray(model.log_prob(x))
    zoo.assert_close(model, found[[0, 4]], np.log(expected))
    assert np.isneginf(found[1:4]).all()


@zoo.each("curves")
def test_marginals(model):
    zoo.assert_close(model, model.log_marginal(ROWS), np.log(integrals(model, ROWS)))
    observed, x = np.array([True, True, False, False]), np.nan_to_num(ROWS)
    expected = integrals(model, np.where(observed, x, nan))
    zoo.assert_close(model, model.log_marginal(x, observed), np.log(expected))


@zoo.each("curves")
def test_boxes_with_and_without_evidence(model):
    expected = integrals(model, ROWS * nan, LOWER, UPPER)
    zoo.assert_close(model, model.log_box(LOWER, UPPER), np.log(expected))
    joint = integrals(model, ROWS, LOWER, UPPER)
    zoo.assert_close(model, model.log_marginal(ROWS, lower=LOWER, upper=UPPER), np.log(joint))
    expected = joint / integrals(model, ROWS) * [1, 1, 1, 1, 0]  # 0.7 lies outside the last box
    zoo.assert_close(model, np.exp(model.log_box(LOWER, UPPER, x=ROWS)), expected)
    assert np.isneginf(model.log_box(UPPER[[1] * 5], UPPER[[1] * 5])).all()


def assert_conditional(model, conditional, variable, x, lower, upper):
    basis, levels = model.bases[variable], np.linspace(0.02, 0.97, len(x))
    quantiles = np.asarray(conditional.quantile(levels))
    found = [conditional.mean(), conditional.variance(), conditional.cdf(quantiles)]
    found = np.array([*found, conditional.log_prob(quantiles), quantiles]).T
    for row, low, high, level, answers in zip(x, lower, upper, levels, found, strict=True):
        if not np.isnan(row[variable]):
            zoo.assert_close(model, answers, [row[variable], 0, 1, 0, row[variable]])
            continue
        rules, quantile = oracle.rules(model, row, low, high), float(answers[-1])
        masses, nodes = oracle.integral(model, rules, variable), rules[variable][0]
        total = masses.sum()
        mean = masses @ nodes / total
        rules[variable] = oracle.rule(basis, nan, low[variable], quantile)
        zoo.assert_close(model, oracle.integral(model, rules) / total, level)
        rules[variable] = oracle.rule(basis, quantile)
        log_density = np.log(oracle.integral(model, rules) / total)
        expected = [mean, masses @ (nodes - mean) ** 2 / total, level, log_density]
        zoo.assert_close(model, answers[:-1], expected)


@pytest.mark.slow
@zoo.each("curves")
def test_posteriors_given_values_and_bounds(model):
    posterior = model.posterior(ROWS, lower=LOWER, upper=UPPER)
    for variable in (2, 3):
        assert_conditional(model, posterior[variable], variable, ROWS, LOWER, UPPER)
    rules = oracle.rules(model, ROWS[3], LOWER[3], UPPER[3])
    masses = oracle.integral(model, rules, keep=1)
    zoo.assert_close(model, posterior[1].probs[3], masses / masses.sum())
    assert np.isneginf(posterior[2].log_prob(np.array([5.5, 4.2, 1.1, 3, 0.3]))).all()
    zoo.assert_close(model, posterior[3].cdf(inf), np.ones(5))
    zoo.assert_close(model, posterior[3].cdf(-inf), np.zeros(5))
    with pytest.raises(ValueError, match="continuous"):
        _ = posterior[2].probs


@zoo.each("curved u4")
def test_a_continuous_posterior_keeps_the_cross_terms(model):
    x = np.array([[nan, 0.3, 1.2], [nan, nan, 0.4], [nan, nan, nan], [0.5, nan, 1.0]])
    open_end = np.full(x.shape, inf)
    assert_conditional(model, model.posterior(x)[0], 0, x, -open_end, open_end)
