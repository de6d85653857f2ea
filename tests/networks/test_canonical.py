import graphs
import hypothesis.strategies as st
import numpy as np
import oracle
import pytest
from hypothesis import given
from structured import free_model, normalised, odd_circuit, state, unitary_model

import squnitary as sq
from squnitary._compiler.host.canonical import Network
from squnitary.circuit import Circuit, CircuitError, Hadamard, Input, Kronecker, Sum

pytestmark = pytest.mark.usefixtures("x64")


@given(st.integers(1, 6), graphs.seeds, st.booleans())
def test_any_structured_circuit_has_a_unitary_form_with_its_amplitudes(variables, seed, real):
    model = free_model(odd_circuit(variables, seed), seed, real)
    canonical = sq.canonicalize(model)
    assert canonical.unitary and canonical.dtype == model.dtype
    assert sq.check(canonical).unitary
    np.testing.assert_allclose(state(canonical), state(model), atol=1e-12)


@given(st.integers(1, 6), graphs.seeds)
def test_sums_with_several_inputs_keep_their_cross_terms(variables, seed):
    circuit = odd_circuit(variables, seed, terms=3)
    weights = oracle.random_weights(circuit, seed, unitary=False)
    model = sq.networks.from_circuit(circuit, weights)
    assert sq.check(model).unitary
    np.testing.assert_allclose(state(model), normalised(oracle.dense(circuit, weights)), atol=1e-12)
    with pytest.raises(ValueError, match="Layer 0 needs a weight of shape"):
        sq.networks.from_circuit(circuit, weights | {0: np.ones(7)})


@pytest.mark.parametrize("product", ["hadamard", "kronecker"])
def test_weights_of_rank_one_still_give_orthonormal_rows(product):
    graph = sq.regions.balanced_tree(5)
    circuit = sq.circuit.build(graph, sq.Categorical(3), width=4, product=product, unitary=False)
    weights = oracle.random_weights(circuit, 0, unitary=False)
    weights = {i: np.outer(np.arange(len(w)) != 1, w[0]) for i, w in weights.items()}
    model = sq.Model.from_layer_weights(circuit, weights, unitary=False)
    canonical = sq.canonicalize(model)
    assert sq.check(canonical).unitary
    np.testing.assert_allclose(state(canonical), state(model), atol=1e-12)


def test_a_unitary_kronecker_model_is_already_canonical():
    model = unitary_model(sq.regions.quad_tree(2, 3), sq.Categorical(3), width=4)
    canonical = sq.canonicalize(model)
    assert canonical.circuit == model.circuit
    for ours, theirs in zip(canonical.weights, model.weights, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_continuous_variables_keep_their_density():
    bases = [sq.Hermite(3, 1.0, 2.0), sq.Fourier(4), sq.Legendre(2)]
    circuit = sq.circuit.build(
        sq.regions.chain(3), bases, width=3, product="hadamard", unitary=False
    )
    model = free_model(circuit)
    x = np.random.default_rng(0).random((5, 3))
    np.testing.assert_allclose(sq.canonicalize(model).log_prob(x), model.log_prob(x), atol=1e-10)


@pytest.mark.parametrize(("kind", "width"), [(Hadamard, 3), (Kronecker, 1)])
def test_a_product_may_have_a_hundred_inputs(kind, width):
    layers = [*(Input(v, width) for v in range(100)), kind(range(100)), Sum([100], 1)]
    model = free_model(Circuit(layers, [sq.Categorical(2)] * 100))
    canonical = sq.canonicalize(model)
    x = np.random.default_rng(0).integers(2, size=(4, 100))
    before, after = (oracle.amplitude(m.circuit, m.layer_weights(), x) for m in (model, canonical))
    np.testing.assert_allclose(after / before, after[0] / before[0], rtol=1e-9)
    assert sq.check(canonical).unitary


def test_what_has_no_canonical_form_is_refused_with_the_reason():
    split = unitary_model(sq.regions.multi_split(2, 2, levels=1), sq.Categorical(4), width=2)
    with pytest.raises(CircuitError, match="(?s)Only a structured circuit.*splits them as"):
        sq.canonicalize(split)
    with pytest.raises(TypeError, match="one of its components"):
        sq.canonicalize(sq.Mixture([split, split]))
    circuit = sq.circuit.build(sq.regions.chain(3), sq.Categorical(2), width=2)
    for value, message in [(0, "zero everywhere"), (np.nan, "layer 1 holds NaN")]:
        weights = oracle.random_weights(circuit, 0)
        weights[1] = weights[1] * value
        with pytest.raises(ValueError, match=message):
            sq.canonicalize(sq.Model.from_layer_weights(circuit, weights, unitary=False))


def test_a_form_too_large_for_memory_is_refused_before_any_work():
    graph = sq.regions.balanced_tree(64)
    circuit = sq.circuit.build(
        graph, sq.Categorical(64), width=400, product="hadamard", unitary=False
    )
    with pytest.raises(ValueError, match="would hold [0-9,]+ numbers"):
        Network(circuit, {})
