"""Expectations, reduced density matrices and amplitudes equal dense linear algebra."""

import dense
import graphs
import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import oracle
import pytest
import zoo
from dense import X, Y, Z

import squnitary as sq
from squnitary._compiler.lower import channels
from squnitary._compiler.queries import expectation


def random_terms(model, seed, count=7, most=2):
    """Neither Hermitian nor real. Terms share some matrices, and one is a constant."""
    generator = np.random.default_rng(seed)
    choices = [dense.random_matrix(generator, size, (2,)) for size in dense.sizes_of(model)]
    terms = [(0.5, {})]
    for _ in range(count):
        variables = generator.permutation(model.num_variables)[: generator.integers(1, most + 1)]
        factors = {v: choices[v][generator.integers(2)] for v in variables}
        terms.append((complex(*generator.normal(size=2)), factors))
    return [*terms, terms[-1]]


@pytest.mark.slow
@zoo.each("tree", "hadamard", "real", "odd", "mixture", "curves")
def test_an_expectation(model):
    terms = random_terms(model, 0, most=2 if isinstance(model, sq.Mixture) else 4)
    zoo.assert_close(model, model.expectation(sq.Operator(terms)), dense.expectation(model, terms))


@zoo.each("u4")
def test_a_term_must_leave_a_witness_alone(model):
    terms = random_terms(model, 1, most=3)
    zoo.assert_close(model, model.expectation(sq.Operator(terms)), dense.expectation(model, terms))
    with pytest.raises(ValueError, match="covers all of that sum's witnesses"):
        model.expectation(sq.Operator([(1, dict.fromkeys(range(4), np.ones((4, 4))))]))


@hypothesis.settings(max_examples=2)
@hypothesis.given(seed=st.integers(0, 1000))
def test_generated_circuits(seed):
    with jax.enable_x64(True):
        model = zoo.weighted(graphs.random_circuit(5, seed, forks=0, width=2), seed=seed)
        terms = random_terms(model, seed, count=12, most=5)
        value = model.expectation(sq.Operator(terms))
    np.testing.assert_allclose(value, dense.expectation(model, terms), atol=1e-9)


@pytest.mark.slow
@zoo.each("free")
def test_gradients_by_weights_coefficients_and_matrices(model):
    def terms(coefficient, matrix):
        return [(coefficient, {0: Y, 3: matrix}), (0.7, {1: X, 2: Z, 3: X}), (1j, {2: matrix})]

    def loss(m, coefficient, matrix):
        return (m.expectation(sq.Operator(terms(coefficient, matrix))) * (1 + 2j)).real

    def expected(m, coefficient=0.0, matrix=Z):
        return (dense.expectation(m, terms(coefficient, matrix)) * (1 + 2j)).real

    by_model, by_coefficient, by_matrix = jax.jit(jax.grad(loss, (0, 1, 2)))(model, 0.0, Z)
    zoo.assert_gradient(model, by_model, expected)
    zoo.assert_close(model, by_coefficient, expected(model, 1.0) - expected(model))
    zoo.assert_close(
        model, by_matrix[0, 1], expected(model, 0.0, Z + [[0, 1], [0, 0]]) - expected(model)
    )


@pytest.mark.slow
@zoo.each("by hand")
def test_the_gradient_where_layers_have_several_inputs_and_readers(model):
    terms = [(1, {2: np.eye(4, k=1), 3: X}), (0.5, {3: Z})]
    gradient = jax.jit(jax.grad(lambda m: m.expectation(sq.Operator(terms)).real))(model)
    zoo.assert_gradient(model, gradient, lambda m: dense.expectation(m, terms).real, tangent=True)


@pytest.mark.slow
def test_an_expectation_has_a_second_derivative_in_forward_mode(x64):
    a, b = (
        zoo.built(sq.regions.chain(2), sq.Categorical(2), "float64", 2, seed) for seed in (0, 1)
    )
    terms = [(1, {0: X, 1: Z})]

    def moved(t):
        return jax.tree.map(lambda x, y: x + t * y, a, b)

    found = jax.jit(jax.jacfwd(jax.jacfwd(lambda t: moved(t).expectation(sq.Operator(terms)).real)))
    values = [dense.expectation(moved(t), terms).real for t in (-1e-4, 0, 1e-4)]
    assert found(0.0) == pytest.approx(np.diff(values, 2)[0] / 1e-8, rel=1e-5)


