"""Reading the derivatives at the input layers, which come in the input order of `program.py`.

They have an exponent for each unit. The functions here cut them into the variables of one stack,
and bring a variable's units to one scale.
"""

from dataclasses import dataclass
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary import _planar
from squnitary._compiler.evidence import features
from squnitary._compiler.lower.layout import layout_of
from squnitary._compiler.numbers import exponent_of, power_of_two, times_power_of_two
from squnitary._compiler.program import Program, Slopes
from squnitary.bases import Basis, Continuous
from squnitary.bases.base import Array as Numbers
from squnitary.circuit.ir import Circuit

NO_EXPONENT = -(2**28)  # of a vector of zeros
_LARGEST_IDLE_SHIFT = 8  # of a unit that is zero, whose own exponent is arbitrary


@dataclass(frozen=True, eq=False)
class InputStack:
    """A stack of input weights. Each member is all the input layers of one variable."""

    number: int  # among all stacks
    variables: tuple[int, ...]
    basis: Basis
    widths: tuple[int, ...]  # of a member's layers
    first_unit: int
    first_entry: int

    def units(self, array: Numbers) -> Numbers:
        """From (…, U) to (…, members, units of a member), in NumPy or JAX."""
        return self._part(array, self.first_unit, sum(self.widths))

    def entries(self, array: Numbers) -> Numbers:
        """From (…, Q) to (…, members, entries of a member)."""
        return self._part(array, self.first_entry, sum(width**2 for width in self.widths))

    def _part(self, array: Numbers, first: int, size: int) -> Numbers:
        members = len(self.variables)
        return array[..., first : first + members * size].reshape(*array.shape[:-1], members, size)


@lru_cache(maxsize=64)
def input_stacks(circuit: Circuit) -> tuple[InputStack, ...]:
    layout = layout_of(circuit)
    stacks = []
    units = entries = 0
    for number in layout.input_stacks:
        members, shapes, _ = layout.stacks[number]
        variables = tuple(circuit.layers[layers[0]].variable for layers in members)  # type: ignore
        widths = tuple(shape.width for shape in shapes)
        basis = circuit.bases[variables[0]]
        stacks.append(InputStack(number, variables, basis, widths, units, entries))
        units += len(members) * sum(widths)
        entries += len(members) * sum(width**2 for width in widths)
    return tuple(stacks)


@lru_cache(maxsize=64)
def input_places(circuit: Circuit) -> dict[int, tuple[InputStack, int]]:
    """For each variable, its stack and which member of that it is."""
    stacks = input_stacks(circuit)
    return {v: (stack, member) for stack in stacks for member, v in enumerate(stack.variables)}


def variable_order(circuit: Circuit) -> np.ndarray:
    """For each variable, its place among the members of all input stacks."""
    return np.argsort([variable for stack in input_stacks(circuit) for variable in stack.variables])


def by_variable(circuit: Circuit, by_stack: list[Array]) -> Array:
    """From (rows, members, …) for each input stack to (rows, variables, …)."""
    order = variable_order(circuit)
    joined = jnp.concatenate(by_stack, 1)
    return joined if (np.diff(order) == 1).all() else joined[:, order]


def count_entries(circuit: Circuit) -> int:
    """Q."""
    stacks = input_stacks(circuit)
    return sum(len(stack.variables) * width**2 for stack in stacks for width in stack.widths)


def block_diagonal(entries: Array, widths: tuple[int, ...]) -> Array:
    """(…, units, units) from a member's entries. Its layers do not interfere, by U1."""
    blocks = jnp.split(entries, np.cumsum(np.square(widths))[:-1], -1)
    rows = []
    for block, width, stop in zip(blocks, widths, np.cumsum(widths), strict=True):
        extra = [(0, 0)] * entries.ndim + [(stop - width, sum(widths) - stop)]
        rows.append(jnp.pad(block.reshape(*entries.shape[:-1], width, width), extra))
    return jnp.concatenate(rows, -2)


def diagonal_sizes(matrices: Array) -> Array:
    """The sizes of the units of matrices that are quadratic in those."""
    return jnp.sqrt(jnp.abs(jnp.diagonal(jax.lax.stop_gradient(matrices), axis1=-2, axis2=-1)))


def unit_rows(weight: Array) -> tuple[Array, Array]:
    """A weight (…, units, columns) with each row near 1 or zero, and the rows' exponents."""
    sizes = jnp.abs(jax.lax.stop_gradient(weight)).max(-1)
    exponents = exponent_of(sizes)
    rescaled = times_power_of_two(weight, -exponents[..., None])
    return rescaled, jnp.where(sizes > 0, exponents, NO_EXPONENT)


def on_one_scale(sizes: Array, exponents: Array) -> tuple[Array, Array]:
    """For units of `sizes` · 2^exponents on the last axis: a factor for each, and one exponent.

    With its factor in place of its own power of two, the largest unit is near 1.
    """
    sizes = jax.lax.stop_gradient(sizes)
    largest = jnp.where(sizes > 0, exponents + exponent_of(sizes), NO_EXPONENT).max(-1)
    shifts = exponents - largest[..., None]
    shifts = jnp.where(sizes > 0, shifts, jnp.minimum(shifts, _LARGEST_IDLE_SHIFT))
    return power_of_two(shifts, sizes.dtype), largest


def change_by_values(
    program: Program, values: Array, changes: Array, slopes: Slopes, exponent: Array
) -> list[Array]:
    """The tangent of ψ / 2^exponent, (rows,), for the `changes` of `values`, (variables, rows).

    By the chain rule it is Σ dψ/dℓ · E φ′(x) dx over the input units of the continuous variables.
    """
    total = jnp.zeros_like(slopes.value)
    for stack in input_stacks(program.circuit):
        if not isinstance(stack.basis, Continuous):
            continue
        variables = jnp.array(stack.variables)
        _, of_functions, exponents = jax.jvp(
            partial(features, stack.basis), [values[variables]], [changes[variables]], has_aux=True
        )
        weight = program.stacks[stack.number][: len(variables)]
        of_units = _planar.einsum("vkm,vrm->rvk", weight, of_functions.astype(weight.dtype))
        shifts = stack.units(slopes.exponents) + (exponents - exponent[None]).T[..., None]
        total += times_power_of_two(stack.units(slopes.slopes) * of_units, shifts).sum((1, 2))
    return [total]
