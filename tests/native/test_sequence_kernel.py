"""A tied chain's likelihood and gradient on both back ends, beside products of plain matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo

import squnitary as sq
from squnitary._compiler.native import library

nan = np.nan


def log_probs(model, x):
    """By the density matrix, in double precision. Each step is normalised as the model's are."""
    width = model.start.shape[1]
    matrices = np.asarray(model.transition, complex).reshape(width, -1, width).swapaxes(0, 1)
    start = np.asarray(model.start, complex)
    logs = np.zeros(len(x))
    for number, row in enumerate(x):
        density = start.conj().T @ start
        for symbol in row:
            terms = matrices.conj().mT @ density @ matrices
            density = terms.sum(0) if np.isnan(symbol) else terms[int(symbol)]
            density = density / np.trace(terms.sum(0))
            logs[number] += np.log(np.trace(density).real)
            density /= np.trace(density)
    return logs


def case(width, dtype, rows=21, seed=0):
    """Weights that have drifted, rows of several lengths, and gaps in every third row."""
    rng = np.random.default_rng(seed)
    model = sq.SequenceModel(sq.Categorical(4), width=width, dtype=dtype)
    model = jax.tree.map(lambda w: w * rng.uniform(0.7, 1.3, w.shape).astype(np.float32), model)
    x = rng.integers(4, size=(rows, 12)).astype(np.float32)
    x[np.arange(12) >= rng.integers(13, size=(rows, 1))] = nan
    x[::3][rng.random(x[::3].shape) < 0.3] = nan
    return model, x, rng.uniform(-1, 2, rows).astype(np.float32)


@jax.jit
@jax.value_and_grad
def weighted_total(model, x, weights):
    return model.log_prob(x) @ weights


@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        (1, "complex64"),
        (5, "float32"),
        (19, "complex64"),
        (50, "complex128"),
        pytest.param(5, "complex64", marks=pytest.mark.portable),
    ],
)
def test_ragged_rows_with_gaps_have_their_likelihood_and_its_gradient(width, dtype):
    with jax.enable_x64(dtype == "complex128"):
        model, x, weights = case(width, dtype)
        zoo.assert_close(model, model.log_prob(x), log_probs(model, x))
        total, gradient = weighted_total(model, x, weights)
        assert total == pytest.approx(log_probs(model, x) @ weights, rel=1e-4)
        zoo.assert_gradient(model, gradient, lambda m: log_probs(m, x) @ weights)


def test_a_gap_is_summed_over_with_any_basis():
    model = sq.SequenceModel(sq.Cosine(4, 3), width=3)
    filled = [[1, a, 2, b, 0] for a in range(4) for b in range(4)]
    expected = jax.nn.logsumexp(model.log_prob(filled))
    assert model.log_prob([1, nan, 2, nan, 0, nan]) == pytest.approx(float(expected), rel=1e-5)


@zoo.on_both_back_ends
def test_a_class_that_trails_by_far_comes_back_after_a_gap(_backend):
    matrices = np.sqrt([np.diag([0.99, 0.01]), np.diag([0.01, 0.99])])
    model = sq.SequenceModel.from_weights(sq.Categorical(2), np.sqrt([0.5, 0.5]), matrices)
    expected = 200 * np.log(0.01) + 300 * np.log(0.99) + np.log(0.5)
    assert model.log_prob([0] * 200 + [nan] + [1] * 300) == pytest.approx(expected, rel=1e-5)


def test_the_trainers_gradient_is_alike_on_both_back_ends():
    """It is clipped, and takes Σ AA† to be I."""
    _, x, weights = case(5, "complex64")
    model = sq.SequenceModel(sq.Categorical(4), width=5)

    def total(model, x):
        return model._log_likelihood(x, complete=True, clip=1.2, on_manifold=True) @ weights

    native = jax.jit(jax.grad(total))(model, x)
    with library.chosen("portable"):
        portable = jax.jit(jax.grad(total))(model, x)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-3), native, portable)
    assert abs(native.start - weighted_total(model, x, weights)[1].start).max() > 0.1


def test_vmap_and_forward_mode():
    model, x, weights = case(5, "float32")
    zoo.assert_close(model, jax.jit(jax.vmap(model.log_prob))(x), log_probs(model, x))
    each = jax.jit(jax.vmap(jax.grad(sq.SequenceModel.log_prob), (None, 0)))(model, x)
    total = weighted_total(model, x, weights)[1]
    np.testing.assert_allclose(
        jnp.tensordot(weights, each.transition, 1), total.transition, atol=1e-3
    )
    direction = jax.tree.map(jnp.cos, model)
    _, change = jax.jvp(lambda m: m.log_prob(x[1:3]), (model,), (direction,))
    expected = sum(
        jax.tree.leaves(jax.tree.map(lambda g, d: (g[1:3] * d).sum((1, 2)), each, direction))
    )
    np.testing.assert_allclose(change, expected, rtol=1e-3, atol=1e-3)


def test_fit_learns_from_sequences_with_gaps():
    rng = np.random.default_rng(0)
    x = ((rng.integers(3, size=(400, 1)) + np.arange(16)) % 3).astype(float)
    holed = np.where(rng.random(x.shape) < 0.3, nan, x)
    start = sq.SequenceModel(sq.Categorical(3), width=4)
    model, _ = sq.fit(start, holed, epochs=15, batch_size=64, progress=False)
    assert -model.log_prob(x).mean() < np.log(3) + 0.3
