"""Operators: sums of products of matrices that each act on one variable.

An operator stores each distinct matrix once. Which variable gets which matrix is static data, and
the coefficients and matrices are arrays, so operators of one form share a compilation.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from numbers import Number

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from squnitary._checks import require_integer
from squnitary._compiler.lower.channels import Factors
from squnitary._compiler.rows import is_concrete

MAX_TERM_PAIRS = 1 << 22  # in a product of two operators
MAX_DENSE_ROWS = 1 << 14
MAX_SPARSE_ENTRIES = 1 << 28  # rows × terms
_NEGLIGIBLE = 1e-12  # beside the largest coefficient
_ROUNDED_PHASE = 1e-7  # what single precision leaves in a real number
_CANCELLED = 4 * np.finfo(float).eps
# A matrix that is a multiple of an earlier one gives its factor to the coefficient, within these
# bounds. Past them a long product of such factors would overflow.
_LARGEST_FACTOR = 2.0**40

Numbers = np.ndarray | Array  # NumPy's unless they are traced
Term = tuple[ArrayLike, Mapping[int, ArrayLike]]


class _Products(tuple[Factors, ...]):
    """An operator's static part. JAX hashes it at every call, and need not look inside."""

    @cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


class Operator(eqx.Module):
    """Σ coefficient · ⊗ matrices, for `model.expectation`. It need not be Hermitian.

        ising = sq.Operator([(-1.0, {0: Z, 1: Z}), (-1.0, {0: X}), (-1.0, {1: X})])

    Operators add, subtract, scale and multiply with `@`. A number added is a multiple of the
    identity. Like terms are merged. `sq.operators` has spins, bosons and fermions ready-made.
    Coefficients and matrices may be traced, and an operator may be an argument of `jit`.

    Args:
        terms: pairs of a number and a dictionary from variables to matrices. Entry [m, n] of a
            matrix is ⟨φₘ|O|φₙ⟩ in the variable's basis. The other variables get the identity.

    Raises:
        ValueError: for a term of another form, or a number that is not finite.
    """

    _coefficients: Numbers  # (terms,)
    _matrices: Numbers  # (distinct matrices, size, size), padded to the largest
    _sizes: tuple[int, ...] = eqx.field(static=True)
    _terms: _Products = eqx.field(static=True)

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the product to us

    def __init__(self, terms: "Iterable[Term] | _Sum") -> None:
        total = terms if isinstance(terms, _Sum) else _Sum.of(terms)
        self._terms = _Products(total.coefficients)
        self._sizes = tuple(map(len, total.matrices))
        self._coefficients = _stacked(list(total.coefficients.values()), ())
        size = max(self._sizes, default=1)
        self._matrices = _stacked(
            [_padded(matrix, size) for matrix in total.matrices], (size, size)
        )

    @property
    def terms(self) -> list[tuple[Numbers, dict[int, Numbers]]]:
        """The merged terms, as `Operator` takes them: coefficients, each with matrices by variable.

        Example:
            >>> [(coefficient, matrices)] = (2 * pauli("X0 Z3")).terms
        """
        matrices = [matrix.copy() for matrix in self._unpadded()]
        return [
            (coefficient, {variable: matrices[number] for variable, number in factors})
            for coefficient, factors in zip(self._coefficients, self._terms, strict=True)
        ]

    def adjoint(self) -> "Operator":
        """The conjugate transpose.

        Example:
            >>> hopping = fermion("0^ 1") + fermion("0^ 1").adjoint()
        """
        total = _Sum()
        total.add_all(
            self._coefficients.conj(), self._terms, [m.conj().T for m in self._unpadded()]
        )
        return Operator(total)

    def to_matrix(
        self, sizes: Sequence[int], *, sparse: bool = False
    ) -> np.ndarray | scipy.sparse.csr_array:
        """The operator as one matrix, with variable 0 for its slowest index, as in `np.kron`.

        Args:
            sizes: the number of basis functions of each variable, such as `[2] * spins`.
            sparse: give a SciPy array in place of NumPy's.

        Raises:
            ValueError: if a matrix does not fit `sizes`. Or past 2¹⁴ rows of a dense matrix, or
                2²⁸ rows times terms.

        Example:
            >>> levels = np.linalg.eigvalsh(pauli("X0 X1").to_matrix([2, 2]))
        """
        if not isinstance(sizes, Iterable):
            raise ValueError(f"sizes needs one size for each variable, such as [2] * {sizes}.")
        sizes = [require_integer("A size", size) for size in sizes]
        require_fit(self._terms, self._sizes, sizes)
        rows = math.prod(sizes)
        is_too_large = rows * max(len(self._terms), 1) > MAX_SPARSE_ENTRIES
        if is_too_large or (rows > MAX_DENSE_ROWS and not sparse):
            raise ValueError(
                f"This matrix has {rows:,} rows and {len(self._terms):,} terms. The limits are "
                f"{MAX_DENSE_ROWS:,} rows without sparse=True, and {MAX_SPARSE_ENTRIES:,} for rows "
                "times terms."
            )
        total = scipy.sparse.csr_array((rows, rows))
        for coefficient, by_variable in self.terms:
            places = np.zeros((2, 1), int)  # the rows and the columns of the term's entries
            values = np.array([coefficient])
            for variable, size in enumerate(sizes):
                matrix = np.asarray(by_variable.get(variable, np.eye(size)))
                nonzero = np.nonzero(matrix)
                places = (places[:, :, None] * size + np.array(nonzero)[:, None]).reshape(2, -1)
                values = np.outer(values, matrix[nonzero]).ravel()
            total += scipy.sparse.csr_array((values, tuple(places)), (rows, rows))
        return total if sparse else total.toarray()

    def __add__(self, other: "Operator | ArrayLike") -> "Operator":
        if not isinstance(other, Operator):
            if not _is_scalar(other):
                return NotImplemented
            if isinstance(other, int) and other == 0:  # with which `sum` starts
                return self
            other = Operator([(other, {})])
        total = _Sum.continuing(self)
        total.add_all(other._coefficients, other._terms, other._unpadded())
        return Operator(total)

    __radd__ = __add__

    def __sub__(self, other: "Operator | ArrayLike") -> "Operator":
        return self + -other  # pyright: ignore[reportOperatorIssue]

    def __rsub__(self, other: ArrayLike) -> "Operator":
        return -self + other

    def __neg__(self) -> "Operator":
        return self * -1

    def __mul__(self, factor: ArrayLike) -> "Operator":
        if isinstance(factor, Operator):
            raise TypeError("The product of two operators is a @ b.")
        if not _is_scalar(factor):
            return NotImplemented
        coefficients = _as_numbers(factor, "The factor") * self._coefficients
        return eqx.tree_at(lambda operator: operator._coefficients, self, coefficients)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> "Operator":
        return self * (1 / divisor) if _is_scalar(divisor) else NotImplemented

    def __matmul__(self, other: "Operator") -> "Operator":
        if not isinstance(other, Operator):
            return NotImplemented
        if len(self._terms) * len(other._terms) > MAX_TERM_PAIRS:
            raise ValueError(
                f"This product has {len(self._terms):,} × {len(other._terms):,} terms, and the "
                f"limit is {MAX_TERM_PAIRS:,}."
            )
        total = _Sum()
        left_matrices = self._unpadded()
        right_matrices = other._unpadded()

        @cache
        def product(variable: int, left: int | None, right: int | None) -> Numbers:
            if left is None or right is None:
                return right_matrices[right or 0] if left is None else left_matrices[left]
            if self._sizes[left] != other._sizes[right]:
                raise ValueError(
                    f"The operators have matrices of the sizes {self._sizes[left]} and "
                    f"{other._sizes[right]} on variable {variable}."
                )
            terms = left_matrices[left][:, :, None] * right_matrices[right]
            return terms.sum(1)  # `@` would be less precise on an accelerator

        right_terms = list(zip(other._coefficients, map(dict, other._terms), strict=True))
        for a, left in zip(self._coefficients, map(dict, self._terms), strict=True):
            for b, right in right_terms:
                total.add(a * b, {v: product(v, left.get(v), right.get(v)) for v in left | right})
        return Operator(total)

    def __repr__(self) -> str:
        variables = {variable for factors in self._terms for variable, _ in factors}
        return f"Operator({len(self._terms):,} terms on {len(variables):,} variables)"

    def _unpadded(self) -> list[Numbers]:
        return [self._matrices[number, :size, :size] for number, size in enumerate(self._sizes)]

    def _is_real(self) -> bool:
        """Whether the operator's matrix is real to rounding, even if its terms are not.

        Then so is ⟨a|O|b⟩ for real product states a and b, and for random ones that is no accident.
        Both lie near the first basis state. So ⟨a|b⟩ is near 1 on every variable and is divided
        out, and a long string of signs neither grows nor fades.
        """
        rng = np.random.default_rng(0)
        matrices = self._unpadded()

        @cache
        def states(variable: int, size: int) -> np.ndarray:
            return np.eye(1, size) + rng.uniform(0.05, 0.1, (2, size))

        values = np.array(self._coefficients, complex)
        for term, factors in enumerate(self._terms):
            for variable, number in factors:
                a, b = states(variable, len(matrices[number]))
                values[term] *= a @ matrices[number] @ b / (a @ b)
        is_large = np.abs(self._coefficients) > _NEGLIGIBLE * np.abs(self._coefficients).max(
            initial=0
        )
        imaginary = np.imag(values)[is_large & (np.abs(np.sin(np.angle(values))) > _ROUNDED_PHASE)]
        return abs(imaginary.sum()) <= 1e-9 * np.abs(imaginary).sum()

    def _real_if_possible(self) -> tuple[Numbers, Numbers]:
        """The coefficients and the matrices, with a factor i moved out of each imaginary matrix.

        Y ⊗ Y is real, and with real numbers a real model needs a quarter of the work.
        """
        coefficients = self._coefficients
        matrices = self._matrices
        if is_concrete(matrices) and np.iscomplexobj(matrices):
            matrices = np.asarray(matrices)
            is_imaginary = np.count_nonzero(np.real(matrices), axis=(1, 2)) == 0
            matrices = _real_if_it_is(np.where(is_imaginary[:, None, None], -1j, 1) * matrices)
            powers = [sum(is_imaginary[number] for _, number in term) % 4 for term in self._terms]
            coefficients = coefficients * _real_if_it_is(np.array([1, 1j, -1, -1j])[powers])
        if is_concrete(coefficients):
            coefficients = _real_if_it_is(np.asarray(coefficients))
        return coefficients, matrices


