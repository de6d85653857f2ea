"""The Rosenblatt transform equals ratios of integrals, and `from_uniform` undoes it."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import zoo
from scipy import special

import squnitary as sq


def by_quadrature(model, row, order):
    levels = np.empty(len(row))
    given = np.full(len(row), np.nan)
    for variable in order:
        upper = np.where(np.arange(len(row)) == variable, row, np.inf)
        below = oracle.integral(model, oracle.rules(model, given, upper=upper))
        total = oracle.integral(model, oracle.rules(model, given))
        given[variable] = row[variable]
        if isinstance(model.bases[variable], sq.bases.Discrete):
            below -= oracle.integral(model, oracle.rules(model, given)) / 2
        levels[variable] = below / total
    return levels


@pytest.mark.slow
@zoo.each("curves")
def test_it_is_the_conditional_cdfs_and_has_an_inverse(model):
    u = np.random.default_rng(0).random((8, 4))
    x = np.asarray(model.from_uniform(u))
    expected = [by_quadrature(model, row, range(4)) for row in x]
    np.testing.assert_allclose(model.to_uniform(x), expected, atol=1e-9)
    np.testing.assert_allclose(np.delete(expected, 1, 1), np.delete(u, 1, 1), atol=1e-9)
    np.testing.assert_allclose(model.from_uniform(np.array(expected)), x, atol=1e-7)
    with pytest.raises(ValueError, match="Row 1 has probability zero"):
        model.to_uniform(np.where(np.arange(8)[:, None] == 1, [0, 0, 9, 0], x))


@pytest.mark.slow
def test_free_hadamard_weights_in_another_order_and_their_gradients(x64):
    graph = sq.regions.from_nested(((2, 0), 1))
    circuit = sq.circuit.build(graph, sq.Legendre(4), width=3, product="hadamard", unitary=False)
    model = zoo.weighted(circuit, unitary=False)
    u = np.random.default_rng(0).random((3, 3))
    weights = np.arange(9.0).reshape(3, 3)

    def total(model, u):
        x = model.from_uniform(u)
        return (x * weights).sum(), x

    (by_weights, by_levels), x = jax.jit(jax.grad(total, (0, 1), has_aux=True))(model, u)
    x = np.asarray(x)

    def levels(model, x):
        return np.array([by_quadrature(model, row, [2, 0, 1]) for row in x])

    np.testing.assert_allclose(levels(model, x), u, atol=1e-9)
    # Differentiating levels(model, x) = u gives both gradients from those of the levels.
    steps = 1e-6 * np.eye(3)
    slopes = np.stack([levels(model, x + s) - levels(model, x - s) for s in steps], 1) / 2e-6
    expected = np.linalg.solve(slopes, weights[..., None])[..., 0]
    np.testing.assert_allclose(by_levels, expected, rtol=1e-5, atol=1e-6)
    zoo.assert_gradient(model, by_weights, lambda m: -(expected * levels(m, x)).sum())


def test_a_long_chain_in_single_precision_gives_its_own_samples_uniform_levels():
    model = sq.compile(sq.regions.chain(300), sq.Fourier(5), width=3)
    levels = np.asarray(model.to_uniform(model.sample(jax.random.key(0), 64)))
    assert abs(np.sort(levels.ravel()) - np.linspace(0, 1, levels.size)).max() < 0.015
    assert abs(np.corrcoef(levels[:, 1:].ravel(), levels[:, :-1].ravel())[0, 1]) < 0.03


@pytest.mark.slow
def test_minimize_fits_an_unnormalised_density():
    def log_target(x):  # its integral is 2π · 0.5
        return -(x[:, 0] ** 2 + ((x[:, 1] - x[:, 0]) / 0.5) ** 2) / 2

    u = np.random.default_rng(0).random((512, 2))

    def divergence(model):
        x = model.from_uniform(u)
        return (model.log_prob(x) - log_target(x)).mean()

    start = sq.compile(sq.regions.chain(2), sq.Hermite(8), width=4)
    start = sq.initialize(start, np.random.default_rng(1).normal(size=(500, 2)))
    model, _ = sq.minimize(start, divergence, steps=60, progress=False)
    x = model.sample(jax.random.key(0), 4000)
    assert jnp.exp(log_target(x) - model.log_prob(x)).mean() == pytest.approx(np.pi, rel=0.03)


@zoo.each("u4")
def test_only_a_tree_and_levels_from_0_to_1(model):
    with pytest.raises(ValueError, match="needs a tree"):
        model.from_uniform(np.zeros(4))
    with pytest.raises(ValueError, match="from 0 to 1, but has 1.5 in row 0"):
        zoo.get("tree").from_uniform([0, 0, 1.5, 0])


def test_a_class_that_trails_beyond_the_floats_decides_the_later_levels():
    """Two classes of biased coins. The row favours the first for 60 tosses, and then the second."""
    probs = np.array([[0.99, 0.01], [0.01, 0.99]])
    tensors = [np.einsum("cs,cd->csd", np.sqrt(probs), np.eye(2))] * 130
    tensors[0], tensors[-1] = tensors[0].sum(0, keepdims=True), tensors[-1].sum(2, keepdims=True)
    model = sq.networks.from_mps(tensors, dtype="float32")
    row = (np.arange(130) >= 60).astype(int)
    logs = np.log(probs[:, row])
    before = special.softmax(logs.cumsum(1) - logs, 0)
    tails = probs[:, 0] @ before
    np.testing.assert_allclose(model.to_uniform(row), (tails + row) / 2, atol=1e-4)
