"""The conditions on the sum units of a smooth, decomposable circuit, and the Z that they give.

For a sum, ∫ |Σᵢ wᵢcᵢ|² = Σᵢⱼ wᵢ w̄ⱼ ∫ cᵢ c̄ⱼ. *Orthogonality* says that the terms with i ≠ j vanish,
so that one pass gives Z. Determinism and regular orthogonality each imply it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import cast

import numpy as np

from squnitary.circuit.properties import overlapping_products, sharing_sums, uneven_sums
from squnitary.regions.text import joined
from squnitary.units.ir import Input, Product, UnitCircuit, format_number

MAX_ENTRIES = 2**26  # of the tables that are read and written over a whole circuit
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

    Example:
        >>> terms = [Input(0, [1, 1]), Input(0, [1, -1]), sq.units.Sum((0, 1), (0.6, 0.8))]
        >>> circuit = UnitCircuit(terms, [sq.Categorical(2)])
        >>> determinism(circuit)
        Determinism fails at sum unit 2: its inputs 0 and 1 are both non-zero at x0 = 0.
    """
    _require_tractable(circuit)
    nodes, supports = _supports(circuit)
    sizes = [len(values) for values in nodes]
    # Terms cancel only in a sum that is not deterministic, so up to the first such sum the
    # supports follow from those of the input units.
    for unit, inputs, tables in _sum_tables(circuit, sizes, supports.__getitem__):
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

    Example:
        >>> terms = [Input(0, [1, 1]), Input(0, [1, -1]), sq.units.Sum((0, 1), (0.6, 0.8))]
        >>> circuit = UnitCircuit(terms, [sq.Categorical(2)])
        >>> orthogonality(circuit)
        Orthogonality holds.
    """
    _require_tractable(circuit)
    sizes = [basis.size for basis in circuit.bases]
    for unit, inputs, tables in _sum_tables(circuit, sizes, lambda u: np.array(u.coefficients)):
        for (i, j), value in _nonorthogonal_pairs(inputs, tables, tolerance):
            reason = f"its inputs {i} and {j} have inner product {format_number(value)}."
            return Verdict("Orthogonality", reason, unit, (i, j), inner_product=value)
    return Verdict("Orthogonality")


def basis_decomposability(circuit: UnitCircuit) -> Verdict:
    """Whether every sum has a variable over which no two inputs reach the same input function.

    Args:
        circuit: A smooth, decomposable circuit.

    Raises:
        ValueError: It is not.

    Example:
        >>> terms = [Input(0, [1, 1]), Input(0, [1, -1]), sq.units.Sum((0, 1), (0.6, 0.8))]
        >>> circuit = UnitCircuit(terms, [sq.Categorical(2)])
        >>> basis_decomposability(circuit)
        Basis decomposability holds.
    """
    _require_tractable(circuit)
    for unit, _, variable, pair in sharing_sums(circuit.skeleton, "U2"):
        reason = (
            f"its inputs {joined(' and ', pair or ())} reach the same input unit over variable "
            f"{variable}, and no other variable keeps all its inputs apart."
        )
        return Verdict("Basis decomposability", reason, unit, pair, variable)
    return Verdict("Basis decomposability")


def regular_orthogonality(circuit: UnitCircuit, tolerance: float = TOLERANCE) -> Verdict:
    """Basis decomposability, with the distinct input functions of each variable orthogonal.

    This implies orthogonality, and needs no integral over more than one variable.

    Args:
        circuit: A smooth, decomposable circuit.
        tolerance: As in `orthogonality`.

    Raises:
        ValueError: The circuit is not smooth and decomposable.

    Example:
        >>> terms = [Input(0, [1, 1]), Input(0, [1, -1]), sq.units.Sum((0, 1), (0.6, 0.8))]
        >>> circuit = UnitCircuit(terms, [sq.Categorical(2)])
        >>> regular_orthogonality(circuit)
        Regular orthogonality holds.
    """
    verdict = replace(basis_decomposability(circuit), condition="Regular orthogonality")
    for variable, units in enumerate(_input_units(circuit) if verdict else ()):
        coefficients = np.array([unit.coefficients for unit in units.values()])
        for (i, j), value in _nonorthogonal_pairs(list(units), coefficients, tolerance):
            reason = (
                f"input units {i} and {j}, over variable {variable}, differ but have "
                f"inner product {format_number(value)}."
            )
            return Verdict(verdict.condition, reason, None, (i, j), variable, inner_product=value)
    return verdict


def log_norm(circuit: UnitCircuit, *, verify: bool = True) -> float:
    """log Z = log ∫|ψ|² in one pass: ∫|f|² at an input, Π Zᵢ at a product, Σ |wᵢ|² Zᵢ at a sum.

    Args:
        circuit: A smooth, decomposable and orthogonal circuit. The pass is wrong for any other.
        verify: Check orthogonality first, which may take an integration. Pass False for circuits
            that are orthogonal by construction.

    Raises:
        ValueError: The circuit lacks one of those properties. The message has a counter-example.

    Example:
        >>> terms = [Input(0, [1, 1]), Input(0, [1, -1]), sq.units.Sum((0, 1), (0.6, 0.8))]
        >>> circuit = UnitCircuit(terms, [sq.Categorical(2)])
        >>> round(math.exp(log_norm(circuit)), 6)  # 0.6² · 2 + 0.8² · 2
        2.0
    """
    _require_tractable(circuit)
    if verify:
        verdict = regular_orthogonality(circuit) or orthogonality(circuit)  # the cheaper first
        if not verdict:
            raise ValueError(f"{verdict} One pass gives Z only for an orthogonal circuit.")
    logs = np.empty(len(circuit.units))
    with np.errstate(divide="ignore"):
        for index, unit in enumerate(circuit.units):
            if isinstance(unit, Input):
                logs[index] = np.logaddexp.reduce(2 * np.log(np.abs(unit.coefficients)))
            elif isinstance(unit, Product):
                logs[index] = logs[list(unit.inputs)].sum()
            else:
                terms = 2 * np.log(np.abs(unit.weights)) + logs[list(unit.inputs)]
                logs[index] = np.logaddexp.reduce(terms)
    return float(logs[-1])


def _require_tractable(circuit: UnitCircuit) -> None:
    """Raise unless `circuit` is a smooth, decomposable `UnitCircuit`."""
    if not isinstance(circuit, UnitCircuit):
        raise TypeError(
            f"Expected a UnitCircuit, not {type(circuit).__name__}. Use sq.units.expand(model)."
        )
    for unit, _, variable, _ in uneven_sums(circuit.skeleton):
        raise ValueError(f"Sum unit {unit} is not smooth: an input lacks variable {variable}.")
    for unit, _, variable, _ in overlapping_products(circuit.skeleton):
        reason = f"two of its inputs depend on variable {variable}"
        raise ValueError(f"Product unit {unit} is not decomposable: {reason}.")


def _input_units(circuit: UnitCircuit) -> list[dict[int, Input]]:
    """For each variable, its distinct input units by position."""
    by_variable = circuit.skeleton.input_layers
    return [{i: cast(Input, circuit.units[i]) for i in positions} for positions in by_variable]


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


def _nonorthogonal_pairs(
    units: Sequence[int], rows: np.ndarray, tolerance: float
) -> Iterator[tuple[tuple[int, int], complex]]:
    """Pairs of units whose `rows` of coefficients are not orthogonal, with their inner product."""
    largest = np.abs(rows).max(axis=1, keepdims=True)
    scaled = rows / np.where(largest > 0, largest, 1)  # so that squares stay in range
    norms = np.linalg.norm(scaled, axis=1)
    for i in range(len(rows) - 1):
        products = np.abs(scaled[i + 1 :] @ scaled[i].conj())
        orthogonal = products <= tolerance * norms[i] * norms[i + 1 :]
        for j in map(int, i + 1 + np.flatnonzero(~orthogonal)):
            yield (units[i], units[j]), complex(np.vdot(rows[j], rows[i]))


def _sum_tables(
    circuit: UnitCircuit, sizes: Sequence[int], vector: Callable[[Input], np.ndarray]
) -> Iterator[tuple[int, tuple[int, ...], np.ndarray]]:
    """Each sum unit, its inputs, and their tables (inputs, entries), from the bottom up.

    `vector` gives an input unit's table, of length `sizes[variable]`. A table is flat, with its
    variables in increasing order. Boolean tables combine by "and" and "or". The circuit must be
    smooth and decomposable. The cost is exponential in the scope, so it has a budget.
    """
    tables: list[np.ndarray] = []
    axes: list[list[int]] = []  # without variables of size 1, as NumPy allows only so many axes
    entries = 0
    for index, unit in enumerate(circuit.units):
        if isinstance(unit, Input):
            tables.append(vector(unit))
            axes.append([unit.variable] if sizes[unit.variable] > 1 else [])
            continue
        parts = [tables[i] for i in unit.inputs]
        if isinstance(unit, Product):
            variables = [variable for i in unit.inputs for variable in axes[i]]
            full_tables = 1
        else:
            variables = axes[unit.inputs[0]]  # the same for all inputs, by smoothness
            full_tables = 1 + len(parts)
        shape = [sizes[variable] for variable in variables]
        entries += full_tables * math.prod(shape)
        if entries > MAX_ENTRIES:
            raise ValueError(
                f"Unit {index} and those before it need tables of more than {MAX_ENTRIES:,} "
                "entries, the limit. regular_orthogonality and sq.check need no tables."
            )
        axes.append(sorted(variables))
        if isinstance(unit, Product):
            table = reduce(np.multiply.outer, parts).reshape(shape)
            tables.append(table.transpose(np.argsort(variables)).ravel())
        else:
            terms = np.stack(parts)
            yield index, unit.inputs, terms
            tables.append(np.asarray(unit.weights).astype(terms.dtype) @ terms)
