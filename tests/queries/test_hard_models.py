"""Badly scaled, sparse and drifted models, with every query and transformation.

The models are in single precision. The oracle enumerates in double precision, whose range holds
every probability here.
"""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import oracle
import pytest
from statistics_of_draws import KEY

import squnitary as sq

GRAPH = sq.regions.random_tree(5, seed=2)
STATES = np.indices([2] * 5).reshape(5, -1).T.astype(np.float32)
ROWS = oracle.every_marginal(np.ones([2] * 5))[0].astype(np.float32)
GIVEN = np.array([True, False, True, False, False])
SEEDS = st.integers(0, 10**6)


def circuit_of(product="kronecker"):
    return sq.circuit.build(GRAPH, sq.Categorical(2), width=2, product=product, unitary=False)


def badly_scaled(seed, product="kronecker"):
    """Sparse free weights, with each unit in a scale of its own between 2⁻³⁵ and 2³⁵."""
    circuit = circuit_of(product)
    generator = np.random.default_rng(seed)
    weights = oracle.random_weights(circuit, seed, unitary=False)
    scales = {}
    for index, layer in enumerate(circuit.layers):
        below = [scales[each] for each in layer.inputs]
        if index not in weights:
            scales[index] = np.kron(*below) if product == "kronecker" else np.multiply(*below)
            continue
        scales[index] = 2.0 ** generator.integers(-35, 36, layer.width)
        shape = weights[index].shape
        sizes = generator.choice([0, 1e-4, 1, 1], shape)
        sizes[np.arange(shape[0]), generator.integers(0, shape[1], shape[0])] = 1
        weights[index] *= sizes * scales[index][:, None] / (below[0] if below else 1)
    return sq.Model.from_layer_weights(circuit, weights, unitary=False, dtype="complex64")


def sparse(seed):
    """Unitary weights: each row is a 1, and beside it zeros or entries as small as 2⁻⁴⁰."""
    generator = np.random.default_rng(seed)
    weights = oracle.random_weights(circuit_of(), seed, unitary=False)
    for weight in weights.values():
        weight *= generator.choice([0, 2.0**-40, 2.0**-30], weight.shape)
        weight[np.arange(len(weight)), generator.permutation(weight.shape[1])[: len(weight)]] = 1j
    return sq.Model.from_layer_weights(circuit_of(), weights, dtype="complex64")


def drifted(seed):
    """Meant to be unitary, and off by anything from 1e-3 to 10."""
    size = 10.0 ** np.random.default_rng(seed).uniform(-3, 1)
    unitary, noise = (oracle.random_weights(circuit_of(), seed, each) for each in (True, False))
    weights = {layer: unitary[layer] + size * noise[layer] for layer in unitary}
    return sq.Model.from_layer_weights(circuit_of(), weights, dtype="complex64")


def drifted_mixture(seed):
    mixture = sq.Mixture([drifted(seed), sparse(seed)], [0.7, 0.3])
    return jax.tree.map(lambda array: 1.5 * array, mixture)


def amplitudes(model):
    psi = oracle.dense(model.circuit, model.layer_weights())
    hypothesis.assume(psi.any())
    return psi / np.linalg.norm(psi)


def probabilities(model):
    if isinstance(model, sq.Mixture):
        return sum(s * probabilities(m) for s, m in zip([0.7, 0.3], model.components, strict=True))
    return np.abs(amplitudes(model)) ** 2


def possible(p, rows):
    """The rows, with one that has no value in place of each that has probability zero."""
    return np.where(oracle.marginals(p, rows, ~np.isnan(rows))[:, None] > 0, rows, np.nan)


def answers(model, rows):
    """`rows` are possible."""
    posterior = model.posterior(rows)
    return {
        "log_prob": model.log_prob(STATES),
        "log_marginal": model.log_marginal(ROWS),
        "log_box": model.log_box(0, STATES),
        "posterior": posterior[3].log_prob(1),
        "probs": posterior.probs[..., 1],
        "leave_one_out": model.leave_one_out(ROWS),
        "complete": model.complete(KEY, rows),
    }


def assert_answers(found, p, rows):
    def marginals(x):
        return oracle.marginals(p, x, ~np.isnan(x))

    def replaced(x, variable, value):
        return np.where(np.arange(5) == variable, value, x)

    ones = [marginals(replaced(rows, v, 1)) * (rows[:, v] != 0) / marginals(rows) for v in range(5)]
    with np.errstate(divide="ignore", invalid="ignore"):
        rest = np.transpose([marginals(replaced(ROWS, v, np.nan)) for v in range(5)])
        expected = {
            "log_prob": np.log(p.ravel()),
            "log_marginal": np.log(marginals(ROWS)),
            "log_box": np.log(marginals(np.where(STATES == 0, 0, np.nan))),
            "posterior": np.log(ones[3]),
            "probs": np.transpose(ones),
            "leave_one_out": np.log(marginals(ROWS)[:, None] / rest) + 0 * ROWS,
        }
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=5e-3, err_msg=name)
    assert_completions(found["complete"], p, rows)


