"""Conditioning, products and the traced overlap, against dense tensors."""

import tracemalloc

import dense
import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import oracle
import pytest
import structured
import zoo

import squnitary as sq
from squnitary.circuit import CircuitError

NAN = np.nan


@hypothesis.given(seed=st.integers(0, 1000), mask=st.integers(1, 2**5 - 1))
def test_a_conditioned_model_is_the_normalised_slice_of_the_state(seed, mask):
    with jax.enable_x64(True):
        model = zoo.weighted(structured.odd_circuit(5, seed=seed), unitary=False, seed=seed)
        values = np.array([NAN if mask >> v & 1 else seed % 2 for v in range(5)])
        result = model._conditioned(values)
    psi = dense.state(model)[tuple(slice(None) if np.isnan(v) else int(v) for v in values)]
    assert result.unitary and sq.check(result).u3_error < 1e-12
    np.testing.assert_allclose(dense.state(result), psi / np.linalg.norm(psi), atol=1e-9)


@zoo.each("curves")
def test_conditioning_on_continuous_values(model):
    result = model.condition([0.3, 0, 0, 1.2], np.array([True, False, False, True]))
    assert result.bases == model.bases[1:3]
    psi = oracle.amplitude(model.circuit, model.layer_weights(), [[0.3, 2, 4.0, 1.2]])
    expected = abs(psi) ** 2 / oracle.integral(model, oracle.rules(model, [0.3, NAN, NAN, 1.2]))
    actual = abs(oracle.amplitude(result.circuit, result.layer_weights(), [[2, 4.0]])) ** 2
    zoo.assert_close(model, actual, expected)


@zoo.each("tree")
def test_a_mixture_is_conditioned_by_bayes_rule(model):
    other = zoo.built(sq.regions.random_tree(4, seed=1), zoo.SIZES, seed=5)
    mixture = sq.Mixture([model, other], [0.3, 0.7])
    expected = oracle.joint(mixture)[:, 2, :, 1]
    actual = oracle.joint(mixture.condition([NAN, 2, NAN, 1]))
    zoo.assert_close(model, actual, expected / expected.sum())
    for row, message in [([0, 0, 0, 0], "no missing value"), ([[NAN] * 4] * 2, "one row")]:
        with pytest.raises(ValueError, match=message):
            model.condition(row)


@zoo.each("u4")
def test_a_circuit_that_is_not_structured_cannot_be_conditioned(model):
    with pytest.raises(CircuitError, match="structured"):
        model.condition([0, NAN, NAN, NAN])


@hypothesis.given(seed=st.integers(0, 1000), product=st.sampled_from(["kronecker", "hadamard"]))
def test_a_product_has_the_product_of_the_amplitudes(seed, product):
    graph = sq.regions.random_tree(5, seed=seed)
    with jax.enable_x64(True):
        a = zoo.built(graph, sq.Categorical(3), "float64", width=2, seed=seed)
        b = zoo.built(graph, sq.Cosine(3, 2), product=product, unitary=False, seed=seed + 1)
        exact = sq.multiply(a, b)
        narrow, discarded = sq.multiply(a, b, width=2, return_discarded=True)
    psi = dense.state(a) * oracle.dense(b.circuit, b.layer_weights())
    np.testing.assert_allclose(dense.state(exact), psi / np.linalg.norm(psi), atol=1e-9)
    fidelity = abs(np.vdot(dense.state(narrow), dense.state(exact))) ** 2
    assert max(rows for rows, _ in narrow.circuit.weight_shapes.values()) <= 2
    assert 1 - discarded - 1e-9 <= fidelity <= np.exp(-discarded) + 1e-9


@zoo.each("curves")
def test_a_product_of_continuous_bases_is_exact(model):
    bases = [sq.Fourier(2, -1, 2), sq.Categorical(3), sq.Legendre(2, 0, 5), sq.Hermite(4, 1, 0.5)]
    other = zoo.built(sq.regions.balanced_tree(4), bases, seed=1)
    x = np.random.default_rng(0).uniform(0, 2, (6, 4))
    x[:, 1] = 1
    a, b, product = (
        oracle.amplitude(m.circuit, m.layer_weights(), x)
        for m in (model, other, sq.multiply(model, other))
    )
    np.testing.assert_allclose(product / (a * b), abs(product[0] / (a * b)[0]), rtol=1e-8)
    shifted = zoo.built(sq.regions.balanced_tree(4), [sq.Fourier(2), *bases[1:]])
    with pytest.raises(ValueError, match="Variable 0 has"):
        sq.multiply(model, shifted)