def require_fit(
    terms: Sequence[Factors], matrix_sizes: Sequence[int], sizes: Sequence[int]
) -> None:
    """Raise a ValueError unless the terms' matrices fit variables of these `sizes`."""
    for variable, matrix in dict.fromkeys(factor for factors in terms for factor in factors):
        if variable >= len(sizes):
            raise ValueError(
                f"The operator acts on variable {variable}, but there are only the variables 0 to "
                f"{len(sizes) - 1}."
            )
        if matrix_sizes[matrix] != sizes[variable]:
            raise ValueError(
                f"The operator has a matrix of size {matrix_sizes[matrix]} on variable {variable}, "
                f"which has {sizes[variable]} basis functions."
            )


class _Sum:
    """An operator that is being added up. Matrices that differ by a factor count as one.

    Attributes:
        matrices: The distinct matrices, whose places in this list are their numbers.
        coefficients: That of each product of them.
    """

    def __init__(self) -> None:
        self.matrices: list[Numbers] = []
        self.coefficients: dict[Factors, Numbers] = {}
        # By a matrix's direction, those that have it: each one's number and its first entry.
        self._multiples: dict[Hashable, list[tuple[int | None, complex]]] = defaultdict(list)
        self._directions: dict[int, tuple[Numbers, Hashable, complex]] = {}  # by id

    @classmethod
    def of(cls, terms: Iterable[Term]) -> "_Sum":
        total = cls()
        for number, term in enumerate(terms):
            total.add(*_checked_term(number, term))
        return total

    @classmethod
    def continuing(cls, operator: Operator) -> "_Sum":
        """With the operator's own numbers, so that a long `sum` does not redo its terms."""
        total = cls()
        total.matrices = operator._unpadded()
        for number, matrix in enumerate(total.matrices):
            direction, size = total._direction(matrix)
            total._multiples[direction].append((number, size))
        total.coefficients = dict(zip(operator._terms, operator._coefficients, strict=True))
        return total

    def add_all(
        self, coefficients: Numbers, terms: Sequence[Factors], matrices: list[Numbers]
    ) -> None:
        for coefficient, factors in zip(coefficients, terms, strict=True):
            self.add(coefficient, {variable: matrices[number] for variable, number in factors})

    def add(self, coefficient: Numbers, by_variable: Mapping[int, Numbers]) -> None:
        """Add one term, and merge it with an earlier one that has the same matrices."""
        factors = []
        scale: complex = 1
        for variable in sorted(by_variable):
            number, scale = self._numbered(by_variable[variable], scale)
            if not scale:
                return
            if number is not None:
                factors.append((variable, number))
        key = tuple(factors)
        term = coefficient if scale == 1 else coefficient * (scale if scale.imag else scale.real)
        if key not in self.coefficients:
            self.coefficients[key] = term
            return
        total = self.coefficients[key] = self.coefficients[key] + term
        # A coefficient that was given as zero stays, so that a sweep keeps its compilation.
        if not isinstance(total, Array) and abs(total) < _CANCELLED * abs(term):
            del self.coefficients[key]

    def _numbered(self, matrix: Numbers, scale: complex) -> tuple[int | None, complex]:
        """The matrix's number, or None for the identity; and `scale` times its factor."""
        direction, size = self._direction(matrix)
        if not size:
            return None, 0
        for number, other_size in self._multiples[direction]:
            if 1 / _LARGEST_FACTOR < abs(scale * size / other_size) < _LARGEST_FACTOR:
                return number, scale * (size / other_size)
        self._multiples[direction].append((len(self.matrices), size))
        self.matrices.append(matrix)
        return len(self.matrices) - 1, scale

    def _direction(self, matrix: Numbers) -> tuple[Hashable, complex]:
        """What a matrix shares with its multiples, and its first largest entry."""
        if id(matrix) not in self._directions:
            direction: Hashable = id(matrix)
            size = 1.0
            if is_concrete(matrix):
                size = complex(matrix.ravel()[np.abs(matrix).argmax()])
                unit = np.asarray(matrix, complex) / (size or 1)
                direction = (unit + 0).tobytes()  # adding 0 turns −0 into 0
                if direction not in self._multiples and np.array_equal(unit, np.eye(len(unit))):
                    self._multiples[direction].append((None, 1))
            self._directions[id(matrix)] = matrix, direction, size  # which keeps the id taken
        return self._directions[id(matrix)][1:]


