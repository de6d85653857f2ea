"""W (a ⊙ b) and W (a ⊗ b) on planar vectors, with derivatives that store no product.

A complex product is a real one in which one factor is written out as a 2 × 2 block. That factor is
the smaller: the weight of a Hadamard product, and the cotangent of a Kronecker product.
"""

import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit import planar
from squnitary.optim.stiefel import block, conjugate


def hadamard(weight: Array, a: Array, b: Array) -> Array:
    return _hadamard(block(weight), a, b)


@jax.custom_vjp
def kronecker(weight: Array, a: Array, b: Array) -> Array:
    lanes, parts, width, columns = weight.shape
    pairs = planar.matmul(weight.reshape(lanes, -1, columns), _outer(a, b))
    pairs = pairs.reshape(lanes, parts, width, parts, -1)
    if parts == 1:
        return pairs[:, :, :, 0]
    return jnp.stack(
        [pairs[:, 0, :, 0] - pairs[:, 1, :, 1], pairs[:, 0, :, 1] + pairs[:, 1, :, 0]], 1
    )


def _kronecker_backward(saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, ...]:
    weight, a, b = saved
    lanes, parts, _, columns = weight.shape
    real, *imaginary = jnp.unstack(cotangent, axis=1)
    pairs = jnp.block([[real, imaginary[0]], [imaginary[0], -real]]) if imaginary else real
    # The table stands on the left: XLA copies a right factor before it multiplies.
    transposed = planar.einsum("lnb,lkb->lnk", _outer(a, b), pairs)
    to_weight = jnp.stack([part.mT for part in jnp.split(transposed, parts, 2)], 1)
    table = planar.einsum("lkn,lkb->lnb", weight.reshape(lanes, -1, columns), pairs)
    table = table.reshape(lanes, a.shape[2], b.shape[2], parts, -1)
    return to_weight, _contract_conjugate(table, b, 2), _contract_conjugate(table, a, 1)


@jax.custom_vjp
def _hadamard(matrix: Array, a: Array, b: Array) -> Array:
    return planar.apply(matrix, planar.times(a, b))


def _hadamard_backward(saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, ...]:
    matrix, a, b = saved
    factors = (v.reshape(len(v), -1, v.shape[-1]) for v in (cotangent, planar.times(a, b)))
    to_matrix, pulled = planar.einsum("lkb,lnb->lkn", *factors), planar.apply(matrix.mT, cotangent)
    return to_matrix, planar.times(pulled, conjugate(b)), planar.times(pulled, conjugate(a))


def _outer(a: Array, b: Array) -> Array:
    """A table (lanes, i · j, parts · rows), whose parts lie side by side."""
    lanes, parts, _, rows = a.shape
    (ar, *ai), (br, *bi) = jnp.unstack(a[:, :, :, None], axis=1), jnp.unstack(b[:, :, None], axis=1)
    entries = [ar * br - ai[0] * bi[0], ar * bi[0] + ai[0] * br] if ai else [ar * br]
    return jnp.stack(entries, 3).reshape(lanes, -1, parts * rows)


def _contract_conjugate(table: Array, v: Array, axis: int) -> Array:
    """Sum `table` (lanes, i, j, parts, rows) times v̄ over axis 1 or 2."""
    vr, *vi = (jnp.expand_dims(part, (3 - axis, 3)) for part in jnp.unstack(v, axis=1))
    terms = table * vr
    if vi:
        tr, ti = jnp.split(table, 2, 3)
        terms += jnp.where((jnp.arange(2) == 0)[:, None], ti, -tr) * vi[0]
    return _sum_by_halves(terms, axis).swapaxes(1, 2)


def _sum_by_halves(x: Array, axis: int) -> Array:
    """XLA's CPU reductions over a middle axis are up to seven times slower."""
    odd = []
    while half := x.shape[axis] // 2:
        low, high, rest = jnp.split(x, [half, 2 * half], axis)
        x, odd = low + high, odd + [rest] * rest.shape[axis]
    return sum(odd, x).squeeze(axis)


kronecker.defvjp(lambda *arguments: (kronecker(*arguments), arguments), _kronecker_backward)
_hadamard.defvjp(lambda *arguments: (_hadamard(*arguments), arguments), _hadamard_backward)
