"""Likelihood vectors and matrices, against the dense state that their measurement leaves."""

import dense
import jax
import numpy as np
import oracle
import pytest
import scipy.linalg
import zoo
from statistics_of_draws import COUNT, KEY, PASSES, chi_square

import squnitary as sq

NAN = np.nan


def positive(generator, size, rows, rank=None):
    factor = dense.random_matrix(generator, size, (rows,))[..., :rank]
    return factor @ factor.conj().mT


def evidence(model):
    """Three rows, with a matrix on variable 0 and a vector on the last, which one row observes."""
    generator = np.random.default_rng(0)
    last = model.num_variables - 1
    x = np.full((3, model.num_variables), NAN)
    x[1, last] = 1
    vectors = generator.random((3, model.bases[last].states)) * [[1], [1e-30], [1]]
    vectors[2, 0] = 0
    return x, {0: positive(generator, model.bases[0].size, 3, rank=2), last: vectors}


def measured(model, row, likelihoods, number):
    """The joint probability of each state and the evidence, for one-hot bases."""
    roots = {}
    for variable, value in likelihoods.items():
        own = value[number]
        values, vectors = scipy.linalg.eigh(own if own.ndim == 2 else np.diag(own))
        roots[variable] = (
            vectors * np.sqrt(values * (values > 1e-12 * values.max())) @ vectors.conj().T
        )
    root = dense.matrix([(1, roots)], dense.sizes_of(model))
    p = np.diag(root @ dense.density(model) @ root.conj().T).real.reshape(dense.sizes_of(model))
    return oracle.restrict(np.where(p > 1e-14 * p.max(), p, 0), row, ~np.isnan(row))


@zoo.each("real", "free", "u4")
def test_marginals_and_posteriors(model):
    if model.dtype == "float32":
        model = sq.Mixture([model, jax.tree.map(lambda w: w[..., ::-1], model)], [1, 3])
    x, likelihoods = evidence(model)
    joints = np.array([measured(model, row, likelihoods, n) for n, row in enumerate(x)])
    totals = joints.reshape(3, -1).sum(1)
    posterior = model.posterior(x, likelihoods=likelihoods)
    zoo.assert_close(model, posterior.log_evidence, np.log(totals))
    for variable in (0, 1, model.num_variables - 1):
        others = tuple(1 + v for v in range(model.num_variables) if v != variable)
        zoo.assert_close(model, posterior[variable].probs, joints.sum(others) / totals[:, None])
    zoo.assert_close(model, np.exp(posterior[-1].log_prob(1)), posterior[-1].probs[:, 1])


@zoo.each("real", "u4")
def test_completions(model):
    x, likelihoods = evidence(model)
    by_row = {variable: np.tile(own[1:].T, COUNT // 2).T for variable, own in likelihoods.items()}
    drawn = model.complete(KEY, np.tile(x[1:], (COUNT // 2, 1)), likelihoods=by_row)
    for number in (1, 2):
        expected = measured(model, x[number], likelihoods, number)
        assert chi_square(drawn[number - 1 :: 2], expected) > PASSES


@pytest.mark.slow
@zoo.each("tree")
def test_gradients_under_jit(model):
    x, likelihoods = evidence(model)

    def expected(m, own=likelihoods):
        return np.log([measured(m, row, own, n).sum() for n, row in enumerate(x)]).sum()

    def total(m, own):
        return m.log_marginal(x, likelihoods=own).sum()

    value, (by_model, by_own) = jax.jit(jax.value_and_grad(total, (0, 1)))(model, likelihoods)
    zoo.assert_close(model, value, expected(model))
    zoo.assert_gradient(model, by_model, expected, tangent=True)
    for variable, own in likelihoods.items():
        change = own @ own if own.ndim == 3 else own * [1, 2, 3]
        ends = [expected(model, likelihoods | {variable: own + h * change}) for h in (1e-6, -1e-6)]
        slope = (np.asarray(by_own[variable]) * change).sum().real
        assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-5)


@zoo.each("curves")
def test_a_continuous_variable_takes_a_matrix_beside_sets_and_bounds(model):
    matrix = positive(np.random.default_rng(1), 4, 1)
    root = scipy.linalg.sqrtm(matrix[0])
    weights = model.layer_weights()
    [layer] = model.circuit.input_layers[0]
    after = sq.Model.from_layer_weights(model.circuit, weights | {layer: weights[layer] @ root.T})
    rules = oracle.rules(model, [NAN, NAN, NAN, 0.7], upper=[np.inf, np.inf, 3, np.inf])
    rules[1] = rules[1][0], np.array([1.0, 0, 1])
    arguments = {"upper": [np.inf, np.inf, 3, np.inf], "sets": {1: [0, 2]}}
    posterior = model.posterior([NAN, NAN, NAN, 0.7], likelihoods={0: matrix}, **arguments)
    total = oracle.integral(after, rules)
    zoo.assert_close(model, posterior.log_evidence[0], np.log(total))
    mean = rules[0][0] @ oracle.integral(after, rules, keep=0) / total
    zoo.assert_close(model, posterior[0].mean()[0], mean)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"likelihoods": {4: [1, 1, 1]}}, "names variable 4"),
        ({"likelihoods": {1: [1, 1]}}, r"has shape \(2,\)"),
        ({"likelihoods": {1: [1, -1, 1]}}, "negative in row 0"),
        ({"likelihoods": {1: [1, NAN, 1]}}, "NaN or infinity"),
        ({"likelihoods": {1: np.eye(3) * 1j}}, "leading axis"),
        ({"likelihoods": {1: -np.eye(3)[None]}}, "not a positive Hermitian matrix"),
        ({"likelihoods": {0: np.eye(3)[None]}}, "can have no value"),
        ({"likelihoods": {1: np.ones((2, 3)), 2: np.ones((3, 3))}}, "different numbers of rows"),
        ({"likelihoods": {1: np.eye(3)[None]}, "sets": {1: [0]}}, "takes no set"),
    ],
)
def test_bad_evidence_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        zoo.get("real").log_marginal([0, NAN, NAN, NAN], **arguments)