def assert_completions(drawn, p, rows):
    drawn = np.asarray(drawn)
    assert ((drawn == rows) | np.isnan(rows)).all()
    assert (p[*drawn.astype(int).T] > 1e-7 * oracle.marginals(p, rows, ~np.isnan(rows))).all()


def hadamard(seed):
    return badly_scaled(seed, "hadamard")


@pytest.mark.slow
@pytest.mark.parametrize("make", [badly_scaled, hadamard, sparse, drifted, drifted_mixture])
@hypothesis.settings(max_examples=10)
@hypothesis.given(seed=SEEDS)
def test_direct_calls(make, seed):
    model = make(seed)
    p = probabilities(model)
    rows = possible(p, ROWS)
    assert_answers(answers(model, rows), p, rows)


@pytest.mark.slow
@pytest.mark.portable
@hypothesis.settings(max_examples=10)
@hypothesis.given(seed=SEEDS)
def test_the_portable_programs_slopes_and_completions(seed):
    """tests/compiler/test_devices.py and test_lost_units.py have its other two operations."""
    model = sparse(seed)
    p = probabilities(model)
    with np.errstate(divide="ignore", invalid="ignore"):
        expected = oracle.left_out(model, STATES)
    np.testing.assert_allclose(model.leave_one_out(STATES), expected, atol=5e-3)
    rows = possible(p, ROWS)
    assert_completions(model.complete(KEY, rows), p, rows)


@pytest.mark.parametrize("make", [badly_scaled, sparse, drifted, drifted_mixture])
@hypothesis.settings(max_examples=10)
@hypothesis.given(seed=SEEDS)
def test_conditionals_samples_and_modes(make, seed):
    model = make(seed)
    p = probabilities(model)
    x = STATES[p.ravel() > 0][np.arange(32) % (p > 0).sum()]
    expected = np.log(p[*x.astype(int).T] / oracle.marginals(p, x, GIVEN))
    np.testing.assert_allclose(model.log_conditional(x, ~GIVEN, GIVEN), expected, atol=5e-3)
    counts = np.zeros(p.shape)
    np.add.at(counts, tuple(np.asarray(model.sample(KEY, 1000)).T), 1)
    assert (np.abs(counts - 1000 * p) <= 5 * np.sqrt(1000 * p) + 3 * (p > 1e-7)).all()
    best = np.asarray(model.mode(x, GIVEN, starts=1)).astype(int)
    for variable in np.flatnonzero(~GIVEN):
        assert (p[*best.T] * 1.01 >= p[*(best ^ (np.arange(5) == variable)).T]).all()
    if isinstance(model, sq.Model):
        np.testing.assert_allclose(model.amplitude(STATES), amplitudes(model).ravel(), atol=1e-4)
    if isinstance(model, sq.Model) and model.unitary:
        np.testing.assert_allclose(2 * model.log_amplitude(x).real, model.log_prob(x), atol=1e-3)


@jax.jit
def mapped_answers(models, rows):
    return jax.vmap(answers)(models, rows)


@pytest.mark.parametrize("make", [badly_scaled, sparse])
@hypothesis.settings(max_examples=5)
@hypothesis.given(seed=SEEDS)
def test_under_jit_and_vmap(make, seed):
    models = make(seed), make(seed + 1)
    tables = list(map(probabilities, models))
    rows = np.stack([possible(p, ROWS) for p in tables])
    found = mapped_answers(jax.tree.map(lambda *stacks: np.stack(stacks), *models), rows)
    for number, p in enumerate(tables):
        assert_answers({name: each[number] for name, each in found.items()}, p, rows[number])


@jax.jit
def slopes(model, direction, rows):
    def total(m):
        return m.log_marginal(rows).mean()

    pairs = zip(jax.grad(total)(model).weights, direction.weights, strict=True)
    backwards = sum((gradient * change).sum().real for gradient, change in pairs)
    return backwards, jax.jvp(total, (model,), (direction,))[1]


@pytest.mark.slow
@hypothesis.settings(max_examples=10)
@hypothesis.given(seed=SEEDS, make=st.sampled_from([badly_scaled, sparse, drifted]))
def test_derivatives_in_both_modes(seed, make):
    model = sq.Model(make(seed).weights, circuit_of(), unitary=False)
    rows = possible(probabilities(model), ROWS)
    generator = np.random.default_rng(seed)
    # Each entry changes in proportion to itself, since their scales differ so.
    direction = jax.tree.map(lambda w: w * generator.standard_normal(w.shape, np.float32), model)

    def total(step):
        pairs = zip(model.weights, direction.weights, strict=True)
        stacks = tuple(np.asarray(w, complex) + step * np.asarray(d, complex) for w, d in pairs)
        p = probabilities(sq.Model(stacks, model.circuit, False))
        return np.log(oracle.marginals(p, rows, ~np.isnan(rows))).mean()

    expected = (total(1e-6) - total(-1e-6)) / 2e-6
    np.testing.assert_allclose(slopes(model, direction, rows), expected, rtol=2e-3, atol=2e-3)
