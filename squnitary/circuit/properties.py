"""The properties that make a circuit tractable, and the searches for their counter-examples.

Why U1 to U3 give Z = 1: say that a layer ℓ is orthonormal if ∫ ℓℓ† = I. U1 makes the inputs so. A
decomposable product of orthonormal layers is orthonormal. By U2 the inputs of a sum are orthogonal
to each other, since U1 makes them so over its witness. Then ∫ ℓℓ† = WW†, which U3 makes I. So the
root has ∫ |ψ|² = 1. U4 keeps a sum's inputs orthogonal whichever of its variables is integrated.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from squnitary.circuit.ir import Circuit, Sum
from squnitary.circuit.products import Product
from squnitary.circuit.report import FREE, MAX_FAILURES, UNITARY, CircuitError, Failure, Report
from squnitary.regions.scopes import Span
from squnitary.regions.text import counted, joined

_SHARING_ADVICE = {
    "U2": ", and no other variable is a witness. Give one variable an input layer in each branch.",
    "U4": '. Some marginals need separate input layers; build with witnesses="all".',
}


class Finding(NamedTuple):
    """Where a search has found a condition to fail, and why."""

    layer: int
    reason: str
    variable: int | None = None  # None stands for any of the layer's
    inputs: tuple[int, int] | None = None  # two of the layer's that clash


def check(subject: object, tolerance: float | None = None) -> Report:
    """Report smoothness, decomposability, structured decomposability and U1-U4.

    Args:
        subject: A circuit; a model, whose weights are measured too; or a mixture, whose components
            are checked one by one.
        tolerance: Weights fail U1 or U3 when an entry of |WW† − I| is above this. By default 1e-4
            in single precision and 1e-10 in double.

    Raises:
        TypeError: `subject` is none of those. A condition that fails raises nothing.

    Example:
        >>> graph = sq.regions.chain(3)
        >>> sq.check(sq.circuit.build(graph, sq.Categorical(2), width=4)).unitary
        True
        >>> sq.check(sq.circuit.build(graph, sq.Categorical(2), width=4, unitary=False)).u1
        False
    """
    if isinstance(subject, Circuit):
        return _check_circuit(subject)
    # Models are known by their attributes, as importing their classes would import JAX.
    if components := getattr(subject, "components", ()):
        return _combine([check(component, tolerance) for component in components])
    if not hasattr(subject, "layer_weights"):
        raise TypeError(
            f"check needs a circuit, a model or a mixture, not {type(subject).__name__}. "
            "Turn a region graph into a circuit with sq.circuit.build."
        )
    return _check_weights(subject.circuit, subject.layer_weights(), tolerance)  # pyright: ignore


def require(circuit: Circuit, unitary: bool) -> None:
    """Raise `CircuitError` unless the circuit can be normalised, by unitarity or by squaring."""
    report = _check_circuit(circuit)
    if failures := report.failed(*(UNITARY if unitary else FREE)):
        failed = " and ".join(dict.fromkeys(failure.condition for failure in failures))
        kind = "unitary" if unitary else "free"
        raise CircuitError(f"This circuit fails {failed}, which {kind} weights need.", report)


@lru_cache(maxsize=16)
def witnesses(circuit: Circuit) -> dict[int, tuple[int, ...]]:
    """The witnesses of each sum with several inputs.

    A witness is a variable over which no two of the sum's inputs reach the same input layer.

    Args:
        circuit: Any circuit.

    Returns:
        Sorted variables by the sum's position. The result is cached, so do not change it.

    Example:
        >>> graph = sq.regions.multi_split(2, 2)
        >>> witnesses(sq.circuit.build(graph, sq.Categorical(4), width=2, witnesses="one"))
        {15: (0,)}
    """
    return {i: circuit.scopes.members(circuit.scopes.witnesses(i)) for i in _forks(circuit, Sum)}


@lru_cache(maxsize=16)
def _check_circuit(circuit: Circuit) -> Report:
    searches = {
        "smoothness": uneven_sums(circuit),
        "decomposability": overlapping_products(circuit),
        "structured decomposability": _differing_products(circuit),
        "U1": _crowded_variables(circuit),
        "U2": sharing_sums(circuit, "U2"),
        "U3": _tall_weights(circuit),
        "U4": sharing_sums(circuit, "U4"),
    }
    failures = []
    for condition, findings in searches.items():
        failures += [_failure(circuit, condition, at) for at in islice(findings, MAX_FAILURES)]
    return Report(tuple(failures))


def _failure(circuit: Circuit, condition: str, finding: Finding) -> Failure:
    layer = circuit.layers[finding.layer]
    span = circuit.scopes.spans[finding.layer]
    kind = type(layer).__name__ if isinstance(layer, Product) else type(layer).__name__.lower()
    place = f"{kind} layer {finding.layer} ({circuit.scopes.describe(span)})"
    message = f"{condition[0].upper()}{condition[1:]} fails at {place}: {finding.reason}"
    variable = circuit.scopes.example(span) if finding.variable is None else finding.variable
    return Failure(condition, finding.layer, variable, message)


def _forks(circuit: Circuit, kind: type[Sum | Product]) -> list[int]:
    """The sums or the products that have several inputs."""
    layers = enumerate(circuit.layers)
    return [index for index, layer in layers if isinstance(layer, kind) and len(layer.inputs) > 1]


def uneven_sums(circuit: Circuit) -> Iterator[Finding]:
    """Sums with an input that lacks some of their variables, against smoothness."""
    spans = circuit.scopes.spans
    for index in _forks(circuit, Sum):
        if incomplete := [i for i in circuit.layers[index].inputs if spans[i] != spans[index]]:
            variable = circuit.scopes.example(spans[index].difference(spans[incomplete[0]]))
            reason = (
                f"its input, layer {incomplete[0]}, lacks variable {variable}. "
                "Multiply that input by a layer over the variables it lacks."
            )
            yield Finding(index, reason, variable)


def overlapping_products(circuit: Circuit) -> Iterator[Finding]:
    """Products with two inputs that depend on one variable, against decomposability."""
    for index in _forks(circuit, Product):
        if clash := circuit.scopes.clash(circuit.layers[index].inputs):
            first, second, variable = clash
            reason = (
                f"its inputs, layers {first} and {second}, both depend on variable {variable}. "
                "Give each variable to one input."
            )
            yield Finding(index, reason, variable, (first, second))


def _differing_products(circuit: Circuit) -> Iterator[Finding]:
    """Products that are not decomposable, or split a scope unlike the first product over it."""
    yield from overlapping_products(circuit)
    scopes = circuit.scopes
    first_product: dict[Span, int] = {}

    def parts(index: int) -> list[Span]:
        return sorted(scopes.spans[i] for i in circuit.layers[index].inputs)

    def split(index: int) -> str:
        return joined(" × ", [f"({scopes.describe(span)})" for span in parts(index)], 4)

    for index in _forks(circuit, Product):
        other = first_product.setdefault(scopes.spans[index], index)
        if other != index and (unmatched := set(parts(index)) ^ set(parts(other))):
            reason = (
                f"it splits them as {split(index)}, but layer {other} as {split(other)}. "
                "Free weights need one partition for each scope; unitary weights do not."
            )
            yield Finding(index, reason, scopes.example(min(unmatched)))


def _crowded_variables(circuit: Circuit) -> Iterator[Finding]:
    """Variables with more input functions than their basis has, against U1."""
    for layers, basis in zip(circuit.input_layers, circuit.bases, strict=True):
        total = sum(circuit.widths[i] for i in layers)
        if total > basis.size:
            reason = (
                f"the variable has {total} input functions in {counted(len(layers), 'layer')}, but "
                f"its basis has room for {basis.size} orthonormal ones. "
                "Narrow them or enlarge the basis."
            )
            yield Finding(layers[-1], reason)


def sharing_sums(circuit: Circuit, condition: str) -> Iterator[Finding]:
    """Sums with no witness ("U2"), or with a variable that is not a witness ("U4")."""
    for index in _forks(circuit, Sum):
        clash = circuit.scopes.leaves.clash(circuit.layers[index].inputs)
        if clash and (condition == "U4" or not circuit.scopes.witnesses(index).size):
            first, second, shared = clash
            [variable] = circuit.scope(shared)
            reason = (
                f"its inputs, layers {first} and {second}, both reach input layer {shared}, "
                f"over variable {variable}{_SHARING_ADVICE[condition]}"
            )
            yield Finding(index, reason, variable, (first, second))


def _tall_weights(circuit: Circuit) -> Iterator[Finding]:
    """Sums whose weight, or one of whose unitary blocks, has more rows than columns, against U3."""
    for index, (rows, columns) in circuit.weight_shapes.items():
        if rows > columns and isinstance(circuit.layers[index], Sum):
            reason = f"{rows} rows of length {columns} cannot be orthonormal."
            yield Finding(index, f"{reason} Narrow the layer to {columns} or widen its inputs.")
            continue
        for blocks in circuit.blocks.get(index, ()):
            if blocks.unitary and blocks.rows > blocks.columns:
                yield Finding(
                    index, f"The rows of its {blocks} cannot be orthonormal. Narrow the layer."
                )


def _check_weights(
    circuit: Circuit, weights: Mapping[int, np.ndarray], tolerance: float | None
) -> Report:
    """The circuit's report, with U1 and U3 also measured on the weights."""
    if tolerance is None:
        is_single = np.finfo(weights[circuit.input_layers[0][0]].dtype).bits < 64
        tolerance = 1e-4 if is_single else 1e-10
    # Each group's rows must be orthonormal together: a variable's input layers, or one sum.
    sums = [(index,) for index, layer in enumerate(circuit.layers) if isinstance(layer, Sum)]
    failures = list(_check_circuit(circuit).failures)
    largest_errors = []
    for condition, letter, groups in (("U1", "E", circuit.input_layers), ("U3", "W", sums)):
        errors = np.array([_group_error(circuit, weights, group) for group in groups])
        largest_errors.append(float(errors.max(initial=0)))
        reported = {failure.layer for failure in failures if failure.condition == condition}
        too_large = np.flatnonzero(~(errors <= tolerance))  # NaN too
        unreported = (k for k in too_large if groups[k][-1] not in reported)
        for k in islice(unreported, MAX_FAILURES - len(reported)):
            reason = (
                f"{letter}{letter}† differs from I by {errors[k]:.1e}, above {tolerance:.0e}. "
                "Use model.project(), or sq.canonicalize(model) for free weights."
            )
            failures.append(_failure(circuit, condition, Finding(groups[k][-1], reason)))
    return Report(tuple(failures), *largest_errors)


