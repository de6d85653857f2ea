"""Which input layers the branches of a sum have in common: what U2 and U4 are about."""

from collections.abc import Iterator
from typing import NamedTuple

from squnitary.circuit.ir import Circuit, Input, Sum
from squnitary.circuit.report import Failure
from squnitary.circuit.structure import failure
from squnitary.regions.scopes import Scopes, Span, overlap

_ADVICE = {
    "U2": ", and no other variable is a witness. Give one variable an input layer in each branch.",
    "U4": '. Some marginals need separate input layers; build with witnesses="all".',
}


class Shared(NamedTuple):
    """What two or more inputs of a sum reach."""

    input_layers: Span  # in `Sharing.reach`
    variables: Span  # of those layers, in `Circuit.scopes`


class Violation(NamedTuple):
    """A sum, two of its inputs, an input layer that both reach, and that layer's variable."""

    layer: int
    inputs: tuple[int, int]
    input_layer: int
    variable: int


class Sharing:
    """`sums[layer]` is what the inputs of a sum have in common, for each sum with several."""

    def __init__(self, circuit: Circuit) -> None:
        self.circuit = circuit
        self.sums: dict[int, Shared] = {}
        branching_sums = []
        variable_of = {}
        for index, layer in enumerate(circuit.layers):
            if isinstance(layer, Input):
                variable_of[index] = layer.variable
            elif isinstance(layer, Sum) and len(layer.inputs) > 1:
                branching_sums.append(index)
        if not branching_sums:
            return
        # Like scopes, with input layers in place of variables.
        own = [(i,) if i in variable_of else () for i in range(len(circuit.layers))]
        self.reach = Scopes([layer.inputs for layer in circuit.layers], own)
        # What is shared is often one whole sub-circuit, whose scope is known already.
        scope_of = dict(zip(self.reach.spans, circuit.scopes.spans, strict=True))
        for index in branching_sums:
            shared = overlap(self.reach.spans[i] for i in circuit.layers[index].inputs)
            if shared not in scope_of:
                variables = (variable_of[i] for i in self.reach.members(shared))
                scope_of[shared] = circuit.scopes.span(variables)
            self.sums[index] = Shared(shared, scope_of[shared])

    def violations(self, condition: str) -> Iterator[Violation]:
        """Sums with no witness ("U2"), or with a variable that is not a witness ("U4")."""
        circuit = self.circuit
        for index, (shared, variables) in self.sums.items():
            has_witness = variables != circuit.scopes.spans[index]
            if not shared.size or (condition == "U2" and has_witness):
                continue
            inputs = circuit.layers[index].inputs
            first, second, *_ = (i for i in inputs if self.reach.spans[i].has(shared.start))
            input_layer = self.reach.example(shared)
            yield Violation(index, (first, second), input_layer, circuit.scope(input_layer)[0])

    def failures(self, condition: str) -> Iterator[Failure]:
        """The violations of "U2" or "U4", in words."""
        for index, (first, second), input_layer, variable in self.violations(condition):
            reason = (
                f"its inputs, layers {first} and {second}, both reach input layer {input_layer}, "
                f"over variable {variable}{_ADVICE[condition]}"
            )
            yield failure(self.circuit, condition, index, variable, reason)
