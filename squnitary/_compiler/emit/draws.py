"""The sampler's steps at one node. Vectors are planar with a single lane, and weights complex."""

import jax
import jax.numpy as jnp
from jax import Array

from squnitary import _planar
from squnitary._compiler.emit import inverse, matrices
from squnitary._compiler.emit.evidence import (
    Evidence,
    as_matrices,
    grid,
    scaled_quadrature,
    transformed,
)
from squnitary._compiler.emit.scaled import Scaled, common_exponent, power_of_two
from squnitary._compiler.emit.vectors import Vectors
from squnitary._compiler.lower.nodes import Term, is_one_hot
from squnitary.bases import Basis


def pull(weight: Array, v: Array) -> Array:
    """Wᵀv."""
    return _planar.product(_planar.split(weight.mT), v)


def measured(basis: Basis, coefficients: Array, known: Evidence) -> Array:
    """√O c: the variable's amplitude once its operator O, if it has one, has been measured."""
    if known.roots is None:
        return coefficients
    by_row = transformed(_planar.join(coefficients)[0].T, as_matrices(known.roots, basis).mT)
    return _planar.split(by_row.T[None])


def value(basis: Basis, coefficients: Array, known: Evidence, level: Array) -> tuple[Array, Array]:
    """The quantile of |cᵀφ(x)|² within the variable's bounds, and whether there was any mass."""
    points = grid(basis, known)
    amplitudes = coefficients
    weights = points.weights
    if not is_one_hot(basis):
        joined = _planar.join(coefficients)[0]
        functions, weights, _ = scaled_quadrature(basis, points)
        functions = functions.astype(joined.dtype)
        if len(functions) == 1:
            amplitudes = _planar.split(_planar.matmul(functions, joined))
        else:
            amplitudes = _planar.split(_planar.einsum("bgm,mb->gb", functions, joined)[None])
    masses = _squared_modulus(amplitudes) * weights.T
    is_possible = _sum_of_planes(masses) > 0
    return inverse.quantile(points, masses, level), is_possible


def down(
    terms: list[tuple[Term, Array]], v: Array, integrals: list[Scaled] | None, level: Array
) -> list[Array]:
    """Choose one column of one term. Gives each term's left v, which is zero unless chosen.

    `integrals` has the packed matrices (rows or 1, width, width) of the operands, left and right
    in turn. None stands for identities.
    """
    tables = []
    masses = []
    for number, (term, weight) in enumerate(terms):
        if integrals is None:
            table, mass = _columns(term, pull(weight, v))
        else:
            left, right = integrals[2 * number : 2 * number + 2]
            table, mass = _weighted_columns(term, pull(weight, v), left.value, right.value)
        tables.append(table)
        masses.append(mass)
    if integrals is not None and len(terms) > 1:
        masses = _on_one_scale(masses, integrals)
    index, _ = inverse.pick(jnp.concatenate(masses), level)
    columns = []
    for table, mass in zip(tables, masses, strict=True):
        columns.append(_column(table, index))
        index -= len(mass)
    return columns


def across(term: Term, weight: Array, v: Array, left: Array, on_cpu: bool) -> Array:
    """The right operand's v, once the left one's ℓ is known."""
    left = left[:, :, : term.left]
    if term.product == "hadamard":
        return _planar.multiply(pull(weight, v), left)
    # Σ v[k] ℓ[i] W[k, i, j] is itself a sum over the Kronecker product of v and ℓ.
    regrouped = _planar.split(weight.reshape(1, -1, term.right).mT)
    return Vectors().term(term, regrouped, v, left, on_cpu)


def _squared_modulus(vector: Array) -> Array:
    """(width, rows)."""
    first, *others = map(jnp.square, jnp.unstack(vector[0]))
    return sum(others, first)


def _sum_of_planes(planes: Array) -> Array:
    """`planes.sum(0)` as a product, since XLA's CPU backend is slow to reduce a leading axis."""
    ones = jnp.ones(len(planes), planes.dtype)
    return _planar.matmul(ones, planes.reshape(len(planes), -1)).reshape(planes.shape[1:])


def _columns(term: Term, pulled: Array) -> tuple[Array, Array]:
    """The columns of U = Wᵀv, and their squared lengths. A Hadamard product's U is a diagonal."""
    if term.product == "hadamard":
        return pulled, _squared_modulus(pulled)
    rows = pulled.shape[-1]
    table = pulled.reshape(1, -1, term.left, term.right, rows)
    return table, _sum_of_planes(jnp.square(pulled).reshape(-1, term.right, rows))


def _column(table: Array, index: Array) -> Array:
    """Each row's column of `_columns`' table, or zero if its index is another term's."""
    if table.ndim == 4:
        return table * (jnp.arange(table.shape[2])[:, None] == index)
    count = table.shape[3]
    clipped = jnp.clip(index, 0, count - 1)[None, None, None, None]
    column = jnp.take_along_axis(table, clipped, axis=3, mode="promise_in_bounds")[:, :, :, 0]
    return column * ((index >= 0) & (index < count))


def _on_one_scale(masses: list[Array], integrals: list[Scaled]) -> list[Array]:
    pairs = zip(integrals[::2], integrals[1::2], strict=True)
    exponents = [2 * (left.exponent + right.exponent) for left, right in pairs]
    largest = common_exponent([mass.max(0) for mass in masses], exponents)
    return [
        mass * power_of_two(exponent - largest, mass.dtype)
        for mass, exponent in zip(masses, exponents, strict=True)
    ]


def _weighted_columns(term: Term, pulled: Array, left: Array, right: Array) -> tuple[Array, Array]:
    """With right = LL†, the columns c of UL and their masses cᵀ · left · c̄."""
    parts = pulled.shape[1]
    rows = _planar.join(pulled)[0].T
    factor = _factor(_planar.join(matrices.unpack(right, parts)))
    if term.product == "hadamard":
        columns = rows[:, :, None] * factor
    else:
        columns = _planar.matmul(rows.reshape(len(rows), term.left, term.right), factor)
    left = _planar.join(matrices.unpack(left, parts))
    masses = (columns * _planar.matmul(left, columns.conj())).real.sum(1)
    table = jnp.moveaxis(_planar.split(columns), 0, -1)[None]
    return table, jnp.maximum(masses, 0).T


def _factor(hermitian: Array) -> Array:
    """L with LL† = R, by Cholesky with pivoting, since R has rank 1 where nothing is missing."""
    rows = jnp.arange(len(hermitian))

    def diagonal(rest: Array) -> Array:
        return jnp.diagonal(rest, axis1=1, axis2=2).real

    # Relative to each unit's own size: one that trails here may lead in the other operand.
    negligible = 4 * jnp.finfo(hermitian.dtype).eps * jnp.abs(diagonal(hermitian))

    def eliminate(rest: Array, _: None) -> tuple[Array, Array]:
        left_over = jnp.where(diagonal(rest) > negligible, diagonal(rest), 0)
        index = left_over.argmax(1)
        pivot = left_over[rows, index]
        column = rest[rows, :, index] * jnp.where(pivot > 0, jax.lax.rsqrt(pivot), 0)[:, None]
        # A pivot that is only rounding would give the other units more than they have left.
        squares = jnp.square(column.real) + jnp.square(column.imag)
        column *= jnp.where(squares > 2 * (left_over + negligible), 0, 1)
        return rest - column[:, :, None] * column[:, None].conj(), column

    _, columns = jax.lax.scan(eliminate, hermitian, length=hermitian.shape[-1])
    return columns.transpose(1, 2, 0)
