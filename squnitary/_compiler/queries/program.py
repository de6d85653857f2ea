"""Circuits with their weights, as queries take them."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary import _xla
from squnitary._compiler.emit.arithmetic import Arithmetic
from squnitary._compiler.emit.scaled import exponent_of, log_mass, log_sum, times_power_of_two
from squnitary._compiler.lower.folds import Folded, fold
from squnitary._compiler.lower.padding import padded, resize_stacks
from squnitary._compiler.lower.plans import Loop, Plan
from squnitary._compiler.lower.schedule import Sweep, block_rows, row_size, schedule
from squnitary._compiler.lower.targets import ACCELERATOR, CPU, Target
from squnitary.circuit.ir import Circuit


def current_target() -> Target:
    return CPU if _xla.runs_on_cpu() else ACCELERATOR


class Program(eqx.Module):
    """One circuit, its stacks of weights, and the kind of device to plan for."""

    stacks: tuple[Array, ...]
    circuit: Circuit = eqx.field(static=True)
    unitary: bool = eqx.field(static=True)
    target: Target = eqx.field(static=True)
    watched: bool = eqx.field(static=True, default=False)  # for lost units: see emit/doubt.py

    @property
    def dtype(self) -> jnp.dtype:
        return self.stacks[0].dtype

    @property
    def real_dtype(self) -> jnp.dtype:
        return jnp.finfo(self.dtype).dtype

    @property
    def folded(self) -> Folded:
        return fold(padded(self.circuit))

    def fold_weights(self) -> list[Array]:
        """An array for each fold."""
        stacks = [jnp.asarray(stack) for stack in self.stacks]
        if padded(self.circuit) != self.circuit:
            stacks = resize_stacks(self.circuit, padded(self.circuit), stacks)
        return self.folded.weights(stacks)

    def schedule(self, arithmetic: Arithmetic, batch: int, extra_size: int = 0) -> Sweep:
        """The sweep for one block of a batch. A row needs `extra_size` numbers beside its slots."""
        size = row_size(self.folded, arithmetic) + extra_size
        rows = block_rows(batch, size, arithmetic, self.target)
        return schedule(self.folded, arithmetic, rows, self.target, self.watched)

    def plan(
        self, query: str, batch: int, sweep: Sweep, loops: list[Loop], status: Any = None
    ) -> Plan:
        size = row_size(self.folded, sweep.arithmetic)
        return Plan(query, batch, sweep, tuple(loops), size, np.dtype(self.dtype), status)


class Group(NamedTuple):
    """The components that have one circuit. They share a loop, and its compilation."""

    numbers: list[int]
    programs: list[Program]

    def stacked(self) -> Program:
        """One program whose stacks have a leading axis of components."""
        return jax.tree.map(lambda *stacks: jnp.stack(stacks), *self.programs)

    def map(self, query: Callable[[Program], Any]) -> Any:
        """The answers, with a leading axis of components."""
        if len(self.programs) == 1:
            return jax.tree.map(lambda answer: answer[None], query(self.programs[0]))
        return jax.lax.map(query, self.stacked())


class Components(eqx.Module):
    """A mixture, with πᵢ = |amplitudesᵢ|², or a single model with no amplitudes."""

    programs: tuple[Program, ...]
    amplitudes: Array | None = None  # (1, components)

    @property
    def circuits(self) -> list[Circuit]:
        """The distinct ones."""
        return list(dict.fromkeys(program.circuit for program in self.programs))

    @property
    def real_dtype(self) -> jnp.dtype:
        return self.programs[0].real_dtype

    @property
    def watched(self) -> bool:
        return self.programs[0].watched

    @property
    def groups(self) -> list[Group]:
        numbers = defaultdict(list)
        for number, program in enumerate(self.programs):
            numbers[program.circuit].append(number)
        return [Group(own, [self.programs[n] for n in own]) for own in numbers.values()]

    def as_free(self) -> "Components":
        """The same weights, with every integral computed from them rather than taken to be I."""
        return self._with(unitary=False)

    def as_complex(self) -> "Components":
        return jax.tree.map(lambda leaf: leaf.astype(jnp.result_type(leaf, jnp.complex64)), self)

    def as_watched(self) -> "Components":
        return self._with(watched=True)

    def log_probabilities(self, group: Group) -> Array:
        """log π of a group's components."""
        if self.amplitudes is None:
            return jnp.zeros(1, self.real_dtype)
        amplitudes = jnp.asarray(self.amplitudes)[0, np.array(group.numbers)]
        exponent = exponent_of(jnp.abs(jax.lax.stop_gradient(amplitudes)))
        scaled = times_power_of_two(amplitudes, -exponent)  # or its square could underflow
        return log_mass(jnp.square(scaled.real) + jnp.square(scaled.imag), exponent)

    def log_terms(self, query: Callable[[Program], Any]) -> Any:
        """log πᵢ + query(programᵢ), on a leading axis of components in the order of `groups`."""

        def weighted(group: Group) -> Any:
            logs = self.log_probabilities(group)
            return jax.tree.map(lambda answers: (answers.T + logs).T, group.map(query))

        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *map(weighted, self.groups))

    def log_mix(self, query: Callable[[Program], Any]) -> Any:
        """log Σᵢ πᵢ exp query(programᵢ), for a query that gives logarithms."""
        return jax.tree.map(log_sum, self.log_terms(query))

    def _with(self, **changes: bool) -> "Components":
        programs = tuple(dataclasses.replace(program, **changes) for program in self.programs)
        return Components(programs, self.amplitudes)
