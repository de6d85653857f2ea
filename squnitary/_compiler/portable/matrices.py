"""The arithmetics of norms and marginals, in which a node's value is R = ∫ ℓℓ†.

`Matrices` computes that matrix for every node and row. `Marginals` does so only where a row's mask
needs it: R is ℓℓ† at a pure node, and I at a pruned node of a unitary circuit. At a sum with
several inputs R leaves out the cross terms, which vanish if a witness is integrated out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.blocks import after, first_rows, for_tiles
from squnitary._compiler.evidence import Evidence, as_matrices, fitted, take
from squnitary._compiler.lower.nodes import InputShape, Shape, SumShape, is_one_hot
from squnitary._compiler.lower.status import MIXED, PURE
from squnitary._compiler.numbers import Scaled, einsum, where
from squnitary._compiler.portable.contractions import Addend, Contraction, Factor, Scaling
from squnitary._compiler.portable.sweep import Arithmetic, Step, multiplied
from squnitary._compiler.portable.vectors import Vectors, products
from squnitary._compiler.quadrature import grid, scaled_quadrature
from squnitary._jax import Tree
from squnitary.bases import Basis

# A tile takes so many of a step's rows that its work is this, times the rows of the whole block.
# At 256 rows that keeps an H100 busy for twenty times as long as it waits for the host.
TILE_FLOPS = 1 << 26
_MOST_TILES = 32


@dataclass(frozen=True)
class Matrices(Arithmetic):
    """Values are (nodes, rows, width, width). Every variable counts as missing."""

    parameters: Evidence

    degrees = (2,)

    def one(self) -> Scaled:
        rows = self.parameters.values.shape[1]
        return self.scaling.constant(jnp.ones((1, rows, 1, 1), self.dtype), 2)

    def addends(self, step: Step, operands: list[Scaled]) -> list[Addend]:
        if isinstance(step.shape, SumShape):
            return products(self.scaling, step, operands)
        evidence = self.parameters.of(step.variables)
        basis = step.shape.basis

        def with_weight(weight: Array, middle: list[Factor], is_diagonal: bool = False) -> Addend:
            """E M E†, where M is made of the factors in the `middle`."""
            ket, bra = Factor("nkm", self.scaling.weight(weight, step.watch), weight).mirrored()
            bra = Factor("nKm", bra.number) if is_diagonal else bra
            return Contraction("nbkK", [ket, *middle, bra], self.scaling)

        if not evidence.restricts:  # the basis is orthonormal, so M = ∫ φφ† = I
            return [with_weight(step.weight, [], is_diagonal=True)]
        addends = [with_weight(step.weight, self._integral(basis, evidence), is_one_hot(basis))]
        if evidence.operators is not None and evidence.operators_at is not None:  # M = Oᵀ
            operators = as_matrices(evidence.operators, basis)
            operators *= (evidence.operators_at > 0)[..., None, None]
            middle = Factor("nbMm", self.scaling.of(operators, 2), operators)
            addends.append(with_weight(step.weight[..., : operators.shape[-1]], [middle]))
        return addends

    def _integral(self, basis: Basis, evidence: Evidence) -> list[Factor]:
        """∫ φφ† over what the evidence allows: Σ w φφ† over the points g of a quadrature."""
        points = grid(basis, evidence)
        real = points.weights.dtype
        factors = []
        weights = points.weights
        axes = "nbm"  # the points of a one-hot basis are its functions
        if not is_one_hot(basis):
            axes = "nbg"
            functions, weights, exponent = scaled_quadrature(basis, points)
            factors += Factor("nbgm", self.scaling.of(functions, 2), functions).mirrored()
            factors.append(Factor("nb", self.scaling.power(2 * exponent, 2, real)))
        if evidence.allowed_exponents is not None and points.edges is None:
            exponents = fitted(evidence.allowed_exponents.mT, weights.shape[-1])
            factors.append(Factor(axes, self.scaling.power(exponents, 2, real)))
        if evidence.operators_at is not None:
            weights *= (evidence.operators_at == 0)[..., None]
        return [Factor(axes, self.scaling.of(weights, 2), weights), *factors]


class Marginal(NamedTuple):
    """A node's value, or the derivative by it."""

    vector: Scaled  # zero unless the node is pure
    matrix: Scaled


class _Tile(NamedTuple):
    """Some rows of each node of a step."""

    is_used: Array  # (nodes, rows of the tile)
    rows: Array | None = None  # as `first_rows` gives them. None stands for all rows

    def take(self, number: Scaled) -> Scaled:
        if self.rows is None:
            return number
        return number.map(lambda array: self._at(array).get(mode="clip"))

    def put(self, old: Tree, new: Tree) -> Tree:
        def scatter(array: Array, rows: Array) -> Array:
            return self._at(array).set(rows, mode="drop", unique_indices=True)

        if self.rows is None:
            return where(self.is_used, new, old)
        return jax.tree.map(scatter, old, new)

    def _at(self, array: Array) -> Tree:
        return array.at[np.arange(len(array), dtype=np.int32)[:, None], self.rows]


