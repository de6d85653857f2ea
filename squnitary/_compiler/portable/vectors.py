"""The arithmetic of amplitudes: a node's value is its vector ℓ(x), (nodes, rows, width)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.evidence import Evidence, as_matrices, features, is_state, transformed
from squnitary._compiler.factors import Factors, dense
from squnitary._compiler.lower.nodes import InputShape, SumShape, is_one_hot
from squnitary._compiler.numbers import Scaled, einsum, size_of, where
from squnitary._compiler.portable.contractions import (
    Addend,
    Application,
    Contraction,
    Factor,
    Scaling,
)
from squnitary._compiler.portable.sweep import Arithmetic, Step, by_term, concatenated, multiplied


@dataclass(frozen=True)
class Vectors(Arithmetic):
    """A node that has a missing variable below it is zero."""

    parameters: Evidence
    limit: Array | None = None  # (1, rows): the largest `log_size` that an environment may have

    degrees = (1,)

    def one(self) -> Scaled:
        return self.scaling.constant(
            jnp.ones((1, self.parameters.values.shape[1], 1), self.dtype), 2
        )

    def addends(self, step: Step, operands: list[Scaled]) -> list[Addend]:
        if isinstance(step.shape, SumShape):
            return products(self.scaling, step, operands)
        basis = step.shape.basis
        evidence = self.parameters.of(step.variables)
        factors = [Factor("nkm", self.scaling.weight(step.weight, step.watch), step.weight)]
        if self._is_lookup(step):  # whose gradient is a product, since a GPU scatters slowly
            factors.append(
                Factor("nbm", self.scaling.constant(basis.functions(evidence.values), 2))
            )
        else:
            functions, exponent = features(basis, evidence.values)
            if evidence.roots is not None:
                functions = transformed(functions, as_matrices(evidence.roots, basis))
            factors.append(Factor("nbm", self.scaling.of(functions, 2), functions))
            factors.append(Factor("nb", self.scaling.power(exponent, 2, evidence.values.dtype)))
        return [Contraction("nbk", factors, self.scaling)]

    def value(self, step: Step, operands: list[Scaled]) -> Scaled:
        if step.side is not None:
            start = operands[step.side].map(lambda array: array[:1])
            return _running_products(self._path_matrices(step, operands), start)
        if not self._is_lookup(step):
            return super().value(step, operands)
        assert isinstance(step.shape, InputShape)
        values = self.parameters.of(step.variables).values
        is_known = is_state(step.shape.basis, values)
        states = jnp.where(is_known, values, 0).astype(jnp.int32)[..., None]
        columns = jnp.take_along_axis(step.weight.mT, states, 1, mode="promise_in_bounds")
        # These are entries of the weight, so they need not be measured again.
        return where(is_known, self.scaling.weight(columns, step.watch), self.zero(columns.shape))

    def pull(
        self, step: Step, incoming: Scaled, value: Scaled, operands: list[Scaled]
    ) -> tuple[Scaled, list[Scaled]]:
        if step.side is not None:  # only the last node's edge is known, and it goes down the path
            top = incoming.map(lambda array: array[-1:])
            transposed = self._path_matrices(step, operands).map(lambda array: array[:0:-1].mT)
            incoming = concatenated([top, _running_products(transposed, top)])
            incoming = incoming.map(lambda array: array[::-1])
        if self.limit is not None:
            incoming = self._clipped(step, incoming, value)
        return super().pull(step, incoming, value, operands)

    def _is_lookup(self, step: Step) -> bool:
        is_input = isinstance(step.shape, InputShape) and is_one_hot(step.shape.basis)
        return is_input and self.parameters.roots is None

    def _clipped(self, step: Step, environment: Scaled, value: Scaled) -> Scaled:
        assert self.limit is not None
        size = log_size(environment, value)
        excess = jnp.where(size > self.limit, size - self.limit, 0)
        if step.side is not None:  # clipping a node also shortens all that lie below it
            excess = jax.lax.cummax(excess, 0, reverse=True)
        whole = jnp.floor(excess)
        exponent = environment.exponent - whole.astype(jnp.int32)[..., None]
        return multiplied(environment._replace(exponent=exponent), jnp.exp2(whole - excess))

    def _path_matrices(self, step: Step, operands: list[Scaled]) -> Scaled:
        """(nodes, rows, width, width): each node as a linear map of the one before it."""
        assert isinstance(step.shape, SumShape) and step.side is not None
        [(term, tensor)] = by_term(step.shape, step.weight)
        ports = term.kind.ports[1:]
        subscripts = f"n{term.kind.axes},nb{ports[1 - step.side]}->nbk{ports[step.side]}"
        return einsum(
            subscripts, self.scaling.weight(tensor, step.watch), operands[1 - step.side]
        ).normalised()


def products(scaling: Scaling, step: Step, operands: list[Scaled]) -> list[Addend]:
    """The terms of a sum: W (a ∘ b) if all operands are vectors, and otherwise W (A ∘ B) W†.

    A vector a among matrices stands for aa†. It is never multiplied out, and neither is A ∘ B.
    """
    assert isinstance(step.shape, SumShape)
    if isinstance(step.weight, Factors) and scaling is Scaling.SHARED:
        return [Application(step.weight, step.watch, step.shape.terms[0], *operands)]
    has_matrix = any(operand.mantissa.ndim == 4 for operand in operands)

    def factors(axes: str, number: Scaled, source: Array | None = None) -> list[Factor]:
        if number.mantissa.ndim > len(axes):
            return [Factor(axes + axes[-1].upper(), number, is_operand=True)]
        factor = Factor(axes, number, source, is_operand=source is None)
        return factor.mirrored() if has_matrix else [factor]

    addends: list[Addend] = []
    terms = by_term(step.shape, dense(step.weight))
    for (term, tensor), left, right in zip(terms, operands[::2], operands[1::2], strict=True):
        _, left_axis, right_axis = term.kind.ports
        found = factors(f"nb{left_axis}", left) + factors(f"nb{right_axis}", right)
        found += factors(f"n{term.kind.axes}", scaling.weight(tensor, step.watch), tensor)
        addends.append(Contraction("nbkK" if has_matrix else "nbk", found, scaling))
    return addends


def log_size(environment: Scaled, value: Scaled) -> Array:
    """(nodes, rows): log₂ of the environment's largest part, if the value's were in [½, 1).

    This is what `clip` bounds. The kernels measure the same.
    """
    environment = environment.shared((2,))
    exponent = environment.exponent + value.normalised().shared((2,)).exponent
    return jnp.log2(size_of(environment.mantissa).max(2)) + exponent[..., 0]


def _running_products(matrices: Scaled, start: Scaled) -> Scaled:
    """M₀v, M₁M₀v, M₂M₁M₀v, … in logarithmic depth (Blelloch's scan).

    The odd results are the running products of the pairs M₁M₀, M₃M₂, …, which are half as many.
    Each even result is one more matrix times the odd one before it.
    """
    count = len(matrices.mantissa)
    even_matrices = matrices.map(lambda array: array[::2])
    if count == 1:
        return einsum("nbki,nbi->nbk", even_matrices, start).normalised()
    later = matrices.map(lambda array: array[1::2])
    earlier = matrices.map(lambda array: array[:-1:2])
    odd = _running_products(einsum("nbkj,nbji->nbki", later, earlier).normalised(), start)
    before = concatenated([start, odd]).map(lambda array: array[: (count + 1) // 2])
    even = einsum("nbki,nbi->nbk", even_matrices, before).normalised()

    def interleaved(first: Array, second: Array) -> Array:
        second = jnp.concatenate([second, first[len(second) :]])  # to an equal length
        return jax.lax.collapse(jnp.stack([first, second], 1), 0, 2)[:count]

    return jax.tree.map(interleaved, even, odd)
