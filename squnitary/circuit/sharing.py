"""Which input layers the branches of a sum have in common: what U2 and U4 are about."""

from collections.abc import Iterator

from squnitary.circuit.ir import Circuit, Input, Sum
from squnitary.circuit.report import Failure
from squnitary.circuit.structure import failure
from squnitary.regions.scopes import Scopes, Span, overlap


class Sharing:
    """`sums[layer]` has the input layers that two branches of a sum reach, and their variables."""

    def __init__(self, circuit: Circuit) -> None:
        self.circuit = circuit
        self.sums: dict[int, tuple[Span, Span]] = {}
        layers = dict(enumerate(circuit.layers))
        forks = {i: s.inputs for i, s in layers.items() if isinstance(s, Sum) and len(s.inputs) > 1}
        if not forks:
            return
        variable = {i: layer.variable for i, layer in layers.items() if isinstance(layer, Input)}
        own = [(i,) if i in variable else () for i in layers]
        self.reach = reach = Scopes([layer.inputs for layer in circuit.layers], own)
        # What is shared is often one whole sub-circuit, whose scope is known already.
        known = dict(zip(reach.spans, circuit.scopes.spans, strict=True))
        for index, inputs in forks.items():
            shared = overlap(reach.spans[i] for i in inputs)
            if shared not in known:
                known[shared] = circuit.scopes.span(variable[i] for i in reach.members(shared))
            self.sums[index] = shared, known[shared]

    def clashes(self, condition: str) -> Iterator[tuple[int, tuple[int, int], int, int]]:
        """Sums with no witness (U2), or with a variable that is not a witness (U4).

        Each comes with two of its inputs, an input layer that both reach, and its variable.
        """
        circuit = self.circuit
        for index, (shared, variables) in self.sums.items():
            if not shared.size or (condition == "U2" and variables != circuit.scopes.spans[index]):
                continue
            inputs, layer = circuit.layers[index].inputs, self.reach.example(shared)
            first, second, *_ = (i for i in inputs if self.reach.spans[i].has(shared.start))
            yield index, (first, second), layer, circuit.scope(layer)[0]

    def failures(self, condition: str) -> Iterator[Failure]:
        for index, (first, second), layer, variable in self.clashes(condition):
            why = (
                f"its inputs, layers {first} and {second}, both reach input layer {layer}, over "
                f"variable {variable}{_ADVICE[condition]}"
            )
            yield failure(self.circuit, condition, index, variable, why)


_ADVICE = {
    "U2": ", and no other variable is a witness. Give one variable an input layer in each branch.",
    "U4": '. Some marginals need separate input layers; build with witnesses="all".',
}
