"""A model as a quantum circuit that prepares its state. Only `to_qiskit` imports Qiskit.

Read from the root down, each tensor of a canonical tree is an isometry from the qubits of its bond
to those of its children's bonds. A bond is never wider than the states below it, so it fits on its
region's own qubits.
"""

from contextlib import suppress
from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import scipy.linalg

from squnitary._compiler.host.algebra import truncate
from squnitary._compiler.host.matrices import transform, unfold
from squnitary._compiler.host.tree import Tree, binary
from squnitary.models import Model
from squnitary.networks.algebra import network_of

if TYPE_CHECKING:
    from qiskit import QuantumCircuit

MAX_GATE_QUBITS = 12
_ATTEMPTS = 5  # to decompose one gate
_CNOT = np.eye(4)[[0, 1, 3, 2]]


class _Isometry(NamedTuple):
    """Its input lies on the last of its qubits, and the others start in state 0."""

    columns: np.ndarray  # (2^qubits, the states of its input)
    qubits: tuple[int, ...]

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.qubits[len(self.qubits) - _count_qubits(self.columns.shape[1]) :]

    def completed(self, size: int) -> np.ndarray:
        """With more orthonormal columns, up to `size`."""
        others = scipy.linalg.null_space(self.columns.conj().T)
        unitary = np.hstack([self.columns, others])
        if others.size:  # a real gate on two qubits takes a third CNOT if its determinant is −1
            unitary[:, -1] /= np.linalg.det(unitary)
        return unitary[:, :size]


def to_gates(model: Model) -> list[tuple[np.ndarray, tuple[int, ...]]]:
    """Unitaries that prepare the model's normalised state from |0…0⟩, phase included.

    A variable with M basis functions has ⌈log₂ M⌉ qubits, which hold the function's number with the
    highest bit first. The variables come in order, so binary variable v is qubit v. There are no
    other qubits. The gates of one level of the tree act on different qubits.

    Args:
        model: A structured model. A sum of width K makes a gate on up to 2⌈log₂ K⌉ qubits, so
            `sq.compress` it as far as you can.

    Returns:
        Pairs of a unitary and its qubits, in the order in which they apply. A matrix's first qubit
        is its slowest index.

    Raises:
        ValueError: A gate would act on more than 12 qubits, or as in `canonicalize`.

    Example:
        >>> unitary, qubits = sq.networks.to_gates(model)[0]
    """
    return [(gate.completed(len(gate.columns)), gate.qubits) for gate in _isometries(model)]


def to_qiskit(model: Model) -> "QuantumCircuit":
    """A Qiskit `QuantumCircuit` of `to_gates`, on the same qubits and with the same errors.

    A gate of which only a few columns matter is decomposed as an isometry, which needs fewer CNOTs.
    Each gate on more than two qubits is made of `u` and `cx`, so `to_gate`, `control` and
    `qasm3.dumps` take the circuit.
    Qiskit's own state vectors have qubit 0 for their fastest index.

    Raises:
        ImportError: Qiskit is not installed.
        ValueError: Qiskit gives no exact decomposition of a gate.

    Example:
        >>> text = qiskit.qasm3.dumps(sq.networks.to_qiskit(model))
    """
    try:
        from qiskit import QuantumCircuit
    except ImportError as error:
        raise ImportError("to_qiskit needs Qiskit: pip install 'squnitary[qiskit]'") from error
    isometries = _isometries(model)
    circuit = QuantumCircuit(sum(_count_qubits(basis.size) for basis in model.bases))
    for gate in isometries:
        qubits = list(reversed(gate.qubits))
        if gate.columns is _CNOT:
            circuit.cx(gate.qubits[0], gate.qubits[1])
        elif len(qubits) <= 2 and gate.inputs:
            circuit.unitary(gate.completed(len(gate.columns)), qubits)
        else:
            circuit.append(_decomposed(gate).to_gate(), qubits)
    return circuit


