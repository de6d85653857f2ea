"""From layers to scalar units."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from squnitary.circuit import ir as layers
from squnitary.regions.scopes import depth_first
from squnitary.units.ir import Input, Product, Sum, Unit, UnitCircuit

MAX_SIZE = 2_000_000


def expand(subject: Any, weights: Mapping[int, Any] | None = None) -> UnitCircuit:
    """The scalar units of a model, or of a circuit with its weights.

    A weight of exactly zero makes no edge, and units that do not reach the root are left out.

    Args:
        subject: A model, or a circuit.
        weights: For a circuit, its weights by layer, with the shapes in its `weight_shapes`.

    Raises:
        TypeError: The arguments are neither of those.
        ValueError: A weight is missing or has another shape, or there are more than two million
            units and weights.
    """
    if weights is None and hasattr(subject, "layer_weights"):
        weights = subject.layer_weights()
        subject = subject.circuit
    if weights is None or not isinstance(subject, layers.Circuit):
        raise TypeError("expand takes a model, or a circuit and a dictionary of its weights.")
    size = subject.num_parameters + sum(subject.widths)
    if size > MAX_SIZE:
        raise ValueError(
            f"This circuit has {size:,} units and weights, and expand takes {MAX_SIZE:,} at most. "
            "sq.check reports the conditions on layers at any size."
        )
    layers.require_weight_shapes(subject, weights)
    units: list[Unit] = []
    outputs: list[range] = []
    for index, layer in enumerate(subject.layers):
        new = _units(layer, [outputs[i] for i in layer.inputs], np.asarray(weights.get(index)))
        outputs.append(range(len(units), len(units) + len(new)))
        units += new
    return UnitCircuit(_reachable(units), subject.bases)


def _units(layer: layers.Layer, inputs: list[range], weight: np.ndarray) -> list[Unit]:
    """The units of one layer. `inputs` has the positions of the units of each of its inputs."""
    if isinstance(layer, layers.Input):
        return [Input(layer.variable, row) for row in weight]
    if isinstance(layer, layers.Product):
        units = layer.product.units([len(positions) for positions in inputs])
        starts = [positions.start for positions in inputs]
        return [Product(factors) for factors in (units.T + starts).tolist()]
    columns = np.concatenate(inputs)
    sums: list[Unit] = []
    for row in weight:
        used = np.flatnonzero(row) if row.any() else [0]  # a sum needs at least one input
        sums.append(Sum(columns[used].tolist(), row[used]))
    return sums


def _reachable(units: list[Unit]) -> list[Unit]:
    """The units that the last one reaches, numbered anew."""
    below = [() if isinstance(unit, Input) else unit.inputs for unit in units]
    position = {old: new for new, old in enumerate(sorted(depth_first(below)))}
    kept = []
    for old in position:
        unit = units[old]
        if not isinstance(unit, Input):
            unit = replace(unit, inputs=[position[i] for i in unit.inputs])
        kept.append(unit)
    return kept
