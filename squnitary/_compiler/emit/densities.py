"""The arithmetic of marginals: a node's value is R = ∫ ℓℓ†, over whatever is missing below it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit import planar, vectors
from squnitary._compiler.emit.evidence import Evidence, grid
from squnitary._compiler.emit.planar import einsum
from squnitary._compiler.lower.nodes import Product
from squnitary.bases import Basis
from squnitary.optim.stiefel import gram


class Density(NamedTuple):
    matrix: Array  # (lanes, rows, width, width)
    vector: Array  # (lanes, rows, width): ℓ itself where nothing is missing, and zero elsewhere


def blank(slots: int, width: int, rows: int, dtype: jnp.dtype) -> Density:
    shape = (slots, rows, width)
    return Density(jnp.zeros((*shape, width), dtype), jnp.zeros(shape, dtype))


def pure(vector: Array) -> Density:
    return Density(vector[..., :, None] * vector[..., None, :].conj(), vector)


def from_planar(value: Array) -> Density:
    return pure(planar.join(value).mT)


def prepare(weight: Array) -> Array:
    return weight


def leaf(basis: Basis, weight: Array, evidence: Evidence) -> tuple[Density, Array]:
    value, exponent = vectors.leaf(basis, vectors.prepare(weight), evidence)
    missing = jnp.isnan(evidence.values)
    size = planar.exponent_of(vectors.magnitude(value))  # rescale first: the square could underflow
    matrix, vector = from_planar(vectors.scale(value, planar.power_of_two(-size, value.dtype)))
    if evidence.restricts:
        nodes, weights, _ = grid(basis, evidence)
        functions = basis.functions(nodes).astype(weight.dtype)
        f = planar.matmul(functions, weight.mT[:, None])  # (lanes, rows or 1, points, width)
        integral = planar.matmul((f * weights[..., None]).mT, f.conj())
    else:
        integral = planar.join(gram(planar.split(weight), planar.split(weight)))[:, None]
    matrix = jnp.where(missing[..., None, None], integral, matrix)
    return Density(matrix, vector), jnp.where(missing, 0, exponent + size)


def term(
    product: Product, weight: Array, a: Density, b: Density, purity: tuple[bool, bool]
) -> Density:
    """W (Ra ∘ Rb) W†, without ever forming a Kronecker product of matrices."""
    if product == "hadamard":
        half = einsum("lbij,lmj->lbim", a.matrix * b.matrix, weight.conj())
        matrix = einsum("lbim,lki->lbmk", half, weight).mT
        return Density(matrix, einsum("lbi,lki->lbk", a.vector * b.vector, weight))
    w = weight.reshape(*weight.shape[:2], a.vector.shape[-1], b.vector.shape[-1])
    if purity[0]:
        w, a, b = w.mT, b, a
    partial = einsum("lbj,lkij->lbki", b.vector, w)
    vector = einsum("lbki,lbi->lbk", partial, a.vector)
    if any(purity):
        return Density(planar.matmul(planar.matmul(partial, a.matrix), partial.conj().mT), vector)
    left = einsum("lbip,lkij->lbpkj", a.matrix, w)
    right = einsum("lbjq,lmpq->lbjmp", b.matrix, w.conj())
    return Density(einsum("lbpkj,lbjmp->lbkm", left, right), vector)


def total(terms: list[Density]) -> Density:
    """Cross terms vanish where a witness is integrated out, and all stay where nothing is.

    Where nothing is missing, R is rebuilt from ℓ, which loses half as many digits near a zero.
    """
    whole = pure(sum((t.vector for t in terms[1:]), terms[0].vector))
    observed = jnp.stack([t.vector != 0 for t in terms]).any((0, -1))[..., None, None]
    return Density(jnp.where(observed, whole.matrix, sum(t.matrix for t in terms)), whole.vector)


def scale(value: Density, factor: Array) -> Density:
    factor = factor[..., None]
    return Density(value.matrix * factor[..., None] * factor[..., None], value.vector * factor)


def magnitude(value: Density) -> Array:
    return jnp.sqrt(jnp.abs(jnp.diagonal(value.matrix, axis1=-2, axis2=-1).real).max(-1))