@pytest.mark.slow
def test_a_long_chain_has_no_trouble_with_scales_and_takes_linear_work():
    spins = 400
    model = sq.networks.from_mps([np.array([0.6, 0.8]).reshape(1, 2, 1)] * spins, dtype="float32")
    down_and_up = {v: np.eye(2) * (1e-3 if v < spins // 2 else 1e3) for v in range(spins)}
    terms = [*dense.ising(spins), (2.0, down_and_up)]
    value = model.expectation(sq.Operator(terms))
    assert value == pytest.approx(2 - spins * (0.28**2 + 0.96), rel=1e-5)
    count, _ = channels.channel_tables(model._program.folded, sq.Operator(terms)._terms)
    assert count == 5  # the identity, the closed terms, two bonds and the long product


def test_terms_that_are_alike_beyond_an_edge_share_a_channel():
    """All pairs: from either end of the chain, at most half the spins are open."""
    couplings = np.random.default_rng(0).normal(size=(20, 20))
    pairs = sq.Operator([(couplings[i, j], {i: Z, j: Z}) for i in range(20) for j in range(i)])
    folded = sq.compile(sq.regions.chain(20), sq.Categorical(2), width=2)._program.folded
    assert channels.channel_tables(folded, pairs._terms)[0] == 2 + 10


def test_two_thousand_pauli_strings_on_24_spins():
    generator = np.random.default_rng(0)
    paulis = np.array([np.eye(2), X, Y, Z])
    strings = generator.integers(4, size=(2000, 24))
    # Spins near the axis (1, 1, 1), so that no string's expectation is negligible.
    spins = np.linalg.eigh(X + Y + Z + generator.normal(size=(24, 1, 1)) * Z / 9)[1][..., 1]
    means = np.einsum("vi,pij,vj->vp", spins.conj(), paulis, spins).real[range(24), strings].prod(1)
    coefficients = generator.normal(size=2000) / means
    operator = sq.Operator(
        [(c, dict(enumerate(paulis[s]))) for c, s in zip(coefficients, strings, strict=True)]
    )
    model = sq.grow(sq.networks.from_mps(spins[:, None, :, None]), 2)
    assert model.expectation(operator) == pytest.approx(coefficients @ means, abs=0.01)


@zoo.each("real")
def test_correlations_share_one_compilation(model):
    matrix = np.diag([1.0, 0, -1])
    model.expectation(sq.Operator([(1, {0: matrix, 1: matrix})]))
    compiled = expectation.expectation._cache_size()
    for pair in [(0, 2), (1, 3), (2, 3)]:
        terms = [(1, dict.fromkeys(pair, matrix))]
        zoo.assert_close(
            model, model.expectation(sq.Operator(terms)), dense.expectation(model, terms)
        )
    assert expectation.expectation._cache_size() == compiled


@zoo.each("curves", "mixture")
def test_a_reduced_density_matrix_in_the_order_given(model):
    variables = [2, 0] if isinstance(model, sq.Mixture) else [3, 0, 1]
    expected = dense.reduced(dense.density(model), dense.sizes_of(model), variables)
    zoo.assert_close(model, model.reduced_density(variables), expected)


def test_the_entropy_of_all_but_a_few_variables_is_that_of_the_few():
    site = np.eye(2)[:, :, None] * np.eye(2)
    ghz = sq.networks.from_mps([np.eye(2)[None], *[site] * 28, np.eye(2)[:, :, None]])
    assert sq.networks.entropy(ghz, range(1, 30)) == pytest.approx(np.log(2), rel=1e-5)
    assert sq.networks.entropy(ghz, range(30)) == 0


@pytest.mark.slow
def test_entropies_and_their_gradient(x64):
    model = zoo.built(sq.regions.chain(3), sq.Categorical(2), "float64", width=2)

    def expected(m, variables):
        values = np.linalg.eigvalsh(dense.reduced(dense.density(m), [2] * 3, variables))
        return -sum(value * np.log(value) for value in values if value > 1e-14)

    information = expected(model, [0]) + expected(model, [2]) - expected(model, [0, 2])
    zoo.assert_close(model, sq.networks.mutual_information(model, 0, [2]), information)
    gradient = jax.jit(jax.grad(lambda m: sq.networks.entropy(m, [1])))(model)
    zoo.assert_gradient(model, gradient, lambda m: expected(m, [1]))


@zoo.each("free", "real")
def test_an_amplitude_is_normalised(model):
    zoo.assert_close(model, model.amplitude(oracle.states(model)), dense.state(model).ravel())


def test_an_amplitude_has_its_gradient_where_it_is_zero(x64):
    ghz = [np.eye(2)[None], np.eye(2)[:, :, None] * np.eye(2), np.eye(2)[:, :, None]]
    model = sq.networks.from_mps(ghz, dtype="complex128")
    x = np.array([[0, 0, 1], [1, 0, 0]])
    assert not np.asarray(model.amplitude(x)).any()
    gradient = jax.jit(jax.grad(lambda m: m.amplitude(x).sum().real))(model)
    zoo.assert_gradient(
        model, gradient, lambda m: oracle.amplitude(m.circuit, m.layer_weights(), x).sum().real
    )


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ([{0: X}], "Term 0 must be a coefficient and a dictionary"),
        ([(1, {0: np.ones((2, 3))})], "must be square"),
        ([(1, {0: X}), (np.nan, {0: X})], "Term 1's coefficient must hold finite numbers"),
        ([(1, {-1: X})], "A variable of term 0"),
        ([(1, {7: X})], "acts on variable 7"),
        ([(1, {0: X})], "matrix of size 2 on variable 0"),
    ],
)
def test_a_bad_operator_is_named(terms, message):
    with pytest.raises(ValueError, match=message):
        zoo.get("real").expectation(sq.Operator(terms))


def test_limits_are_refused_at_once(monkeypatch):
    model = sq.compile(sq.regions.chain(20), sq.Categorical(2), width=2)
    with pytest.raises(ValueError, match="8,192 rows"):
        model.reduced_density(range(13))
    with pytest.raises(ValueError, match="none twice"):
        model.reduced_density([1, 1])
    monkeypatch.setattr(channels, "MAX_NUMBERS", 1000)
    pairs = [(1, {i: Z, j: Z}) for i in range(19) for j in range(i)]  # which no test has lowered
    with pytest.raises(ValueError, match="cross one edge"):
        model.expectation(sq.Operator(pairs))