def _decomposed(gate: _Isometry) -> "QuantumCircuit":
    """The isometry as `u` and `cx`, since Qiskit's own `Isometry` is an instruction but no gate.

    Qiskit's decompositions fail, some of them silently, on the near zeros and equal angles of a
    symmetric state. So each qubit is given a random rotation first, which costs no CNOT to undo.
    The result is then tried on a random input.
    """
    from qiskit import QuantumCircuit, transpile
    from qiskit.circuit.library import Isometry
    from qiskit.quantum_info import Statevector, random_statevector, random_unitary

    count = len(gate.qubits)
    rng = np.random.default_rng(0)
    probe = random_statevector(2**count, rng).data[: gate.columns.shape[1]]
    for _ in range(_ATTEMPTS):
        rotations: list[np.ndarray] = [np.array(random_unitary(2, rng)) for _ in range(count)]
        rotated = gate._replace(columns=reduce(np.kron, rotations).conj().T @ gate.columns)
        piece = QuantumCircuit(count, name="prepare")
        if count - len(gate.inputs) >= 2:
            piece.append(Isometry(rotated.completed(2 ** len(gate.inputs)), 0, 0), piece.qubits)
        else:
            piece.unitary(rotated.completed(2**count), piece.qubits)
        for rotation, qubit in zip(rotations, reversed(piece.qubits), strict=True):
            piece.unitary(rotation, qubit)
        with suppress(ValueError):  # "Input matrix is not unitary", of one that it made itself
            piece = transpile(piece.decompose(), basis_gates=["u", "cx"], optimization_level=0)
            found = Statevector(np.pad(probe, (0, 2**count - len(probe)))).evolve(piece).data
            if np.allclose(found, gate.columns @ probe, atol=1e-6):
                return piece
    raise ValueError(f"Qiskit cannot decompose the gate on qubits {gate.qubits}. Use to_gates.")


def _isometries(model: Model) -> list[_Isometry]:
    tree = binary(network_of(model).canonical)
    # Units that only rounding uses would cost qubits.
    tree, _ = truncate(tree, None, None, float(np.finfo(model.dtype).eps) ** 2)
    *below, root = tree.nodes
    if not root.children:
        return _without_phases(list(_by_node(tree, 1).values()))
    # In its Schmidt basis the root is a state of one bond, which CNOTs copy to the other.
    u, singular, v = np.linalg.svd(root.tensor[0], full_matrices=False)
    tensors = tree.tensors
    for child, rotation in zip(root.children, (u.T, v), strict=True):
        tensors[child] = transform(rotation, tensors[child])
    by_node = _by_node(tree.with_tensors(tensors), len(below))
    left, right = (by_node[child].inputs for child in root.children)
    spectrum = _Isometry(_padded(singular[None]).T, left)
    copies = [_Isometry(_CNOT, pair) for pair in zip(left, right, strict=True)]
    return _without_phases([spectrum, *copies, *reversed(by_node.values())])


def _by_node(tree: Tree, count: int) -> dict[int, _Isometry]:
    """For the first nodes, children first. One that adds no qubit becomes part of its parent."""
    starts = np.cumsum([0, *(_count_qubits(basis.size) for basis in tree.bases)]).tolist()
    isometries: dict[int, _Isometry] = {}
    for index, (tensor, children, variable) in enumerate(tree.nodes[:count]):
        qubits = () if children else tuple(range(starts[variable], starts[variable + 1]))
        for axis, child in enumerate(children, 1):
            qubits += isometries[child].inputs
            if isometries[child].inputs == isometries[child].qubits:
                tensor = transform(isometries.pop(child).columns, tensor, axis)
        if len(qubits) > MAX_GATE_QUBITS:
            raise ValueError(
                f"A gate would act on {len(qubits)} qubits, and the limit is {MAX_GATE_QUBITS}. "
                "Compress the model first."
            )
        isometries[index] = _Isometry(unfold(_padded(tensor), 0).T, qubits)
    return isometries


def _without_phases(isometries: list[_Isometry]) -> list[_Isometry]:
    """An isometry on no qubits is a phase, which the first of the others takes."""
    phase = np.prod([gate.columns.item() for gate in isometries if not gate.qubits])
    gates = [gate for gate in isometries if gate.qubits]
    return [first._replace(columns=phase * first.columns) for first in gates[:1]] + gates[1:]


def _padded(tensor: np.ndarray) -> np.ndarray:
    """With zeros along every axis but the first, up to a power of two."""
    extra = [(0, 2 ** _count_qubits(size) - size) for size in tensor.shape[1:]]
    return np.pad(tensor, [(0, 0), *extra])


def _count_qubits(states: int) -> int:
    return (states - 1).bit_length()
