"""Circuits of any width over one tree, as one circuit that compiles quickly.

A table's columns differ in their numbers of states, and each distinct shape costs about a second
to compile. So a circuit runs inside a uniform one, with zeros for the rows and columns that it
lacks. A row of zeros gives no signal, so it gets no gradient and stays zero in training.
"""

import dataclasses

import numpy as np

from squnitary.bases import Categorical
from squnitary.circuit import Circuit, Input, Kronecker, Sum
from squnitary.models import Mixture, Model


def is_tree(circuit: Circuit) -> bool:
    """Whether each sum reads one Kronecker product, as padding needs."""
    sums = [layer for layer in circuit.layers if isinstance(layer, Sum)]
    return all([type(circuit.layers[n]) for n in layer.inputs] == [Kronecker] for layer in sums)


def uniform(circuit: Circuit) -> Circuit:
    """The same tree with one basis and one width, the largest of each."""
    *below, root = circuit.layers
    width = max(rows for rows, _ in circuit.weight_shapes.values())
    states = max(width, *(basis.size for basis in circuit.bases))
    layers = [
        dataclasses.replace(layer, width=width) if isinstance(layer, Input | Sum) else layer
        for layer in below
    ]
    return Circuit([*layers, root], [Categorical(states)] * circuit.num_variables)


def pad(model: Model, outer: Circuit) -> Model:
    weights = {}
    for layer, weight in model.layer_weights().items():
        shape = _axes(model.circuit, layer)
        padded = np.zeros(_axes(outer, layer), weight.dtype)
        padded[tuple(map(slice, shape))] = weight.reshape(shape)
        weights[layer] = padded.reshape(len(padded), -1)
    return Model.from_layer_weights(outer, weights, dtype=model.dtype)


def pad_mixture(mixture: Mixture) -> Mixture:
    """The same distribution, in the form that compiles soonest."""
    outer = uniform(mixture.components[0].circuit)
    components = [pad(component, outer) for component in mixture.components]
    return Mixture(components, np.abs(np.asarray(mixture.amplitudes)[0]) ** 2)


def trim(padded: Model, inner: Circuit) -> Model:
    """The same distribution on `inner`, exactly unitary.

    Where `inner` is wider than the circuit that was padded, the SVD fills the rows of zeros with
    orthonormal ones, which no parent reads.
    """
    weights = {}
    for layer, weight in padded.layer_weights().items():
        used = tuple(map(slice, _axes(inner, layer)))
        weight = weight.reshape(_axes(padded.circuit, layer))[used]
        u, _, vh = np.linalg.svd(weight.reshape(len(weight), -1), full_matrices=False)
        weights[layer] = u @ vh
    return Model.from_layer_weights(inner, weights, dtype=padded.dtype)


def _axes(circuit: Circuit, index: int) -> tuple[int, ...]:
    """A weight's shape, with an axis for each factor of a Kronecker product."""
    layer = circuit.layers[index]
    if isinstance(layer, Input):
        return circuit.weight_shapes[index]
    factors = circuit.layers[layer.inputs[0]].inputs
    return tuple(circuit.widths[n] for n in (index, *factors))
