"""The weight of a sum that has a kind, such as Monarch, and the kernels that follow from it."""

from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.lower.nodes import Structure, Term


class Factors(eqx.Module):
    """What stands in place of a dense weight (nodes, width, columns)."""

    arrays: tuple[Array, ...]  # each (nodes, number, rows, columns)
    structure: Structure = eqx.field(static=True)

    def dense(self) -> Array:
        """W, row by row from its transpose, since it has fewer rows than columns."""

        def of_node(arrays: Sequence[Array]) -> Array:
            zeros = jnp.zeros_like(arrays[0], shape=self.structure.inputs)
            result, pull_back = jax.vjp(lambda x: self._applied(arrays, x), zeros)
            identity = jnp.zeros_like(result) + jnp.eye(len(result), dtype=result.dtype)
            return jax.vmap(pull_back)(identity)[0].reshape(len(result), -1)

        with jax.default_matmul_precision("highest"):
            return jax.vmap(of_node)(self.arrays)

    def result(self, term: Term, a: Array, b: Array) -> Array | None:
        """W (a ∘ b) of vectors (nodes, rows, width), or W (A ∘ B) W† of Hermitian matrices.

        It is None where the kind has no `sandwich`, so that W must be expanded.
        """
        if a.ndim == 3:
            return self._over_rows(self._applied, term.kind.combine(jnp.multiply, a, b, 2))
        if term.is_entrywise:
            return self._over_rows(self._congruence, a * b)
        return self._over_rows(self.structure.kind.sandwich, a, b)

    def _applied(self, arrays: Sequence[Array], x: Array) -> Array:
        return self.structure.kind.apply(arrays, x.reshape(self.structure.inputs))

    def _congruence(self, arrays: Sequence[Array], matrix: Array) -> Array:
        """W M W†, as (W (W M)†)† with M Hermitian."""
        to_columns = jax.vmap(lambda column: self._applied(arrays, column).conj(), in_axes=1)
        return to_columns(to_columns(matrix))

    def _over_rows(self, function: Callable[..., Array | None], *operands: Array) -> Array | None:
        over_rows = jax.vmap(function, in_axes=(None, *[0] * len(operands)))
        with jax.default_matmul_precision("highest"):
            return jax.vmap(over_rows)(self.arrays, *operands)


Weight = Array | Factors


def dense(weight: Weight) -> Array:
    """(nodes, width, columns), whatever the kind."""
    return weight.dense() if isinstance(weight, Factors) else weight
