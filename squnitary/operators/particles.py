"""Ready-made operators of qubits, spins, bosons and fermions: from text, OpenFermion or Qiskit.

Neither of those libraries is imported.
"""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from squnitary._checks import require_integer
from squnitary.operators.operator import Operator

MAX_MODES = 1_000_000  # a fermion's sign takes a matrix on every lower mode

_PAULI: dict[str, np.ndarray] = {
    "I": np.eye(2),
    "X": np.array([[0.0, 1], [1, 0]]),
    "Y": np.array([[0, -1j], [1j, 0]]),
    "Z": np.diag([1.0, -1]),
}

Matrices = dict[int, np.ndarray]  # by variable
Ladder = Iterable[tuple[int, bool]]  # each mode, and whether a particle is created in it


def pauli(text: str) -> Operator:
    """A product of Pauli matrices on binary variables, such as "X0 Z3". State 0 has Z = 1.

    Args:
        text: Words of a letter I, X, Y or Z and a variable. With none it is the identity.

    Raises:
        ValueError: A word has another form.

    Example:
        >>> ising = -sum(pauli(f"Z{i} Z{i + 1}") for i in range(7))
    """
    words = _words(text, r"(?P<symbol>[IXYZ])(?P<variable>\d+)", "X0 Z3")
    return Operator([(1, _multiplied((variable, _PAULI[letter]) for variable, letter in words))])


def spin(text: str, s: float = 0.5) -> Operator:
    """A product of spin components, such as "Z0 Z1" or "+0 -1", with ħ = 1.

    Args:
        text: Words of a symbol X, Y, Z, + or - and a variable.
        s: The spin. A variable has 2s + 1 states, and state k has Sᶻ = s − k.

    Raises:
        ValueError: A word has another form, or s is not a positive multiple of 1/2.

    Example:
        >>> exchange = sum(spin(f"{axis}0 {axis}1", s=1) for axis in "XYZ")
    """
    if not (s > 0 and float(2 * s).is_integer()):
        raise ValueError(f"s must be a positive multiple of 1/2, not {s!r}.")
    m = s - np.arange(int(2 * s) + 1)
    up = np.diag(np.sqrt(s * (s + 1) - m[1:] * (m[1:] + 1)), 1)
    matrices = {"+": up, "-": up.T, "X": (up + up.T) / 2, "Y": (up - up.T) / 2j, "Z": np.diag(m)}
    words = _words(text, r"(?P<symbol>[XYZ+-])(?P<variable>\d+)", "+0 -1 Z2")
    return Operator([(1, _multiplied((variable, matrices[symbol]) for variable, symbol in words))])


def boson(text: str, states: int) -> Operator:
    """A product of bosons' ladder operators, such as "0^ 1" for b₀† b₁.

    Args:
        text: Words of a variable, with ^ after it to create a particle.
        states: A variable holds 0 to states − 1 particles. The product is cut to those, not each
            factor, so "0 0^" is n + 1 in the last state too.

    Raises:
        ValueError: A word has another form, or `states` is not a positive integer.

    Example:
        >>> number = boson("0^ 0", states=4)
    """
    return Operator([(1, _boson_matrices(_ladder(text), states))])


def fermion(text: str) -> Operator:
    """A product of fermions' ladder operators, such as "0^ 1" for c₀† c₁, with their signs.

    Each mode is a binary variable whose value 1 is occupied. The signs are Jordan and Wigner's, in
    the order of the variables.

    Args:
        text: Words of a variable, with ^ after it to create a particle.

    Raises:
        ValueError: A word has another form, or a variable is past a million.

    Example:
        >>> hopping = fermion("0^ 1") + fermion("1^ 0")
    """
    return Operator([(1, _fermion_matrices(_ladder(text)))])


