"""A node's value as a contraction of scaled numbers, and the derivatives that follow from it.

A contraction is linear in each of its factors. So its derivative by one factor is the same
contraction, with that factor taken out and the *environment* put in: the derivative of the answer
by the contraction's result. That is one more scaled number, with an exponent of its own. JAX's
derivative would keep it on the scale of the value, and lose it wherever the value is zero or tiny.

In subscripts, n counts a step's nodes and b the rows. A capital belongs to the conjugate side.
"""

from enum import Enum
from itertools import repeat
from typing import Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from squnitary import _planar
from squnitary._compiler.factors import Factors
from squnitary._compiler.lower.nodes import Term
from squnitary._compiler.numbers import (
    Scaled,
    Watch,
    arranged,
    einsum,
    product,
    scaled,
    times_power_of_two,
)
from squnitary._jax import Tree

_HEADROOM = 8  # bits that a derivative leaves below the largest float, for its sums
_WEIGHT_BITS = 8  # larger weights could magnify an underflow by more than a watch allows for


class Scaling(Enum):
    """Which entries of a node's value share an exponent."""

    NONE = "all numbers are known to be near 1, or to be negligible"
    SHARED = "one watched exponent for each node and row, so contractions are matrix products"
    ENTRYWISE = "one for each entry, so nothing is ever lost"

    def of(self, array: Array, leading: int) -> Scaled:
        """The number that equals `array`. Its `leading` axes count nodes and rows."""
        return self.normalised(self.constant(array, leading))

    def constant(self, array: Array, leading: int) -> Scaled:
        """As `of`, for an array of zeros and ones, which need not be measured."""
        shape = array.shape if self is Scaling.ENTRYWISE else array.shape[:leading]
        zeros = jnp.zeros(shape + (1,) * (array.ndim - len(shape)), jnp.int32)
        return Scaled(array, zeros, Watch(zeros, zeros != 0) if self is Scaling.SHARED else None)

    def watch(self, weight: Tree) -> Watch | None:
        """For each node of a fold, what is known of its weights as they are, without rescaling."""
        if self is not Scaling.SHARED:
            return None
        numbers = [self.of(jax.lax.collapse(array, 1), 1) for array in jax.tree.leaves(weight)]
        floor = jnp.hstack([n.watch.floor + n.exponent for n in numbers if n.watch]).min(1)
        bits = jnp.hstack([number.exponent.clip(min=0) for number in numbers]).sum(1)
        if isinstance(weight, Factors):  # `apply` may make a term of any size
            floor = jnp.full_like(floor, jnp.finfo(numbers[0].mantissa.dtype).minexp - 1)
        return Watch(floor, bits > _WEIGHT_BITS)

    def weight(self, array: Array, watch: Watch | None) -> Scaled:
        """As `of`, for entries of the weights that `watch` describes. This takes no launch."""
        if watch is None:
            return self.of(array, 1)
        floor, is_lost = (by_node.reshape(-1, *[1] * (array.ndim - 1)) for by_node in watch)
        return Scaled(array, jnp.zeros_like(floor), Watch(floor, is_lost))

    def converted(self, number: Scaled, leading: int) -> Scaled:
        """As `of`, for a number that may have an exponent for each entry."""
        if self is Scaling.NONE:
            return self.constant(number.plain(), leading)
        number = scaled(number.mantissa, exponent=number.exponent, watched=self is Scaling.SHARED)
        axes = tuple(range(leading, number.mantissa.ndim))
        return number if self is Scaling.ENTRYWISE else number.shared(axes)

    def power(self, exponent: Array, leading: int, dtype: jnp.dtype) -> Scaled:
        """2^exponent."""
        return self.converted(Scaled(jnp.ones(exponent.shape, dtype), exponent), leading)

    def normalised(self, number: Scaled) -> Scaled:
        return number if self is Scaling.NONE else number.normalised()


