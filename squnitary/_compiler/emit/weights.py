"""From a model's stacks of weights to the arrays that a plan's folds read."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.lower.folds import Folded, Source
from squnitary._compiler.lower.nodes import Shape, SumShape


def fold_weights(folded: Folded, stacks: Sequence[Array]) -> list[Array]:
    """One (nodes, width, columns) array per fold. Usually that is a stack itself, uncopied."""
    arrays = []
    for shape, sources in folded.folds:
        pieces = [_pad(_read(source, stacks), source.shape, shape) for source in sources]
        if len(pieces) > 1:  # drop the spare matrices that a sharded stack may end with
            pieces = [p[: len(s.nodes)] for p, s in zip(pieces, sources, strict=True)]
        arrays.append(jnp.concatenate(pieces))
    return arrays


def split_terms(weight: Array, shape: SumShape) -> list[Array]:
    """[W₁ … Wₙ] -> W₁, …, Wₙ."""
    if len(shape.terms) == 1:
        return [weight]
    return jnp.split(weight, np.cumsum(shape.term_columns[:-1]), axis=-1)


def _read(source: Source, stacks: Sequence[Array]) -> Array:
    width = source.shape.width
    if source.stack is None:
        return jnp.eye(width, dtype=stacks[0].dtype)[None]
    stack = stacks[source.stack]
    if len(source.starts) * width < stack.shape[1]:
        stack = stack[:, np.add.outer(source.starts, np.arange(width)).ravel()]
    return stack.reshape(-1, width, stack.shape[2])


def _pad(weight: Array, shape: Shape, padded: Shape) -> Array:
    if shape == padded:
        return weight
    if isinstance(shape, SumShape) and isinstance(padded, SumShape):
        parts = []
        for part, old, new in zip(
            split_terms(weight, shape), shape.terms, padded.terms, strict=True
        ):
            sizes = [(old.left, new.left), (old.right, new.right)]
            sizes = sizes if old.product == "kronecker" else sizes[:1]
            part = part.reshape(*part.shape[:2], *(before for before, _ in sizes))
            extra = [(0, after - before) for before, after in sizes]
            parts.append(jnp.pad(part, [(0, 0), (0, 0), *extra]).reshape(*part.shape[:2], -1))
        weight = jnp.concatenate(parts, axis=-1)
    return jnp.pad(weight, [(0, 0), (0, padded.width - shape.width), (0, 0)])
