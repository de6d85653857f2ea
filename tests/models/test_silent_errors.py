"""What once could give a wrong number without a word now gives the right one, or says why not."""

import warnings
from dataclasses import dataclass

import jax
import numpy as np
import oracle
import pytest
import scipy.special
import zoo
from statistics_of_draws import KEY, PASSES, chi_square

import squnitary as sq


@dataclass(frozen=True)
class Reversed(sq.Categorical):
    def functions(self, x):
        return super().functions(self.states - 1 - x)


def test_a_subclass_of_categorical_keeps_its_own_functions():
    model = sq.compile(sq.regions.chain(2), Reversed(3), width=3)
    p = oracle.joint(model)
    assert not np.allclose(p, p[::-1, ::-1], atol=0.01)
    zoo.assert_close(model, model.log_prob(zoo.states(model)), np.log(p.ravel()))
    assert chi_square(model.sample(KEY, 2000), p) > PASSES


def test_an_event_in_a_far_tail_does_not_underflow():
    model = sq.compile(sq.regions.chain(1), sq.Hermite(1), width=1)
    expected = np.log((scipy.special.erfc(9.2) - scipy.special.erfc(9.7)) / 2)
    assert model.log_box(9.2, 9.7) == pytest.approx(expected, abs=1e-3)
    drawn = np.asarray(model.complete(KEY, np.full((200, 1), np.nan), lower=9.2, upper=9.7))
    # The density falls there as exp(−2 · 9.2 · distance), whose mean distance is 0.054.
    assert drawn.mean() == pytest.approx(9.254, abs=0.015)


@pytest.mark.parametrize("start", [5, 7.2, 7.4, 9.6, 10.3, 30, 300])
def test_a_tail_has_its_probability_however_far_out(start):
    model = sq.compile(sq.regions.chain(1), sq.Hermite(1), width=1)
    expected = scipy.special.log_ndtr(-start * 2**0.5)
    logs = model.log_box([[start], [-np.inf]], [[np.inf], [-start]])
    np.testing.assert_allclose(logs, expected, rtol=2e-6, atol=1e-4)
    mean = model.posterior([np.nan], lower=start)[0].mean()
    excess = np.exp(-(start**2) - expected) / (2 * np.pi**0.5) - start
    assert mean[0] - start == pytest.approx(excess, rel=0.05)


@pytest.mark.parametrize("width", [1e-3, 1e-5, 1e-7, 1e-8, 1e-13])
def test_a_thin_box_has_its_width_times_the_density(width):
    model = sq.compile(sq.regions.chain(1), sq.Legendre(3, 0, 0.7), width=1)
    lower = np.array([[0.3], [0.7 - width], [0]])
    upper = lower + width
    psi = oracle.amplitude(model.circuit, model.layer_weights(), (lower + upper) / 2)
    expected = np.log(np.abs(psi) ** 2 * (upper - lower)[:, 0])
    upper[1] = 5  # beyond the domain
    np.testing.assert_allclose(model.log_box(lower, upper), expected, atol=2e-4)
    drawn = model.complete(KEY, [np.nan], lower=lower, upper=upper)
    np.testing.assert_allclose(drawn, lower, atol=width + 1e-7)
    observed = model.log_marginal([0.3], lower=lower[0], upper=upper[0])
    assert observed == pytest.approx(float(model.log_prob([0.3])), abs=1e-5)


def test_traced_bounds_keep_the_digits_that_the_weights_lack(x64):
    model = sq.compile(sq.regions.chain(1), sq.Legendre(3, 0, 0.7), width=1, dtype="float32")
    value = jax.jit(lambda width: model.log_box(0.3, 0.3 + width))(1e-10)
    assert value == pytest.approx(float(model.log_prob([0.3])) + np.log(1e-10), abs=2e-4)


@pytest.mark.parametrize("basis", [sq.Legendre(8, 1.7e9, 1.7e9 + 3600), sq.Hermite(3, 1e6, 0.1)])
def test_a_domain_too_far_from_zero_for_the_precision_is_refused_with_the_remedy(basis):
    model = sq.compile(sq.regions.chain(1), basis, width=1)
    middle = basis.edges().mean()
    for query in [
        lambda: model.log_prob([middle]),
        lambda: model.log_box(upper=middle),
        lambda: model.sample(KEY, 8),
        lambda: model.posterior([np.nan]),
    ]:
        with pytest.raises(ValueError, match="Variable 0 .* too coarsely. Subtract .* 64-bit"):
            query()


def test_in_double_precision_that_domain_keeps_its_digits(x64):
    basis = sq.Legendre(8, 1.7e9, 1.7e9 + 3600)
    model = zoo.built(sq.regions.chain(1), basis, width=1)
    expected = oracle.integral(model, oracle.rules(model, np.nan, 1.7e9, 1.7e9 + 1000))
    assert np.exp(model.log_box(upper=1.7e9 + 1000)) == pytest.approx(expected, rel=1e-6)


@zoo.each("real", "u4")
def test_weights_far_from_unitary_are_normalised_and_saved_as_they_are(model, tmp_path):
    rng = np.random.default_rng(0)
    far = jax.tree.map(lambda w: 2 * w + 0.1 * rng.standard_normal(w.shape, np.float32), model)
    # Cross terms make the Z of a circuit that is not structured intractable.
    p = oracle.joint(far if sq.check(model.circuit).structured else far.project())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        sq.save(far, tmp_path / "far.npz")
        for each in (far, sq.load(tmp_path / "far.npz")):
            zoo.assert_close(model, each.log_prob(zoo.states(model)), np.log(p.ravel() / p.sum()))


def test_drift_that_is_tiny_in_each_of_many_layers_is_noticed():
    model = sq.compile(sq.regions.chain(500), sq.Categorical(2), width=2, dtype="float32")
    grown = jax.tree.map(lambda weight: weight * (1 + 4e-6), model)
    assert grown.log_norm() > 5e-3
    x = np.zeros(500)
    np.testing.assert_allclose(grown.log_prob(x), model.log_prob(x), rtol=0, atol=1e-3)


@zoo.each("real")
def test_a_conditional_of_drifted_weights_is_a_true_conditional(model):
    rng = np.random.default_rng(0)
    drifted = jax.tree.map(lambda w: w + 0.1 * rng.standard_normal(w.shape, np.float32), model)
    p = oracle.joint(drifted)
    assert abs(p.sum() - 1) > 0.05
    first = np.arange(4) == 0
    given = np.array([False, True, False, True])
    expected = p.sum(2, keepdims=True) / p.sum((0, 2), keepdims=True) * np.ones(p.shape)
    logs = drifted.log_conditional(zoo.states(model), first, given)
    zoo.assert_close(model, np.exp(logs), expected.ravel())


def test_the_gradient_of_a_continuous_draw_is_refused_unless_it_is_stopped():
    model = sq.compile(sq.regions.chain(2), sq.Legendre(3), width=2)
    holes = np.array([[np.nan, 0.5]])
    for draw in [lambda m: m.sample(KEY, 4), lambda m: m.complete(KEY, holes)]:
        with pytest.raises(TypeError, match="has no gradient"):
            jax.eval_shape(jax.grad(lambda m, draw=draw: draw(m).sum()), model)

    def score_function(m):
        return m.log_prob(jax.lax.stop_gradient(m).sample(KEY, 4)).sum()

    gradient = jax.eval_shape(jax.grad(score_function), model)
    assert jax.tree.structure(gradient) == jax.tree.structure(model)
