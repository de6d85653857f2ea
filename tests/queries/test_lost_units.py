"""Models in which a unit trails far behind the others, and matters all the same."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import oracle
import pytest
import zoo
from scipy.special import logsumexp
from statistics_of_draws import KEY, PASSES, chi_square

import squnitary as sq
from squnitary._compiler.evidence import Evidence, Given
from squnitary._compiler.portable import operations
from squnitary._compiler.portable.contractions import Scaling
from squnitary._compiler.program import BackEnd

pytestmark = pytest.mark.xdist_group("lost_units")
AGREES = 0.99


def two_classes(bits, label_first=True, dtype="complex64"):
    """A label, and bits that each equal it with probability 0.99."""
    site = np.zeros((2, 2, 2))
    for label in range(2):
        site[label, :, label] = np.sqrt(np.where(np.arange(2) == label, AGREES, 1 - AGREES))
    tensors = [np.eye(2)[None], *[site] * (bits - 1), site.sum(2, keepdims=True)]
    if not label_first:
        tensors = [tensor.transpose(2, 1, 0) for tensor in reversed(tensors)]
    return sq.networks.from_mps(tensors, dtype=dtype)


def log_joint(bits):
    """(…, 2): with each label, for bits that may be missing."""
    agreements = np.stack([np.sum(bits == label, -1) for label in range(2)], -1)
    return np.log(0.5) + agreements * np.log(AGREES) + agreements[..., ::-1] * np.log(1 - AGREES)


def runs(*lengths):
    """Zeros and ones in turn."""
    return np.concatenate([np.full(length, n % 2, float) for n, length in enumerate(lengths)])


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_units_that_trail_by_several_ranges_of_a_double_each_come_back(dtype):
    """Five classes emit ones at different rates. A run of zeros spreads them over 2^9000."""
    rates = np.array([1e-8, 1e-5, 1e-2, 0.5, 1 - 2.0**-20])
    roots = np.sqrt(np.stack([1 - rates, rates], 1))
    site = np.einsum("cs,cd->csd", roots, np.eye(5))
    tensors = [site.sum(0, keepdims=True), *[site] * 898, site.sum(2, keepdims=True)]
    model = sq.networks.from_mps(tensors, dtype=dtype)
    ones = np.array([0, 1, 9, 450, 899])
    x = (np.arange(900) >= 900 - ones[:, None]).astype(float)
    by_class = np.outer(900 - ones, np.log(roots[:, 0])) + np.outer(ones, np.log(roots[:, 1]))
    log_z = logsumexp(900 * np.log(roots @ roots.T))
    np.testing.assert_allclose(model.log_prob(x), 2 * logsumexp(by_class, 1) - log_z, 1e-4, 2e-3)


def flag_rows(monkeypatch, is_flagged):
    """Have the portable program repeat these rows. No other test traces the circuits that do."""
    lost_rows = operations.lost_rows

    def flags(numbers):
        is_watched = any(leaf.dtype == bool for leaf in jax.tree.leaves(numbers))
        return is_flagged(np.arange(len(lost_rows(numbers)))) & is_watched

    monkeypatch.setattr(operations, "lost_rows", flags)


BITS = np.array([runs(20, 40), runs(0, 29, 31), runs(60), runs(*[1] * 60), runs(30, 30)])
UNLABELLED = np.column_stack([np.full(len(BITS), np.nan), BITS])


def test_a_marginal_keeps_the_class_that_trails():
    model = two_classes(60)
    expected = logsumexp(log_joint(BITS), 1)
    assert expected[0] == pytest.approx(-93.20, abs=0.01)
    np.testing.assert_allclose(model.log_marginal(UNLABELLED), expected, rtol=1e-5)


def test_its_posterior_is_right_even_below_the_smallest_float():
    posterior = two_classes(60).posterior(UNLABELLED)
    expected = log_joint(BITS) - logsumexp(log_joint(BITS), 1, keepdims=True)
    np.testing.assert_allclose(posterior.log_evidence, logsumexp(log_joint(BITS), 1), rtol=1e-5)
    np.testing.assert_allclose(posterior[0].probs, np.exp(expected), atol=1e-4)
    np.testing.assert_allclose(posterior[0].log_prob([[0], [1]]).T, expected, atol=1e-3)


def test_a_conditioned_model_keeps_the_class_that_trails():
    label = two_classes(60).condition(UNLABELLED[0])
    expected = log_joint(BITS[0]) - logsumexp(log_joint(BITS[0]))
    np.testing.assert_allclose(2 * np.log(np.abs(label.weights[0][0, 0])), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.portable
def test_the_environments_of_a_marked_row_are_those_of_any_other(monkeypatch):
    model = zoo.built(sq.regions.chain(2), [sq.Legendre(3), sq.Categorical(3)], "complex64", 2)
    flag_rows(monkeypatch, lambda rows: rows >= 0)
    x = np.array([[np.nan, 1], [0.3, np.nan]])
    likelihoods = {1: np.array([0.2, 1, 0.5])}
    mean, probs = jax.jit(
        lambda m: [(p := m.posterior(x, likelihoods=likelihoods))[0].mean(), p[1].probs]
    )(model)
    masses = oracle.integral(model, rules := oracle.rules(model, x[0]), keep=0)
    zoo.assert_close(model, mean[0], rules[0][0] @ masses / masses.sum())
    masses = oracle.integral(model, oracle.rules(model, x[1]), keep=1) * likelihoods[1]
    zoo.assert_close(model, probs[1], masses / masses.sum())


@pytest.mark.slow
@pytest.mark.portable
def test_the_gradient_of_a_marked_row_is_that_of_any_other(monkeypatch):
    bases = [sq.Legendre(2), sq.Legendre(2)]
    model = zoo.built(sq.regions.chain(2), bases, "float32", 2, unitary=False)
    flag_rows(monkeypatch, lambda rows: rows != 1)
    x = np.array([[np.nan, 0.7], [0.3, np.nan], [0.2, 0.5]])

    def expected(model, x=x):
        return sum(np.log(oracle.integral(model, oracle.rules(model, row))) for row in x)

    by_weights, by_x = jax.jit(jax.grad(lambda m, x: m.log_marginal(x).sum(), (0, 1)))(model, x)
    zoo.assert_gradient(model, by_weights, expected)
    step = np.where(np.isnan(x), 0, [[1, 2], [3, 4], [5, 6]])
    slope = (expected(model, x + 1e-6 * step) - expected(model, x - 1e-6 * step)) / 2e-6
    assert (by_x * step).sum() == pytest.approx(slope, rel=1e-3)


@pytest.mark.slow
@zoo.on_both_back_ends
def test_a_trace_and_a_clip_change_no_value(_backend):
    model = two_classes(60, label_first=False)
    x = np.column_stack([BITS, np.zeros(len(BITS))])

    def total(m):
        logs = m.log_prob(x, clip=4)
        return logs.sum(), logs

    gradient, logs = jax.jit(jax.grad(total, has_aux=True))(model)
    np.testing.assert_allclose(logs, log_joint(BITS)[:, 0], rtol=1e-5)
    assert all(np.isfinite(part).all() for part in gradient.weights)


def test_a_traced_posterior_is_right_below_the_smallest_float():
    label = jax.jit(lambda m: m.posterior(UNLABELLED)[0].log_prob([[0], [1]]))(two_classes(60))
    expected = log_joint(BITS) - logsumexp(log_joint(BITS), 1, keepdims=True)
    np.testing.assert_allclose(label.T, expected, atol=1e-3)


@pytest.mark.slow
def test_a_jitted_marginal_is_right_after_it_has_served_in_a_loss():
    marginal = jax.jit(lambda m: m.log_marginal(UNLABELLED[0]))
    dense = sq.compile(two_classes(60).circuit)
    sq.minimize(dense, lambda m: -marginal(m), steps=1, progress=False)
    assert float(marginal(two_classes(60))) == pytest.approx(-93.20, abs=0.01)


def test_the_climb_of_mode_sees_the_class_that_a_value_rules_out():
    rows = UNLABELLED[:2].copy()
    rows[:, 1] = np.nan
    np.testing.assert_array_equal(two_classes(60).mode(rows, starts=1)[:, :2], [[1, 1], [0, 0]])


def test_completions_come_from_the_class_that_trailed():
    rows = np.tile(UNLABELLED[4], (400, 1))
    rows[:, [1, 60]] = np.nan  # which leaves both classes equally likely
    rows[:100] = UNLABELLED[0]
    # The label rules out the class that all the bits favour.
    rows[100:200] = np.r_[0, np.nan, runs(0, 59)]
    drawn = np.asarray(two_classes(60).complete(KEY, rows))
    assert (drawn[:100, 0] == 1).all()
    assert chi_square(drawn[100:200, [1]], np.array([AGREES, 1 - AGREES])) > PASSES
    cells = np.indices((2, 2)).reshape(2, -1).T
    p = np.exp(log_joint(cells)).T.reshape(2, 2, 2)
    assert chi_square(drawn[200:, [0, 1, 60]], p) > PASSES


def test_a_value_left_out_is_weighed_against_the_class_that_it_rules_out():
    bits = np.array([runs(0, 60), runs(41, 19), runs(0, 15, 45)])
    logs = two_classes(60).leave_one_out(np.column_stack([np.zeros(3), bits]))
    np.testing.assert_allclose(
        logs[:, 0], log_joint(bits)[:, 0] - logsumexp(log_joint(bits), 1), atol=1e-3
    )
    np.testing.assert_allclose(logs[:, 1:], np.log(np.where(bits, 1 - AGREES, AGREES)), atol=1e-3)


def test_complete_rows_and_their_gradient_under_a_trace_in_double_precision(x64):
    model = two_classes(510, label_first=False, dtype="complex128")
    bits = np.array([runs(0, 400, 110), runs(*[1] * 510)])
    x = np.column_stack([bits, [0, 0]])
    expected = log_joint(bits)[:, 0]

    def total(m):
        return 2 * jax.vmap(m.log_amplitude)(x).real.sum(), jax.vmap(m.log_prob)(x)

    gradient, logs = jax.jit(jax.grad(total, has_aux=True))(model)
    np.testing.assert_allclose(logs, expected, rtol=1e-10)
    # ψ is linear in each matrix, so scaling one by 1 + ε adds 2ε to the log of each of two rows.
    for weight, part in zip(model.weights, gradient.weights, strict=True):
        np.testing.assert_allclose((np.asarray(weight) * part).sum((1, 2)).real, 4, rtol=1e-9)


def test_only_the_rows_in_which_a_unit_underflows_are_flagged():
    program = two_classes(30)._program
    rows = np.column_stack([[np.nan, 0, np.nan], [runs(4, 5, 11, 10), runs(*[1] * 30), runs(30)]])
    given = Given(Evidence(np.float32(rows.T)), np.isnan(rows.T))

    @jax.jit
    def flags(program, given):
        sweep = operations.Run.of(BackEnd(), program, given).sweep(given, Scaling.SHARED)
        return operations.root_of(sweep, sweep.up())[1]

    np.testing.assert_array_equal(flags(program, given), [False, False, True])


def test_a_component_counts_even_if_its_probability_is_below_the_floats():
    coins = [sq.networks.from_mps([np.eye(2)[None, :, [side]]]) for side in range(2)]
    assert sq.Mixture(coins, [1, 1e-60]).log_prob([1]) == pytest.approx(np.log(1e-60))


@hypothesis.given(power=st.integers(-30, 30), seed=st.integers(0, 10**6))
def test_data_of_any_scale_has_the_density_of_its_standard_form(power, seed):
    scale = 10.0 ** (30 * np.sign(power))  # three bases, so three compilations
    generator = np.random.default_rng(seed)
    bases = [sq.Hermite(3, 0, scale), sq.Legendre(3, -scale, scale)]
    model = sq.compile(sq.regions.chain(2), bases, width=2, key=jax.random.key(seed))
    standard = sq.circuit.Circuit(model.circuit.layers, [sq.Hermite(3), sq.Legendre(3)])
    x = generator.uniform(-1, 1, (8, 2)) * [abs(power) / 2 + 1, 1]
    expected = 2 * np.log(np.abs(oracle.amplitude(standard, model.layer_weights(), x)))
    np.testing.assert_allclose(model.log_prob(x * scale), expected - 2 * np.log(scale), atol=2e-3)
