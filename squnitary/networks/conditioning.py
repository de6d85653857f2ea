"""Fixing some variables of a model, which leaves a model of the others."""

import numpy as np

from squnitary.bases import Basis, Categorical, Continuous
from squnitary.circuit.ir import Circuit
from squnitary.models import Model
from squnitary.networks.canonical import canonical_tree, require_tree_network
from squnitary.networks.tree import Node, Tree, to_model, transform


def conditioned(model: Model, values: np.ndarray) -> Model:
    """The unitary model of the variables whose `values` (variables,) are NaN."""
    circuit = model.circuit
    require_tree_network(circuit)
    weights = model.layer_weights()
    bases = list(circuit.bases)
    for variable in np.flatnonzero(~np.isnan(values)):
        functions = _functions_at(bases[variable], values[variable])
        for layer in circuit.input_layers[variable]:
            weights[layer] = weights[layer] @ functions.T
        bases[variable] = Categorical(1)  # its only value is the observed one
    tree = canonical_tree(Circuit(circuit.layers, bases), weights)
    return to_model(_without_observed(tree, np.isnan(values)), model.dtype)


def _functions_at(basis: Basis, value: float) -> np.ndarray:
    """(1, size), up to a positive factor."""
    if isinstance(basis, Continuous) and not basis.low <= value <= basis.high:
        return np.zeros((1, basis.size))
    return basis.scaled_functions(np.array([value], float))[0]


def _without_observed(tree: Tree, is_missing: np.ndarray) -> Tree:
    """In a canonical tree a subtree of observed variables is a mere phase, of width 1."""
    numbers = np.cumsum(is_missing) - 1
    nodes: list[Node] = []
    kept: dict[int, int] = {}  # old node -> new
    phases: dict[int, complex] = {}  # of the other old nodes
    for index, (tensor, children, first) in enumerate(tree.nodes):
        if not children and is_missing[first]:
            kept[index] = len(nodes)
            nodes.append(Node(tensor, (), int(numbers[first])))
            continue
        remaining = [kept[child] for child in children if child in kept]
        tensor = tensor * np.prod([phases[child] for child in children if child in phases])
        tensor = tensor.reshape(len(tensor), *(len(nodes[child].tensor) for child in remaining))
        if not remaining:
            phases[index] = tensor.item()
        elif len(remaining) == 1:  # a matrix, which joins the node below it
            kept[index] = remaining[0]
            below = nodes[remaining[0]]
            nodes[remaining[0]] = below._replace(tensor=transform(tensor, below.tensor))
        else:
            kept[index] = len(nodes)
            first = min(nodes[child].first for child in remaining)
            nodes.append(Node(tensor, tuple(remaining), first))
    bases = tuple(basis for basis, missing in zip(tree.bases, is_missing, strict=True) if missing)
    return Tree(nodes, bases)
