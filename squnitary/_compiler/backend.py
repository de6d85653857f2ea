"""The four operations that all queries over rows are made of. `program.py` has their results.

On a CPU they run as native kernels, and elsewhere as the portable program. Each is an `Operation`
of `primitive.py`, so JAX sees one primitive and asks this file for its derivatives.

**The first derivative of `roots`** is what training needs, so it has kernels of its own. JAX builds
reverse mode in two steps, and so three operations take part:

1. `_Roots.jvp` says that the tangents of the results are `_Change` of the arguments' tangents.
   That is a linear operation. Under `jax.jvp` it simply runs.
2. `jax.grad` instead transposes it. `_Change.transpose` is `_Gradient`, the backward pass.

A native forward pass leaves its values with the kernels, and hands `_Gradient` a *ticket* for them.
The root's exponent is an integer, so it has no tangent. It is handed on all the same, because the
value's cotangent only has a meaning beside the exponent that the forward pass chose.

**Every other derivative** is JAX's own, of an operation's `plain` form: the portable program with
an exponent for each entry, and with no loop of unknown length.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress, repeat

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from squnitary._compiler.blocks import count_rows
from squnitary._compiler.evidence import Evidence, Given
from squnitary._compiler.inputs import change_by_values
from squnitary._compiler.native import library, sweeps
from squnitary._compiler.native.plan import has_kernels, plan_of
from squnitary._compiler.native.sweeps import Goal, Options
from squnitary._compiler.numbers import times_power_of_two
from squnitary._compiler.portable import operations, sampler
from squnitary._compiler.portable.operations import Run
from squnitary._compiler.primitive import Operation, back_end_for, differentiate, over_instances
from squnitary._compiler.program import BackEnd, Drawn, Environments, Program, Roots, Slopes
from squnitary._jax import Tree
from squnitary.circuit.ir import Circuit

Arguments = tuple[Program, Given]
Tangents = list[Array | None]  # None stands for zero


def default_for(circuit: Circuit) -> BackEnd:
    """The back end of a circuit's programs that go to the default device."""
    is_cpu = library.is_default_device_a_cpu()
    return back_end_for(is_cpu, is_cpu and library.is_enabled() and has_kernels(circuit))


def roots(program: Program, given: Given, *, complete: bool, clip: float | None = None) -> Roots:
    """Each row's amplitude if the rows are `complete`, or else its mass, and log Z.

    `clip` changes only the gradient, as `Model.log_prob` describes.
    """
    given = given._replace(free=None) if complete else given
    return Roots(*_Roots(clip and float(clip))(program, given))


def slopes(program: Program, given: Given) -> Slopes:
    """The amplitude of complete rows, and its derivative by every input unit."""
    return Slopes(*_Slopes()(program, Given(given.evidence)))


def environments(program: Program, given: Given, *, to_observed: bool = False) -> Environments:
    """Each row's mass, and its derivative by the matrices of the missing variables, or of all."""
    return Environments(*_Environments(to_observed)(program, given))


def draw(
    program: Program, given: Given, choices: Array, noise: Array, *, unconditional: bool = False
) -> Drawn:
    """The missing values, from the components `choices` (rows,) and uniform `noise` (…, rows).

    `unconditional` promises that every variable is missing and free.
    """
    arguments = jax.lax.stop_gradient((program, given, choices, noise))
    return Drawn(*_Draws(unconditional)(*arguments))


class _OverRows(Operation):
    """Of a program, what is given, and further arrays that have the rows last."""

    def can_be_native(self, program: Program, *_: Tree) -> bool:
        return has_kernels(program.circuit)

    def has_rows(self, program: Program, given: Given, *others: Array) -> Tree:
        flags = jax.tree.map(lambda _: True, given)
        places = {
            field: None if getattr(given.evidence, field) is None else False
            for field in ("allowed_at", "operators_at")
        }
        flags = flags._replace(evidence=flags.evidence._replace(**places))
        flags = flags if given.has_drifted is None else flags._replace(has_drifted=False)
        return [False] * len(program.stacks), flags, [True] * len(others)


