"""The checks and the lowering behind `expectation` and `reduced_density`."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._checks import require_integer
from squnitary._compiler.lower.channels import Factors, with_constants
from squnitary._compiler.queries import expectation as queries
from squnitary._compiler.queries.components import Components
from squnitary._compiler.rows import is_concrete
from squnitary.circuit.ir import Circuit
from squnitary.circuit.properties import witnesses
from squnitary.operators.operator import Numbers, Operator, require_fit
from squnitary.regions.text import describe

MAX_DENSITY_SIZE = 4096
MAX_DENSITY_SWEEPS = 1 << 16
_NEAR_ONE = 2.0**16  # a product of norms, or its inverse
_LEAST_MATRICES = 4  # padded to, so that small operators share a compilation


class Observable(NamedTuple):
    """An operator as the compiler takes it."""

    terms: Sequence[Factors]  # at least one
    coefficients: Numbers  # as from `with_constants`
    matrices: Numbers
    constant: Numbers | None  # the coefficient of the identity, which the tables leave out

    @classmethod
    def of(cls, operator: Operator, circuits: Iterable[Circuit]) -> "Observable":
        """Raises a TypeError unless it is an operator, and a ValueError unless it fits."""
        if not isinstance(operator, Operator):
            raise TypeError(f"Expected an sq.Operator, not {type(operator).__name__}.")
        if not operator._terms:
            operator = Operator([(0, {})])
        terms = operator._terms
        for circuit in circuits:
            _require_fit(circuit, terms, operator._sizes)
        coefficients, matrices = operator._real_if_possible()
        extra = max(_LEAST_MATRICES - len(matrices), 0)
        matrices = matrices.__array_namespace__().pad(matrices, ((0, extra), (0, 0), (0, 0)))
        constant = coefficients[terms.index(())] if () in terms else None
        return cls(terms, with_constants(coefficients), matrices, constant)


def expectation(components: Components, operator: Operator) -> Array:
    """`Distribution.expectation`."""
    terms, coefficients, matrices, constant = Observable.of(operator, components.circuits)
    channels, tables = queries.lower(components, terms)
    operands = coefficients, matrices, _is_bounded(terms, matrices)
    value = _as_complex(queries.expectation(components, channels, tables, *operands))
    return value if constant is None else value + jnp.asarray(constant, value.dtype)


def reduced_density(components: Components, variables: Iterable[int] | int) -> Array:
    """`Distribution.reduced_density`."""
    bases = components.circuits[0].bases
    listed = checked_variables(variables, len(bases))
    sizes = tuple(bases[variable].size for variable in listed)
    size = math.prod(sizes)
    sweeps = (size // max(sizes)) ** 2
    if size > MAX_DENSITY_SIZE or sweeps > MAX_DENSITY_SWEEPS:
        raise ValueError(
            f"The reduced density matrix of {describe(sorted(listed))} has {size:,} rows and needs "
            f"{sweeps:,} passes. The limits are {MAX_DENSITY_SIZE:,} and {MAX_DENSITY_SWEEPS:,}. "
            "sq.networks.entanglement gives the spectrum of a whole region of the tree."
        )
    terms = (tuple(sorted((variable, number) for number, variable in enumerate(listed))),)
    for circuit in components.circuits:
        _require_fit(circuit, terms, sizes)
    channels, tables = queries.lower(components, terms)
    return _as_complex(queries.reduced_density(components, channels, tables, sizes))


def checked_variables(variables: Iterable[int] | int, count: int) -> list[int]:
    """One variable or several, as a list."""
    listed = variables if isinstance(variables, Iterable) else [variables]
    listed = [require_integer("A variable", item, 0, count - 1) for item in listed]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"Expected at least one variable, and none twice, not {listed}.")
    return listed


def _is_bounded(terms: Sequence[Factors], matrices: Numbers) -> bool:
    """Whether no term's matrices can scale a unit by much, alone or together."""
    if not is_concrete(matrices):
        return False
    sizes = np.abs(np.asarray(matrices))
    # A norm lies between the largest entry and the largest sum of a row or a column.
    least = sizes.max((1, 2))
    most = np.maximum(sizes.sum(1), sizes.sum(2)).max(1)
    factors = np.maximum(most, 1 / np.maximum(least, 1 / _NEAR_ONE)).tolist()
    return all(math.prod(factors[number] for _, number in term) < _NEAR_ONE for term in terms)


def _as_complex(answer: Array) -> Array:
    return answer.astype(np.result_type(answer.dtype, np.complex64))


@lru_cache(maxsize=64)
def _require_fit(circuit: Circuit, terms: Sequence[Factors], sizes: tuple[int, ...]) -> None:
    require_fit(terms, sizes, [basis.size for basis in circuit.bases])
    for factors in terms if witnesses(circuit) else ():
        touched = {variable for variable, _ in factors}
        for layer, variables in witnesses(circuit).items():
            if len(variables) <= len(touched) and touched.issuperset(variables):
                raise ValueError(
                    f"The cross terms of sum layer {layer} do not vanish for a product over "
                    f"{describe(sorted(touched))}, which covers all of that sum's witnesses. Use a "
                    'circuit with more of them: witnesses="all", a tree, or a mixture of trees.'
                )
