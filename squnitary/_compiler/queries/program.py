"""A circuit with its weights, and the steps that all queries share."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit import sweep
from squnitary._compiler.emit.densities import Density
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.slots import Slots, Value, read, start
from squnitary._compiler.emit.weights import fold_weights
from squnitary._compiler.lower.folds import fold
from squnitary._compiler.lower.plans import Machine, Plan, Query, lower
from squnitary._compiler.lower.schedule import ACCELERATOR, CPU, Sweep
from squnitary.circuit.ir import Circuit


class Program(eqx.Module):
    weights: tuple[Array, ...]
    circuit: Circuit = eqx.field(static=True)
    unitary: bool = eqx.field(static=True)


def machine(dtype: jnp.dtype) -> Machine:
    target = CPU if jax.default_backend() == "cpu" else ACCELERATOR
    return Machine(target, dtype.itemsize, dtype.kind == "c")


def plan(
    program: Program, query: Query, batch: int, observed: tuple[bool, ...] | None = None
) -> Plan:
    return lower(program.circuit, query, batch, machine(program.weights[0].dtype), observed)


def folded_weights(program: Program) -> list[Array]:
    return fold_weights(fold(program.circuit), program.weights)


def evaluate(of: Sweep | None, weights: list[Array], evidence: Evidence) -> tuple[Sweep, Slots]:
    """Run a sweep that needs nothing from another."""
    assert of is not None
    return of, sweep.run(of, weights, evidence, start(of, weights[0].dtype))


def root_mass(of: Sweep, slots: Slots) -> tuple[Array, Array]:
    return mass(*read(of, slots, [of.folded.root]))


def mass(value: Value, exponent: Array) -> tuple[Array, Array]:
    """The root's R or |ℓ|², as a mantissa and the exponent of its square root."""
    if not isinstance(value, Density):
        return jnp.square(value[0, :, 0]).sum(0), exponent[0]
    return value.matrix[0, :, 0, 0].real, exponent[0]


def log_mass(mantissa: Array, exponent: Array | int = 0) -> Array:
    """log(mantissa · 4^exponent). At zero it is −inf, with a zero gradient."""
    zero = mantissa <= 0
    logarithm = jnp.log(jnp.where(zero, 1, mantissa))
    return jnp.where(
        zero, -jnp.inf, logarithm + jnp.asarray(exponent, mantissa.dtype) * math.log(4)
    )


def log_sum(logs: Array) -> Array:
    """logsumexp over the first axis, with a zero gradient where all terms are −inf."""
    if len(logs) == 1:
        return logs[0]
    top = jax.lax.stop_gradient(logs.max(0))
    top = jnp.where(jnp.isfinite(top), top, 0)
    return log_mass(jnp.exp(logs - top).sum(0)) + top


def by_blocks(function: Callable[..., Any], rows: int, evidence: Evidence, *extra: Array) -> Any:
    """Apply `function` to blocks of `rows` rows, so that memory does not grow with the batch.

    Arguments have rows on their last axis, or length 1 there if all rows agree. Results have them
    on their first. A block takes every n-th row, which leaves rows sharded as they were.
    """
    batch = evidence.values.shape[1]
    if rows == batch:
        return function(evidence, *extra)
    blocks = -(-batch // rows)
    arguments = (evidence._replace(allowed=None), *extra)
    per_row, shared = eqx.partition(arguments, lambda array: array.shape[-1] == batch)

    def cut(array: Array) -> Array:
        array = jnp.pad(array, ((0, 0), (0, blocks * rows - batch)))
        return array.reshape(len(array), rows, blocks).transpose(2, 0, 1)

    def run(block: Any) -> Any:
        part, *rest = eqx.combine(block, shared)
        return function(part._replace(allowed=evidence.allowed), *rest)

    def join(result: Array) -> Array:
        return result.swapaxes(0, 1).reshape(blocks * rows, *result.shape[2:])[:batch]

    return jax.tree.map(join, jax.lax.map(run, jax.tree.map(cut, per_row)))
