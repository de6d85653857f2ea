"""Reading sequences, as an `Operation` of either back end. Only a one-hot basis has a kernel.

The gradient of the log probabilities has a kernel too. As for circuits in backend.py, JAX reaches
it in two steps: `_Read.jvp` names the linear `_Change`, whose transpose is `_Gradient`.

An operation's arguments are the chain, the start (width, rows or 1), and the symbols (length,
rows).
"""

from dataclasses import dataclass
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from squnitary._compiler.blocks import count_rows
from squnitary._compiler.chains import portable
from squnitary._compiler.chains.portable import Chain, has_gap
from squnitary._compiler.evidence import is_state
from squnitary._compiler.lower.nodes import is_one_hot
from squnitary._compiler.numbers import Scaled
from squnitary._compiler.primitive import Operation, differentiate, over_instances
from squnitary._compiler.program import BackEnd
from squnitary._jax import Tree
from squnitary.bases import Discrete

Arguments = tuple[Chain, Scaled, Array]


@jax.jit(static_argnames=("clip", "may_have_gaps", "with_prefix"))
def advance(
    chain: Chain,
    per_row: tuple[Scaled, Array],
    clip: float | None = None,
    may_have_gaps: bool = False,
    with_prefix: bool = True,
) -> tuple[Scaled | None, Array]:
    """The prefixes after the symbols (rows, length), and the symbols' log probability, (rows,).

    NaN stands for a gap, or follows the end of a row. A row with a bad symbol gives NaN. So does
    one with a gap if the prefixes are asked for, since no vector stands for it.
    """
    prefix, x = per_row
    x = x.astype(chain.real_dtype)
    if is_one_hot(chain.basis) and x.size:
        arguments = chain, prefix.map(jnp.transpose), x.T
        logs, *end = _Read(clip, may_have_gaps, with_prefix)(*arguments)
        prefix = Scaled(end[0], end[1]).map(jnp.transpose) if with_prefix else None
    else:
        prefix, logs = portable.read(chain, _for_each_row(prefix, len(x)), x, clip, may_have_gaps)
    is_bad = has_gap(x) & with_prefix
    if isinstance(chain.basis, Discrete):
        is_bad |= ~(jnp.isnan(x) | is_state(chain.basis, x)).all(1)
    return prefix if with_prefix else None, jnp.where(is_bad, jnp.nan, logs)


@dataclass(frozen=True)
class _Read(Operation):
    """The log probabilities, and then perhaps the mantissas and exponents of the prefixes."""

    clip: float | None
    may_have_gaps: bool
    with_prefix: bool = False

    @property
    def result_rows(self) -> tuple[int, ...]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return (0, 1, 1) if self.with_prefix else (0,)

    def shapes(self, chain: Chain, start: Scaled, x: Array) -> list[ShapeDtypeStruct]:
        shape = start.mantissa.shape[0], count_rows((start, x))
        prefix = [ShapeDtypeStruct(shape, chain.matrices.dtype), ShapeDtypeStruct(shape, np.int32)]
        return [ShapeDtypeStruct(shape[1:], x.dtype), *prefix * self.with_prefix]

    def has_rows(self, chain: Chain, *by_row: Tree) -> Tree:
        return jax.tree.map(lambda _: False, chain), jax.tree.map(lambda _: True, by_row)

    def portable(self, back_end: BackEnd, chain: Chain, start: Scaled, x: Array) -> list[Array]:
        prefix, x = _for_each_row(jax.tree.map(jnp.transpose, (start, x)), count_rows((start, x)))
        end, logs = portable.read(chain, prefix, x, self.clip, self.may_have_gaps)
        return [logs, *[end.mantissa.T, end.exponent.T] * self.with_prefix]

    def can_be_native(self, *_: Tree) -> bool:
        return True

    def native(self, instances: int, *arguments: Tree) -> list[Array]:
        def of_instance(*arguments: Tree) -> list[Array]:
            logs, *prefix = _Read(None, False, True).shapes(*arguments)
            *prefix, logs = _call([*prefix, logs], None, *arguments)
            return [logs, *prefix * self.with_prefix]

        return over_instances(of_instance, arguments, False)

    def jvp(self, arguments: Arguments, tangents: Tree) -> Tree:
        if self.with_prefix:
            return super().jvp(arguments, tangents)
        floats = _floats(arguments)
        changes = eqx.combine(_floats(tangents), jax.tree.map(jnp.zeros_like, floats))
        return self.on_instances(*arguments), _Change(self).on_instances(arguments, changes)

    def logs(self, arguments: Arguments, floats: Tree, clip: float | None = None) -> Array:
        """The portable form, as a function of `_floats`."""
        chain, start, x = arguments
        matrices, gram, mantissa = floats
        chain = Chain(matrices, gram, chain.depth, chain.basis)
        read = _Read(clip, self.may_have_gaps)
        return read.portable(BackEnd(), chain, start._replace(mantissa=mantissa), x)[0]


