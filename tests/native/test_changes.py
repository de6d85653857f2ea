"""The kernels for tangents, for the gradient by soft evidence, and for the blocks of charges."""

import jax
import numpy as np
import oracle
import pytest
import zoo

import squnitary as sq
from squnitary._compiler.native import plan


def log_probs(model, x):
    p = oracle.joint(model)
    return np.log(p[tuple(x.astype(int).T)])


@zoo.each("tree", "hadamard", "free", "u4", "by hand", "mixture")
def test_the_tangent_of_log_prob_is_native(model):
    x = zoo.states(model)[::3]
    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda w: rng.normal(size=w.shape).astype(w.dtype), model)
    change = jax.jit(lambda m, d: jax.jvp(lambda m: m.log_prob(x), (m,), (d,))[1])
    assert "counts = dense<[4," in change.lower(model, direction).as_text()

    def moved(step):
        return jax.tree.map(lambda w, d: np.asarray(w, complex) + step * d, model, direction)

    with jax.enable_x64(True):
        expected = (log_probs(moved(1e-6), x) - log_probs(moved(-1e-6), x)) / 2e-6
    np.testing.assert_allclose(change(model, direction), expected, rtol=2e-3, atol=2e-3)


def test_the_tangent_of_drifted_weights_includes_that_of_z():
    """Scaling all weights changes no probability."""
    model = jax.tree.map(lambda w: 1.1 * w, zoo.get("real"))
    x = zoo.states(model)[::3]
    change = jax.jit(lambda m: jax.jvp(lambda m: m.log_prob(x), (m,), (m,))[1])(model)
    np.testing.assert_allclose(change, 0, atol=1e-3)


@pytest.mark.parametrize("grown", [False, True])
def test_a_charged_model_runs_by_blocks(grown):
    model = sq.compile(sq.regions.balanced_tree(12), sq.Categorical(2), width=16, total=6)
    model = sq.grow(model, 24) if grown else model
    model = jax.tree.map(lambda w: w + 0.1, model).project()
    layers = [
        i for i, layer in enumerate(model.circuit.layers) if isinstance(layer, sq.circuit.Sum)
    ]
    assert any(plan._sectors(model.circuit, layer) for layer in layers)
    x = np.asarray(model.sample(jax.random.key(0), 40), float)

    def expected(model):
        return 2 * np.log(abs(oracle.amplitude(model.circuit, model.layer_weights(), x)))

    zoo.assert_close(model, model.log_prob(x), expected(model))
    gradient = jax.jit(jax.grad(lambda m: m.log_prob(x).sum()))(model)
    with jax.enable_x64(True):
        zoo.assert_gradient(model, gradient, lambda m: expected(m).sum())
