"""Operators from OpenFermion's and Qiskit's sums. Neither library is imported."""

from typing import Any

from squnitary.operators.operator import Operator
from squnitary.operators.particles import PAULI, boson_matrices, fermion_matrices


def from_openfermion(operator: Any, *, states: int | None = None) -> Operator:
    """The operator of a `QubitOperator`, a `FermionOperator` or a `BosonOperator`.

    Args:
        operator: Its qubit or mode v becomes variable v. Fermions are as in `fermion`.
        states: For bosons, as in `boson`.

    Raises:
        TypeError: It is of another kind.
        ValueError: Bosons lack `states`, or a coefficient is a symbol.
    """
    kinds = {kind.__name__ for kind in type(operator).__mro__}
    if not kinds & {"QubitOperator", "FermionOperator", "BosonOperator"}:
        raise TypeError(
            "Expected OpenFermion's QubitOperator, FermionOperator or BosonOperator, not a "
            f"{type(operator).__name__}. openfermion.get_fermion_operator converts its others."
        )
    terms = []
    for factors, coefficient in operator.terms.items():
        if "QubitOperator" in kinds:
            matrices = {qubit: PAULI[letter] for qubit, letter in factors}
        elif "FermionOperator" in kinds:
            matrices = fermion_matrices(factors)
        else:
            matrices = boson_matrices(factors, states)  # pyright: ignore[reportArgumentType]
        terms.append((coefficient, matrices))
    return Operator(terms)


def from_qiskit(operator: Any) -> Operator:
    """The operator of a `SparsePauliOp`. Qubit v becomes variable v.

    Qiskit writes qubit 0 last, so its own matrix has the variables in the opposite order.

    Raises:
        TypeError: It is of another kind.
        ValueError: A coefficient is an unbound parameter.
    """
    if not hasattr(operator, "paulis"):
        raise TypeError(f"Expected Qiskit's SparsePauliOp, not a {type(operator).__name__}.")
    terms = []
    for label, coefficient in operator.to_list():
        letters = enumerate(reversed(label))
        terms.append((coefficient, {v: PAULI[letter] for v, letter in letters if letter != "I"}))
    return Operator(terms)
