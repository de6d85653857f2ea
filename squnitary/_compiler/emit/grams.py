"""The arithmetic of norms: a node's value is its Gram matrix ∫ ℓℓ†, packed, in a single row.

At a sum with several inputs it leaves out the cross terms, which U1 and U2 make vanish.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from squnitary import _planar
from squnitary._compiler.emit import matrices
from squnitary._compiler.emit.arithmetic import NodeArithmetic
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.scaled import Scaled, log_mass
from squnitary._compiler.lower.nodes import InputShape, Shape, Term
from squnitary.bases import Basis


@dataclass(frozen=True)
class Grams(NodeArithmetic):
    scaling = matrices.SCALING

    def slot_size(self, shape: Shape) -> int:
        return (shape.width**2 + 1) // 2  # packed numbers are real

    def flops(self, shape: Shape) -> int:
        if isinstance(shape, InputShape):
            return 8 * shape.width**2 * shape.columns
        return sum(matrices.general_flops(term, shape.width) for term in shape.terms)

    def scratch(self, shape: Shape) -> int:
        return 2 * shape.width * shape.columns * max(shape.operand_widths, default=1)

    def blank(self, slots: int, width: int, rows: int, dtype: jnp.dtype) -> Scaled:
        value = jnp.zeros((slots, 1, width, width), jnp.finfo(dtype).dtype)
        return Scaled(value, jnp.zeros((slots, 1), jnp.int32))

    def one(self, dtype: jnp.dtype) -> Array:
        return jnp.ones((), jnp.finfo(dtype).dtype)

    def input(self, basis: Basis, weight: Array, evidence: Evidence) -> Scaled:
        """EE†, since the basis is orthonormal."""
        packed = matrices.pack(_planar.gram(weight, weight))[:, None]
        return Scaled(packed, jnp.zeros((len(weight), 1), jnp.int32))

    def term(self, term: Term, weight: Array, a: Array, b: Array, on_cpu: bool) -> Array:
        return matrices.general(term, weight, a, b)

    def log_mass(self, root: Scaled) -> Array:
        return log_mass(root.value[0, :, 0, 0], root.exponent[0])
