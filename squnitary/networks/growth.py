"""Widening a model without changing its amplitude.

The widths are chosen first. Each old weight is then copied into the wider one, with zeros in the
columns of the new units, and random rows are added below it.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import equinox as eqx
import jax
import numpy as np

from squnitary._checks import require_integer, require_room
from squnitary._compiler.host.algebra import density_factors
from squnitary._compiler.host.matrices import lq
from squnitary._compiler.host.tree import Weights
from squnitary.circuit.build import MAX_WIDTH
from squnitary.circuit.charges import widened
from squnitary.circuit.ir import Charge, Circuit, Input, Sum
from squnitary.circuit.products import Product
from squnitary.models import Mixture, Model
from squnitary.models.compiler import generator_of
from squnitary.models.mixture import StackedModels
from squnitary.networks.algebra import network_of

M = TypeVar("M", Model, Mixture)


def grow(
    model: M, width: int, *, input_width: int | None = None, key: jax.Array | None = None
) -> M:
    """A model with the same layers and amplitude, widened as far towards `width` as it can be.

    New units are random functions that the old ones read with weight zero. Those weights have a
    gradient at once, and the new units from the second step on. No layer is narrowed, and a unitary
    model stays within U1 and U3. To train it, start a new optimiser state.

    With charges, the new units go to the sectors that the model uses most, and to absent ones.
    A sum that has a kind becomes dense.

    Args:
        model: Any model, structured or not, or a mixture.
        width: The width that sums grow towards.
        input_width: The width that input layers grow towards. By default `width`.
        key: A JAX key for the new units. By default that of seed 0.

    Raises:
        TypeError: `model` is neither a `Model` nor a `Mixture`.
        ValueError: A width is not a positive integer, or the result would hold more than 2²⁹
            numbers.

    Example:
        >>> wider, history = sq.fit(sq.grow(model, 16), rows)
    """
    width = require_integer("width", width, most=MAX_WIDTH)
    if input_width is None:
        input_width = width
    input_width = require_integer("input_width", input_width, most=MAX_WIDTH)
    key = jax.random.key(0) if key is None else key
    if isinstance(model, Mixture):
        grown = tuple(
            grow(component, width, input_width=input_width, key=jax.random.fold_in(key, i))
            for i, component in enumerate(model.components)
        )
        return eqx.tree_at(lambda mixture: mixture.components, model, StackedModels.of(grown))
    if not isinstance(model, Model):
        raise TypeError(f"Expected a Model or a Mixture, not a {type(model).__name__}.")
    model = model.to_dense()
    widths = _largest_widths(model.circuit, width, input_width, model.unitary)
    circuit = _with_widths(model.circuit, widths)
    require_room(circuit.num_parameters, "The grown model", "Choose a smaller width.")
    return grow_to(model, widths, generator_of(key))


def grow_to(model: Model, widths: Mapping[int, int], rng: np.random.Generator) -> Model:
    """`grow`, to widths by layer that fit together. Charges may leave a layer narrower."""
    if model.circuit.charges is None:
        circuit = _with_widths(model.circuit, widths)
    else:
        circuit = widened(model.circuit, widths, _sector_probabilities(model))
    weights = _embed(model.circuit, circuit, model.layer_weights())
    sums = [(i,) for i, layer in enumerate(circuit.layers) if isinstance(layer, Sum)]
    for group in (*sums, *circuit.input_layers):
        _add_rows(weights, circuit, group, model.unitary, rng)
    return Model.from_layer_weights(circuit, weights, unitary=model.unitary, dtype=model.dtype)


def _sector_probabilities(model: Model) -> dict[int, dict[Charge, float]]:
    """By layer, the probability of each charge of the variables below it."""
    tree = network_of(model).canonical
    factors = density_factors(tree)
    by_layer = {layer: defaultdict(float) for layer in model.circuit.weight_shapes}
    for index, (layer, charges) in enumerate(zip(by_layer, tree.unit_charges(), strict=False)):
        for charge, row in zip(charges.tolist(), factors[index], strict=True):
            by_layer[layer][tuple(charge)] += np.vdot(row, row).real
    return dict(by_layer)


def _largest_widths(
    circuit: Circuit, width: int, input_width: int, unitary: bool
) -> dict[int, int]:
    """By layer the largest widths, up to those asked for, that fit together."""
    old = circuit.widths
    widths = [max(width, current) for current in old]
    for basis, group in zip(circuit.bases, circuit.input_layers, strict=True):
        # The input layers of one variable share its basis functions (U1).
        spare = (basis.size - sum(old[i] for i in group)) // len(group)
        for i in group:
            cap = min(input_width, old[i] + spare) if unitary else input_width
            widths[i] = max(old[i], cap)
    for i in _fixed_layers(circuit):
        widths[i] = old[i]
    before = None
    while widths != before:
        before = widths.copy()
        _narrow(circuit, widths, unitary)
    return dict(enumerate(widths))


def _with_widths(circuit: Circuit, widths: Mapping[int, int]) -> Circuit:
    layers = [
        replace(layer, width=widths[index]) if isinstance(layer, Input | Sum) else layer
        for index, layer in enumerate(circuit.layers)
    ]
    return Circuit(layers, circuit.bases)


def _fixed_layers(circuit: Circuit) -> set[int]:
    """The layers that keep their width.

    Those are the factors of the root, and those of a Kronecker product that a Hadamard product
    reads: new units would come between the old ones, and change which are multiplied together.
    """
    products = {
        i: layer.product for i, layer in enumerate(circuit.layers) if isinstance(layer, Product)
    }
    fixed = {circuit.root}
    for index, kind in reversed(products.items()):
        inputs = circuit.layers[index].inputs
        reads_grid = any(i in products and not products[i].joins_operands for i in inputs)
        if index in fixed or (kind.joins_operands and reads_grid):
            fixed.update(inputs)
    return fixed


def _narrow(circuit: Circuit, widths: list[int], unitary: bool) -> None:
    """Cap each layer by its inputs (U3). Then cap a product's inputs by what it can take."""
    for index, layer in enumerate(circuit.layers):
        below = [widths[i] for i in layer.inputs]
        if isinstance(layer, Product):
            widths[index] = layer.product.width(below)
        elif isinstance(layer, Sum) and unitary:
            widths[index] = min(widths[index], sum(below))
    for index, layer in reversed(list(enumerate(circuit.layers))):
        for i in layer.inputs if isinstance(layer, Product) else ():
            widths[i] = min(widths[i], widths[index])  # which binds only on a shared axis


