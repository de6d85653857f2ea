"""Structured circuits as they might be written by hand, with every oddity that the IR allows."""

import numpy as np
import oracle

import squnitary as sq
from squnitary.circuit import Circuit, Hadamard, Input, Kronecker, Sum


def odd_circuit(variables, seed, terms=1):
    """A random tree whose scopes have several layers each, shared between their readers.

    Products have up to three inputs in any order, mix both kinds and may read other products. Sums
    read inputs, sums and products, up to `terms` of them. Widths ignore U1 and U3.
    """
    rng = np.random.default_rng(seed)
    layers = []
    widths = []

    def add(layer, width):
        layers.append(layer)
        widths.append(width)
        return len(layers) - 1

    def mix(pool, width):
        inputs = rng.choice(pool, rng.integers(1, min(len(pool), terms) + 1)).tolist()
        return add(Sum(inputs, width), width)

    def product(pools):
        inputs = [int(rng.choice(pools[i])) for i in rng.permutation(len(pools))]
        if rng.random() < 0.5:
            return add(Kronecker(inputs), int(np.prod([widths[i] for i in inputs])))
        width = widths[inputs[0]]
        return add(Hadamard([i if widths[i] == width else mix([i], width) for i in inputs]), width)

    def region(scope):
        if len(scope) == 1:
            pool = [add(Input(int(scope[0]), k), k) for k in rng.integers(1, 4, 2).tolist()]
        else:
            count = min(len(scope), rng.integers(2, 4))
            cuts = np.sort(rng.choice(np.arange(1, len(scope)), count - 1, replace=False))
            pools = [region(part) for part in np.split(scope, cuts)]
            pool = [product(pools) for _ in range(2)]
        for _ in range(2):
            pool.append(mix(pool, int(rng.integers(1, 4))))
        pool.append(add(Hadamard([pool[1]]), widths[pool[1]]))
        return pool if len(scope) == variables else [i for i in pool if widths[i] <= 4]

    mix(region(rng.permutation(variables)), 1)
    return _used(layers, [sq.Categorical(int(size)) for size in rng.integers(2, 4, variables)])


def _used(layers, bases):
    used = {len(layers) - 1}
    for index in reversed(range(len(layers))):
        if index in used:
            used.update(layers[index].inputs)
    place = {old: new for new, old in enumerate(sorted(used))}
    kept = [layers[index] for index in place]
    for index, layer in enumerate(kept):
        inputs = [place[i] for i in layer.inputs]
        if isinstance(layer, Sum):
            kept[index] = Sum(inputs, layer.width)
        elif inputs:
            kept[index] = type(layer)(inputs)
    return Circuit(kept, bases)


def free_model(circuit, seed=0, real=False):
    weights = oracle.random_weights(circuit, seed, unitary=False, real=real)
    return sq.Model.from_layer_weights(circuit, weights, unitary=False)


def unitary_model(graph, inputs, seed=0, **options):
    circuit = sq.circuit.build(graph, inputs, **options)
    return sq.Model.from_layer_weights(circuit, oracle.random_weights(circuit, seed))


def state(model):
    """The normalised amplitudes of a discrete model, with one axis per variable."""
    return normalised(oracle.dense(model.circuit, model.layer_weights()))


def normalised(amplitudes):
    return amplitudes / np.linalg.norm(amplitudes)


def random_mps(bonds, seed, sizes=None, real=False):
    """Gaussian tensors with these inner bonds, and by default sites of size 2 or 3."""
    rng = np.random.default_rng(seed)
    bonds = [1, *bonds, 1]
    sizes = rng.integers(2, 4, len(bonds) - 1) if sizes is None else sizes
    shapes = zip(bonds, sizes, bonds[1:], strict=False)
    return [rng.normal(size=s) + (0 if real else 1j * rng.normal(size=s)) for s in shapes]
