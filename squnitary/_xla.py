"""Workarounds for XLA's CPU backend, each measured with JAX 0.10.

None changes a value. Each takes `on_cpu`, and does the plain thing on an accelerator.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# For a program of small arrays, where optimising the code would take longer than it ever saves.
FAST_COMPILE_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # halves the time again, but later releases refuse the option
    FAST_COMPILE_OPTIONS["xla_cpu_use_fusion_emitters"] = False


def runs_on_cpu() -> bool:
    """Whether new programs go to a CPU. It follows `jax.default_device`."""
    device = jax.default_device.value
    if device is None:
        return jax.default_backend() == "cpu"
    return getattr(device, "platform", device) == "cpu"  # a device, or a platform's name


def fusion_barrier(gathered: Any, exponents: Array, on_cpu: bool) -> Any:
    """`gathered`, computed in full before anything reads it.

    A gather of one lane is a slice, which XLA fuses into its readers. That triples the time of a
    product, and forces copies of the table. XLA drops `optimization_barrier` before it fuses, but
    it cannot see through a branch. This one is always taken, as no exponent is the largest int32.
    """
    if not on_cpu or len(jax.tree.leaves(gathered)[0]) > 1:
        return gathered
    always = exponents[-1, 0] < jnp.iinfo(jnp.int32).max
    return jax.lax.cond(always, lambda: gathered, lambda: jax.tree.map(jnp.zeros_like, gathered))


def zero_depending_on(tree: Any, on_cpu: bool) -> Array | int:
    """An integer zero that is ready only once the floating-point arrays in `tree` are.

    Added to an index, it makes a write to a table wait for the reads that `tree` needs. Without
    that order XLA copies the table at every step.
    """
    if not on_cpu:
        return 0
    arrays = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return sum((0 * array[(0,) * array.ndim]).astype(jnp.int32) for array in arrays)


def sum_over_middle_axis(terms: Array, axis: int, on_cpu: bool) -> Array:
    """`terms.sum(axis)`. Adding halves is up to seven times faster than XLA's reduction."""
    if not on_cpu:
        return terms.sum(axis)
    odd_ones = []
    while terms.shape[axis] > 1:
        half = terms.shape[axis] // 2
        low, high, rest = jnp.split(terms, [half, 2 * half], axis)
        terms = low + high
        if rest.shape[axis]:
            odd_ones.append(rest)
    return sum(odd_ones, terms).squeeze(axis)


def one_matrix_at_a_time(factorise: Callable[[Array], Any], stack: Array) -> Any:
    """Apply a LAPACK routine to (…, rows, columns), without batching it.

    A batched call holds one of XLA's threads while it waits for the others. As many such calls at
    once as there are threads would wait for ever.
    """
    matrices = stack.reshape(-1, *stack.shape[-2:])
    factors = jax.lax.map(factorise, matrices)
    return jax.tree.map(lambda each: each.reshape(*stack.shape[:-2], *each.shape[1:]), factors)
