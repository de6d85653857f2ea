"""The kernels on widths and batches that fill their tiles unevenly, beside a dense tensor.

The zoo's models are narrower than a register, and too small to be divided among threads.
"""

import jax
import numpy as np
import oracle
import pytest
import zoo
from scipy.stats import chi2

import squnitary as sq
from squnitary._compiler.native import sweeps
from squnitary.circuit import Circuit, Input, Kronecker, Sum
from squnitary.layers import LowRank, Monarch

regions = sq.regions
CASES = {
    "Kronecker": (regions.balanced_tree(4), [5, 4, 6, 5], 19, "complex64", {}),
    "whole registers": (regions.balanced_tree(4), [16, 8, 4, 16], 16, "complex64", {}),
    "real, whole registers": (regions.multi_split(2, 2), [16] * 4, 8, "float64", {}),
    "real chain": (regions.chain(8), [3] * 8, 21, "float32", {}),
    "Hadamard": (regions.chain(3), [18, 17, 19], 17, "complex128", {"product": "hadamard"}),
    "free": (regions.balanced_tree(4), [3, 2, 4, 3], 11, "complex64", {"unitary": False}),
    "free Hadamard": (
        regions.random_tree(5, seed=0),
        [3] * 5,
        70,
        "float64",
        {"unitary": False, "product": "hadamard"},
    ),
    "Monarch": (regions.balanced_tree(4), [6, 3, 6, 4], 18, "complex64", {"sums": Monarch(3)}),
    "wide free Monarch": (
        regions.chain(3),
        [3] * 3,
        129,
        "complex128",
        {"unitary": False, "product": "hadamard", "sums": Monarch(3)},
    ),
    "free low rank": (
        regions.chain(4),
        [3] * 4,
        7,
        "float64",
        {"unitary": False, "sums": LowRank(3)},
    ),
    "forked": (regions.multi_split(2, 2), [8] * 4, 9, "complex128", {}),
}
ROWS = 301


@pytest.fixture(scope="module", params=CASES)
def case(request):
    """A model, its probabilities, and rows that it draws."""
    graph, states, width, dtype, options = CASES[request.param]
    with jax.enable_x64(np.finfo(dtype).bits == 64):
        model = zoo.built(graph, list(map(sq.Categorical, states)), dtype, width, **options)
        p = oracle.joint(model)
        drawn = np.random.default_rng(0).choice(p.size, ROWS, p=p.ravel() / p.sum())
        yield model, p, np.transpose(np.unravel_index(drawn, p.shape)).astype(float)


def with_holes(x):
    return np.where(np.random.default_rng(1).random(x.shape) < 0.35, np.nan, x)


def log_marginals(model, x):
    """Of a table with a further entry on each axis for its sum."""
    p = oracle.joint(model)
    index = np.where(np.isnan(x), p.shape, x).astype(int)
    return np.log(oracle.every_marginal(p)[1].reshape(np.add(p.shape, 1))[tuple(index.T)])


def test_the_kernels_are_installed(case):
    assert case[0].plan.backend == "native"


@pytest.mark.parametrize("has_holes", [False, True])
def test_likelihoods_and_their_gradients(case, has_holes):
    model, _, x = case
    x = with_holes(x) if has_holes else x
    query = sq.Model.log_marginal if has_holes else sq.Model.log_prob
    counts = np.random.default_rng(2).normal(size=ROWS)

    def total(model):
        logs = query(model, x)
        return logs @ counts.astype(logs.dtype), logs

    gradient, logs = jax.jit(jax.grad(total, has_aux=True))(model)
    zoo.assert_close(model, logs, log_marginals(model, x))
    zoo.assert_gradient(
        model, gradient, lambda m: log_marginals(m, x) @ counts, has_holes and model.unitary
    )


def test_a_single_row(case):
    model, p, x = case
    zoo.assert_close(model, model.log_prob(x[0]), np.log(p[tuple(x[0].astype(int))]))


def test_posteriors_and_values_left_out(case):
    model, _, x = case
    x = with_holes(x)[:42]
    zoo.assert_close(model, model.posterior(x)[1].probs, oracle.posteriors(model, x, 1))
    zoo.assert_close(
        model, np.nan_to_num(model.leave_one_out(x)), np.nan_to_num(oracle.left_out(model, x))
    )


def test_completions_of_each_mask(case):
    model, p, x = case
    variables = np.arange(p.ndim)
    masks = [variables < 0, variables == 0, variables % 2 == 1, variables < p.ndim - 2]
    count = 4000 if max(model.circuit.weight_shapes.values())[0] < 100 else 400
    drawn = model.complete(jax.random.key(0), x[0], np.tile(masks, (count, 1)))
    for number, mask in enumerate(masks):
        counts = np.zeros(p.shape)
        np.add.at(counts, tuple(np.asarray(drawn, int)[number :: len(masks)].T), 1)
        expected = oracle.restrict(p, x[0], mask)
        assert not counts[expected == 0].any()
        # Cells are pooled in the order of their probability, so that each pool is well filled.
        order = np.argsort(expected, axis=None)
        shares = expected.ravel()[order] / expected.sum()
        pools = np.unique((np.cumsum(shares) * 19.99).astype(int), return_inverse=True)[1]
        wanted = count * np.bincount(pools, shares)
        found = np.bincount(pools, counts.ravel()[order])
        is_used = wanted > 0
        statistic = (np.square(found - wanted)[is_used] / wanted[is_used]).sum()
        assert chi2.sf(statistic, is_used.sum() - 1) > 1e-4