class Addend(Protocol):
    """One of the parts that a node's value is the sum of."""

    def value(self) -> Scaled: ...

    def edges(self, environment: Scaled) -> list[Scaled]:
        """The derivative of the answer by each of the node's operands that this reads."""
        ...

    def sources(self) -> Tree:
        """The plain arrays that this is a function of, besides the operands."""
        ...

    def derivatives(self, environment: Scaled) -> Tree:
        """The derivative of the answer by each source, in plain floats and summed over the rows."""
        ...

    def change(self, environment: Scaled, tangents: Tree) -> Array:
        """(nodes, rows): what these tangents of the sources add to the answer, in plain floats."""
        ...

    def checked(self, environment: Scaled) -> Scaled:
        """The environment, flagged as lost in the rows for which `derivatives` would overflow."""
        ...


class Factor(eqx.Module):
    """One array of a contraction."""

    axes: str = eqx.field(static=True)
    number: Scaled
    source: Array | None = None  # the same in plain floats, if a gradient goes to it
    is_operand: bool = eqx.field(static=True, default=False)
    # Whether its conjugate is a factor too, which then has no source. The answer is real, so the
    # two derivatives are conjugate. In JAX's convention their sum is twice the one by this factor.
    is_mirrored: bool = eqx.field(static=True, default=False)

    def mirrored(self) -> list["Factor"]:
        """This factor and its conjugate, whose own axes are capitals."""
        axes = "".join(axis if axis in "nbg" else axis.upper() for axis in self.axes)
        this = Factor(self.axes, self.number, self.source, self.is_operand, True)
        return [this, Factor(axes, self.number.conj())]


class Contraction(eqx.Module):
    """An `Addend` that is one `einsum`."""

    result: str = eqx.field(static=True)
    factors: list[Factor]
    scaling: Scaling = eqx.field(static=True)

    def value(self) -> Scaled:
        return _contract(self.factors, self.result)

    def edges(self, environment: Scaled) -> list[Scaled]:
        # Backwards, so that the edges share the product of the environment and the weight.
        operands = [factor for factor in self.factors if factor.is_operand]
        return [_contract(self._around(f, environment)[::-1], f.axes) for f in operands]

    def sources(self) -> Tree:
        return [factor.source for factor in self.factors]

    def derivatives(self, environment: Scaled) -> Tree:
        return [
            None if factor.source is None else self._derivative(factor, factor.source, environment)
            for factor in self.factors
        ]

    def change(self, environment: Scaled, tangents: Tree) -> Array:
        total = jnp.zeros(environment.mantissa.shape[:2], environment.mantissa.dtype)
        for factor, tangent in zip(self.factors, tangents, strict=True):
            if tangent is not None:
                *others, last = self._around(factor, environment)
                varied = Factor(factor.axes, self.scaling.of(tangent, 1 + ("b" in factor.axes)))
                total += _saturated(_contract([*others, varied, last], "nb"))
        return total

    def checked(self, environment: Scaled) -> Scaled:
        for factor in self.factors:
            if factor.source is not None and environment.watch:
                environment = _flagged(
                    environment, self._exponent(self._around(factor, environment))
                )
        return environment

    def _around(self, factor: Factor, environment: Scaled) -> list[Factor]:
        """All factors but one, and then the environment."""
        environment = environment._replace(exponent=environment.exponent + int(factor.is_mirrored))
        others = [other for other in self.factors if other is not factor]
        return [*others, Factor(self.result, environment)]

    def _exponent(self, factors: list[Factor]) -> Array:
        """Of their product, if exponents differ only between nodes and rows."""
        exponents = [arranged(f.number.exponent, f.axes, self.result) for f in factors]
        return jnp.asarray(sum(exponents))

    def _derivative(self, factor: Factor, source: Array, environment: Scaled) -> Array:
        factors = self._around(factor, environment)
        # A source that all nodes or all rows share gets the sum over them.
        axes = "".join(a for a, length in zip(factor.axes, source.shape, strict=True) if length > 1)
        if self.scaling is Scaling.ENTRYWISE:
            derivative = _saturated(_contract(factors, axes).normalised())
        else:
            # With all exponents moved into the environment, the sum over rows is a matrix product.
            mantissas = [other.number.mantissa for other in factors[:-1]]
            mantissas.append(_saturated(Scaled(environment.mantissa, self._exponent(factors))))
            plain = map(Scaling.NONE.of, mantissas, repeat(0))
            derivative = _contract(
                list(map(Factor, [f.axes for f in factors], plain)), axes
            ).mantissa
        derivative = derivative.reshape(source.shape)
        return derivative if jnp.iscomplexobj(source) else derivative.real