@dataclass(frozen=True)
class _Roots(_OverRows):
    clip: float | None
    saves: bool = False  # whether a ticket follows the results

    result_rows = (0, 0, None)

    def shapes(self, program: Program, given: Given) -> list[ShapeDtypeStruct]:
        return _root_shapes(program, given) + [sweeps.TICKET] * self.saves

    def has_rows(self, program: Program, given: Given, *others: Array) -> Tree:
        # A ticket is for one instance's rows, so under `vmap` those must stay as they are.
        return None if self.saves else super().has_rows(program, given)

    def portable(self, back_end: BackEnd, program: Program, given: Given) -> list[Array]:
        no_ticket = jnp.zeros(sweeps.TICKET.shape, sweeps.TICKET.dtype)
        return [*operations.roots(back_end, program, _in_full(given)), *[no_ticket] * self.saves]

    def native(self, instances: int, program: Program, given: Given) -> list[Array]:
        call = sweeps.saving_roots if self.saves else sweeps.roots
        return call(Options(Goal.ROOTS, instances), program, given)

    def jvp(self, arguments: Arguments, tangents: Tree) -> tuple[list[Array], Tangents]:
        is_complete = arguments[1].free is None
        if is_complete and self.clip is None and tangents[1].evidence.values is not None:
            return self._jvp_by_values(arguments, tangents)
        beside = jax.tree.structure(arguments).flatten_up_to(tangents)
        derivative = _Derivative(self.clip, tuple(tangent is not None for tangent in beside))
        saves = self.saves or derivative.has_native_gradient(arguments)
        value, exponent, log_norm, *ticket = _Roots(self.clip, saves).on_instances(*arguments)
        linear = arguments, exponent, ticket, jax.tree.leaves(tangents)
        to_value, to_log_norm = _Change(derivative).on_instances(*linear)
        results = [value, exponent, log_norm, *ticket]
        changes = [to_value, None, to_log_norm, None]
        return results[: 3 + self.saves], changes[: 3 + self.saves]

    def _jvp_by_values(self, arguments: Arguments, tangents: Tree) -> tuple[list[Array], Tangents]:
        """The values' part comes from the slopes, which a CPU also finds natively."""
        program, given = arguments
        if jax.tree.leaves(tangents[0]):
            by_weights = tangents[0], jax.tree.map(lambda _: None, given)
            results, changes = self.jvp(arguments, by_weights)
        else:
            results = self.on_instances(*arguments)
            changes: Tangents = [None] * len(results)
        at_inputs = Slopes(*_Slopes().on_instances(program, Given(given.evidence)))
        values = given.evidence.values, tangents[1].evidence.values
        [change] = over_instances(change_by_values, (program, *values, at_inputs, results[1]), True)
        return results, [change if changes[0] is None else change + changes[0], *changes[1:]]


@dataclass(frozen=True)
class _Derivative:
    """Which derivative of `roots` is meant."""

    clip: float | None
    is_varied: tuple[bool, ...]  # for each array of the arguments: the stacks, then the evidence

    def is_by_evidence(self, program: Program) -> bool:
        return any(self.is_varied[len(program.stacks) :])

    def has_native_gradient(self, arguments: Arguments) -> bool:
        """Whether nothing varies but the weights and the soft evidence's vectors."""
        evidence = self.spread(arguments, repeat(True))[1].evidence
        return not jax.tree.leaves(evidence._replace(allowed=None))

    def varied(self, leaves: Sequence[Tree]) -> list[Tree]:
        """Those of the leaves that belong to varied arrays."""
        return list(compress(leaves, self.is_varied))

    def spread(self, arguments: Arguments, changes: Iterable[Tree]) -> Tree:
        """Undo `varied`: a tree like the arguments, with None for each array that is not varied."""
        remaining = iter(changes)
        leaves = [next(remaining) if varies else None for varies in self.is_varied]
        return jax.tree.structure(arguments).unflatten(leaves)


