"""What is known about each variable, and the basis functions that it selects."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary.bases import Basis, Continuous, Discrete
from squnitary.bases.base import panel_rule


class Evidence(NamedTuple):
    """Arrays of shape (variables, rows), or the part of them that some lanes read.

    `values` is NaN where a variable is missing. A missing variable is integrated from `lower` to
    `upper`, and a discrete one over the states where `allowed` (variables, states) is not zero.
    """

    values: Array
    lower: Array | None = None
    upper: Array | None = None
    allowed: Array | None = None

    @property
    def restricts(self) -> bool:
        return self.lower is not None or self.allowed is not None


def features(basis: Basis, values: Array) -> tuple[Array, Array]:
    """φ(values) as (…, size) and a power of two. It is zero outside the domain and for NaN."""
    if isinstance(basis, Continuous):
        inside = (values >= basis.low) & (values <= basis.high) & jnp.isfinite(values)
    else:
        inside = is_state(basis, values)
    harmless = float(basis.quadrature()[0][0])
    functions, exponent = basis.scaled_functions(jnp.where(inside, values, harmless))
    return jnp.where(inside[..., None], functions, 0), exponent


def is_state(basis: Basis, values: Array) -> Array:
    assert isinstance(basis, Discrete)
    return (values >= 0) & (values < basis.states) & (values == jnp.floor(values))


class Grid(NamedTuple):
    """A quadrature over what the evidence allows. Leading axes have size 1 where rows agree."""

    nodes: Array  # (…, rows, points)
    weights: Array  # (…, rows, points)
    edges: Array | None  # (…, rows, panels + 1), for a continuous basis


def grid(basis: Basis, evidence: Evidence) -> Grid:
    values, lower, upper, allowed = evidence
    ones = (1,) * values.ndim
    if isinstance(basis, Continuous):
        edges = jnp.asarray(basis.edges(), values.dtype).reshape(*ones, -1)
        if lower is not None and upper is not None:
            low = jnp.clip(lower[..., None], edges[..., :1], edges[..., -1:])
            edges = jnp.maximum(jnp.minimum(edges, upper[..., None]), low)
        return Grid(*panel_rule(edges), edges)
    nodes = jnp.asarray(np.reshape(basis.quadrature()[0], (*ones, -1)), values.dtype)
    weights = jnp.ones_like(nodes)
    if lower is not None and upper is not None:
        weights *= (nodes >= lower[..., None]) & (nodes <= upper[..., None])
    if allowed is not None:
        weights *= allowed[..., None, : nodes.shape[-1]]
    return Grid(nodes, weights, None)
