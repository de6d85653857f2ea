"""The canonical form of a structured circuit.

From the inputs up, the layers that leave a scope are factored as L Q with Q Q† = I. Q becomes the
scope's tensor, and L, the layers in terms of Q's rows, goes on to the scope above.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from squnitary.circuit.ir import Circuit, Hadamard, Input, Sum, require_weight_shapes
from squnitary.circuit.square import require_structured
from squnitary.models import Model
from squnitary.networks.scaled import Factored, Scaled, hadamard, kronecker, mix, outer_sum, scaled
from squnitary.networks.scopes import Key, Scope, count_entries, scopes
from squnitary.networks.tree import Node, Tree, lq, require_room, to_model


def canonicalize(model: Model) -> Model:
    """A unitary model with the amplitude ψ / √Z of any structured model, and so with the same p.

    Every product becomes a Kronecker product, and each width shrinks to what U1 and U3 allow.

    Args:
        model: A structured model with unitary or free weights. The result has its dtype.

    Raises:
        TypeError: `model` is not a `Model`. For a mixture, pass one of its components.
        CircuitError: Its circuit is not structured.
        ValueError: A weight is not finite, ψ is zero everywhere, or the result would hold more
            than 2²⁹ numbers.
    """
    return to_model(tree_of(model), model.dtype)


def from_circuit(circuit: Circuit, weights: Mapping[int, Any], *, dtype: Any = None) -> Model:
    """The canonical form of a structured circuit with any weights.

    This also takes free weights on sums with several inputs, which a `Model` cannot hold.

    Args:
        circuit: A smooth, structured circuit.
        weights: By layer, with the shapes in `circuit.weight_shapes`.
        dtype: By default real if all weights are, and as precise as JAX is set to be.

    Raises:
        ValueError: A weight is missing or has another shape, or as in `canonicalize`.
    """
    require_tree_network(circuit)
    matrices = {index: np.asarray(weight) for index, weight in weights.items()}
    require_weight_shapes(circuit, matrices)
    return to_model(canonical_tree(circuit, matrices), dtype)


def require_tree_network(circuit: Circuit) -> None:
    require_structured(circuit, "Only a structured circuit is a tree tensor network")


def require_model(model: Any) -> None:
    """Raise unless it is one structured model."""
    if not isinstance(model, Model):
        hint = " Pass one of its components." if hasattr(model, "components") else ""
        raise TypeError(f"Expected a Model, not a {type(model).__name__}.{hint}")
    require_tree_network(model.circuit)


def tree_of(model: Model) -> Tree:
    """The canonical tree of a structured model."""
    require_model(model)
    return canonical_tree(model.circuit, model.layer_weights())


def canonical_tree(circuit: Circuit, weights: Mapping[int, np.ndarray]) -> Tree:
    """The canonical tree of a smooth, structured circuit, in float64 or complex128."""
    scope_list, keys = scopes(circuit)
    require_room(
        count_entries(circuit, scope_list),
        "The canonical form, which has Kronecker products only,",
        "Use a narrower circuit.",
    )
    sweep = _Sweep(circuit, weights, keys)
    for scope in scope_list:
        sweep.add(scope)
    norm = sweep.outputs[circuit.root]  # √Z, which `lq` has made real and positive
    if not norm.matrix.any():
        raise ValueError("The amplitude is zero everywhere, so it defines no distribution.")
    return Tree(sweep.nodes, circuit.bases)


class _Sweep:
    """Builds the canonical tree's `nodes`, one scope at a time from the inputs up."""

    def __init__(self, circuit: Circuit, weights: Mapping[int, np.ndarray], keys: list[Key]):
        self.circuit = circuit
        self.weights = weights
        self.keys = keys
        self.dtype = np.result_type(np.float64, *{weight.dtype for weight in weights.values()})
        self.nodes: list[Node] = []
        self.node_of: dict[Key, int] = {}
        self.outputs: dict[int, Scaled] = {}  # layers in terms of the rows of their scope's tensor

    def add(self, scope: Scope) -> None:
        """Add the node of a scope whose children have theirs."""
        children, values = self._products(scope)
        for index in scope.layers:
            layer = self.circuit.layers[index]
            if isinstance(layer, Input):
                values[index] = Factored.whole(scaled(self._weight(index)))
            elif isinstance(layer, Sum):
                inputs = [values[i] for i in layer.inputs]
                values[index] = Factored.whole(mix(self._weight(index), inputs))
            elif len(layer.inputs) == 1:
                values[index] = values[layer.inputs[0]]
        outputs = [values[i].formed() for i in scope.outputs]
        rows = self._append(outputs, children, scope.key.first)
        self.outputs.update(zip(scope.outputs, rows, strict=True))
        self.node_of[scope.key] = len(self.nodes) - 1

    def _products(self, scope: Scope) -> tuple[list[int], dict[int, Factored]]:
        """The children of the scope's node, and its products in terms of their rows."""
        children = [self.node_of[key] for key in scope.children]
        place = {key: i for i, key in enumerate(scope.children)}
        inputs: dict[int, list[int]] = {}  # of each product, in the order of the children
        factors: dict[int, list[Scaled]] = {}
        for index in scope.products:
            unordered = self.circuit.layers[index].inputs
            inputs[index] = sorted(unordered, key=lambda i: place[self.keys[i]])
            factors[index] = [self.outputs[i] for i in inputs[index]]
        if scope.pairwise:
            children, factors = self._join_pairwise(scope, children, factors)
        values = {}
        for index in scope.products:
            if isinstance(self.circuit.layers[index], Hadamard):
                values[index] = Factored.whole(hadamard(*factors[index]))
            else:
                units = self._reordered_units(index, inputs[index])
                values[index] = Factored(factors[index], units)
        return children, values

    def _join_pairwise(
        self, scope: Scope, children: list[int], factors: dict[int, list[Scaled]]
    ) -> tuple[list[int], dict[int, list[Scaled]]]:
        """Join all children but the last by a chain of nodes, which leaves two factors each."""
        node = children[0]
        partial_products = [factors[index][0] for index in scope.products]
        for child in range(1, len(children) - 1):
            joined = []
            for index, partial in zip(scope.products, partial_products, strict=True):
                is_hadamard = isinstance(self.circuit.layers[index], Hadamard)
                multiply = hadamard if is_hadamard else kronecker
                joined.append(multiply(partial, factors[index][child]))
            partial_products = self._append(joined, [node, children[child]], scope.key.first)
            node = len(self.nodes) - 1
        pairs = {
            index: [partial, factors[index][-1]]
            for index, partial in zip(scope.products, partial_products, strict=True)
        }
        return [node, children[-1]], pairs

    def _reordered_units(self, product: int, reordered: Sequence[int]) -> np.ndarray:
        """A Kronecker layer's units in the order that it would have with its inputs reordered."""
        steps = {}
        stride = 1
        for i in reversed(self.circuit.layers[product].inputs):
            steps[i] = stride * np.arange(self.circuit.widths[i])
            stride *= self.circuit.widths[i]
        return outer_sum([steps[i] for i in reordered])

    def _append(self, layers: list[Scaled], children: list[int], first: int) -> list[Scaled]:
        """Add a node whose rows span the layers, and return the layers in terms of those rows."""
        left, rows = lq(np.concatenate([layer.matrix for layer in layers]))
        widths = [len(self.nodes[child].tensor) for child in children] or [-1]
        self.nodes.append(Node(rows.reshape(len(rows), *widths), tuple(children), first))
        result = []
        start = 0
        for matrix, exponents in layers:
            result.append(Scaled(left[start : start + len(matrix)], exponents))
            start += len(matrix)
        return result

    def _weight(self, index: int) -> np.ndarray:
        weight = np.asarray(self.weights[index], self.dtype)
        if not np.isfinite(weight).all():
            raise ValueError(f"The weight of layer {index} holds NaN or infinity.")
        return weight