@dataclass(frozen=True)
class Marginals(Arithmetic):
    """Each row pays at each node for what its own mask needs there."""

    parameters: Evidence
    status: Array  # (nodes, rows). With free weights no node is pruned
    descends: tuple[int, ...] = (MIXED,)  # the statuses whose matrices pass edges down
    is_unitary: bool = True

    degrees = (1, 2)

    def one(self) -> Marginal:
        return Marginal(self._vectors.one(), self._matrices.one())

    def value(self, step: Step, operands: list[Marginal]) -> Marginal:
        def compute(matrix: Scaled, tile: _Tile, read: list[Scaled]) -> Scaled:
            return tile.put(matrix, self._matrices.value(step, read))

        vector = self._vectors.value(step, [operand.vector for operand in operands])
        outer = einsum("nbk,nbK->nbkK", vector, vector.conj())
        identity = self.scaling.constant(jnp.eye(step.shape.width, dtype=self.dtype)[None, None], 2)
        matrix = where(take(self.status, step.nodes) == PURE, outer, identity)
        return Marginal(vector, self._by_tiles(step, (MIXED,), operands, compute, matrix))

    def pull(
        self, step: Step, incoming: Marginal, value: Marginal, operands: list[Marginal]
    ) -> tuple[Marginal, list[Marginal]]:
        def compute(state: Tree, tile: _Tile, read: list[Scaled]) -> Tree:
            environment, edges = state
            checked, pulled = self._matrices.pull(step, tile.take(incoming.matrix), None, read)
            edges = [
                edge._replace(vector=tile.put(edge.vector, new))
                if new.mantissa.ndim == 3
                else edge._replace(matrix=tile.put(edge.matrix, new))
                for edge, new in zip(edges, pulled, strict=True)
            ]
            return environment if edges else tile.put(environment, checked), edges

        # With R = ℓℓ†, a real answer Σ H R has the derivative 2 H ℓ̄ by ℓ.
        through = einsum("nbkK,nbK->nbk", incoming.matrix, value.vector.conj())
        total = self.total([incoming.vector, through._replace(exponent=through.exponent + 1)])
        vectors = [operand.vector for operand in operands]
        by_vector, vector_edges = self._vectors.pull(step, total, value.vector, vectors)
        edges = [
            Marginal(edge, self.zero(operand.matrix.mantissa.shape))
            for edge, operand in zip(vector_edges, operands, strict=True)
        ]
        state = incoming.matrix, edges
        by_matrix, edges = self._by_tiles(step, self.descends, operands, compute, state)
        return Marginal(by_vector, by_matrix), edges

    def gradient(
        self, step: Step, environment: Marginal, operands: list[Marginal]
    ) -> tuple[Tree, Tree]:
        def compute(totals: Tree, tile: _Tile, read: list[Scaled]) -> Tree:
            used = multiplied(tile.take(environment.matrix), tile.is_used)
            return jax.tree.map(jnp.add, totals, self._matrices.gradient(step, used, read))

        vectors = [operand.vector for operand in operands]
        totals = self._vectors.gradient(step, environment.vector, vectors)
        return self._by_tiles(step, (MIXED,), operands, compute, totals)

    def change(
        self, step: Step, environment: Marginal, operands: list[Marginal], tangents: Tree
    ) -> Array:
        def compute(total: Array, tile: _Tile, read: list[Scaled]) -> Array:
            part = self._matrices.change(step, tile.take(environment.matrix), read, tangents)
            return tile.put(total, part)

        vectors = [operand.vector for operand in operands]
        total = self._vectors.change(step, environment.vector, vectors, tangents)
        return self._by_tiles(step, (MIXED,), operands, compute, total)  # no row has both parts

    @property
    def _vectors(self) -> Vectors:
        return Vectors(self.scaling, self.dtype, self.parameters)

    @property
    def _matrices(self) -> Matrices:
        return Matrices(self.scaling, self.dtype, self.parameters)

    def _by_tiles(
        self,
        step: Step,
        statuses: tuple[int, ...],
        operands: list[Marginal],
        compute: Callable[[Tree, _Tile, list[Scaled]], Tree],
        state: Tree,
    ) -> Tree:
        """`state = compute(state, tile, its operands)` for the rows that have these statuses."""
        shape = step.shape
        if isinstance(shape, InputShape) and self.is_unitary and not self.parameters.restricts:
            return state  # an input is then never mixed
        selected = jnp.isin(take(self.status, step.nodes), np.array(statuses, np.int8))
        nodes, rows = selected.shape
        size = rows_of_a_tile(shape, nodes, rows)
        if size == rows or self.scaling is Scaling.ENTRYWISE:  # which JAX may differentiate
            return compute(state, _Tile(selected), [operand.matrix for operand in operands])

        def compute_tile(vector_side: int | None, state: Tree, tile_rows: Array) -> Tree:
            tile = _Tile(tile_rows < rows, tile_rows)
            read = [
                tile.take(operand.vector if side == vector_side else operand.matrix)
                for side, operand in enumerate(operands)
            ]
            return compute(state, tile, read)

        # A pure operand saves a factor of the width. It is known by its vector, which is not zero.
        # Those rows are so cheap that one large tile for each side takes nearly all, with no wait.
        assert isinstance(shape, SumShape)
        if shape.gains_from_a_vector and shape.structure is None and PURE not in statuses:
            for side, operand in enumerate(operands):
                is_one_sided = selected & (operand.vector.mantissa != 0).any(2)
                tile_rows = first_rows(is_one_sided, -(-rows // 3))
                state = compute_tile(side, state, tile_rows)
                selected &= ~is_one_sided | after(tile_rows, rows)
        return for_tiles(selected, size, partial(compute_tile, None), state)


def rows_of_a_tile(shape: Shape, nodes: int, rows: int) -> int:
    """For a step of so many nodes. It is all the rows where choosing among them would not pay."""
    size = max(rows * TILE_FLOPS // (nodes * shape.matrix_flops), -(-rows // _MOST_TILES))
    return size if isinstance(shape, SumShape) and 3 * size < 2 * rows else rows
