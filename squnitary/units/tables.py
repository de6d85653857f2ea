"""Every unit as a dense table over its scope. The cost is exponential, so it has a budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import chain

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
    axes: list[list[int]] = []  # without variables of size 1, as NumPy allows only so many axes
    entries = 0
    for index, unit in enumerate(circuit.units):
        if isinstance(unit, Input):
            tables.append(vector(unit))
            axes.append([unit.variable] if sizes[unit.variable] > 1 else [])
            continue
        parts = [tables[i] for i in unit.inputs]
        if isinstance(unit, Product):
            variables = list(chain.from_iterable(axes[i] for i in unit.inputs))
            full_tables = 1
        else:
            variables = axes[unit.inputs[0]]  # the same for all inputs, by smoothness
            full_tables = 1 + len(parts)
        shape = [sizes[variable] for variable in variables]
        entries += full_tables * math.prod(shape)
        if entries > MAX_ENTRIES:
            raise ValueError(
                f"Unit {index} and those before it need tables of more than {MAX_ENTRIES:,} "
                "entries, the limit. regular_orthogonality and sq.check need no tables."
            )
        axes.append(sorted(variables))
        if isinstance(unit, Product):
            table = reduce(np.multiply.outer, parts).reshape(shape)
            tables.append(table.transpose(np.argsort(variables)).ravel())
        else:
            terms = np.stack(parts)
            yield index, unit.inputs, terms
            tables.append(np.asarray(unit.weights).astype(terms.dtype) @ terms)
