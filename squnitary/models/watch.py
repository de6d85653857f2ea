"""Whether a model's queries must watch for units that are lost to underflow.

Watching costs a little time, and triples that of compiling. Dense weights of ordinary size need
none, but traced weights could be anything.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from squnitary._compiler.lower.nodes import fuse
from squnitary._compiler.parallel.rows import is_concrete
from squnitary._compiler.queries.program import Components
from squnitary.circuit.ir import Circuit
from squnitary.models.measurements import once_for_each_array

# With every weight between these, no unit can trail by enough to underflow, even squared.
_SMALLEST = 2.0**-22
_LARGEST = 2.0**8

_decided: ContextVar[bool | None] = ContextVar("watched", default=None)


def is_needed(components: Components) -> bool:
    decided = _decided.get()
    if decided is not None:
        return decided
    stacks = jax.tree.leaves(components.programs)
    if any(map(_has_bare_product, components.circuits)) or not is_concrete(stacks):
        return True
    return any(map(has_extreme_weights, stacks))


@contextmanager
def decided(watched: bool) -> Iterator[None]:
    """For code that is about to trace a model, and knows better than `is_needed` would."""
    token = _decided.set(watched)
    try:
        yield
    finally:
        _decided.reset(token)


@once_for_each_array
def has_extreme_weights(stack: Any) -> bool:
    sizes = np.abs(np.asarray(stack))
    return bool(sizes.min() < _SMALLEST or sizes.max() > _LARGEST)


@lru_cache(maxsize=64)
def _has_bare_product(circuit: Circuit) -> bool:
    """A product that no sum absorbs has the identity for its weight, which is not dense."""
    return any(node.terms and node.layer is None for node in fuse(circuit))
