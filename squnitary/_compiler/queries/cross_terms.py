"""Which evidence a circuit can answer for, when its sums have several inputs.

The cross terms of such a sum vanish if one of its witnesses is integrated out in full, and are
computed if its whole scope is observed. Anything between is refused.

Masks are (variables, rows), in NumPy or JAX. `free` is missing and unrestricted.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from squnitary import _planar
from squnitary.circuit.ir import Circuit
from squnitary.circuit.properties import witnesses

Mask = Any
_LISTED_WITNESSES = 8


class _Sums(NamedTuple):
    """The sums that have several inputs."""

    layers: list[int]
    scopes: np.ndarray  # (sums, variables)
    witnesses: np.ndarray  # (sums, variables)


def answerable(circuits: Sequence[Circuit], missing: Mask, free: Mask) -> Mask:
    """(rows,): where no circuit needs its cross terms."""
    is_blocked = jnp.zeros(missing.shape[1], bool)
    for circuit in filter(witnesses, circuits):
        is_blocked |= _blocked_sums(circuit, missing, free).any(0)
    return ~is_blocked


def require_answerable(circuit: Circuit, missing: Mask, free: Mask, first_row: int = 0) -> None:
    """Raise a ValueError for the first row that needs cross terms."""
    for row, number in np.argwhere(_blocked_sums(circuit, missing, free).T)[:1]:
        layer = _sums(circuit).layers[number]
        variables = witnesses(circuit)[layer]
        listed = ", ".join(map(str, variables[:_LISTED_WITNESSES]))
        listed += ", …" if len(variables) > _LISTED_WITNESSES else ""
        raise ValueError(
            f"The cross terms of sum layer {layer} do not vanish in row {first_row + row}: part "
            f"of its scope is integrated, but none of its witnesses (variables {listed}) is "
            "integrated out in full. Leave a witness unobserved and unbounded, or use a circuit "
            'with more witnesses: witnesses="all", a tree, or a mixture of trees.'
        )


def is_below_a_fork(circuit: Circuit, variable: int) -> bool:
    """Whether a sum with several inputs has the variable in its scope."""
    return bool(_sums(circuit).scopes[:, variable].any())


def is_last_witness(circuit: Circuit, missing: Mask, free: Mask, variable: int) -> bool:
    """Whether fixing a missing `variable` leaves a sum over it with no witness to integrate out.

    Raises:
        ValueError: if that sum would then need its cross terms.
    """
    _, scopes, can_witness = _sums(circuit)
    rows = missing[variable]
    others = np.arange(len(missing))[:, None] != variable
    require_answerable(circuit, missing & rows & others, free & others)
    above = scopes[:, variable] > 0
    return not _any(can_witness[above], (free & others)[:, rows]).all()


def blocked_when_left_out(circuit: Circuit, free: Mask) -> Mask:
    """(variables, rows): where integrating out that variable too would need cross terms."""
    _, scopes, can_witness = _sums(circuit)
    return _any((scopes - can_witness).T, ~_any(can_witness, free))


def require_answerable_when_left_out(circuit: Circuit, missing: Mask) -> None:
    """Raise a ValueError if an observed value of a row with holes cannot be integrated out."""
    if not witnesses(circuit):
        return
    is_blocked = blocked_when_left_out(circuit, missing) & ~missing & missing.any(0)
    for row, variable in np.argwhere(is_blocked.T)[:1]:
        without = missing[:, row, None] | (np.arange(len(missing))[:, None] == variable)
        require_answerable(circuit, without, without, row)


def _blocked_sums(circuit: Circuit, missing: Mask, free: Mask) -> Mask:
    """(sums, rows): where cross terms would be needed."""
    _, scopes, can_witness = _sums(circuit)
    return _any(scopes, missing) & ~_any(can_witness, free)


def _any(sets: np.ndarray, mask: Mask) -> Mask:
    """For each set and row, whether the mask holds a member of the set."""
    matmul: Any = np.matmul if isinstance(mask, np.ndarray) else _planar.matmul
    return matmul(sets, mask.astype("float32")) > 0


@lru_cache(maxsize=64)
def _sums(circuit: Circuit) -> _Sums:
    by_layer = witnesses(circuit)
    scopes, can_witness = np.zeros((2, len(by_layer), circuit.num_variables), np.float32)
    for number, (layer, variables) in enumerate(by_layer.items()):
        scopes[number, list(circuit.scope(layer))] = 1
        can_witness[number, list(variables)] = 1
    return _Sums(list(by_layer), scopes, can_witness)
