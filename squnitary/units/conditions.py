"""The conditions on sum units, for smooth and decomposable circuits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from squnitary.circuit import structure
from squnitary.circuit.sharing import Sharing
from squnitary.units.ir import Input, UnitCircuit, format_number
from squnitary.units.tables import sum_tables

TOLERANCE = 1e-5  # of a cosine; loose enough for weights in single precision


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if a condition holds. If it does not, the fields hold a counter-example.

    Attributes:
        condition: The condition's name.
        reason: The counter-example in words.
        unit: The sum that has the `pair` as inputs.
        pair: Two units that break the condition. None if it holds.
        variable: A variable over which they do.
        point: Values, by variable, at which neither is zero.
        inner_product: Their ∫ cᵢ c̄ⱼ.
    """

    condition: str
    reason: str = ""
    unit: int | None = None
    pair: tuple[int, int] | None = None
    variable: int | None = None
    point: dict[int, float] | None = None
    inner_product: complex | None = None

    def __bool__(self) -> bool:
        return self.pair is None

    def __repr__(self) -> str:
        if self:
            return f"{self.condition} holds."
        place = "" if self.unit is None else f" at sum unit {self.unit}"
        return f"{self.condition} fails{place}: {self.reason}"


def determinism(circuit: UnitCircuit) -> Verdict:
    """Whether the inputs of every sum have disjoint supports.

    A continuous variable is examined at the nodes of its basis's quadrature.

    Args:
        circuit: A smooth, decomposable circuit.

    Raises:
        ValueError: It is not, or the tables of its units would have more than 2²⁶ entries.
    """
    require_tractable(circuit)
    nodes, supports = _supports(circuit)
    sizes = [len(values) for values in nodes]
    # Terms cancel only in a sum that is not deterministic, so up to the first such sum the
    # supports follow from those of the input units.
    for unit, inputs, tables in sum_tables(circuit, sizes, supports.__getitem__):
        overlapping = tables.sum(axis=0) > 1
        if not overlapping.any():
            continue
        entry = int(overlapping.argmax())
        first, second, *_ = (inputs[i] for i in np.flatnonzero(tables[:, entry]))
        point = {}
        for variable in reversed(circuit.skeleton.scope(unit)):
            entry, position = divmod(entry, sizes[variable])
            point[variable] = float(nodes[variable][position])
        point = dict(reversed(point.items()))
        where = ", ".join(f"x{variable} = {value:g}" for variable, value in point.items())
        reason = f"its inputs {first} and {second} are both non-zero at {where}."
        return Verdict("Determinism", reason, unit, (first, second), point=point)
    return Verdict("Determinism")


def orthogonality(circuit: UnitCircuit, tolerance: float = TOLERANCE) -> Verdict:
    """Whether ∫ cᵢ c̄ⱼ = 0 for every two inputs of every sum.

    The integral is exact: each unit is written out in the product of the orthonormal bases.

    Args:
        circuit: A smooth, decomposable circuit.
        tolerance: The largest |∫ cᵢ c̄ⱼ| that counts as zero, relative to the two norms.

    Raises:
        ValueError: As in `determinism`.
    """
    require_tractable(circuit)
    sizes = [basis.size for basis in circuit.bases]
    for unit, inputs, tables in sum_tables(circuit, sizes, lambda u: np.array(u.coefficients)):
        counter_example = _first_nonorthogonal_pair(inputs, tables, tolerance)
        if counter_example:
            pair, value = counter_example
            reason = (
                f"its inputs {pair[0]} and {pair[1]} have inner product {format_number(value)}."
            )
            return Verdict("Orthogonality", reason, unit, pair, inner_product=value)
    return Verdict("Orthogonality")


def basis_decomposability(circuit: UnitCircuit) -> Verdict:
    """Whether every sum has a variable over which no two inputs reach the same input function.

    Args:
        circuit: A smooth, decomposable circuit.

    Raises:
        ValueError: It is not.
    """
    return _basis_decomposability(circuit, "Basis decomposability")


