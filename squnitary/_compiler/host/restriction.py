"""A tree's state times a constraint, which is 1 on the allowed rows and 0 on the others.

The constraint is its own square, so the product's squared norm is the probability of the event.
Each unit of the product is an old unit on the values of one of the constraint's states. Units of
different states share no value, so orthonormalising never mixes them, and zeros stay exact.
"""

from dataclasses import replace

import numpy as np
from jax.typing import DTypeLike

from squnitary._compiler.host.canonical import Network
from squnitary._compiler.host.matrices import transform_axes
from squnitary._compiler.host.tree import Tree, binary, to_circuit
from squnitary.bases import Categorical, Discrete
from squnitary.constraints.base import REJECTED, Shape, tables_on

MAX_ENTRIES = 2**27  # of the product, of which the canonical form holds a few copies in complex128


def constrained(
    network: Network, constraint: object, dtype: DTypeLike
) -> tuple[Tree | None, float]:
    """The normalised product, and the event's log probability. The former is None if that is −inf.

    The tree is canonical, unless that would lose rare rows in `dtype`.

    Raises:
        ValueError: as `tables_on` does, and if the product would be too large.
    """
    tree = binary(network.given)  # the constraint may favour rows that the canonical form loses
    _, children, variables = zip(*tree.nodes, strict=True)
    states = tuple(basis.states if isinstance(basis, Discrete) else 0 for basis in tree.bases)
    tables = tables_on(constraint, Shape(children, variables, states))
    _require_room(tree, tables)
    product = _product(tree, tables)
    if product is None:
        return None, -np.inf
    result = Network(*to_circuit(product))
    return result.faithful(dtype), min(result.log_norm, 0.0)


def _product(tree: Tree, tables: list[np.ndarray]) -> Tree | None:
    bases = list(tree.bases)
    tensors = []
    unit_states = []  # for each node, the state of each new unit
    old_units = []  # for each node (old units, new units): the former in terms of the latter
    for (tensor, children, variable), table in zip(tree.nodes, tables, strict=True):
        if children:
            tensor = transform_axes([None, *(old_units[child].T for child in children)], tensor)
            table = table[np.ix_(*(unit_states[child] for child in children))]
        elif table.any():  # the constraint reads this variable, so the columns become its values
            tensor = tensor @ bases[variable].functions(np.arange(float(len(table)))).T
            bases[variable] = Categorical(len(table))
        else:
            table = np.zeros(tensor.shape[1], int)
        matrix = tensor.reshape(len(tensor), -1)
        by_column = np.where(matrix.any(0), table.ravel(), REJECTED)
        states = np.unique(by_column[by_column != REJECTED])
        if not states.size:
            return None
        factors, units = zip(*(_units_of(matrix, by_column == s) for s in states), strict=True)
        tensors.append(np.concatenate(units).reshape(-1, *tensor.shape[1:]))
        unit_states.append(np.repeat(states, [len(rows) for rows in units]))
        old_units.append(np.hstack(factors))
    tensors[-1] = tensors[-1] * old_units[-1].item()
    return replace(tree.with_tensors(tensors), bases=tuple(bases), is_canonical=False)


def _units_of(matrix: np.ndarray, is_own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two factors of the matrix with only its own columns, with the fewest units between them.

    Those are its rows, or else its columns. Nothing is rounded, and each column's scale stays in
    the second factor, so that the first never underflows on its way up.
    """
    rows = np.flatnonzero(matrix[:, is_own].any(1))
    columns = np.flatnonzero(is_own)
    if len(rows) <= len(columns):
        return np.eye(len(matrix))[:, rows], matrix[rows] * is_own
    sizes = np.abs(matrix[:, columns]).max(0)
    units = np.zeros((len(columns), matrix.shape[1]), matrix.dtype)
    units[np.arange(len(columns)), columns] = sizes
    return matrix[:, columns] / sizes, units


def _require_room(tree: Tree, tables: list[np.ndarray]) -> None:
    """Count the product's entries from the shapes alone."""
    widths: list[np.ndarray] = []  # for each node, the units of each state
    entries = 0
    for (tensor, children, _), table in zip(tree.nodes, tables, strict=True):
        columns = np.full(table.shape, tensor.shape[1] / table.size if not table.any() else 1.0)
        if children:
            columns = np.outer(*(widths[child] for child in children))
        widths.append(np.bincount(table.ravel() + 1, columns.ravel())[1:].clip(max=len(tensor)))
        entries += widths[-1].sum() * columns.sum()
    if entries > MAX_ENTRIES:
        widest = max(widths, key=np.sum)
        raise ValueError(
            f"The constraint is too wide for this tree: {len(widest):,} of its states cross one "
            f"cut, which then needs {widest.sum():,.0f} units. The model would hold {entries:,.0f} "
            f"numbers, and the limit is {MAX_ENTRIES:,}. Compress the model, or use a tree that "
            "keeps related variables together. A SequenceModel needs no such product."
        )