def _group_error(
    circuit: Circuit, weights: Mapping[int, np.ndarray], layers: tuple[int, ...]
) -> float:
    """A sum with a kind is semi-unitary if its blocks are, which compiling it has checked."""
    if layers[0] not in circuit.blocks:
        return _orthonormality_error(np.concatenate([weights[layer] for layer in layers]))
    pairs = zip(weights[layers[0]], circuit.blocks[layers[0]], strict=True)
    errors = [_orthonormality_error(array) for array, blocks in pairs if blocks.unitary]
    return float(np.max(errors, initial=0))


def _orthonormality_error(rows: np.ndarray) -> float:
    """The largest entry of |WW† − I|, in double precision."""
    rows = rows.astype(np.result_type(rows, np.float64))
    with np.errstate(invalid="ignore", over="ignore"):
        return float(np.abs(rows @ rows.conj().mT - np.eye(rows.shape[-2])).max())


def _combine(reports: list[Report]) -> Report:
    """The report of a mixture, from those of its components."""
    failures = []
    for component, report in enumerate(reports):
        failures += [replace(failure, component=component) for failure in report.failures]
    errors = np.array([(report.u1_error, report.u3_error) for report in reports], dtype=float)
    return Report(tuple(failures), *errors.max(axis=0).tolist())
