"""Soft evidence of any range gives the right answer, and a bad likelihood gives none."""

import jax
import numpy as np
import oracle
import pytest
import zoo
from statistics_of_draws import KEY, PASSES, chi_square

import squnitary as sq

NAN = np.nan
# Exactly one variable is 1. So likelihoods that favour 1 everywhere cannot all have their way.
MODEL = sq.compile(sq.regions.chain(3), sq.Categorical(2), width=2, total=1)
ROWS = np.array([[NAN, NAN, NAN], [NAN, 1, NAN], [0, NAN, NAN]])


def favouring_one(small, large=1.0, dtype="float64"):
    return {v: np.array([(1 + v) * small, large], dtype) for v in range(3)}


def joints(model, likelihoods):
    """For each of `ROWS` its log evidence, and the distribution given that."""
    logs = np.ix_(*(np.log(vector.astype(float)) for vector in likelihoods.values()))
    with np.errstate(divide="ignore"):
        logs = [np.log(oracle.restrict(oracle.joint(model), x, x == x)) + sum(logs) for x in ROWS]
    totals = np.logaddexp.reduce(np.reshape(logs, (len(ROWS), -1)), 1)
    return totals, np.exp(logs - totals[:, None, None, None])


@jax.jit
def traced_marginal(model, x, likelihoods):
    return model.log_marginal(x, likelihoods=likelihoods)


@pytest.mark.parametrize(
    "_backend", ["native", pytest.param("portable", marks=[pytest.mark.portable, pytest.mark.slow])]
)
@pytest.mark.parametrize(("small", "large"), [(1e-40, 1), (1e-100, 1), (1e-300, 1e300)])
def test_a_state_that_is_less_likely_by_any_factor_may_decide(_backend, small, large):
    likelihoods = favouring_one(small, large)
    totals, given = joints(MODEL, likelihoods)
    zoo.assert_close(MODEL, MODEL.log_marginal(ROWS, likelihoods=likelihoods), totals)
    drawn = MODEL.complete(KEY, np.full((512, 3), NAN), likelihoods=likelihoods)
    assert chi_square(drawn, given[0]) > PASSES


def test_a_diagonal_matrix_has_the_range_of_a_vector():
    vectors = favouring_one(1e-100)
    matrices = {variable: np.diag(vector)[None] for variable, vector in vectors.items()}
    found = MODEL.log_marginal(ROWS[:1], likelihoods=matrices)
    zoo.assert_close(MODEL, found, joints(MODEL, vectors)[0][:1])


def test_the_posterior_and_the_gradient_keep_that_range():
    likelihoods = favouring_one(1e-100)
    _, given = joints(MODEL, likelihoods)
    posterior = MODEL.posterior(ROWS, likelihoods=likelihoods)
    zoo.assert_close(MODEL, posterior[0].probs, given.sum((2, 3)))
    zoo.assert_close(MODEL, np.exp(posterior[2].log_prob(0)), given[..., 0].sum((1, 2)))
    drifted = jax.tree.map(lambda weight: 1.1 * weight, MODEL)
    total = jax.jit(jax.grad(lambda m: m.log_marginal(ROWS, likelihoods=likelihoods).sum()))

    def expected(model):
        return joints(model, likelihoods)[0].sum() - len(ROWS) * np.log(oracle.joint(model).sum())

    zoo.assert_gradient(drifted, total(drifted), expected)


@pytest.mark.parametrize(("small", "large"), [(1e-40, 1), (1e-30, 1e30), (1e-44, 1e-42)])
def test_a_traced_likelihood_has_all_the_range_of_its_floats(small, large):
    likelihoods = favouring_one(small, large, "float32")
    found = traced_marginal(MODEL, ROWS, likelihoods)
    zoo.assert_close(MODEL, found, joints(MODEL, likelihoods)[0])


@jax.jit
def traced_answers(model, x, likelihood):
    posterior = model.posterior(x, likelihoods={2: likelihood})
    filled = model.complete(KEY, x, likelihoods={2: likelihood})
    marginal = model.log_marginal(x, likelihoods={2: likelihood})
    return marginal, filled[:, 2], posterior[0].mean(), posterior[2].probs[:, 0]


@pytest.mark.parametrize(
    "bad",
    [
        [[1, 0.5], [0, 1]],
        [[1, 2], [2, 1]],
        [[1, 0], [0, np.inf]],
        [[1, NAN], [NAN, 1]],
        [1, -1e-3],
        [1, np.inf],
        [NAN, 1],
    ],
)
def test_a_bad_likelihood_raises_directly_and_gives_nan_in_its_row_under_jit(bad):
    good = np.ones(np.shape(bad))  # as a matrix it is singular, and so barely positive
    likelihood = np.array([good, bad, good], np.float32)
    with pytest.raises(ValueError, match="variable 2 .* in row 1"):
        MODEL.log_marginal(ROWS, likelihoods={2: likelihood})
    for answer in traced_answers(MODEL, ROWS, likelihood):
        assert np.isnan(answer).tolist() == [False, True, False]