class Application(eqx.Module):
    """An `Addend` that applies a kind of sum without expanding it. Exponents must be shared."""

    weight: Factors
    watch: Watch | None
    term: Term = eqx.field(static=True)
    left: Scaled
    right: Scaled

    def value(self) -> Scaled:
        return self._with(self._result(self.weight, *self._mantissas), self.left, self.right)

    def edges(self, environment: Scaled) -> list[Scaled]:
        _, pull_back = jax.vjp(lambda a, b: self._result(self.weight, a, b), *self._mantissas)
        to_left, to_right = pull_back(environment.mantissa)
        left_edge = self._with(to_left, environment, self.right)
        return [left_edge, self._with(to_right, environment, self.left)]

    def sources(self) -> Tree:
        return self.weight

    def derivatives(self, environment: Scaled) -> Tree:
        _, pull_back = jax.vjp(lambda weight: self._result(weight, *self._mantissas), self.weight)
        return pull_back(_saturated(Scaled(environment.mantissa, self._exponent(environment))))[0]

    def change(self, environment: Scaled, tangents: Tree) -> Array:
        _, varied = jax.jvp(lambda w: self._result(w, *self._mantissas), [self.weight], [tangents])
        terms = _saturated(Scaled(environment.mantissa * varied, self._exponent(environment)))
        return jax.lax.collapse(terms, 2).sum(2)

    def checked(self, environment: Scaled) -> Scaled:
        return _flagged(environment, self._exponent(environment))

    @property
    def _mantissas(self) -> tuple[Array, Array]:
        return self.left.mantissa, self.right.mantissa

    def _exponent(self, environment: Scaled) -> Array:
        return environment.exponent + self.left.exponent + self.right.exponent

    def _result(self, weight: Factors, a: Array, b: Array) -> Array:
        result = weight.result(self.term, a, b)
        if result is not None:
            return result
        tensor = weight.dense().reshape(len(a), -1, *self.term.column_shape)
        return _planar.einsum("nkij,nbiI,nbjJ,nKIJ->nbkK", tensor, a, b, tensor.conj())

    def _with(self, mantissa: Array, first: Scaled, second: Scaled) -> Scaled:
        """The number whose mantissa the weight has made from those of two others."""
        return product(mantissa, [Scaling.SHARED.weight(mantissa, self.watch), first, second])


def _contract(factors: list[Factor], result: str) -> Scaled:
    subscripts = ",".join(factor.axes for factor in factors)
    return einsum(f"{subscripts}->{result}", *(factor.number for factor in factors))


def _largest_exponent(number: Scaled) -> int:
    return jnp.finfo(number.mantissa.dtype).maxexp - _HEADROOM


def _saturated(number: Scaled) -> Array:
    """As floats that stay finite, since one infinity would spread NaN through a whole gradient."""
    return times_power_of_two(number.mantissa, number.exponent.clip(max=_largest_exponent(number)))


def _flagged(number: Scaled, exponent: Array) -> Scaled:
    assert number.watch is not None
    is_lost = number.watch.is_lost | (exponent > _largest_exponent(number))
    return number._replace(watch=number.watch._replace(is_lost=is_lost))
