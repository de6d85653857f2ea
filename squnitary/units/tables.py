"""Every unit as a dense table over its scope. The cost is exponential, so it has a budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np

from squnitary.units.ir import Input, Product, UnitCircuit

MAX_ENTRIES = 2**26  # read and written over the whole circuit


def sum_tables(
    circuit: UnitCircuit, sizes: Sequence[int], vector: Callable[[Input], np.ndarray]
) -> Iterator[tuple[int, tuple[int, ...], np.ndarray]]:
    """Each sum unit, its inputs, and their tables (inputs, entries), from the bottom up.

    `vector` gives an input unit's table, of length `sizes[variable]`. A table is flat, with its
    variables in increasing order. Boolean tables combine by "and" and "or". The circuit must be
    smooth and decomposable.
    """
    tables: list[np.ndarray] = []
    axes: list[list[int]] = []  # each unit's variables of size above 1
    spent = 0
    for index, unit in enumerate(circuit.units):
        if isinstance(unit, Input):
            tables.append(vector(unit))
            axes.append([unit.variable] if sizes[unit.variable] > 1 else [])
            continue
        parts, multiplies = [tables[i] for i in unit.inputs], isinstance(unit, Product)
        variables = [v for i in unit.inputs[: None if multiplies else 1] for v in axes[i]]
        shape = [sizes[variable] for variable in variables]
        spent += math.prod(shape) * (1 if multiplies else 1 + len(parts))
        if spent > MAX_ENTRIES:
            raise ValueError(
                f"Unit {index} and those before it need tables of more than {MAX_ENTRIES:,} "
                "entries, the limit. regular_orthogonality and sq.check need no tables."
            )
        axes.append(sorted(variables))
        if isinstance(unit, Product):
            table = reduce(np.multiply.outer, parts).reshape(shape)
            tables.append(table.transpose(np.argsort(variables)).ravel())
        else:
            yield index, unit.inputs, (stack := np.stack(parts))
            tables.append(np.asarray(unit.weights).astype(stack.dtype) @ stack)
