"""Operators: sums of products of matrices that each act on one variable."""

from collections.abc import Iterable, Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from squnitary._checks import require_integer
from squnitary._compiler.lower.channels import Factors
from squnitary._compiler.parallel.rows import is_concrete


class Operator(eqx.Module):
    """Σ coefficient · ⊗ matrices, for `model.expectation`. It need not be Hermitian.

        ising = sq.Operator([(-1.0, {0: Z, 1: Z}), (-1.0, {0: X}), (-1.0, {1: X})])

    Coefficients and matrices may be traced, and an operator may be an argument of `jit`.

    Args:
        terms: pairs of a number and a dictionary from variables to matrices. Entry [m, n] of a
            matrix is ⟨φₘ|O|φₙ⟩ in the variable's basis. The other variables get the identity.

    Raises:
        ValueError: for a term of another form, or a number that is not finite.
    """

    _coefficients: Any  # (terms,)
    _matrices: Any  # (distinct matrices, size, size), padded to the largest
    _sizes: tuple[int, ...] = eqx.field(static=True)
    _terms: tuple[Factors, ...] = eqx.field(static=True)

    def __init__(self, terms: Iterable[tuple[ArrayLike, Mapping[int, ArrayLike]]]) -> None:
        matrices = _Matrices()
        coefficients: dict[Factors, Any] = {}  # equal products become one term
        for number, term in enumerate(terms):
            coefficient, by_variable = _checked_term(number, term)
            factors = tuple(
                (
                    variable,
                    matrices.number(matrix, f"Matrix {variable} of term {number}"),
                )
                for variable, matrix in sorted(by_variable.items(), key=lambda item: item[0])
            )
            coefficients[factors] = coefficients.get(factors, 0.0) + coefficient
        self._terms = tuple(coefficients)
        self._sizes = tuple(map(len, matrices.arrays))
        self._coefficients = _stacked(list(coefficients.values()), ())
        size = max(self._sizes, default=1)
        self._matrices = _stacked([_padded(each, size) for each in matrices.arrays], (size, size))

    def __repr__(self) -> str:
        variables = {variable for factors in self._terms for variable, _ in factors}
        return f"Operator({len(self._terms):,} terms on {len(variables):,} variables)"


class _Matrices:
    """The distinct matrices. Terms that begin alike then share their work."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self._numbers: dict[Any, int] = {}

    def number(self, matrix: Any, subject: str) -> int:
        array = _as_numbers(matrix, subject)
        if array.ndim != 2 or array.shape[0] != array.shape[1]:
            raise ValueError(f"{subject} has shape {array.shape}, but it must be square.")
        key = (array.dtype, array.tobytes()) if is_concrete(array) else id(array)
        if key not in self._numbers:
            self._numbers[key] = len(self.arrays)
            self.arrays.append(array)
        return self._numbers[key]


def _checked_term(number: int, term: Any) -> tuple[Any, dict[int, Any]]:
    if not (isinstance(term, tuple | list) and len(term) == 2 and isinstance(term[1], Mapping)):
        raise ValueError(
            f"Term {number} must be a coefficient and a dictionary from variables to matrices, "
            "such as (-1.0, {0: Z, 1: Z})."
        )
    coefficient = _as_numbers(term[0], f"Term {number}'s coefficient")
    if coefficient.ndim:
        raise ValueError(f"Term {number}'s coefficient has shape {coefficient.shape}, not ().")
    name = f"A variable of term {number}"
    return coefficient, {require_integer(name, key, 0): own for key, own in term[1].items()}


def _as_numbers(value: Any, subject: str) -> Any:
    """Real if it can be, since a real model then needs a quarter of the work."""
    if not is_concrete(value):
        return jnp.asarray(value)
    array = np.asarray(value)
    if array.dtype.kind not in "biufc" or not np.isfinite(array).all():
        raise ValueError(f"{subject} must hold finite numbers.")
    return array.astype(complex) if np.imag(array).any() else np.real(array).astype(float)


def _padded(matrix: Any, size: int) -> Any:
    return matrix.__array_namespace__().pad(matrix, (0, size - len(matrix)))


def _stacked(arrays: list[Any], shape: tuple[int, ...]) -> Any:
    if not arrays:
        return np.zeros((0, *shape))
    return np.stack(arrays) if is_concrete(arrays) else jnp.stack(arrays)
