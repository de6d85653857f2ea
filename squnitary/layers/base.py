"""The interface of a kind of sum."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from squnitary.bases.base import Array


class Blocks(NamedTuple):
    """One of a sum's weights: an array of `number` matrices, (number, rows, columns).

    Attributes:
        unitary: Whether each matrix has orthonormal rows in a unitary model. If not, its entries
            may be any numbers of the model's dtype, and `fit` gives them Adam.

    Example:
        >>> sq.layers.Blocks(4, 2, 8).shape
        (4, 2, 8)
    """

    number: int
    rows: int
    columns: int
    unitary: bool = True

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the array."""
        return self.number, self.rows, self.columns


class SumKind(ABC):
    """A linear map W with weights of its own. Subclass it as a frozen dataclass.

    In a unitary model W must have orthonormal rows whenever its unitary blocks do. `sq.compile`
    checks that, and that `apply` is linear.

    Example:
        >>> import dataclasses, math
        >>> @dataclasses.dataclass(frozen=True)
        ... class BlockDiagonal(sq.layers.SumKind):
        ...     def weights(self, outputs, inputs):
        ...         columns, rest = divmod(math.prod(inputs), outputs)
        ...         return [] if rest else [sq.layers.Blocks(outputs, 1, columns)]
        ...
        ...     def apply(self, weights, x):
        ...         return (weights[0] @ x.reshape(len(weights[0]), -1, 1)).ravel()
        >>> BlockDiagonal().apply([np.ones((2, 1, 2))], np.arange(4.0))
        array([1., 5.])
    """

    @abstractmethod
    def weights(self, outputs: int, inputs: tuple[int, ...]) -> Sequence[Blocks]:
        """The weights of one sum. None at all leaves a sum of this size dense.

        Args:
            outputs: The sum's width. The root's is 1.
            inputs: The shape of what it reads: the two widths of a Kronecker product, and
                otherwise one width.
        """

    @abstractmethod
    def apply(self, weights: Sequence[Array], x: Array) -> Array:
        """W x, (outputs,), for x of the shape `inputs` and an array for each of `weights`."""

    def sandwich(self, weights: Sequence[Array], a: Array, b: Array) -> Array | None:
        """W (A ⊗ B) W†, (outputs, outputs), for the Hermitian matrices of a Kronecker product.

        Marginals need it. With None, the default, they expand W. After any other product they
        follow from `apply`.
        """
        return None

    def unitary_width(self, width: int) -> int:
        """The most outputs, up to `width`, that can have orthonormal rows."""
        return width
