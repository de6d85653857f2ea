"""Every query under jit, vmap and grad, where bad input can only give NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import zoo

import squnitary as sq

pytestmark = pytest.mark.usefixtures("x64")
KEY = jax.random.key(0)
X = np.array([[0.3, 2], [0.8, 0], [0.55, 1]])
OBSERVED = np.array([[False, True], [False, False], [True, False]])
EDGE = np.array(0.61)


def small(seed=0):
    return zoo.built(sq.regions.chain(2), [sq.Fourier(3), sq.Categorical(3)], width=2, seed=seed)


def free():
    """Differences leave the manifold, where a unitary model's answers are those of a free one."""
    return sq.Model(small().weights, small().circuit, unitary=False)


def smooth_queries(model, x, edge, observed):
    conditional = model.posterior(x, observed)[0]
    return {
        "log_prob": model.log_prob(x),
        "phase": model.log_amplitude(x).imag,
        "log_norm": model.log_norm() * jnp.ones(len(x)),
        "log_marginal": model.log_marginal(x, observed),
        "log_conditional": model.log_conditional(x, ~observed, observed),
        "log_box": model.log_box(0, [edge, 5], x=x, observed=observed),
        "mean": conditional.mean(),
        "variance": conditional.variance(),
        "density": jnp.exp(conditional.log_prob(edge)),
        "cdf": conditional.cdf(edge),
        "quantile": conditional.quantile(edge),
    }


@jax.jit
def queries(model, x, edge=EDGE, observed=OBSERVED, key=KEY):
    draws = {"sample": model.sample(key, len(x)), "complete": model.complete(key, x, observed)}
    return smooth_queries(model, x, edge, observed) | draws


def ask(model, x=X, edge=EDGE, key=KEY):
    return jax.tree.map(np.asarray, queries(model, x, edge, OBSERVED, key))


def test_jit():
    model, found = small(), ask(small())

    def integrals(rows, upper: object = np.inf):
        return np.array([oracle.integral(model, oracle.rules(model, r, 0, upper)) for r in rows])

    given = np.where(OBSERVED, X, np.nan)
    joint, evidence = integrals(X), integrals(given)
    below = integrals(given, [EDGE, 5]) / evidence
    zoo.assert_close(model, found["log_prob"], np.log(joint))
    zoo.assert_close(model, found["log_norm"], np.zeros(3))
    zoo.assert_close(model, found["log_marginal"], np.log(evidence))
    zoo.assert_close(model, found["log_conditional"], np.log(joint / evidence))
    zoo.assert_close(model, found["log_box"], np.log(below))
    zoo.assert_close(model, found["cdf"], below)
    np.testing.assert_array_equal(found["complete"][OBSERVED], X[OBSERVED])


@pytest.mark.slow
def test_vmap_over_models_rows_and_keys():
    models, rows, keys = [small(0), small(1)], np.stack([X, X[::-1]]), jax.random.split(KEY)
    stacked = jax.tree.map(lambda *weights: np.stack(weights), *models)
    found = jax.vmap(queries, (0, 0, None, None, 0))(stacked, rows, EDGE, OBSERVED, keys)
    for n, model in enumerate(models):
        for name, expected in ask(model, rows[n], key=keys[n]).items():
            zoo.assert_close(model, np.asarray(found[name])[n], expected)


@pytest.mark.slow
def test_grad_by_weights_values_and_bounds():
    # `log_box` is a difference of two marginals, and each further one would be compiled anew.
    left_out = {"sample", "complete", "log_marginal", "log_conditional"}
    model = free()
    names = sorted(set(ask(model)) - left_out)

    @jax.jit
    def gradient(scales):
        def total(model, x, edge):
            found = smooth_queries(model, x, edge, OBSERVED)
            return jnp.stack([found[name].sum() for name in names]) @ scales

        return jax.grad(total, (0, 1, 2))(model, X, EDGE)

    step = np.array([1e-6, 0])
    for name, scales in zip(names, np.eye(len(names)), strict=True):
        weights, values, edge = gradient(scales)
        zoo.assert_gradient(model, weights, lambda m, name=name: ask(m)[name].sum())
        by_value = ask(model, X + step)[name] - ask(model, X - step)[name]
        by_edge = ask(model, edge=EDGE + 1e-6)[name] - ask(model, edge=EDGE - 1e-6)[name]
        np.testing.assert_allclose(values[:, 0], by_value / 2e-6, atol=1e-6, err_msg=name)
        np.testing.assert_allclose(edge, by_edge.sum() / 2e-6, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("bad", [3, -1, 1.5, np.nan, np.inf])
def test_a_bad_row_gives_nan_and_spares_the_others(bad):
    x = X.copy()
    x[0, 1] = bad
    found, good = ask(small(), x), ask(small())
    for name in set(found) - {"log_norm", "sample"}:
        assert np.isnan(found[name][0]).all(), name
        np.testing.assert_array_equal(found[name][1:], good[name][1:], name)


def test_nothing_is_conditioned_on_impossible_evidence():
    x = X.copy()
    x[2, 0] = 1.5
    found = ask(small(), x)
    assert found["log_prob"][2] == found["log_marginal"][2] == -np.inf
    np.testing.assert_array_equal(found["complete"][2], [1.5, np.nan])
    for name in ("log_conditional", "log_box", "mean", "variance", "density", "cdf", "quantile"):
        np.testing.assert_array_equal(np.isnan(found[name]), [False, False, True], name)


def test_a_bad_bound_or_level_gives_nan():
    found = ask(small(), edge=np.array(-0.5))
    assert np.isnan(found["log_box"]).all()
    assert np.isnan(found["quantile"]).all()


def test_a_conditional_is_a_pytree_of_arrays():
    conditional = jax.eval_shape(lambda m: m.posterior(X, OBSERVED)[0], small())
    assert conditional.known.values.shape == (3,)


@pytest.mark.slow
def test_forward_mode_and_hessians_agree_with_differences():
    model = free()
    generator = np.random.default_rng(0)
    direction = jax.tree.map(lambda w: generator.standard_normal(w.shape) * (1 + 0.5j), model)

    def answers(step):
        """One query of each operation of the back ends, along a line through the weights."""
        moved = jax.tree.map(lambda weight, change: weight + step * change, model, direction)
        posterior = moved.posterior(X, OBSERVED, upper=[EDGE + step, 5])
        by_row = moved.amplitude(X).real, moved.log_marginal(X, OBSERVED)
        by_row += moved.leave_one_out(X)[:, 1], posterior[0].quantile(0.4)
        return jnp.stack(by_row).sum(1)

    def slopes(step):
        return (jax.jacfwd(answers)(step),) * 2

    second, first = jax.jit(jax.jacfwd(slopes, has_aux=True))(0.0)
    low, middle, high = map(jax.jit(answers), (-1e-4, 0.0, 1e-4))
    np.testing.assert_allclose(first, (high - low) / 2e-4, rtol=1e-4)
    np.testing.assert_allclose(second, (high - 2 * middle + low) / 1e-8, rtol=1e-3)


def test_the_hessian_of_log_prob_by_a_value():
    model = small()

    def expected(value):
        return np.log(oracle.integral(model, oracle.rules(model, [value, 2])))

    curvature = jax.jit(jax.hessian(model.log_prob))(X[0])[0, 0]
    low, middle, high = (expected(X[0, 0] + step) for step in (-1e-4, 0, 1e-4))
    np.testing.assert_allclose(curvature, (low - 2 * middle + high) / 1e-8, rtol=1e-5)
