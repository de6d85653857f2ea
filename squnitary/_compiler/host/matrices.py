"""Linear algebra on one tensor that loses nothing small: factorisations and products.

LAPACK leaves rounding errors between blocks that share no row or column. That would break a
conserved charge, and bury a rare row under the noise of a likely one. So each block is factorised
alone. Products run on NumPy's arrays, or on `Exact` ones where they could underflow.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import TypeVar

import numpy as np

from squnitary import _orthonormal
from squnitary._compiler.numbers import Scaled, scaled

Factorisation = tuple[np.ndarray, np.ndarray]  # a matrix is their product

_BAND = 480  # binary orders of magnitude: the product of two numbers that far down is still a float


def lq(matrix: np.ndarray) -> Factorisation:
    """matrix = L Q with Q Q† = I, whatever its rank. Orthonormal rows come back unchanged."""
    return _by_blocks(matrix, _dense_lq)


def schmidt(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """U diag(s), s and V of the SVD, with s decreasing. Zero rows and columns add no value to s."""
    left, rows = _by_blocks(matrix, _dense_schmidt)
    singular = np.linalg.norm(left, axis=0)
    order = np.argsort(-singular, kind="stable")
    return left[:, order], singular[order], rows[order]


def _dense_lq(matrix: np.ndarray) -> Factorisation:
    if len(matrix) == 1 and (largest := np.abs(matrix).max()) > 0:
        length = largest * np.linalg.norm(matrix / largest)
        return np.full((1, 1), length), matrix / length  # a reflection would lose a tiny entry
    return _orthonormal.lq(matrix)


def _dense_schmidt(matrix: np.ndarray) -> Factorisation:
    # LAPACK is about twice as fast on a tall matrix, and most of ours are wide.
    rows, singular, left = np.linalg.svd(matrix.T, full_matrices=False)
    return left.T * singular, rows.T


def _by_blocks(
    matrix: np.ndarray, factorise: Callable[[np.ndarray], Factorisation]
) -> Factorisation:
    """Factorise each group of rows and columns that non-zero entries join."""
    pattern = matrix != 0
    if pattern.all() or not pattern.any():
        return factorise(matrix)
    blocks = _blocks(pattern) if len(pattern) <= len(pattern.T) else _blocks(pattern.T)[::-1]
    # Each row of the right factor takes the place of the row that it was made from.
    pivots = [rows[: len(columns)] for rows, columns in zip(*blocks, strict=True)]
    places = np.sort(np.concatenate(pivots))
    left = np.zeros((len(matrix), len(places)), matrix.dtype)
    right = np.zeros((len(places), matrix.shape[1]), matrix.dtype)
    for rows, columns, made_from in zip(*blocks, pivots, strict=True):
        inner = places.searchsorted(made_from)
        factors = factorise(matrix[rows[:, None], columns])
        left[rows[:, None], inner], right[inner[:, None], columns] = factors
    return left, right


def _blocks(pattern: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The rows, and the columns, of each connected part of a wide boolean matrix.

    Two rows are joined if they share a column. Squaring that relation doubles the length of the
    paths that it covers, so a few products close it. They cost less than the factorisation.
    """
    entries = pattern.astype(np.float32)
    joined = np.sign(entries @ entries.T)
    while not np.array_equal(longer := np.sign(joined @ joined), joined):
        joined = longer
    parts = joined[
        np.unique(joined.argmax(1)[pattern.any(1)])
    ]  # the first row of each stands for it
    return [part.nonzero()[0] for part in parts], [part.nonzero()[0] for part in parts @ entries]


class Exact:
    """A `Scaled` with an exponent for each entry, behind the part of NumPy's interface that we use.

    Code that is written for arrays then runs with no underflow, however far its entries differ.
    """

    def __init__(self, number: np.ndarray | Scaled) -> None:
        self.number = number if isinstance(number, Scaled) else scaled(number)
        self.shape = self.number.mantissa.shape

    def __getitem__(self, index: tuple[slice | None, ...]) -> "Exact":
        return Exact(self.number.map(lambda array: array[index]))

    def reshape(self, *shape: int) -> "Exact":
        return Exact(self.number.map(lambda array: array.reshape(shape)))

    def swapaxes(self, a: int, b: int) -> "Exact":
        return Exact(self.number.map(lambda array: array.swapaxes(a, b)))

    def conj(self) -> "Exact":
        return Exact(self.number.conj())

    def __mul__(self, other: "Exact") -> "Exact":
        return Exact(self.number.times(other.number).normalised())

    def __matmul__(self, other: "Exact") -> "Exact":
        """One BLAS product for each pair of bands. Usually each matrix has only one."""
        products = (
            scaled(left.mantissa @ right.mantissa, (), left.exponent + right.exponent)
            for left in _bands(self.number, -1)
            for right in _bands(other.number, -2)
        )
        return Exact(reduce(lambda a, b: a.plus(b).normalised(), products))


Tensor = TypeVar("Tensor", np.ndarray, Exact)


def unfold(tensor: Tensor, axis: int) -> Tensor:
    """The matrix with one row for each index along an axis."""
    return tensor.swapaxes(0, axis).reshape(tensor.shape[axis], -1)


def refold(rows: np.ndarray, like: np.ndarray, axis: int) -> np.ndarray:
    """Undo `unfold(like, axis)`, for any number of rows."""
    others = like.swapaxes(0, axis).shape[1:]
    return np.ascontiguousarray(rows.reshape(-1, *others).swapaxes(0, axis))


def transform(matrix: Tensor, tensor: Tensor, axis: int = 0) -> Tensor:
    """Multiply one axis of a tensor by a matrix (new size, old size), with no transposed copy."""
    shape = tensor.shape
    if axis == len(shape) - 1:
        product = tensor.reshape(-1, shape[axis]) @ matrix.swapaxes(0, 1)
    else:
        product = matrix @ tensor.reshape(math.prod(shape[:axis]), shape[axis], -1)
    return product.reshape(*shape[:axis], -1, *shape[axis + 1 :])


def transform_axes(matrices: Iterable[Tensor | None], tensor: Tensor) -> Tensor:
    """`transform` each axis in turn by its matrix. None stands for the identity."""
    for axis, matrix in enumerate(matrices):
        if matrix is not None:
            tensor = transform(matrix, tensor, axis)
    return tensor


def _bands(number: Scaled, axis: int) -> Iterator[Scaled]:
    """Parts that add up to the number, each with one exponent along `axis` and a bounded range."""
    while True:
        band = number.shared((axis,))
        trails = number.exponent <= band.exponent - _BAND
        if not number.mantissa[trails].any():
            yield band
            return
        yield Scaled(np.where(trails, 0, band.mantissa), band.exponent)
        number = Scaled(np.where(trails, number.mantissa, 0), number.exponent)