@zoo.each("curves", "curved u4")
def test_the_gradient_by_continuous_values_is_native_too(model):
    x = np.random.default_rng(0).uniform(0.1, 1.9, (5, model.num_variables))
    is_continuous = np.array([isinstance(basis, sq.bases.Continuous) for basis in model.bases])
    x = np.where(is_continuous, x, 1)

    def expected(model, x):
        return 2 * np.log(np.abs(oracle.amplitude(model.circuit, model.layer_weights(), x)))

    both = jax.jit(jax.grad(lambda model, x: model.log_prob(x).sum(), (0, 1)))
    assert both.lower(model, x).as_text().count("@squnitary_sweep") == 3
    by_weights, by_values = both(model, x)
    zoo.assert_gradient(model, by_weights, lambda model: expected(model, x).sum())
    steps = 1e-6 * np.diag(is_continuous)
    slopes = [(expected(model, x + step) - expected(model, x - step)) / 2e-6 for step in steps]
    np.testing.assert_allclose(by_values, np.transpose(slopes), rtol=1e-3, atol=1e-4)


def test_rows_whose_tables_take_several_calls(monkeypatch, x64):
    bases = [sq.Legendre(3, 0, 2), sq.Categorical(2), sq.Fourier(2, 0, 1)]
    model = zoo.built(regions.chain(3), bases, unitary=False)
    x = np.array([[np.nan, 1, 0.3], [0.5, np.nan, np.nan], [np.nan, 0, np.nan]] * 2)[:5]
    upper = np.linspace(0.4, 1.5, 5)[:, None] * np.ones(3)
    points = sum(basis.size * len(basis.quadrature()[0]) for basis in bases[::2])
    monkeypatch.setattr(sweeps, "_TABLE_SIZE", 2 * points)

    def expected(model):
        rules = [oracle.rules(model, row, -np.inf, own) for row, own in zip(x, upper, strict=True)]
        return np.log([oracle.integral(model, own) for own in rules])

    logs, pull_back = jax.vjp(lambda model: model.log_marginal(x, upper=upper), model)
    zoo.assert_close(model, logs, expected(model))
    zoo.assert_gradient(model, pull_back(np.ones(5))[0], lambda m: expected(m).sum())
    drawn = np.asarray(jax.jit(lambda key: model.complete(key, x, upper=upper))(jax.random.key(0)))
    assert (np.where(np.isnan(x), drawn <= upper, drawn == x)).all()


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_one_row_that_needs_the_widest_numbers_among_ordinary_ones(dtype):
    """Two classes of coins. Half of the odd row favours one class by far more than 2¹⁰²²."""
    length = 600
    circuit = sq.circuit.build(
        regions.chain(length), sq.Categorical(2), width=2, product="hadamard", unitary=False
    )
    coins = np.array([[1e-4, 1 - 1e-4], [1 - 1e-4, 1e-4]])
    weights = {layer: np.eye(2) for layer in circuit.weight_shapes}
    weights |= {layer: np.sqrt(coins) for [layer] in circuit.input_layers}
    weights[circuit.root] = np.ones((1, 2))
    x = np.tile(np.arange(length) % 2, (70, 1))
    x[41] = np.arange(length) < length // 2
    with jax.enable_x64(dtype == "complex128"):
        model = sq.Model.from_layer_weights(circuit, weights, unitary=False, dtype=dtype)
        logs = model.log_prob(x)
    # Every row has as many ones as zeros, so both classes give it one amplitude. They are all but
    # orthogonal, so Z is 2.
    np.testing.assert_allclose(logs, length / 2 * np.log(coins[0].prod()) + np.log(2), rtol=1e-6)


@pytest.mark.parametrize("length", [20, 150])
def test_a_term_that_trails_by_more_than_the_range(length):
    """A sum of two products of coins, whose inputs are orthogonal."""
    coins = np.array([[1e-6, 1 - 1e-6], [1 - 1e-6, 1e-6]])
    layers, weights, branches = [], {}, []
    for branch in range(2):
        for variable in range(length):
            weights[len(layers)] = np.sqrt(coins[branch : branch + 1]) * [1, (-1) ** branch]
            layers.append(Input(variable, 1))
        layers.append(Kronecker(range(len(layers) - length, len(layers))))
        branches.append(len(layers) - 1)
    weights[len(layers)] = np.array([[0.6, 0.8]])
    circuit = Circuit([*layers, Sum(branches, 1)], [sq.Categorical(2)] * length)
    model = sq.Model.from_layer_weights(circuit, weights, dtype="float32")
    x = np.repeat([[1.0], [0.0]], length, 1)
    logs, pull_back = jax.vjp(lambda model: model.log_prob(x), model)
    np.testing.assert_allclose(logs, np.log([0.36, 0.64]), atol=1e-3)
    to_root = pull_back(np.float32([1, 0]))[0].weights[-1]
    np.testing.assert_allclose(to_root.ravel(), [2 / 0.6, 0], atol=1e-4)
    x[:, 0] = np.nan
    np.testing.assert_allclose(model.log_marginal(x), np.log([0.36, 0.64]), atol=1e-3)
    drawn = np.asarray(model.sample(jax.random.key(0), 400))
    assert (drawn == drawn[:, :1]).all(1).mean() > 0.99
    assert drawn.mean() == pytest.approx(0.36, abs=0.08)
