"""What a back end takes and gives: a circuit with its weights, and the results of four operations.

Results about input layers come in *input order*: the input stacks of `layout_of(circuit)` in turn,
each member by member, and each member band by band. There are U units in that order, the sum of
the layers' widths K, and Q entries of matrices, the sum of K².
"""

from typing import Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.factors import Factors, Weight, dense
from squnitary._compiler.lower.folds import Folded, fold
from squnitary._compiler.lower.layout import layout_of
from squnitary._compiler.lower.padding import padded, resize_stacks
from squnitary.circuit.ir import Circuit


class BackEnd(NamedTuple):
    """What an operation runs on. `primitive.back_end_for` chooses it by the platform."""

    name: Literal["native", "portable"] = "portable"
    memory: int = 8 << 30  # bytes of one device, of which an operation plans to use a share
    is_divided: bool = False  # whether XLA may divide the weights among several devices


class Program(eqx.Module):
    """One circuit and its stacks of weights."""

    stacks: tuple[Array, ...]
    circuit: Circuit = eqx.field(static=True)
    unitary: bool = eqx.field(static=True)

    @property
    def dtype(self) -> jnp.dtype:
        return self.stacks[0].dtype

    @property
    def real_dtype(self) -> jnp.dtype:
        return jnp.finfo(self.dtype).dtype

    @property
    def components(self) -> int:
        """How many models the stacks hold, one after the other."""
        pairs = zip(self.stacks, layout_of(self.circuit).stacks, strict=True)
        return min(array.shape[-3] // stack.shape[0] for array, stack in pairs)

    def by_component(self, count: int) -> "Program":
        """For stacks that hold `count` components one after the other: with an axis for those.

        Matrices that were appended to divide a stack among devices are dropped.
        """
        shapes = [stack.shape for stack in layout_of(self.circuit).stacks]
        pairs = zip(self.stacks, shapes, strict=True)
        stacks = tuple(stack[: count * shape[0]].reshape(count, *shape) for stack, shape in pairs)
        return Program(stacks, self.circuit, self.unitary)

    @property
    def folded(self) -> Folded:
        """The circuit as JAX programs run it, which may be padded."""
        return fold(padded(self.circuit))

    def fold_weights(self) -> list[Array]:
        """An array for each fold of `folded`. Sums that have a kind are expanded."""
        return list(map(dense, self.factored_weights()))

    def factored_weights(self) -> list[Weight]:
        """The same, with nothing expanded."""
        stacks = [jnp.asarray(stack) for stack in self.stacks]
        if padded(self.circuit) != self.circuit:
            stacks = resize_stacks(self.circuit, padded(self.circuit), stacks)
        pairs = zip(self.folded.folds, self.folded.weights(stacks), strict=True)
        return [
            weight if shape.structure is None else Factors(weight, shape.structure)
            for (shape, _), weight in pairs
        ]


class Roots(NamedTuple):
    """ψ = value · 2^exponent in complete rows, and otherwise the real mass value · 4^exponent."""

    value: Array  # (rows,): near 1, or zero
    exponent: Array  # (rows,)
    log_norm: Array  # log Z, a scalar. It is 0 for a unitary program


class Slopes(NamedTuple):
    """ψ as in `Roots`, and dψ/dℓ = slopes · 2^exponents for each input unit ℓ."""

    value: Array
    exponent: Array
    slopes: Array  # (rows, U)
    exponents: Array  # (rows, U); that of a zero is arbitrary


class Environments(NamedTuple):
    """The mass as in `Roots`, and the same mass as a linear function of each input layer's R.

    With R = ∫ ℓℓ† it is Σ matrices[k, l] · 2^(exponents[k] + exponents[l]) · (Re R + Im R)[k, l],
    summed over the input layers of any one variable.
    """

    value: Array
    exponent: Array
    log_norm: Array
    matrices: Array  # (rows, Q), real
    exponents: Array  # (rows, U); that of a zero is arbitrary


class Drawn(NamedTuple):
    """Rows with their missing values drawn, and the mass of their evidence as in `Roots`."""

    values: Array  # (variables, rows)
    value: Array
    exponent: Array
