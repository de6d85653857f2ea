"""A model or a mixture, as queries take it."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from squnitary._compiler.lower.folds import fold
from squnitary._compiler.lower.nodes import SumShape
from squnitary._compiler.lower.status import MIXED, PURE, status_of
from squnitary._compiler.numbers import Array, log_sum
from squnitary._compiler.program import Program
from squnitary._compiler.rows import is_on_host
from squnitary._jax import Tree
from squnitary.circuit.ir import Circuit

# What takes about half a second: on two CPU cores, and on an accelerator.
_CPU_FLOPS = 1e11
_DEVICE_FLOPS = 3e13
_LEAST_FLOPS = 512  # that a node's bookkeeping is worth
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


def most_rows(
    components: Components, passes: int, missing: np.ndarray | bool = False, down: int = 0
) -> int:
    """How many rows of a query take at most about half a second, as a power of two.

    Args:
        components: the model.
        passes: the work on a complete row, as a multiple of `log_prob`'s.
        missing: (rows, variables), the holes of some typical rows. True is the worst case.
        down: the work of the pass back down to the missing variables, as a multiple of that up.
    """
    flops = 0
    for group in components.groups:
        circuit = group.program.circuit
        vectors, one_sided, two_sided, operands = _node_flops(circuit)
        if isinstance(missing, np.ndarray):
            status = status_of(fold(circuit).scopes, missing.T)
            by_node = np.where((status[operands] == PURE).any(1), one_sided, two_sided)
            matrices = (by_node * ((status == MIXED) + down * (status != PURE))).sum(0).mean()
        else:
            matrices = (1 + down) * int(two_sided.sum()) if missing else 0
        flops += len(group.numbers) * (passes * vectors + matrices)
    budget = _CPU_FLOPS if is_on_host(components.groups[0].program.stacks[0]) else _DEVICE_FLOPS
    flops *= components.dtype.itemsize / 8  # they are counted for complex64
    return max(1 << int(budget / flops).bit_length() >> 1, _LEAST_ROWS)


@lru_cache(maxsize=64)
def _node_flops(circuit: Circuit) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """The FLOPs of one row.

    Returns:
        Those of all vectors; those of each node's matrix with one pure operand and with none, both
        (nodes, 1); and each node's first two operands.
    """
    nodes = fold(circuit).nodes
    flops = np.full((3, len(nodes), 1), _LEAST_FLOPS)
    operands = np.zeros((len(nodes), 2), int)
    for number, node in enumerate(nodes):
        if isinstance(shape := node.shape, SumShape) and node.operands:
            one_sided = shape.one_sided_flops if shape.gains_from_a_vector else shape.matrix_flops
            flops[:, number, 0] += shape.vector_flops, one_sided, shape.matrix_flops
            operands[number] = node.operands[:2]
    return int(flops[0].sum()), flops[1], flops[2], operands