@dataclass(frozen=True)
class _Change(Operation):
    """The tangents of the value and of log Z. It is linear in those of the varied arrays."""

    derivative: _Derivative

    is_vectorised = True  # under `jacfwd`, the instances then share their sweeps

    def shapes(self, arguments: Arguments, *_: Tree) -> list[ShapeDtypeStruct]:
        return _root_shapes(*arguments)[::2]

    def portable(
        self,
        back_end: BackEnd,
        arguments: Arguments,
        exponent: Array,
        _: Tree,
        changes: list[Array],
    ) -> Sequence[Array]:
        program, given = arguments
        zeros = jax.tree.map(jnp.zeros_like, eqx.filter(arguments, eqx.is_inexact_array))
        to_program, to_given = eqx.combine(self.derivative.spread(arguments, changes), zeros)
        to_evidence = _in_full(to_given, count_rows(given)).evidence
        to_evidence = to_evidence if self.derivative.is_by_evidence(program) else None
        run = Run.of(back_end, program, given)
        return operations.change(run, _in_full(given), exponent, to_program.stacks, to_evidence)

    def can_be_native(self, arguments: Arguments, *_: Tree) -> bool:
        program, given = arguments
        is_plain = given.free is None and not self.derivative.is_by_evidence(program)
        return is_plain and has_kernels(program.circuit)

    def native(
        self, instances: int, arguments: Arguments, exponent: Array, _: Tree, changes: list[Array]
    ) -> list[Array]:
        zeros = jax.tree.map(jnp.zeros_like, arguments[0].stacks)
        tangents = eqx.combine(self.derivative.spread(arguments, changes)[0].stacks, zeros)
        return sweeps.change(Options(Goal.CHANGE, instances), *arguments, exponent, tangents)

    def plain(
        self, arguments: Arguments, exponent: Array, _: Tree, changes: list[Array]
    ) -> Sequence[Array]:
        def beside_exponent(program: Program, given: Given) -> tuple[Array, Array]:
            root = operations.roots(BackEnd(), program, _in_full(given), plain=True)
            degree = 1 if given.free is None else 2
            return times_power_of_two(
                root.value, degree * (root.exponent - exponent)
            ), root.log_norm

        tangents = self.derivative.spread(arguments, changes)
        return differentiate(beside_exponent, arguments, tangents)[1]

    def transpose(self, arguments: Tree, cotangents: list[Array]) -> Tree:
        *known, _ = arguments
        pulled = _Gradient(self.derivative).on_instances(*known, *cotangents)
        return *jax.tree.map(lambda _: None, known), pulled


@dataclass(frozen=True)
class _Gradient(Operation):
    """The cotangents of the varied arrays, from those of the value and of log Z."""

    derivative: _Derivative

    def shapes(self, arguments: Arguments, *_: Tree) -> list[ShapeDtypeStruct]:
        return self.derivative.varied(jax.tree.leaves(arguments))

    def portable(self, back_end: BackEnd, arguments: Arguments, *others: Tree) -> list[Array]:
        return self._by_sweeps(
            Run.of(back_end, *arguments), self.derivative.clip, arguments, *others
        )

    def plain(self, arguments: Arguments, *others: Tree) -> list[Array]:
        return self._by_sweeps(Run.of(BackEnd(), *arguments, plain=True), None, arguments, *others)

    def can_be_native(self, arguments: Arguments, *_: Tree) -> bool:
        return has_kernels(arguments[0].circuit) and self.derivative.has_native_gradient(arguments)

    def native(
        self,
        instances: int,
        arguments: Arguments,
        exponent: Array,
        ticket: Tree,
        *cotangents: Array,
    ) -> list[Array]:
        options = Options(Goal.GRADIENT, instances, clip=self.derivative.clip)
        by_allowed = self.derivative.is_by_evidence(arguments[0])
        pulled = sweeps.gradient(
            options, *arguments, exponent, *ticket, *cotangents, by_allowed=by_allowed
        )
        stacks = len(arguments[0].stacks)
        return [*self.derivative.varied(pulled[:stacks]), *pulled[stacks:]]

    def _by_sweeps(
        self,
        run: Run,
        clip: float | None,
        arguments: Arguments,
        exponent: Array,
        _: Tree,
        *cotangents: Array,
    ) -> list[Array]:
        program, given = arguments
        is_by_evidence = self.derivative.is_by_evidence(program)
        pulled = operations.gradient(
            run, _in_full(given), exponent, cotangents, clip, is_by_evidence
        )
        stacks, evidence = pulled
        if evidence is None:
            return self.derivative.varied(stacks)
        if given.evidence.values.shape[1] == 1:  # the transpose of `_in_full`
            evidence = evidence._replace(values=evidence.values.sum(1, keepdims=True))
        by_evidence = jax.tree.structure(given.evidence).flatten_up_to(evidence)
        return self.derivative.varied([*stacks, *by_evidence])


