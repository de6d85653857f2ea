"""Loops whose length depends on the data, under JAX's transformations.

JAX cannot differentiate such a loop backwards, and under `vmap` it would copy every table at every
step. A first derivative needs neither, since the backward pass is written by hand. For higher
derivatives and for `vmap`, the sweep runs with loops of fixed length, which do every row's worst.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import jax
from jax.custom_batching import custom_vmap

from squnitary._compiler.lower.schedule import Sweep


def fixed_when_transformed(run: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `run(sweep, *arrays)`."""

    @wraps(run)
    def wrapped(sweep: Sweep, *arguments: Any) -> Any:
        if not sweep.arithmetic.has_dynamic_loops(sweep):
            return run(sweep, *arguments)
        fixed = partial(run, replace(sweep, fixed_loops=True))
        dynamic = custom_vmap(lambda *arguments: run(sweep, *arguments))

        @dynamic.def_vmap
        def batched(size: int, is_batched: Any, *arguments: Any) -> Any:
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
            results = jax.vmap(fixed, axes, axis_size=size)(*arguments)
            return results, jax.tree.map(lambda _: True, results)

        differentiable = jax.custom_jvp(lambda *arguments: dynamic(*arguments))
        differentiable.defjvp(partial(jax.jvp, fixed))
        return differentiable(*arguments)

    return wrapped