@dataclass(frozen=True)
class _Change(Operation):
    """The tangent of the log probabilities. It is linear in those of `_floats`."""

    read: _Read

    def shapes(self, arguments: Arguments, _: Tree) -> list[ShapeDtypeStruct]:
        return self.read.shapes(*arguments)

    def portable(self, back_end: BackEnd, arguments: Arguments, changes: Tree) -> list[Array]:
        logs = partial(self.read.logs, arguments)
        return [differentiate(logs, (_floats(arguments),), (changes,))[1]]

    def transpose(self, arguments: Tree, cotangents: list[Array]) -> Tree:
        known, _ = arguments
        pulled = _Gradient(self.read).on_instances(known, *cotangents)
        return jax.tree.map(lambda _: None, known), jax.tree.structure(_floats(known)).unflatten(
            pulled
        )


@dataclass(frozen=True)
class _Gradient(Operation):
    """The cotangents of `_floats`, from that of the log probabilities."""

    read: _Read

    def shapes(self, arguments: Arguments, _: Array) -> list[ShapeDtypeStruct]:
        return jax.tree.leaves(_floats(arguments))

    def portable(self, back_end: BackEnd, arguments: Arguments, to_logs: Array) -> list[Array]:
        logs = partial(self.read.logs, arguments, clip=self.read.clip)
        return jax.tree.leaves(jax.vjp(logs, _floats(arguments))[1](to_logs))

    def can_be_native(self, *_: Tree) -> bool:
        return True

    def native(self, instances: int, *arguments: Tree) -> list[Array]:
        def of_instance(arguments: Arguments, to_logs: Array) -> list[Array]:
            chain, start, _ = arguments
            states, width, _ = chain.matrices.shape
            shapes = (width, len(to_logs)), (states + 1, width, width)
            results = [ShapeDtypeStruct(shape, chain.matrices.dtype) for shape in shapes]
            by_start, by_weights = map(
                jnp.conj, _call(results, self.read.clip, *arguments, to_logs)
            )
            if start.mantissa.shape[1] == 1:
                by_start = by_start.sum(1, keepdims=True)
            return [by_weights[:-1], *[by_weights[-1]] * (chain.gram is not None), by_start]

        return over_instances(of_instance, arguments, False)


def _floats(arguments: Arguments) -> tuple[Array, Array | None, Array]:
    """The arrays that have derivatives."""
    chain, start, _ = arguments
    return chain.matrices, chain.gram, start.mantissa


def _for_each_row(tree: Tree, rows: int) -> Tree:
    return jax.tree.map(lambda array: jnp.broadcast_to(array, (rows, array.shape[1])), tree)


def _call(
    results: list[ShapeDtypeStruct],
    clip: float | None,
    chain: Chain,
    start: Scaled,
    x: Array,
    *cotangent: Array,
) -> list[Array]:
    """kernels/call.cc reads the arrays in this order."""
    x = jnp.broadcast_to(x, (len(x), count_rows((start, x))))
    gram = np.zeros((), bool) if chain.gram is None else chain.gram
    exponents = jnp.where(start.mantissa == 0, 0, start.exponent)  # that of a zero is arbitrary
    arrays = chain.matrices, gram, x, portable.lengths_of(x.T), start.mantissa, exponents
    call = jax.ffi.ffi_call("squnitary_sequences", results)
    return list(call(*arrays, *cotangent, clip=np.float64(clip or 0)))