@dataclass(frozen=True)
class _Slopes(_OverRows):
    result_rows = (0, 0, 0, 0)

    def shapes(self, program: Program, given: Given) -> list[ShapeDtypeStruct]:
        shape = count_rows(given), plan_of(program.circuit).input_units
        at_inputs = [ShapeDtypeStruct(shape, program.dtype), ShapeDtypeStruct(shape, np.int32)]
        return _root_shapes(program, given)[:2] + at_inputs

    def portable(self, back_end: BackEnd, program: Program, given: Given) -> Slopes:
        return operations.slopes(back_end, program, given)

    def plain(self, program: Program, given: Given) -> Slopes:
        return operations.slopes(BackEnd(), program, given, plain=True)

    def native(self, instances: int, program: Program, given: Given) -> list[Array]:
        without_grams = replace(program, unitary=True)  # complete rows read none
        options = Options(Goal.SLOPES, instances)
        value, exponent, _, *at_inputs = sweeps.at_inputs(options, without_grams, given)
        return [value, exponent, *at_inputs]


@dataclass(frozen=True)
class _Environments(_OverRows):
    to_observed: bool

    result_rows = (0, 0, None, 0, 0)

    def shapes(self, program: Program, given: Given) -> list[ShapeDtypeStruct]:
        plan = plan_of(program.circuit)
        rows = count_rows(given)
        matrices = ShapeDtypeStruct((rows, plan.input_squares), program.real_dtype)
        exponents = ShapeDtypeStruct((rows, plan.input_units), np.int32)
        return [*_root_shapes(program, given), matrices, exponents]

    def portable(self, back_end: BackEnd, program: Program, given: Given) -> Environments:
        return operations.environments(back_end, program, _in_full(given), self.to_observed)

    def plain(self, program: Program, given: Given) -> Environments:
        return operations.environments(BackEnd(), program, _in_full(given), self.to_observed, True)

    def native(self, instances: int, program: Program, given: Given) -> list[Array]:
        options = Options(Goal.ENVIRONMENTS, instances, to_observed=self.to_observed)
        return sweeps.at_inputs(options, program, given)


@dataclass(frozen=True)
class _Draws(_OverRows):
    unconditional: bool

    result_rows = (1, 0, 0)

    def shapes(self, program: Program, *by_row: Tree) -> list[ShapeDtypeStruct]:
        rows = count_rows(by_row)
        return [
            ShapeDtypeStruct((program.circuit.num_variables, rows), program.real_dtype),
            ShapeDtypeStruct((rows,), program.real_dtype),
            ShapeDtypeStruct((rows,), np.int32),
        ]

    def portable(self, back_end: BackEnd, program: Program, *by_row: Tree) -> Drawn:
        return sampler.draw(back_end, program, *self._for_each_row(*by_row), self.unconditional)

    def native(self, instances: int, program: Program, *by_row: Tree) -> list[Array]:
        options = Options(Goal.DRAWS, instances, program.components)
        value, exponent, _, drawn = sweeps.draws(options, program, *self._for_each_row(*by_row))
        return [drawn, value, exponent]

    @staticmethod
    def _for_each_row(given: Given, choices: Array, noise: Array) -> tuple[Given, Array, Array]:
        rows = count_rows((given, choices, noise))
        return (
            _in_full(given, rows),
            _repeated(choices.astype(np.int32), rows),
            _repeated(noise, rows),
        )


def _in_full(given: Given, rows: int | None = None) -> Given:
    """With values in every row. Under a `vmap` of single rows, they may be what all rows share."""
    values = _repeated(given.evidence.values, count_rows(given) if rows is None else rows)
    return given._replace(evidence=Evidence(values, *given.evidence[1:]))


def _repeated(array: Array, rows: int) -> Array:
    return jnp.broadcast_to(array, (*array.shape[:-1], rows))


def _root_shapes(program: Program, given: Given) -> list[ShapeDtypeStruct]:
    rows = count_rows(given)
    return [
        ShapeDtypeStruct((rows,), program.dtype if given.free is None else program.real_dtype),
        ShapeDtypeStruct((rows,), np.int32),
        ShapeDtypeStruct((), program.real_dtype),
    ]
