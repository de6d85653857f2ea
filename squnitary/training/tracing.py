"""Compiling losses and optimisers, so that none is stale and none is kept for good.

`jax.jit` knows a static function by its identity. It would keep the first trace of a loss whose
globals have changed since, and one program for every lambda that it has ever seen. So each run
traces its loss afresh, the values in the closure become arguments, and the operations that remain
are the key to a small cache of programs.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var
from jax.extend.core.primitives import jit_p

from squnitary.models.protocol import PyTree

# A run uses two or three. A program holds up to a thousand memory maps, and Linux allows 65,530.
KEPT_PROGRAMS = 24


@lru_cache(maxsize=KEPT_PROGRAMS)
def compiled(function: Callable[..., Any], *static: Hashable, donate: int | None = None) -> Any:
    """`function` under `jit`, with its first arguments fixed. Once it is evicted, JAX frees it."""
    return jax.jit(partial(function, *static), donate_argnums=donate)


@dataclass(frozen=True)
class Operations:
    """A traced function without its constants. Two are equal if they compute the same from them."""

    signature: Hashable
    jaxpr: Jaxpr = field(compare=False)

    def __call__(self, constants: list[jax.Array], *arguments: PyTree) -> list[jax.Array]:
        """The leaves of the function's result."""
        return jax.core.eval_jaxpr(self.jaxpr, constants, *jax.tree.leaves(arguments))


class Traces:
    """One run's traces: one for each function and each shape of its arguments."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Operations, list[jax.Array]]] = {}

    def of(
        self, function: Callable, static: tuple[Hashable, ...], *arguments: PyTree
    ) -> tuple[Operations, list[jax.Array]]:
        """The operations of `function(*static, *arguments)`, and their constants."""
        leaves, structure = jax.tree.flatten(arguments)
        types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        # The name stands for a bound method, which would tie its object and this one in a cycle.
        key = function.__name__, static, structure, types
        if key not in self._known:
            # JAX caches traces by function too, and this partial is one that it has never seen.
            traced = jax.make_jaxpr(partial(function, *static))(*arguments)
            jaxpr, scalars = _without_scalars(traced.jaxpr)
            constants = jax.device_put([*traced.consts, *scalars])
            self._known[key] = Operations(_signature(jaxpr), jaxpr), constants
        return self._known[key]


def one_step(batches: PyTree) -> PyTree:
    """The shapes and types of one step's rows, from arrays (steps, rows, …)."""

    def like(array: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape[1:], jax.dtypes.canonicalize_dtype(array.dtype))

    return jax.tree.map(like, batches)


def _without_scalars(jaxpr: Jaxpr) -> tuple[Jaxpr, list[np.ndarray]]:
    """JAX makes constants of a closure's arrays. This does so for its floats, such as a penalty."""
    variables = []
    scalars = []

    def hoisted(atom: Var | Literal) -> Var | Literal:
        dtype = getattr(atom.aval, "dtype", None)
        if isinstance(atom, Var) or dtype is None or not jnp.issubdtype(dtype, jnp.inexact):
            return atom
        variables.append(Var(atom.aval))
        scalars.append(np.asarray(atom.val, dtype))
        return variables[-1]

    equations = [eqn.replace(invars=list(map(hoisted, eqn.invars))) for eqn in jaxpr.eqns]
    return jaxpr.replace(constvars=[*jaxpr.constvars, *variables], eqns=equations), scalars


def _signature(jaxpr: Jaxpr) -> Hashable:
    """Its operations and types, with each variable numbered by its first appearance."""
    numbers: dict[Var, int] = {}

    def of_atom(atom: Var | Literal) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    parts: list[Hashable] = [len(jaxpr.constvars), *map(of_atom, [*jaxpr.constvars, *jaxpr.invars])]
    for equation in jaxpr.eqns:
        parameters = tuple(sorted(equation.params.items()))
        # A jitted function, such as a query, has one trace in JAX's cache, which need not be read.
        if equation.primitive is not jit_p:
            parameters = _parameter(parameters)
        atoms = tuple(map(of_atom, [*equation.invars, *equation.outvars]))
        parts.append((equation.primitive, parameters, atoms))
    return *parts, tuple(map(of_atom, jaxpr.outvars))


def _parameter(value: Any) -> Hashable:
    """Loops and branches are read. All else, such as a custom derivative, stands for itself."""
    if isinstance(value, ClosedJaxpr) and not value.consts:
        return _signature(value.jaxpr)
    if isinstance(value, Jaxpr):
        return _signature(value)
    if isinstance(value, tuple | list):
        return tuple(map(_parameter, value))
    return value
