"""What is known about each variable in each row, and the basis functions that this selects.

Both back ends and the queries read evidence in this form, with the rows on the last axis.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from squnitary import _planar
from squnitary._compiler.program import Program
from squnitary._jax import Tree, factorised, varying_like
from squnitary.bases import Basis, Continuous, Discrete


class Evidence(NamedTuple):
    """Arrays of shape (variables, rows), or the part of them about some variables.

    `values` is NaN where a variable is missing. A missing variable is integrated from `lower` to
    `upper`, and a discrete one with the weights `allowed`. One that has an operator O contributes
    ⟨O⟩ instead. Whatever all rows share has one row.

    Few variables have weights or operators, so those are tables with an entry for each that does,
    until `of` looks them up.
    """

    values: Array
    lower: Array | None = None
    upper: Array | None = None
    allowed: Array | None = None  # (entries, states, rows)
    allowed_at: Array | None = None  # (variables, 1); entry 0 allows everything
    operators: Array | None = None  # (entries, parts, size, size, rows)
    operators_at: Array | None = None  # (variables, 1); 0 where there is none
    roots: Array | None = None  # √O, for the sampler: the functions φ become √Oᵀ φ
    allowed_exponents: Array | None = None  # shaped like `allowed`, which stands beside these

    @property
    def restricts(self) -> bool:
        """Whether a missing variable may be integrated over less than everything."""
        return any(array is not None for array in (self.lower, self.allowed, self.operators))

    def of(self, variables: ArrayLike) -> "Evidence":
        """The part about some variables, or about one."""
        part = take(Evidence(self.values, self.lower, self.upper), variables)
        if self.allowed_at is not None:
            entries = take(self.allowed_at, variables)
            allowed, exponents = take((self.allowed, self.allowed_exponents), entries[..., 0])
            part = part._replace(allowed=allowed, allowed_exponents=exponents)
        if self.operators_at is not None:
            entries = take(self.operators_at, variables)
            operators, roots = take((self.operators, self.roots), entries[..., 0])
            part = part._replace(operators=operators, operators_at=entries, roots=roots)
        return part


class Given(NamedTuple):
    """What an operation reads besides the weights."""

    evidence: Evidence
    free: Array | None = None  # (variables, rows or 1): missing, and restricted by nothing
    has_drifted: Array | None = None  # (1,): whether a unitary program must run as a free one


def nothing_given(program: Program) -> Given:
    """One row in which every variable is missing."""
    shape = program.circuit.num_variables, 1
    return varying_like(Given(Evidence(jnp.full(shape, jnp.nan, program.real_dtype))), program)


def features(basis: Basis, values: Array) -> tuple[Array, Array]:
    """φ(values) as (…, size) and a power of two. It is zero outside the domain and for NaN."""
    if isinstance(basis, Continuous):
        is_inside = (values >= basis.low) & (values <= basis.high) & jnp.isfinite(values)
    else:
        is_inside = is_state(basis, values)
    # Replaced first, since a NaN inside `functions` would reach the gradient through the select.
    harmless = float(basis.quadrature()[0][0])
    functions, exponent = basis.scaled_functions(jnp.where(is_inside, values, harmless))
    return jnp.where(is_inside[..., None], functions, 0), exponent


def is_state(basis: Basis, values: Array) -> Array:
    """Where the values are among those of a discrete basis."""
    assert isinstance(basis, Discrete)
    return (values >= 0) & (values < basis.states) & (values == jnp.floor(values))


def as_matrices(table: Array, basis: Basis) -> Array:
    """From planar (…, parts, size, size, rows) to (…, rows, size, size), no larger than needed."""
    return _planar.join(jnp.moveaxis(table, -1, -4))[..., : basis.size, : basis.size]


def with_roots(evidence: Evidence) -> Evidence:
    """The evidence as a sampler reads it. Further axes may come before that of the entries."""
    if evidence.operators is None:
        return evidence
    operators = _planar.join(jnp.moveaxis(evidence.operators, -1, 0))
    return evidence._replace(roots=jnp.moveaxis(_planar.split(square_roots(operators)), 0, -1))


def square_roots(operators: Array) -> Array:
    """Of positive matrices (…, size, size)."""
    values, vectors = factorised(jnp.linalg.eigh, operators)
    # Rounding would otherwise give a projector eigenvalues of 1e-7, whose roots are not small.
    least = 8 * jnp.finfo(values.dtype).eps * values[..., -1:]
    roots = jnp.where(values > least, jnp.sqrt(jnp.where(values > least, values, 1)), 0)
    return _planar.matmul(vectors * roots[..., None, :], vectors.conj().mT)


def transformed(vectors: Array, matrices: Array) -> Array:
    """(…, rows, size) times (…, rows or 1, size, size). Entries past the matrix are kept."""
    size = matrices.shape[-1]
    head = (vectors[..., :size, None] * matrices).sum(-2)
    tail = jnp.broadcast_to(vectors[..., size:], (*head.shape[:-1], vectors.shape[-1] - size))
    return jnp.concatenate([head, tail], -1)


def fitted(array: Array, size: int, fill: int = 0) -> Array:
    """The last axis cut or filled up to `size`."""
    extra = [(0, 0)] * (array.ndim - 1) + [(0, max(size - array.shape[-1], 0))]
    return jnp.pad(array[..., :size], extra, constant_values=fill)


def take(tree: Tree, index: ArrayLike) -> Tree:
    """Index the first axis of every array, with no check of the bounds."""

    def gather(array: Array) -> Array:
        return jnp.asarray(array).at[index].get(mode="clip", wrap_negative_indices=False)

    return jax.tree.map(gather, tree)
