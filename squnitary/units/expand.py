"""From layers to scalar units."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from squnitary.circuit import ir as layers
from squnitary.regions.scopes import depth_first
from squnitary.units.ir import Input, Product, Sum, Unit, UnitCircuit

MAX_SIZE = 2_000_000


def expand(subject: Any, weights: Mapping[int, Any] | None = None) -> UnitCircuit:
    """The scalar units of a model, or of a circuit with its weights by layer.

    A weight of exactly zero makes no edge, and units that do not reach the root are left out.
    """
    if weights is None and hasattr(subject, "layer_weights"):
        subject, weights = subject.circuit, subject.layer_weights()
    if weights is None or not isinstance(subject, layers.Circuit):
        raise TypeError("expand takes a model, or a circuit and a dictionary of its weights.")
    _require_fit(subject, weights)
    units: list[Unit] = []
    outputs: list[range] = []
    for index, layer in enumerate(subject.layers):
        new = _units(layer, [outputs[i] for i in layer.inputs], np.asarray(weights.get(index)))
        outputs.append(range(len(units), len(units) + len(new)))
        units += new
    return UnitCircuit(_reachable(units), subject.bases)


def _units(layer: layers.Layer, inputs: list[range], weight: np.ndarray) -> list[Unit]:
    if isinstance(layer, layers.Input):
        return [Input(layer.variable, row) for row in weight]
    if isinstance(layer, layers.Hadamard):
        return [Product(factors) for factors in zip(*inputs, strict=True)]
    if isinstance(layer, layers.Kronecker):
        return [Product(factors) for factors in product(*inputs)]
    columns = np.concatenate(inputs)
    used = [np.flatnonzero(row) if row.any() else [0] for row in weight]
    return [Sum(columns[k].tolist(), row[k]) for row, k in zip(weight, used, strict=True)]


def _reachable(units: list[Unit]) -> list[Unit]:
    below = [() if isinstance(unit, Input) else unit.inputs for unit in units]
    position = {old: new for new, old in enumerate(sorted(depth_first(below)))}
    kept = [units[old] for old in position]
    return [
        unit
        if isinstance(unit, Input)
        else replace(unit, inputs=[position[i] for i in unit.inputs])
        for unit in kept
    ]


def _require_fit(circuit: layers.Circuit, weights: Mapping[int, Any]) -> None:
    if (size := circuit.num_parameters + sum(circuit.widths)) > MAX_SIZE:
        raise ValueError(
            f"This circuit has {size:,} units and weights, and expand takes {MAX_SIZE:,} at most. "
            "sq.check reports the conditions on layers at any size."
        )
    for index, shape in circuit.weight_shapes.items():
        if index not in weights or np.shape(weights[index]) != shape:
            given = np.shape(weights[index]) if index in weights else "none"
            raise ValueError(f"Layer {index} needs a weight of shape {shape}, but has {given}.")
