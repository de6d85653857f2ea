"""The sampler's steps at one node. Vectors are planar, with a single lane."""

import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit import inverse, planar, vectors
from squnitary._compiler.emit.densities import Density
from squnitary._compiler.emit.evidence import Evidence, grid
from squnitary._compiler.lower.nodes import Term
from squnitary.bases import Basis, Categorical
from squnitary.optim.stiefel import block


def pull(weight: Array, v: Array) -> Array:
    """Wᵀv."""
    return planar.apply(block(planar.split(weight.mT)), v)


def value(basis: Basis, coefficients: Array, known: Evidence, share: Array) -> tuple[Array, Array]:
    """A draw from |cᵀφ(x)|² within the variable's bounds, and whether there was any mass."""
    points = grid(basis, known)
    amplitudes = coefficients
    if not isinstance(basis, Categorical):
        c = planar.join(coefficients)[0]
        functions = basis.functions(points.nodes).astype(c.dtype)
        if len(functions) == 1:
            amplitudes = planar.split(planar.matmul(functions, c))
        else:
            amplitudes = planar.split(planar.einsum("bgm,mb->gb", functions, c)[None])
    masses = sum(jnp.square(part) for part in amplitudes[0]) * points.weights.T
    possible = planar.matmul(jnp.ones(len(masses), masses.dtype), masses) > 0
    return inverse.quantile(points, masses, share), possible


def down(
    terms: list[tuple[Term, Array]],
    v: Array,
    integrals: list[tuple[Density, Array]] | None,
    share: Array,
) -> list[Array]:
    """Choose one column of one term. Gives each term's left v, which is zero unless chosen."""
    tables, masses = [], []
    for number, (term, weight) in enumerate(terms):
        u = pull(weight, v)
        if integrals is None:
            table, mass = _columns(term, u)
        else:
            (left, _), (right, _) = integrals[2 * number : 2 * number + 2]
            table, mass = _weighted_columns(term, u, left.matrix, right.matrix)
        tables.append(table)
        masses.append(mass)
    if integrals is not None and len(terms) > 1:
        exponents = [a[1] + b[1] for a, b in zip(integrals[::2], integrals[1::2], strict=True)]
        top = vectors.common_exponent([mass.max(0) for mass in masses], [2 * e for e in exponents])
        factors = (planar.power_of_two(2 * e - top, v.dtype) for e in exponents)
        masses = [mass * factor for mass, factor in zip(masses, factors, strict=True)]
    index, _ = inverse.pick(jnp.concatenate(masses), share)
    columns = []
    for table, mass in zip(tables, masses, strict=True):
        if table.ndim == 4:  # the diagonal of a Hadamard product
            columns.append(table * (jnp.arange(len(mass))[:, None] == index))
        else:
            at = jnp.clip(index, 0, len(mass) - 1)[None, None, None, None]
            column = jnp.take_along_axis(table, at, axis=3, mode="promise_in_bounds")[:, :, :, 0]
            columns.append(column * ((index >= 0) & (index < len(mass))))
        index -= len(mass)
    return columns


def across(term: Term, weight: Array, v: Array, left: Array) -> Array:
    """The right operand's v, once the left one's ℓ is known."""
    left = left[:, :, : term.left]
    if term.product == "hadamard":
        return planar.times(pull(weight, v), left)
    return vectors.term("kronecker", planar.split(weight.reshape(1, -1, term.right).mT), v, left)


def _columns(term: Term, u: Array) -> tuple[Array, Array]:
    if term.product == "hadamard":
        return u, sum(jnp.square(u[0, part]) for part in range(u.shape[1]))  # type: ignore
    table = u.reshape(1, -1, term.left, term.right, u.shape[-1])
    planes = u.reshape(-1, term.right, u.shape[-1])
    return table, sum(jnp.square(planes[n]) for n in range(len(planes)))  # type: ignore


def _weighted_columns(term: Term, u: Array, left: Array, right: Array) -> tuple[Array, Array]:
    """With right = LL†, the columns c of UL and their masses cᵀ · left · c̄."""
    rows, factor = planar.join(u)[0].T, _factor(right)
    if term.product == "hadamard":
        columns = rows[:, :, None] * factor
    else:
        columns = planar.matmul(rows.reshape(len(rows), term.left, term.right), factor)
    masses = (columns * planar.matmul(left, columns.conj())).real.sum(1)
    return planar.split(columns.transpose(1, 2, 0)[None]), jnp.maximum(masses, 0).T


def _factor(matrices: Array) -> Array:
    """L with LL† = R, by Cholesky with pivoting, since R has rank 1 where nothing is missing."""
    rows = jnp.arange(len(matrices))

    def diagonal(rest: Array) -> Array:
        return jnp.diagonal(rest, axis1=1, axis2=2).real

    negligible = 4 * jnp.finfo(matrices.dtype).eps * diagonal(matrices).max(1)

    def eliminate(rest: Array, _: None) -> tuple[Array, Array]:
        index = diagonal(rest).argmax(1)
        pivot = rest[rows, index, index].real
        scale = jnp.where(pivot > negligible, jax.lax.rsqrt(pivot), 0)
        column = rest[rows, :, index] * scale[:, None]
        return rest - column[:, :, None] * column[:, None].conj(), column

    _, columns = jax.lax.scan(eliminate, matrices, length=matrices.shape[-1])
    return columns.transpose(1, 2, 0)