def _checked_term(number: int, term: Term) -> tuple[Numbers, dict[int, Numbers]]:
    """The coefficient and the matrices of a user's term. Errors call it by its `number`."""
    if not (isinstance(term, tuple | list) and len(term) == 2 and isinstance(term[1], Mapping)):
        raise ValueError(
            f"Term {number} must be a coefficient and a dictionary from variables to matrices, "
            "such as (-1.0, {0: Z, 1: Z})."
        )
    coefficient = _as_numbers(term[0], f"Term {number}'s coefficient")
    if coefficient.ndim:
        raise ValueError(f"Term {number}'s coefficient has shape {coefficient.shape}, not ().")
    by_variable = {}
    for key, matrix in term[1].items():
        variable = require_integer(f"A variable of term {number}", key, 0)
        subject = f"Matrix {variable} of term {number}"
        array = by_variable[variable] = _as_numbers(matrix, subject)
        if array.ndim != 2 or array.shape[0] != array.shape[1] or not array.size:
            raise ValueError(f"{subject} has shape {array.shape}, but it must be square.")
    return coefficient, by_variable


def _is_scalar(value: object) -> bool:
    return isinstance(value, Number) or getattr(value, "shape", None) == ()


def _as_numbers(value: ArrayLike, subject: str) -> Numbers:
    """A checked NumPy array in double precision, unless the value is traced."""
    if not (isinstance(value, np.ndarray | Number) or is_concrete(value)):
        return jnp.asarray(value)
    array = np.asarray(value)
    if array.dtype.kind not in "biufc" or not np.isfinite(array).all():
        raise ValueError(f"{subject} must hold finite numbers.")
    return _real_if_it_is(array.astype(complex))


def _real_if_it_is(array: np.ndarray) -> np.ndarray:
    return array if np.imag(array).any() else np.real(array)


def _padded(matrix: Numbers, size: int) -> Numbers:
    if len(matrix) == size:
        return matrix
    return matrix.__array_namespace__().pad(matrix, (0, size - len(matrix)))


def _stacked(arrays: list[Numbers], shape: tuple[int, ...]) -> Numbers:
    # Testing each type once is far quicker than testing each array.
    if any(issubclass(kind, jax.core.Tracer) for kind in set(map(type, arrays))):  # pyright: ignore
        return jnp.stack(arrays)
    return _real_if_it_is(np.array(arrays).reshape(len(arrays), *shape))
