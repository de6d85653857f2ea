"""What is known about each variable, and the basis functions that it selects."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary import _planar
from squnitary._compiler.emit.scaled import power_of_two
from squnitary._compiler.emit.steps import add, take
from squnitary.bases import Basis, Continuous, Discrete
from squnitary.bases.base import panel_rule


class Evidence(NamedTuple):
    """Arrays of shape (variables, rows), or the part of them that some lanes read.

    `values` is NaN where a variable is missing. A missing variable is integrated from `lower` to
    `upper`, and a discrete one over the states where `allowed` (variables, states, 1) is not zero.
    Bounds that all rows share have one row.
    """

    values: Array
    lower: Array | None = None
    upper: Array | None = None
    allowed: Array | None = None

    @property
    def restricts(self) -> bool:
        return self.lower is not None or self.allowed is not None

    def of(self, variables: Any) -> "Evidence":
        """The part about some variables, or about one."""
        return take(self, variables)

    def plus(self, variables: Array, part: "Evidence") -> "Evidence":
        """The transpose of `of`, for cotangents."""
        return add(self, variables, part)


class Grid(NamedTuple):
    """A quadrature over what the evidence allows. Leading axes have size 1 where rows agree."""

    nodes: Array  # (…, rows, points)
    weights: Array  # (…, rows, points)
    edges: Array | None  # (…, rows, panels + 1), for a continuous basis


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
    assert isinstance(basis, Discrete)
    return (values >= 0) & (values < basis.states) & (values == jnp.floor(values))


def grid(basis: Basis, evidence: Evidence) -> Grid:
    values, lower, upper, allowed = evidence
    leading = (1,) * values.ndim
    if isinstance(basis, Continuous):
        edges = jnp.asarray(basis.edges(), values.dtype).reshape(*leading, -1)
        if lower is not None and upper is not None:
            # Panels outside the bounds shrink to nothing, so their number stays fixed.
            low = jnp.clip(lower[..., None], edges[..., :1], edges[..., -1:])
            edges = jnp.maximum(jnp.minimum(edges, upper[..., None]), low)
        return Grid(*panel_rule(edges), edges)
    nodes = jnp.asarray(np.reshape(basis.quadrature()[0], (*leading, -1)), values.dtype)
    weights = jnp.ones_like(nodes)
    if lower is not None and upper is not None:
        weights *= (nodes >= lower[..., None]) & (nodes <= upper[..., None])
    if allowed is not None:
        weights *= allowed.mT[..., : nodes.shape[-1]]
    return Grid(nodes, weights, None)


def scaled_quadrature(basis: Basis, points: Grid) -> tuple[Array, Array, Array]:
    """Functions f, weights w and an exponent e, with ∫ φφ† = 4^e Σ w f f† even in a far tail."""
    functions, exponents = basis.scaled_functions(points.nodes)
    counted = jnp.where(points.weights > 0, exponents, exponents.min())
    exponent = counted.max(-1)
    differences = jnp.minimum(exponents - exponent[..., None], 0)
    return functions, points.weights * power_of_two(2 * differences, points.weights.dtype), exponent


def integral(basis: Basis, weight: Array, evidence: Evidence) -> tuple[Array, Array]:
    """E (∫ φφ†) E† over what the evidence allows: (lanes, rows or 1, width, width), and 4^e."""
    functions, weights, exponent = scaled_quadrature(basis, grid(basis, evidence))
    values = _planar.matmul(functions.astype(weight.dtype), weight.mT[:, None])
    return _planar.matmul((values * weights[..., None]).mT, values.conj()), exponent


def integral_diagonal(basis: Basis, evidence: Evidence) -> Array:
    """(lanes or 1, size): ∫ |φ|² over what one row allows, beside the exponent of `integral`."""
    functions, weights, _ = scaled_quadrature(basis, grid(basis, evidence))
    return (jnp.square(jnp.abs(functions)) * weights[..., None]).sum(2)[:, 0]
