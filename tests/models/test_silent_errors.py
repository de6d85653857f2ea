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
from squnitary.models import archive, files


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


@zoo.each("real")
def test_queries_saving_and_loading_say_when_weights_are_far_from_unitary(model, tmp_path):
    x = zoo.states(model)
    doubled = jax.tree.map(lambda stack: 2 * stack, model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.log_prob(x)
        sq.save(model, tmp_path / "good.npz")
    with pytest.warns(RuntimeWarning, match="far from unitary: .* by 3. Its probabilities"):
        doubled.log_prob(x)
    with pytest.warns(RuntimeWarning, match="gets their projection"):
        sq.save(doubled, tmp_path / "projected.npz")
    with archive.opened(tmp_path / "good.npz", files.FORMAT) as file:
        arrays = {"weights_0": 2 * file.array("weights_0", "float32")}
        archive.write(tmp_path / "doubled.npz", file.header(), arrays, files.FORMAT)
    with pytest.warns(RuntimeWarning, match="in .*doubled.npz are far from unitary"):
        sq.load(tmp_path / "doubled.npz")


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
