"""Ready-made operators, to add and multiply into a Hamiltonian, and those of other libraries."""

from squnitary.operators.operator import Operator
from squnitary.operators.particles import boson, fermion, from_openfermion, from_qiskit, pauli, spin

__all__ = ["Operator", "boson", "fermion", "from_openfermion", "from_qiskit", "pauli", "spin"]
