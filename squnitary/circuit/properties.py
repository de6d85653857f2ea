"""The properties that make a circuit tractable, each with its counter-examples."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from squnitary.circuit import structure
from squnitary.circuit.ir import Circuit, Sum
from squnitary.circuit.report import MOST_FAILURES, UNITARY, CircuitError, Report
from squnitary.circuit.sharing import Sharing


def check(subject: Any, tolerance: float | None = None) -> Report:
    """Report smoothness, decomposability, structured decomposability and U1-U4.

    `subject` is a circuit, a model or a mixture, whose components are checked one by one. Weights
    fail U1 or U3 when an entry of WW† − I passes `tolerance`: by default 1e-4 in single precision
    and 1e-10 in double.
    """
    if isinstance(subject, Circuit):
        return _check_circuit(subject)
    if hasattr(subject, "components"):
        return _combine([check(component, tolerance) for component in subject.components])
    if not hasattr(subject, "layer_weights"):
        raise TypeError(
            f"check needs a circuit, a model or a mixture, not {type(subject).__name__}. "
            "Turn a region graph into a circuit with sq.circuit.build."
        )
    return _measure(subject.circuit, subject.layer_weights(), tolerance)


def require(circuit: Circuit, unitary: bool) -> None:
    """Raise `CircuitError` unless the circuit can be normalised, by unitarity or by squaring."""
    report = _check_circuit(circuit)
    needed = UNITARY if unitary else ("smoothness", "decomposability", "structured decomposability")
    if failed := dict.fromkeys(failure.condition for failure in report.failed(*needed)):
        kind = "unitary weights" if unitary else "free weights"
        raise CircuitError(f"This circuit fails {' and '.join(failed)}, which {kind} need.", report)


@lru_cache(maxsize=16)
def witnesses(circuit: Circuit) -> dict[int, tuple[int, ...]]:
    """For each sum with several inputs, the variables over which no two share an input layer."""
    scopes = circuit.scopes
    return {
        index: scopes.members(scopes.spans[index].difference(shared))
        for index, (_, shared) in Sharing(circuit).sums.items()
    }


@lru_cache(maxsize=16)
def _check_circuit(circuit: Circuit) -> Report:
    sharing = Sharing(circuit)
    searches = (
        structure.smoothness(circuit),
        structure.decomposability(circuit),
        structure.structured(circuit),
        structure.u1(circuit),
        sharing.failures("U2"),
        structure.u3(circuit),
        sharing.failures("U4"),
    )
    return Report(tuple(found for search in searches for found in islice(search, MOST_FAILURES)))


def _measure(circuit: Circuit, weights: Mapping[int, Any], tolerance: float | None) -> Report:
    if tolerance is None:
        tolerance = 1e-4 if any(np.finfo(w.dtype).bits < 64 for w in weights.values()) else 1e-10
    sums = [(index,) for index, layer in enumerate(circuit.layers) if isinstance(layer, Sum)]
    failures, largest = list(_check_circuit(circuit).failures), []
    for condition, letter, stacks in (("U1", "E", circuit.input_layers), ("U3", "W", sums)):
        errors = np.array([_error(np.concatenate([weights[i] for i in s])) for s in stacks])
        largest.append(float(errors.max(initial=0)))
        known = {found.layer for found in failures if found.condition == condition}
        wrong = (k for k in np.flatnonzero(~(errors <= tolerance)) if stacks[k][-1] not in known)
        for k in islice(wrong, MOST_FAILURES - len(known)):
            why = (
                f"{letter}{letter}† differs from I by {errors[k]:.1e}, above {tolerance:.0e}. "
                "Use model.project(), or sq.canonicalize(model) for free weights."
            )
            failures.append(structure.failure(circuit, condition, stacks[k][-1], None, why))
    return Report(tuple(failures), *largest)


def _error(weight: np.ndarray) -> float:
    weight = weight.astype(np.result_type(weight, np.float64))
    with np.errstate(invalid="ignore", over="ignore"):
        return float(np.abs(weight @ weight.conj().T - np.eye(len(weight))).max())


def _combine(reports: list[Report]) -> Report:
    failures = (
        replace(f, component=k) for k, report in enumerate(reports) for f in report.failures
    )
    errors = np.array([(report.u1_error, report.u3_error) for report in reports], dtype=float)
    return Report(tuple(failures), *errors.max(axis=0).tolist())
