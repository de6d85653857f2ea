"""The conditions on sum units, for smooth and decomposable circuits."""

from dataclasses import dataclass

import numpy as np

from squnitary.circuit import structure
from squnitary.circuit.sharing import Sharing
from squnitary.units.ir import Input, UnitCircuit, number
from squnitary.units.tables import sum_tables

TOLERANCE = 1e-5  # of a cosine; loose enough for weights in single precision


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if a condition holds. If not, `pair` has two units that break it, and the rest say how.

    `unit` is the sum that has them as inputs. `point` maps variables to values at which neither is
    zero, `inner_product` is ∫ cᵢ c̄ⱼ, and `variable` is one over which they clash.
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
        place = "" if self.unit is None else f" at sum unit {self.unit}"
        return (
            f"{self.condition} holds." if self else f"{self.condition} fails{place}: {self.reason}"
        )


def determinism(circuit: UnitCircuit) -> Verdict:
    """Whether the inputs of every sum have disjoint supports.

    A continuous variable is examined at the nodes of its basis's quadrature.
    """
    require_tractable(circuit)
    nodes, supports = _supports(circuit)
    sizes = [len(values) for values in nodes]
    # Terms cancel only in a sum that is not deterministic, so up to the first such sum the
    # supports follow from those of the input units.
    for unit, inputs, tables in sum_tables(circuit, sizes, supports.__getitem__):
        if not (crowded := tables.sum(axis=0) > 1).any():
            continue
        entry, point = int(crowded.argmax()), {}
        first, second, *_ = (inputs[i] for i in np.flatnonzero(tables[:, entry]))
        for variable in reversed(circuit.skeleton.scope(unit)):
            entry, position = divmod(entry, sizes[variable])
            point[variable] = float(nodes[variable][position])
        point = dict(reversed(point.items()))
        where = ", ".join(f"x{variable} = {value:g}" for variable, value in point.items())
        reason = f"its inputs {first} and {second} are both non-zero at {where}."
        return Verdict("Determinism", reason, unit, (first, second), point=point)
    return Verdict("Determinism")


def orthogonality(circuit: UnitCircuit, tolerance: float = TOLERANCE) -> Verdict:
    """Whether ∫ cᵢ c̄ⱼ = 0, to `tolerance` times their norms, for every two inputs of every sum.

    The integral is exact: each unit is written out in the product of the orthonormal bases.
    """
    require_tractable(circuit)
    sizes = [basis.size for basis in circuit.bases]
    for unit, inputs, tables in sum_tables(circuit, sizes, lambda u: np.array(u.coefficients)):
        if clash := _oblique(tables, tolerance):
            pair, value = (inputs[clash[0]], inputs[clash[1]]), clash[2]
            reason = f"its inputs {pair[0]} and {pair[1]} have inner product {number(value)}."
            return Verdict("Orthogonality", reason, unit, pair, inner_product=value)
    return Verdict("Orthogonality")


def basis_decomposability(circuit: UnitCircuit) -> Verdict:
    """Whether every sum has a variable over which no two inputs reach the same input function."""
    return _basis_decomposability(circuit, "Basis decomposability")


def regular_orthogonality(circuit: UnitCircuit, tolerance: float = TOLERANCE) -> Verdict:
    """Basis decomposability, with the distinct input functions of each variable orthogonal.

    This implies orthogonality, and needs no integral over more than one variable.
    """
    condition = "Regular orthogonality"
    if not (verdict := _basis_decomposability(circuit, condition)):
        return verdict
    for variable, units in enumerate(_input_units(circuit)):
        if clash := _oblique(np.array([unit.coefficients for unit in units.values()]), tolerance):
            pair, value = ([*units][clash[0]], [*units][clash[1]]), clash[2]
            reason = (
                f"input units {pair[0]} and {pair[1]}, over variable {variable}, differ but have "
                f"inner product {number(value)}."
            )
            return Verdict(condition, reason, None, pair, variable, inner_product=value)
    return Verdict(condition)


def require_tractable(circuit: UnitCircuit) -> None:
    if not isinstance(circuit, UnitCircuit):
        raise TypeError(
            f"Expected a UnitCircuit, not {type(circuit).__name__}. Use sq.units.expand(model)."
        )
    for found in structure.smoothness(circuit.skeleton):
        raise ValueError(
            f"Sum unit {found.layer} is not smooth: an input lacks variable {found.variable}."
        )
    for found in structure.decomposability(circuit.skeleton):
        raise ValueError(
            f"Product unit {found.layer} is not decomposable: two of its inputs depend on "
            f"variable {found.variable}."
        )


def _basis_decomposability(circuit: UnitCircuit, condition: str) -> Verdict:
    require_tractable(circuit)
    for unit, pair, shared, variable in Sharing(circuit.skeleton).clashes("U2"):
        reason = (
            f"its inputs {pair[0]} and {pair[1]} both reach input unit {shared}, over variable "
            f"{variable}, and no other variable keeps all its inputs apart."
        )
        return Verdict(condition, reason, unit, pair, variable)
    return Verdict(condition)


def _input_units(circuit: UnitCircuit) -> list[dict[int, Input]]:
    """For each variable, its distinct input units by position."""
    return [
        {i: unit for i in indices if isinstance(unit := circuit.units[i], Input)}
        for indices in circuit.skeleton.input_layers
    ]


def _supports(circuit: UnitCircuit) -> tuple[list[np.ndarray], dict[Input, np.ndarray]]:
    """For each variable one value per pattern of zeros, and where each input unit is not zero."""
    points, supports = [], {}
    for basis, units in zip(circuit.bases, _input_units(circuit), strict=True):
        nodes, _ = basis.quadrature()
        rows, values = np.array([u.coefficients for u in units.values()]), basis.functions(nodes).T
        alive = np.abs(rows @ values) > 1e-12 * (np.abs(rows) @ np.abs(values))
        distinct = np.sort(np.unique(alive, axis=1, return_index=True)[1])
        points.append(nodes[distinct])
        supports.update(zip(units.values(), alive[:, distinct], strict=True))
    return points, supports


def _oblique(rows: np.ndarray, tolerance: float) -> tuple[int, int, complex] | None:
    """Two rows that are not orthogonal, and their inner product."""
    scale = np.abs(rows).max(axis=1, keepdims=True)  # so that squares stay in range
    units = rows / np.where(scale > 0, scale, 1)
    norms = np.linalg.norm(units, axis=1)
    for i in range(len(rows) - 1):
        products = np.abs(units[i + 1 :] @ units[i].conj())
        for j in i + 1 + np.flatnonzero(~(products <= tolerance * norms[i] * norms[i + 1 :])):
            return i, int(j), complex(np.vdot(rows[j], rows[i]))
    return None
