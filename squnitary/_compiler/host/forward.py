"""The forward pass through a circuit on the host, and the check of rare rows that is built on it.

Unitarity makes the units of a bond orthogonal. Where the given ones are not, a row that favours one
unit below the bond and another above it becomes a difference of far larger terms, and rounding
takes it. `spliced_rows` makes such rows on purpose, and `log_amplitudes` evaluates them.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import TypeVar

import numpy as np

from squnitary._compiler.host.matrices import Exact
from squnitary._compiler.host.tree import Tree
from squnitary._compiler.numbers import Scaled
from squnitary.circuit import Circuit, Input, Sum

Value = TypeVar("Value", np.ndarray, Exact)

PROBES = 128


def forward(
    circuit: Circuit,
    at_input: Callable[[int], Value],
    at_sum: Callable[[int, list[Value]], Value],
) -> Value:
    """The root's value. Each layer's is (rows, units), and is freed once its last reader has run.

    Args:
        circuit: Any circuit.
        at_input: Gives the value of the input layer at an index.
        at_sum: Gives that of a sum, from its index and the values of its inputs. It may choose the
            weight first, as the start from data does.
    """
    last_reader = {i: index for index, layer in enumerate(circuit.layers) for i in layer.inputs}
    values: dict[int, Value] = {}
    for index, layer in enumerate(circuit.layers):
        inputs = [values[i] for i in layer.inputs]
        if isinstance(layer, Input):
            values[index] = at_input(index)
        elif isinstance(layer, Sum):
            values[index] = at_sum(index, inputs)
        else:
            values[index] = reduce(partial(layer.product.combine, operator.mul, axis=1), inputs)
        for i in layer.inputs:
            if last_reader[i] == index:
                values.pop(i, None)
    return values[circuit.root]


def log_amplitudes(
    circuit: Circuit, weight_of: Callable[[int], np.ndarray], rows: np.ndarray
) -> np.ndarray:
    """The complex logarithms of ψ's coefficients, at `rows` (rows, variables) of basis states."""

    variable_of = {i: v for v, layers in enumerate(circuit.input_layers) for i in layers}

    def at_input(index: int) -> Exact:
        return Exact(weight_of(index).T[rows[:, variable_of[index]]])

    def at_sum(index: int, inputs: list[Exact]) -> Exact:
        mantissas, exponents, _ = zip(*(value.number for value in inputs), strict=True)
        return Exact(Scaled(np.hstack(mantissas), np.hstack(exponents))) @ Exact(weight_of(index).T)

    return forward(circuit, at_input, at_sum).number.log()[:, 0]


def spliced_rows(tree: Tree, rng: np.random.Generator) -> np.ndarray:
    """(PROBES, variables) basis states: likely ones, but for one region that follows any unit.

    From the root of a canonical tree down, each row picks an entry of its unit by its square.
    """
    sizes = np.array(tree.sizes(), float)
    splices = rng.choice(len(sizes), PROBES, p=sizes / sizes.sum())
    # A branch may be rare from the root on.
    splices[: PROBES // 4] = rng.choice(tree.nodes[-1].children or [tree.root], PROBES // 4)
    rows = np.empty((PROBES, len(tree.bases)), int)
    units = {tree.root: np.zeros(PROBES, int)}
    for index, (tensor, children, variable) in reversed(list(enumerate(tree.nodes))):
        unit = np.where(splices == index, rng.integers(len(tensor), size=PROBES), units.pop(index))
        # Each unit has length 1, so unit k has the interval (k, k + 1).
        cumulative = np.cumsum(np.abs(tensor.ravel()) ** 2)
        entries = np.searchsorted(cumulative, unit + rng.random(PROBES))
        _, *below = np.unravel_index(np.minimum(entries, tensor.size - 1), tensor.shape)
        if children:
            units.update(zip(children, below, strict=True))
        else:
            rows[:, variable] = below[0]
    return rows