def regular_orthogonality(circuit: UnitCircuit, tolerance: float = TOLERANCE) -> Verdict:
    """Basis decomposability, with the distinct input functions of each variable orthogonal.

    This implies orthogonality, and needs no integral over more than one variable.

    Args:
        circuit: A smooth, decomposable circuit.
        tolerance: As in `orthogonality`.

    Raises:
        ValueError: The circuit is not smooth and decomposable.
    """
    condition = "Regular orthogonality"
    verdict = _basis_decomposability(circuit, condition)
    if not verdict:
        return verdict
    for variable, units in enumerate(_input_units(circuit)):
        coefficients = np.array([unit.coefficients for unit in units.values()])
        counter_example = _first_nonorthogonal_pair(list(units), coefficients, tolerance)
        if counter_example:
            pair, value = counter_example
            reason = (
                f"input units {pair[0]} and {pair[1]}, over variable {variable}, differ but have "
                f"inner product {format_number(value)}."
            )
            return Verdict(condition, reason, None, pair, variable, inner_product=value)
    return Verdict(condition)


def require_tractable(circuit: UnitCircuit) -> None:
    """Raise unless `circuit` is a smooth, decomposable `UnitCircuit`."""
    if not isinstance(circuit, UnitCircuit):
        raise TypeError(
            f"Expected a UnitCircuit, not {type(circuit).__name__}. Use sq.units.expand(model)."
        )
    for failure in structure.smoothness(circuit.skeleton):
        raise ValueError(
            f"Sum unit {failure.layer} is not smooth: an input lacks variable {failure.variable}."
        )
    for failure in structure.decomposability(circuit.skeleton):
        raise ValueError(
            f"Product unit {failure.layer} is not decomposable: two of its inputs depend on "
            f"variable {failure.variable}."
        )


def _basis_decomposability(circuit: UnitCircuit, condition: str) -> Verdict:
    require_tractable(circuit)
    for unit, pair, shared, variable in Sharing(circuit.skeleton).violations("U2"):
        reason = (
            f"its inputs {pair[0]} and {pair[1]} both reach input unit {shared}, over variable "
            f"{variable}, and no other variable keeps all its inputs apart."
        )
        return Verdict(condition, reason, unit, pair, variable)
    return Verdict(condition)


def _input_units(circuit: UnitCircuit) -> list[dict[int, Input]]:
    """For each variable, its distinct input units by position."""
    by_variable = []
    for positions in circuit.skeleton.input_layers:
        by_variable.append({i: cast(Input, circuit.units[i]) for i in positions})
    return by_variable


def _supports(circuit: UnitCircuit) -> tuple[list[np.ndarray], dict[Input, np.ndarray]]:
    """For each variable one value per pattern of zeros, and where each input unit is not zero."""
    points = []
    supports = {}
    for basis, units in zip(circuit.bases, _input_units(circuit), strict=True):
        nodes, _ = basis.quadrature()
        rows = np.array([unit.coefficients for unit in units.values()])
        values = basis.functions(nodes).T
        # What is left of terms that cancel is rounding error, and counts as zero.
        nonzero = np.abs(rows @ values) > 1e-12 * (np.abs(rows) @ np.abs(values))
        _, first_of_pattern = np.unique(nonzero, axis=1, return_index=True)
        distinct = np.sort(first_of_pattern)
        points.append(nodes[distinct])
        supports.update(zip(units.values(), nonzero[:, distinct], strict=True))
    return points, supports


def _first_nonorthogonal_pair(
    units: Sequence[int], rows: np.ndarray, tolerance: float
) -> tuple[tuple[int, int], complex] | None:
    """Two of the units whose `rows` of coefficients are not orthogonal, and their inner product."""
    largest = np.abs(rows).max(axis=1, keepdims=True)
    scaled = rows / np.where(largest > 0, largest, 1)  # so that squares stay in range
    norms = np.linalg.norm(scaled, axis=1)
    for i in range(len(rows) - 1):
        products = np.abs(scaled[i + 1 :] @ scaled[i].conj())
        orthogonal = products <= tolerance * norms[i] * norms[i + 1 :]
        if not orthogonal.all():
            j = i + 1 + int(orthogonal.argmin())
            return (units[i], units[j]), complex(np.vdot(rows[j], rows[i]))
    return None
