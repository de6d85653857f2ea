"""A model or a mixture, as queries take it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.evidence import Evidence, Given
from squnitary._compiler.lower.status import MIXED, status_of
from squnitary._compiler.numbers import log_sum
from squnitary._compiler.program import Program
from squnitary._compiler.rows import is_on_host
from squnitary._jax import Tree
from squnitary.circuit.ir import Circuit

# Multiply-adds that take about half a second: on two CPU cores, and on an accelerator.
_CPU_WORK = 2**33
_ACCELERATOR_WORK = 2**41
_LEAST_ENTRIES = 64  # a smaller sum takes as long
_LEAST_ROWS = 16  # of a piece; fewer take as long


class Group(eqx.Module):
    """The components that have one circuit. Each stack holds them one after the other."""

    program: Program
    numbers: tuple[int, ...] = eqx.field(static=True, default=(0,))  # their places in the mixture

    def stacked(self) -> Program:
        """One program whose stacks have a leading axis of components."""
        return self.program.by_component(len(self.numbers))

    def map(self, query: Callable[[Program], Tree]) -> Tree:
        """The answers, with a leading axis of components."""
        if len(self.numbers) == 1:
            return jax.tree.map(lambda answer: answer[None], query(self.program))
        return jax.vmap(query)(self.stacked())

    def as_free(self) -> "Group":
        """The same weights, with every integral computed from them rather than taken to be I."""
        return replace(self, program=replace(self.program, unitary=False))


class Components(eqx.Module):
    """Σᵢ πᵢ pᵢ. A single model is one component with π = 1.

    Attributes:
        groups: the components, by circuit.
        log_shares: log π, (components,). NaN makes every answer NaN.
        may_drift: whether the programs are called unitary, but nobody has checked that.
        has_drifted: (1,), the result of that check for traced trees, as `Given` takes it.
    """

    groups: tuple[Group, ...]
    log_shares: Array
    may_drift: bool = eqx.field(static=True, default=False)
    has_drifted: Array | None = None

    @property
    def circuits(self) -> tuple[Circuit, ...]:
        """One for each group."""
        return tuple(group.program.circuit for group in self.groups)

    @property
    def count(self) -> int:
        """The number of components."""
        return len(self.log_shares)

    @property
    def dtype(self) -> jnp.dtype:
        """Of the weights."""
        return self.groups[0].program.dtype

    @property
    def real_dtype(self) -> jnp.dtype:
        """Of the answers."""
        return self.groups[0].program.real_dtype

    def given(self, evidence: Evidence, free: Array) -> Given:
        """What an operation reads beside these components' programs."""
        flag = [self.has_drifted] if "has_drifted" in Given._fields else []  # TEMPORARY
        return Given(evidence, free, *flag)

    def as_free(self) -> "Components":
        """`Group.as_free`, for all groups."""
        return Components(tuple(group.as_free() for group in self.groups), self.log_shares)

    def as_complex(self) -> "Components":
        """With complex weights, as a complex operator needs."""
        dtype = np.result_type(self.dtype, "complex64")
        return replace(self, groups=jax.tree.map(lambda stack: stack.astype(dtype), self.groups))

    def log_probabilities(self, group: Group) -> Array:
        """log π of a group's components."""
        is_all = len(self.groups) == 1
        return self.log_shares if is_all else self.log_shares[np.array(group.numbers)]

    def log_terms(self, query: Callable[[Program], Tree]) -> Tree:
        """log πᵢ + query(programᵢ), on a leading axis of components in the order of `groups`."""

        def weighted(group: Group) -> Tree:
            logs = self.log_probabilities(group)
            return jax.tree.map(lambda answers: (answers.T + logs).T, group.map(query))

        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *map(weighted, self.groups))

    def log_mix(self, query: Callable[[Program], Tree]) -> Tree:
        """log Σᵢ πᵢ exp query(programᵢ), for a query that gives logarithms."""
        return jax.tree.map(log_sum, self.log_terms(query))

    def most_rows(self, passes: float, missing: np.ndarray | bool) -> int:
        """How many rows take about half a second, as a power of two.

        Args:
            passes: the query's work, as a multiple of one pass up the circuit.
            missing: (rows, variables), the holes of some typical rows. False stands for complete
                rows, and True for the worst case.
        """
        is_cpu = is_on_host(self.groups[0].program.stacks[0])
        budget = (_CPU_WORK if is_cpu else _ACCELERATOR_WORK) / passes
        work = sum(len(g.numbers) * _row_work(g.program.circuit, missing) for g in self.groups)
        return max(1 << int(budget / work).bit_length() >> 1, _LEAST_ROWS)


def _row_work(circuit: Circuit, missing: np.ndarray | bool) -> float:
    """A sum uses each weight once for a vector, and twice for each of its units for a matrix."""
    entries, widths = _sum_sizes(circuit)
    mixed = missing
    if isinstance(missing, np.ndarray):
        mixed = (status_of(circuit.scopes, missing.T) == MIXED).mean(1)
    return float((entries * (1 + 2 * widths * mixed)).sum())


@lru_cache(maxsize=64)
def _sum_sizes(circuit: Circuit) -> tuple[np.ndarray, np.ndarray]:
    """For each layer, its weights that a row is multiplied by, and its width."""
    entries = np.zeros(len(circuit.layers))
    for layer in circuit.weight_shapes:
        # An input layer is mostly a lookup.
        shapes = circuit.stored_shapes(layer) if circuit.layers[layer].inputs else []
        entries[layer] = max(sum(map(math.prod, shapes)), _LEAST_ENTRIES)
    return entries, np.array(circuit.widths)
