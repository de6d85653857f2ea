"""The arithmetic of amplitudes: a node's value is its vector ℓ(x), (lanes, parts, width, rows)."""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from squnitary import _planar
from squnitary._compiler.emit import products
from squnitary._compiler.emit.arithmetic import NodeArithmetic
from squnitary._compiler.emit.evidence import Evidence, as_matrices, features, is_state, transformed
from squnitary._compiler.emit.scaled import Scaled, Scaling, log_mass
from squnitary._compiler.lower.nodes import InputShape, Shape, Term, is_one_hot
from squnitary.bases import Basis


def magnitude(vector: Array) -> Array:
    """(lanes, rows): within a small factor of each vector's length."""
    return jnp.abs(vector).reshape(len(vector), -1, vector.shape[-1]).max(1)


def scale(vector: Array, factor: Array) -> Array:
    return vector * factor[:, None, None]


def units(vector: Array) -> Array:
    return functools.reduce(jnp.maximum, jnp.unstack(jnp.abs(vector), axis=1))


@dataclass(frozen=True)
class Vectors(NodeArithmetic):
    """With `clip`, no node's cotangent is longer than that multiple of the root's."""

    clip: float | None = None

    scaling = Scaling(magnitude, scale, units, 1)

    def slot_size(self, shape: Shape) -> int:
        return shape.width

    def flops(self, shape: Shape) -> int:
        return 0 if _is_lookup(shape) else 8 * shape.width * shape.columns

    def scratch(self, shape: Shape) -> int:
        if isinstance(shape, InputShape):
            return 4 * shape.width + (0 if _is_lookup(shape) else shape.columns)
        return max(4 * shape.width, shape.columns)

    def blank(self, slots: int, width: int, rows: int, dtype: jnp.dtype) -> Scaled:
        value = jnp.zeros((slots, _planar.count_parts(dtype), width, rows), jnp.finfo(dtype).dtype)
        return Scaled(value, jnp.zeros((slots, rows), jnp.int32))

    def one(self, dtype: jnp.dtype) -> Array:
        return _planar.split(jnp.ones((1, 1), dtype))

    def input(self, basis: Basis, weight: Array, evidence: Evidence) -> Scaled:
        """E φ(x). It is zero where the variable is missing."""
        values = evidence.values
        if is_one_hot(basis) and evidence.roots is None:
            is_known = is_state(basis, values)
            states = jnp.where(is_known, values, 0).astype(jnp.int32)[:, None, None]
            columns = jnp.take_along_axis(weight, states, axis=3, mode="promise_in_bounds")
            return Scaled(scale(columns, is_known), jnp.zeros(values.shape, jnp.int32))
        functions, exponent = features(basis, values)
        if evidence.roots is not None:
            functions = transformed(functions, as_matrices(evidence.roots, basis))
        if jnp.iscomplexobj(functions):
            return Scaled(_planar.product(weight, _planar.split(functions.mT)), exponent)
        return Scaled(_planar.einsum("lpkm,lbm->lpkb", weight, functions), exponent)

    def term(self, term: Term, weight: Array, a: Array, b: Array, on_cpu: bool) -> Array:
        lanes, parts, width, _ = weight.shape
        if term.product == "hadamard":
            return products.hadamard(weight, a, b)
        if width == 1:  # aᵀWb needs no outer product
            matrix = weight.reshape(lanes, parts, a.shape[2], -1)
            return _planar.multiply(a, _planar.product(matrix, b)).sum(2, keepdims=True)
        return products.kronecker(weight, a, b, on_cpu)

    def limit(self, cotangent: Array, root: Array) -> Array:
        if self.clip is None:
            return cotangent
        # All values are near unit scale, so their cotangents can be compared as they are. In a
        # marginal, a row whose root has no vector has no limit.
        limit = self.clip * magnitude(root)
        size = magnitude(cotangent)
        return scale(cotangent, jnp.where((size > limit) & (limit > 0), limit / size, 1))

    def log_mass(self, root: Scaled) -> Array:
        return log_mass(jnp.square(root.value[0, :, 0]).sum(0), root.exponent[0])


def _is_lookup(shape: Shape) -> bool:
    return isinstance(shape, InputShape) and is_one_hot(shape.basis)