def from_openfermion(operator: Any, *, states: int | None = None) -> Operator:
    """The operator of a `QubitOperator`, a `FermionOperator` or a `BosonOperator`.

    Args:
        operator: Its qubit or mode v becomes variable v. Fermions are as in `fermion`.
        states: For bosons, as in `boson`.

    Raises:
        TypeError: It is of another kind.
        ValueError: Bosons lack `states`, or a coefficient is a symbol.

    Example:
        >>> hopping = from_openfermion(openfermion.FermionOperator("0^ 1"))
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
            matrices = {qubit: _PAULI[letter] for qubit, letter in factors}
        elif "FermionOperator" in kinds:
            matrices = _fermion_matrices(factors)
        else:
            matrices = _boson_matrices(factors, states)  # pyright: ignore[reportArgumentType]
        terms.append((coefficient, matrices))
    return Operator(terms)


def from_qiskit(operator: Any) -> Operator:
    """The operator of a `SparsePauliOp`. Qubit v becomes variable v.

    Qiskit writes qubit 0 last, so its own matrix has the variables in the opposite order.

    Raises:
        TypeError: It is of another kind.
        ValueError: A coefficient is an unbound parameter.

    Example:
        >>> z0 = from_qiskit(SparsePauliOp("IZ"))
    """
    if not hasattr(operator, "paulis"):
        raise TypeError(f"Expected Qiskit's SparsePauliOp, not a {type(operator).__name__}.")
    terms = []
    for label, coefficient in operator.to_list():
        letters = enumerate(reversed(label))
        terms.append((coefficient, {v: _PAULI[letter] for v, letter in letters if letter != "I"}))
    return Operator(terms)


def _boson_matrices(ladder: Ladder, states: int) -> Matrices:
    """The product of the ladder operators on each mode, with b|n⟩ = √n |n − 1⟩."""
    states = require_integer("states", states)
    steps = list(ladder)
    down = np.diag(np.sqrt(np.arange(1, states + len(steps))), 1)  # with room to go up and return
    products = _multiplied((mode, down.T if creates else down) for mode, creates in steps)
    return {mode: product[:states, :states] for mode, product in products.items()}


def _fermion_matrices(ladder: Ladder) -> Matrices:
    """The product on each mode, by Jordan and Wigner's cⱼ = Z₀ … Zⱼ₋₁ σⱼ⁻."""
    steps = [(require_integer("A mode", mode, 0, MAX_MODES), creates) for mode, creates in ladder]
    modes = sorted({mode for mode, _ in steps})
    down = np.eye(2, k=1)
    factors = []
    for mode, creates in steps:
        factors += [(lower, _PAULI["Z"]) for lower in modes if lower < mode]
        factors.append((mode, down.T if creates else down))
    matrices = _multiplied(factors)
    # Any other mode has one Z for each operator above it.
    for start, stop in zip([-1, *modes], modes, strict=False):
        if sum(mode >= stop for mode, _ in steps) % 2:
            matrices |= dict.fromkeys(range(start + 1, stop), _PAULI["Z"])
    return matrices


def _multiplied(factors: Iterable[tuple[int, np.ndarray]]) -> Matrices:
    matrices: Matrices = {}
    for variable, matrix in factors:
        matrices[variable] = matrices[variable] @ matrix if variable in matrices else matrix
    return matrices


def _ladder(text: str) -> Ladder:
    words = _words(text, r"(?P<variable>\d+)(?P<symbol>\^?)", "0^ 1")
    return [(mode, bool(symbol)) for mode, symbol in words]


def _words(text: str, pattern: str, example: str) -> list[tuple[int, str]]:
    """The variable and the symbol of each word of the text."""
    if not isinstance(text, str):
        raise TypeError(f"Expected text such as {example!r}, not {text!r}.")
    words = []
    for word in text.split():
        match = re.fullmatch(pattern, word)
        if match is None:
            raise ValueError(f"Cannot read {word!r} in {text!r}. Write words as in {example!r}.")
        words.append((int(match["variable"]), match["symbol"]))
    return words