def _embed(old: Circuit, new: Circuit, weights: Weights) -> Weights:
    """The old rows of each weight, with zero columns for the new units below."""
    places: list[np.ndarray] = []  # where each layer's old units now are
    embedded = dict(weights)
    for index, layer in enumerate(old.layers):
        below = [places[i] for i in layer.inputs]
        places.append(np.arange(old.widths[index]))
        if isinstance(layer, Product):
            units = layer.product.units(old.input_widths(index))
            places[-1] = np.dot(
                layer.product.strides(new.input_widths(index)), list(map(np.take, below, units))
            )
        elif isinstance(layer, Sum):
            starts = np.cumsum([0, *new.input_widths(index)])
            embedded[index] = np.zeros((layer.width, starts[-1]), weights[index].dtype)
            embedded[index][:, np.concatenate(list(map(np.add, starts, below)))] = weights[index]
    return embedded


def _add_rows(
    weights: Weights,
    circuit: Circuit,
    layers: tuple[int, ...],
    unitary: bool,
    rng: np.random.Generator,
) -> None:
    """Fill a sum's weight, or those of one variable's input layers, up to their new widths."""
    widths = {i: circuit.widths[i] for i in layers}
    old = np.concatenate([weights[i] for i in layers])
    shape = (sum(widths.values()) - len(old), old.shape[1])
    if not shape[0]:
        return
    rows = rng.normal(size=shape)
    if old.dtype.kind == "c":
        rows = rows + 1j * rng.normal(size=shape)
    rows *= np.concatenate([circuit.allowed_entries(i)[len(weights[i]) :] for i in layers])
    if unitary:  # Gram-Schmidt leaves the old rows as they are
        _, orthonormal = lq(np.concatenate([old, rows]))
        rows = orthonormal[-len(rows) :]
    else:
        # As long as the old rows, so that one learning rate suits both.
        length = np.linalg.norm(old.astype(rows.dtype), axis=1).mean() or 1.0
        rows *= length / np.linalg.norm(rows, axis=1, keepdims=True)
    for i, width in widths.items():
        added, rows = np.split(rows, [width - len(weights[i])])
        weights[i] = np.concatenate([weights[i], added.astype(old.dtype)])
