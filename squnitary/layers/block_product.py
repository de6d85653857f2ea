"""The built-in kinds of sum. Each is a product of block-diagonal matrices.

The native kernels run such factors one after the other.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from squnitary.bases.base import Array, require_count
from squnitary.layers.base import Blocks, SumKind


class BlockProduct(SumKind):
    """Each weight is one factor, the first to be applied first.

    A factor's blocks read consecutive runs of its input, and their outputs are interleaved. So each
    block of the next factor reads from many blocks of this one.
    """

    def apply(self, weights: Sequence[Array], x: Array) -> Array:
        for factor in weights:
            number, _, columns = factor.shape
            x = (factor @ x.reshape(number, columns, 1))[..., 0].T.ravel()
        return x

    def sandwich(self, weights: Sequence[Array], a: Array, b: Array) -> Array:
        # The first factor reads A ⊗ B, which is never formed: block g sees run g of A's index i,
        # and all of B's index j. Capitals are the indices of the conjugate side, and k is a row
        # of a block. The order "kg" of the results interleaves the blocks, as in `apply`.
        einsum = a.__array_namespace__().einsum
        number, rows, _ = weights[0].shape
        first = weights[0].reshape(number, rows, -1, len(b))
        by_blocks = a.reshape(number, -1, number, len(a) // number)
        half = einsum("gkiJ,giGI->gkGIJ", einsum("gkij,jJ->gkiJ", first, b), by_blocks)
        matrix = einsum("gkGIJ,GKIJ->kgKG", half, first.conj())
        for factor in weights[1:]:
            number, rows, columns = factor.shape
            by_blocks = matrix.reshape(number, columns, number, columns)
            matrix = einsum("gki,giGI,GKI->kgKG", factor, by_blocks, factor.conj())
        return matrix.reshape(number * rows, number * rows)


@dataclass(frozen=True)
class Monarch(BlockProduct):
    """Two block-diagonal factors with a permutation between them. Each output reads every input.

    These are the Monarch matrices of Dao and others (2022).

    With B blocks, K outputs and C inputs it has KC / B + KB weights, which for C = K and B = √K is
    2K^1.5. It is semi-unitary if each block is.

    Args:
        blocks: The most blocks of the first factor. A sum takes the largest number that divides its
            width and that of its first operand, and stays dense if that would add weights.

    Raises:
        ValueError: `blocks` is not a positive integer.

    Example:
        >>> [blocks.shape for blocks in sq.layers.Monarch(4).weights(16, (16,))]
        [(4, 4, 4), (4, 4, 4)]
    """

    blocks: int

    def __post_init__(self) -> None:
        require_count(self, "blocks")

    def weights(self, outputs: int, inputs: tuple[int, ...]) -> list[Blocks]:
        common = math.gcd(outputs, inputs[0])
        number = max(n for n in range(1, min(self.blocks, common) + 1) if common % n == 0)
        columns = math.prod(inputs)
        if columns // number + number > columns:  # weights for each output, against a dense row
            return []
        rows = outputs // number
        return [Blocks(number, rows, columns // number), Blocks(rows, number, number)]


@dataclass(frozen=True)
class LowRank(BlockProduct):
    """W = UV, through `rank` units. With K outputs and C inputs it has rank · (K + C) weights.

    Orthonormal rows are independent, so in a unitary model the sum is at most `rank` wide, and U
    is left to the sum above.

    Args:
        rank: The largest rank. A sum whose rank is no larger anyway stays dense.

    Raises:
        ValueError: `rank` is not a positive integer.

    Example:
        >>> [blocks.shape for blocks in sq.layers.LowRank(2).weights(8, (4, 4))]
        [(1, 2, 16), (1, 8, 2)]
    """

    rank: int

    def __post_init__(self) -> None:
        require_count(self, "rank")

    def weights(self, outputs: int, inputs: tuple[int, ...]) -> list[Blocks]:
        columns = math.prod(inputs)
        if min(outputs, columns) <= self.rank:
            return []
        return [Blocks(1, self.rank, columns), Blocks(1, outputs, self.rank)]

    def unitary_width(self, width: int) -> int:
        return min(width, self.rank)
