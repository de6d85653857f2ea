"""`initialize`: weights that start as the data's independent marginals, and leave them easily.

Row 0 of every layer is the amplitude of those marginals. The other rows hold smooth functions of
the variables, so the first gradients already see how neighbours vary together.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from squnitary.lower.folds import Folded, Stack, fold
from squnitary.lower.nodes import InputShape, SumShape
from squnitary.models import Mixture, Model
from squnitary.optim.stiefel import orthonormalize
from squnitary.training.marginals import clusters, smooth_functions

M = TypeVar("M", Model, Mixture)

NOISE = 0.02  # the length of the noise in a row
LATER_TERMS = 0.3  # the amplitude of a sum's other inputs, beside its first


def initialize(model: M, data: Any, *, key: jax.Array | None = None) -> M:
    """The same circuit, with weights that start from the rows of `data`. NaN is missing.

    Each component of a mixture starts from a cluster of the rows.
    """
    model.validate(data)
    rows = np.atleast_2d(data)
    seed = jax.random.key_data(jax.random.key(0) if key is None else key)
    rng = np.random.default_rng(np.asarray(seed))
    if isinstance(model, Model):
        return _start(model, rows, np.ones(len(rows)), rng)
    shares = clusters(rows, len(model.components), rng)
    pairs = zip(model.components, shares, strict=True)
    return Mixture([_start(part, rows, share, rng) for part, share in pairs], shares.sum(1) + 1)


def _start(model: Any, rows: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> Any:
    folded, stacks = fold(model.circuit), []
    hadamard = not model.unitary and any(
        term.product == "hadamard" for node in folded.nodes for term in node.terms
    )
    for stack in folded.stacks:
        shape = stack.shapes[0]
        parts = 2 if model.dtype.kind == "c" else 1
        size = *stack.shape[:2], parts * shape.columns
        weights = rng.standard_normal(size, np.finfo(model.dtype).dtype).view(model.dtype)
        weights *= NOISE / np.sqrt(size[-1])
        if isinstance(shape, InputShape):
            functions = _inputs(folded, stack, rows, shares)
            weights[:, 0] *= 0.1  # noise in row 0 would put zeros on rare values
            weights += _bumps(functions) if hadamard else functions
        else:
            weights += _blend(shape) if hadamard else _sum(shape)
        stacks.append(jnp.asarray(orthonormalize(weights) if model.unitary else weights))
    return Model(tuple(stacks), model.circuit, model.unitary)


def _inputs(folded: Folded, stack: Stack, rows: np.ndarray, shares: np.ndarray) -> np.ndarray:
    variables = [folded.nodes[member[0]].variable or 0 for member in stack.members]
    basis = folded.circuit.bases[variables[0]]
    return smooth_functions(basis, rows[:, variables], shares, stack.shape[1])


def _sum(shape: SumShape) -> np.ndarray:
    """Row k is e_k⊗e_0 + e_0⊗e_k. Past the operands' widths come products of low order."""
    blocks = []
    for number, (product, left, right) in enumerate(shape.terms):
        block = np.eye(shape.width, left)
        if product == "kronecker":
            block = np.zeros((shape.width, left, right))
            pairs = [(i, j) for i in range(left) for j in range(right) if i and j]
            pairs.sort(key=sum, reverse=True)
            for k, row in enumerate(block):
                if k < max(left, right):
                    row[k : k + 1, 0] = row[0, k : k + 1] = 1
                elif (n := k - max(left, right) + 1) < min(left, right):
                    row[n, 0], row[0, n] = 1, -1
                elif pairs:
                    row[pairs.pop()] = 1
                row /= max(1, np.linalg.norm(row))
        blocks.append(block.reshape(shape.width, -1) * (LATER_TERMS if number else 1))
    return np.concatenate(blocks, axis=1)


# With free weights and Hadamard products, a unit can only meet the same unit of its neighbour. Such
# a circuit starts as a mixture would: each unit favours one range of values, and sums blend them.


def _bumps(functions: np.ndarray) -> np.ndarray:
    k = np.arange(functions.shape[1])
    return np.cos(np.pi * np.outer(k + 0.5, k) / len(k)) * 0.5**k @ functions


def _blend(shape: SumShape) -> np.ndarray:
    mean = np.full((shape.width, shape.columns), 1 / shape.columns)
    return mean if shape.width != shape.columns else (mean + np.eye(shape.width)) / 2