@hypothesis.given(seed=st.integers(0, 1000), root=st.integers(0, 10))
def test_the_second_model_may_have_its_root_on_any_bond(seed, root):
    graph = sq.regions.random_tree(6, seed=seed)
    with jax.enable_x64(True):
        a, b = (zoo.built(graph, sq.Categorical(2), width=3, seed=seed + i) for i in range(2))
        tensors, labels = sq.networks.to_ttn(b)
        order = np.roll(range(11), root)
        moved = sq.networks.from_ttn([tensors[i] for i in order], [labels[i] for i in order])
        product = sq.multiply(a, moved)
        overlap = sq.networks.overlap(moved, a)
    psi = dense.state(a) * dense.state(b)
    np.testing.assert_allclose(dense.state(product), psi / np.linalg.norm(psi), atol=1e-9)
    assert overlap == pytest.approx(np.vdot(dense.state(b), dense.state(a)), abs=1e-12)


def test_an_unrolled_sequence_goes_with_a_chain(x64):
    unrolled = sq.SequenceModel(sq.Categorical(2), width=2, dtype="complex128").unroll(3)
    chain = zoo.built(sq.regions.chain(4), sq.Categorical(2), width=2)
    psi = dense.state(unrolled) * dense.state(chain)
    for pair in [(unrolled, chain), (chain, unrolled)]:
        product = dense.state(sq.multiply(*pair))
        np.testing.assert_allclose(product, psi / np.linalg.norm(psi), atol=1e-9)
    flipped = np.vdot(dense.state(unrolled), dense.state(chain)[::-1])
    found = sq.networks.overlap(unrolled, chain, sq.operators.pauli("X0"))
    assert found == pytest.approx(flipped, abs=1e-9)


@pytest.mark.parametrize(
    ("graph", "states", "width"),
    [(sq.regions.chain(4), 27, 8), (sq.regions.balanced_tree(16), 2, 32)],
)
def test_a_product_takes_little_more_memory_than_its_result(graph, states, width):
    model = sq.compile(graph, sq.Categorical(states), width=width, input_width=states)
    tracemalloc.start()
    try:
        product = sq.multiply(model, model)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2e7 + 200 * product.num_parameters


def test_models_with_no_row_in_common_have_no_product():
    site = np.stack([np.eye(6), np.eye(6, k=1)], 1)
    three, five = (sq.networks.from_mps([site[:1], *[site] * 20, site[..., [k]]]) for k in (3, 5))
    with pytest.raises(ValueError, match="zero everywhere"):
        sq.multiply(three, five)


def test_a_product_imposes_a_constraint_that_the_model_makes_very_unlikely():
    count, ones = 60, 2
    site = np.stack([np.eye(ones + 1), np.eye(ones + 1, k=1)], 1)
    constraint = sq.networks.from_mps([site[:1], *[site] * (count - 2), site[..., -1:]])
    model = sq.networks.from_mps([np.array([0.3, 0.95]).reshape(1, 2, 1)] * count)
    drawn = np.asarray(sq.multiply(model, constraint).sample(jax.random.key(0), 2000))
    assert (drawn.sum(1) == ones).all() and drawn.sum(0).min() > 0


@pytest.mark.slow
@pytest.mark.parametrize("product", ["kronecker", "hadamard"])
def test_the_overlap_under_a_trace_and_its_gradient(product, x64):
    bases = [sq.Categorical(3), sq.Legendre(2), sq.Categorical(2), sq.Categorical(3)]
    a = zoo.built(sq.regions.from_nested(((0, 2), (1, 3))), bases, product="hadamard", width=2)
    mirrored = sq.regions.from_nested(((3, 1), (0, 2)))
    b = zoo.built(mirrored, bases, "float64", product=product, unitary=False, seed=1)

    def fidelity(m):
        value = sq.networks.overlap(m, b)
        return abs(value) ** 2, value

    gradient, value = jax.jit(jax.grad(fidelity, has_aux=True))(a)
    zoo.assert_close(a, value, np.vdot(dense.state(a), dense.state(b)))
    zoo.assert_gradient(a, gradient, lambda m: abs(np.vdot(dense.state(m), dense.state(b))) ** 2)
    with pytest.raises(ValueError, match="one binary tree"):
        jax.jit(sq.networks.log_overlap)(a, zoo.built(sq.regions.chain(4), bases))
