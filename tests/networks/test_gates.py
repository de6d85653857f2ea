"""The gates of a model prepare its dense state."""

import graphs
import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given
from structured import free_model, odd_circuit, state, unitary_model

import squnitary as sq

pytestmark = pytest.mark.usefixtures("x64")


def on_qubits(model):
    """The state with each variable padded to a power of two, and an axis for each qubit."""
    psi = state(model)
    psi = np.pad(psi, [(0, (1 << (size - 1).bit_length()) - size) for size in psi.shape])
    return psi.reshape([2] * (psi.size.bit_length() - 1))


def assert_prepared(model):
    expected = on_qubits(model)
    psi = np.eye(1, expected.size).reshape(expected.shape)
    for unitary, qubits in sq.networks.to_gates(model):
        np.testing.assert_allclose(unitary @ unitary.conj().T, np.eye(2 ** len(qubits)), atol=1e-12)
        psi = np.moveaxis(psi, qubits, range(len(qubits)))
        psi = (unitary @ psi.reshape(len(unitary), -1)).reshape(psi.shape)
        psi = np.moveaxis(psi, range(len(qubits)), qubits)
    np.testing.assert_allclose(psi, expected, atol=1e-10)


@given(graphs.trees(7), graphs.seeds, st.integers(1, 5))
def test_a_tree_s_gates_prepare_its_state(graph, seed, width):
    sizes = np.random.default_rng(seed).integers(1, 5, graph.num_variables)
    sizes[0] = 2
    assert_prepared(
        unitary_model(graph, list(map(sq.Categorical, sizes.tolist())), seed, width=width)
    )


@given(st.integers(1, 5), graphs.seeds)
def test_so_do_those_of_any_structured_circuit(variables, seed):
    assert_prepared(free_model(odd_circuit(variables, seed), seed))


def test_the_depth_follows_the_height_of_the_tree():
    model = unitary_model(sq.regions.balanced_tree(64), sq.Categorical(2), width=4)
    depths = np.zeros(64, int)
    for _, qubits in sq.networks.to_gates(model):
        depths[list(qubits)] = depths[list(qubits)].max() + 1
    assert depths.max() == 6


@pytest.mark.parametrize("width", [1, 2, 3, 8])
def test_qiskit_s_simulator_gives_the_state(width):
    from qiskit.quantum_info import Statevector

    model = unitary_model(sq.regions.random_tree(8, seed=1), sq.Categorical(2), width=width)
    found = Statevector(sq.networks.to_qiskit(model)).reverse_qargs().data
    np.testing.assert_allclose(found, state(model).ravel(), atol=1e-7)


def test_qiskit_can_nest_control_and_write_the_circuit():
    from qiskit import QuantumCircuit, qasm3
    from qiskit.quantum_info import Statevector

    model = unitary_model(sq.regions.chain(2), sq.Categorical(8), width=2)
    circuit = sq.networks.to_qiskit(model)
    assert "prepare" in circuit.count_ops() and "gate prepare" in qasm3.dumps(circuit)
    outer = QuantumCircuit(7)
    outer.h(0)
    outer.append(circuit.control(annotated=False).to_gate(), range(7))
    expected = np.concatenate([np.eye(64)[0], state(model).ravel()]) / np.sqrt(2)
    np.testing.assert_allclose(Statevector(outer).reverse_qargs().data, expected, atol=1e-7)


@pytest.mark.parametrize(("axes", "field", "width"), [("XYZ", 0, 4), ("Z", 1, 4), ("Z", 1, 8)])
def test_the_degenerate_gates_of_a_symmetric_state_are_decomposed_exactly(axes, field, width):
    from qiskit import qasm3
    from qiskit.quantum_info import Statevector

    pauli = sq.operators.pauli
    operator = sum(pauli(f"{axis}{i} {axis}{i + 1}") for axis in axes for i in range(11))
    operator += field * sum(pauli(f"X{i}") for i in range(12))
    start = sq.compile(
        sq.regions.balanced_tree(12), sq.Categorical(2), width=width, dtype="float64"
    )
    model, _ = sq.minimize(start, operator, progress=False)
    circuit = sq.networks.to_qiskit(model)
    assert "isometry" not in qasm3.dumps(circuit)
    found = Statevector(circuit).reverse_qargs().data
    np.testing.assert_allclose(found, state(model).ravel(), atol=1e-7)


def test_a_gate_on_too_many_qubits_is_refused():
    with pytest.raises(ValueError, match="13 qubits"):
        sq.networks.to_gates(unitary_model(sq.regions.chain(1), sq.Categorical(5000), width=1))
