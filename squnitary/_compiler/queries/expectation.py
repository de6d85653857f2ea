"""⟨ψ|O|ψ⟩ / Z for an operator, and the reduced density matrix of a few variables.

Z comes from the same sweep, so neither drifted nor free weights can bias the answer.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.lower import channels as lowering
from squnitary._compiler.lower.channels import CLOSED, IDENTITY, Table
from squnitary._compiler.numbers import Scaled
from squnitary._compiler.portable.channels import Multiplicands, contract
from squnitary._compiler.program import Program
from squnitary._compiler.queries.components import Components
from squnitary._jax import standard_promotion

Tables = list[list[list[Table]]]  # by group of components, fold and term


class Lowered(NamedTuple):
    """An operator's terms on each group of a mixture's components."""

    channels: tuple[int, ...]
    tables: Tables


def lower(components: Components, terms: Sequence[lowering.Factors]) -> Lowered:
    by_group = [lowering.channel_tables(group.program.folded, terms) for group in components.groups]
    return Lowered(tuple(count for count, _ in by_group), [tables for _, tables in by_group])


@partial(jax.jit, static_argnames=("channels", "is_bounded"))
@standard_promotion
def expectation(
    components: Components,
    channels: tuple[int, ...],
    tables: Tables,
    coefficients: Array,
    matrices: Array,
    is_bounded: bool,
) -> Array:
    """A scalar, real if all the arguments are. `coefficients` are as from `with_constants`.

    `is_bounded` says that in every term the product of any of the matrices' norms is near 1.
    """
    if jnp.iscomplexobj(coefficients) or jnp.iscomplexobj(matrices):
        components = components.as_complex()
    is_bounded &= not components.may_drift and components.has_drifted is None
    values = []
    probabilities = []
    for group, count, by_fold in zip(components.groups, channels, tables, strict=True):
        of_one = partial(_expectation, count, by_fold, coefficients, matrices, is_bounded)
        values.append(group.map(of_one))
        probabilities.append(jnp.exp(components.log_probabilities(group)))
    return jnp.average(jnp.concatenate(values), weights=jnp.concatenate(probabilities))


@partial(jax.jit, static_argnames=("channels", "sizes"))
@standard_promotion
def reduced_density(
    components: Components, channels: tuple[int, ...], tables: Tables, sizes: tuple[int, ...]
) -> Array:
    """ρ, for the tables of one term whose matrix number i acts on a variable of `sizes[i]`.

    An entry is the expectation of a product of matrices |n⟩⟨m|. That is linear in each, so one
    derivative gives all the entries of the largest variable at once.
    """
    dtype = components.dtype
    coefficients = lowering.with_constants(np.ones(1, dtype))
    largest = int(np.argmax(sizes))
    size = sizes[largest]
    others = [1 if number == largest else length for number, length in enumerate(sizes)]

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def block(entry: Array) -> Array:
        kets, bras = jnp.stack(jnp.unravel_index(entry, 2 * others)).reshape(2, -1)
        matrices = jnp.zeros((len(sizes), size, size), dtype)
        matrices = matrices.at[jnp.arange(len(sizes)), bras, kets].set(1)

        def linear(matrix: Array) -> Array:
            with_matrix = matrices.at[largest].set(matrix)
            return expectation(components, channels, tables, coefficients, with_matrix, True)

        value, pull_back = jax.vjp(linear, jnp.eye(size, dtype=dtype))
        return pull_back(jnp.ones_like(value))[0].T

    blocks = jax.lax.map(block, jnp.arange(math.prod(others) ** 2))
    blocks = blocks.reshape(*others, *others, size, size)
    blocks = blocks.swapaxes(largest, -2).swapaxes(len(sizes) + largest, -1)
    return blocks.reshape(math.prod(sizes), -1)


def _expectation(
    channels: int,
    tables: list[list[Table]],
    coefficients: Array,
    matrices: Array,
    is_bounded: bool,
    program: Program,
) -> Array:
    kets = program.fold_weights()
    operator = coefficients.astype(program.dtype), matrices.mT.astype(program.dtype)
    factors = Multiplicands(kets, [ket.conj() for ket in kets], *operator)
    is_bounded &= program.unitary
    return contract(program.folded, channels, tables, factors, _ratio, 0, is_bounded)


def _ratio(root: Scaled, _: Array) -> tuple[Array, Scaled]:
    """The operator's channel N over the identity's Z. Its derivatives are 1 / Z and −N / Z²."""
    inverse = Scaled(1 / root.mantissa[IDENTITY], -root.exponent[IDENTITY])
    ratio = root.map(lambda array: array[CLOSED]).times(inverse)
    by_norm = ratio.times(Scaled(-inverse.mantissa, inverse.exponent))

    def slopes(like: Array, at_identity: Array, at_closed: Array) -> Array:
        return jnp.zeros_like(like).at[IDENTITY].set(at_identity).at[CLOSED].set(at_closed)

    return ratio.plain(), jax.tree.map(slopes, root, by_norm, inverse)
