"""Which evidence a circuit can answer for, when its sums have several inputs.

The cross terms of such a sum vanish if one of its witnesses is integrated out in full, and are
computed if its whole scope is observed. Anything between is refused.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.planar import matmul
from squnitary.circuit.ir import Circuit
from squnitary.circuit.properties import witnesses

Mask = Any  # (variables, rows) of bool, in NumPy or JAX


class _Sums(NamedTuple):
    layers: list[int]
    scopes: np.ndarray  # (sums, variables)
    witnesses: np.ndarray


def is_concrete(tree: Any) -> bool:
    """Whether the values can be read now, on this host."""
    return all(
        not isinstance(leaf, jax.core.Tracer)  # pyright: ignore[reportAttributeAccessIssue]
        and getattr(leaf, "is_fully_addressable", True)
        for leaf in jax.tree.leaves(tree)
    )


def answerable(circuits: Sequence[Circuit], evidence: Evidence, free: Mask) -> Mask:
    """(rows,): where no circuit needs its cross terms."""
    missing = jnp.isnan(evidence.values)
    blocked = jnp.zeros(missing.shape[1], bool)
    for circuit in filter(witnesses, circuits):
        blocked |= _blocked(circuit, missing, free).any(0)
    return ~blocked


def _blocked(circuit: Circuit, missing: Mask, free: Mask) -> Mask:
    """(sums, rows): where cross terms would be needed. `free` is missing and unrestricted."""
    _, scopes, able = _sums(circuit)
    count: Any = np.matmul if isinstance(missing, np.ndarray) else matmul
    integrated, available = missing.astype("float32"), free.astype("float32")
    return (count(scopes, integrated) > 0) & (count(able, available) == 0)


def require_answerable(
    circuit: Circuit, missing: np.ndarray, free: np.ndarray, row: int = 0
) -> None:
    found = np.argwhere(_blocked(circuit, missing, free).T)
    if len(found):
        layer = _sums(circuit).layers[found[0, 1]]
        able = witnesses(circuit)[layer]
        listed = ", ".join(map(str, able[:8])) + (", …" if len(able) > 8 else "")
        raise ValueError(
            f"The cross terms of sum layer {layer} do not vanish in row {row + found[0, 0]}: part "
            f"of its scope is integrated, but none of its witnesses (variables {listed}) is "
            "integrated out in full. Leave a witness unobserved and unbounded, or use a circuit "
            'with more witnesses: witnesses="all", a tree, or a mixture of trees.'
        )


def interferes(circuit: Circuit, values: Any, free: Mask, variable: int) -> bool:
    """Whether fixing `variable` could leave a sum over it with no witness to integrate out."""
    _, scopes, able = _sums(circuit)
    over = scopes[:, variable] > 0
    if not over.any() or not is_concrete((values, free)):
        return bool(over.any())
    rows = np.isnan(np.asarray(values)[variable])
    missing, free = np.isnan(np.asarray(values)) & rows, np.array(free)
    missing[variable] = free[variable] = False
    require_answerable(circuit, missing, free)
    return bool((able[over] @ free[:, rows] == 0).any())


@lru_cache(maxsize=64)
def _sums(circuit: Circuit) -> _Sums:
    found = witnesses(circuit)
    scopes, able = np.zeros((2, len(found), circuit.num_variables), np.float32)
    for number, (layer, variables) in enumerate(found.items()):
        scopes[number, list(circuit.scope(layer))] = able[number, list(variables)] = 1
    return _Sums(list(found), scopes, able)
