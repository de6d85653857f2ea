import itertools
import subprocess
import sys

import graphs
import hypothesis.strategies as st
import jax
import numpy as np
import oracle
import pytest
from hypothesis import given
from structured import free_model, odd_circuit, unitary_model

import squnitary as sq
from squnitary.circuit import Circuit, CircuitError, Hadamard, Input, Kronecker, Sum
from squnitary.circuit.square import square
from squnitary.networks import materialised_log_norm

pytestmark = pytest.mark.usefixtures("x64")


def integral(model, x, missing):
    """∫ |ψ|² over the missing variables, from the squared circuit alone."""
    squared = square(model.circuit, missing)
    x = np.where(np.isin(range(x.shape[1]), missing), 0, x)
    return oracle.amplitude(squared.circuit, squared.weights(model.layer_weights()), x).real


@given(st.integers(1, 4), graphs.seeds, st.sets(st.integers(0, 3)))
def test_the_square_computes_the_integral_of_the_squared_modulus(variables, seed, missing):
    circuit = odd_circuit(variables, seed, 2)
    missing = tuple(v for v in missing if v < variables)
    weights = oracle.random_weights(circuit, seed, unitary=False)
    squared = square(circuit, missing)
    expected = (np.abs(oracle.dense(circuit, weights)) ** 2).sum(missing, keepdims=True)
    actual = oracle.dense(squared.circuit, squared.weights(weights))
    np.testing.assert_allclose(actual, expected, atol=1e-12 * expected.max())


def test_a_sum_gets_the_kronecker_product_of_its_weight_with_the_conjugate():
    circuit = sq.circuit.build(sq.regions.chain(3), sq.Fourier(3), width=2, product="hadamard")
    weights = oracle.random_weights(circuit, 0)
    on_device = square(circuit).weights(jax.tree.map(jax.numpy.asarray, weights))
    for index, weight in square(circuit).weights(weights).items():
        assert isinstance(weight, np.ndarray) and isinstance(on_device[index], jax.Array)
        np.testing.assert_allclose(weight, np.kron(weights[index], weights[index].conj()))
        np.testing.assert_allclose(on_device[index], weight, atol=1e-14)


@pytest.mark.parametrize(("product", "unitary"), [("hadamard", False), ("kronecker", True)])
def test_the_square_confirms_log_norm_and_log_marginal(product, unitary):
    bases = [sq.Categorical(3), sq.Hermite(3), sq.Cosine(5, 3), sq.Legendre(3)]
    graph = sq.regions.balanced_tree(4)
    x = np.array([[2, 0.4, 4, -0.3], [0, -1.2, 1, 0.8]])
    circuit = sq.circuit.build(graph, bases, width=3, product=product, unitary=unitary)
    weights = oracle.random_weights(circuit, 0, unitary=unitary)
    model = sq.Model.from_layer_weights(circuit, weights, unitary=unitary)
    log_z = np.log(integral(model, x, range(4))[0])
    assert model.log_norm() == pytest.approx(log_z, abs=1e-10)
    masks = list(itertools.product([False, True], repeat=4))
    expected = np.concatenate([integral(model, x, np.flatnonzero(~np.array(m))) for m in masks])
    actual = model.log_marginal(np.tile(x, (16, 1)), np.repeat(masks, 2, axis=0))
    np.testing.assert_allclose(actual, np.log(expected) - log_z, atol=1e-10)


@pytest.mark.parametrize("product", ["hadamard", "kronecker"])
def test_the_materialised_log_norm_has_the_value_and_gradient_of_the_recursion(product):
    graph = sq.regions.balanced_tree(8)
    model = free_model(sq.circuit.build(graph, sq.Categorical(3), width=2, product=product))
    actual = jax.jit(jax.value_and_grad(materialised_log_norm))(model)
    expected = jax.jit(jax.value_and_grad(sq.Model.log_norm))(model)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-10)


def test_the_materialised_log_norm_takes_circuits_written_by_hand():
    layers = [Input(0, 2), Input(1, 2), Input(0, 1), Input(1, 2), Hadamard([0, 1])]
    layers += [Kronecker([3, 2]), Sum([5], 2), Sum([4, 6], 1)]
    circuit = Circuit(layers, [sq.Categorical(4)] * 2)
    model = sq.Model.from_layer_weights(circuit, oracle.random_weights(circuit, 0, unitary=False))
    expected = np.sum(np.abs(oracle.dense(model.circuit, model.layer_weights())) ** 2)
    assert jax.jit(materialised_log_norm)(model) == pytest.approx(np.log(expected), abs=1e-10)


def test_the_materialised_program_does_not_grow_with_the_layers():
    def length(sites):
        model = unitary_model(sq.regions.chain(sites), sq.Categorical(2), width=2)
        return jax.jit(materialised_log_norm).lower(model).as_text().count("\n")

    assert length(400) < 1.2 * length(100)


def test_a_circuit_that_is_not_structured_is_refused_with_both_partitions():
    circuit = sq.circuit.build(sq.regions.multi_split(2, 2, levels=1), sq.Categorical(4), width=2)
    with pytest.raises(CircuitError, match="can be squared") as refusal:
        square(circuit)
    assert "(variables 0-1) × (variables 2-3)" in str(refusal.value)
    assert "(variables 0, 2) × (variables 1, 3)" in str(refusal.value)


def test_a_square_that_cannot_fit_is_refused_with_its_size():
    circuit = sq.circuit.build(sq.regions.balanced_tree(4), sq.Categorical(64), width=64)
    size = 4 * 64**3 + 2 * 64**6 + 64**4
    with pytest.raises(ValueError, match=f"would have {size:,} parameters"):
        square(circuit)
    with pytest.raises(ValueError, match="Cannot integrate 4"):
        square(circuit, [4])


def test_squaring_does_not_import_jax():
    code = "import sys, squnitary.circuit.square; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
