"""`initialize`: a spectral fit to the data, from the inputs up.

An input layer holds smooth functions of its variable, the first being the square root of its
marginal. A sum keeps the directions that the rows occupy most among its inputs: the leading
eigenvectors of the data's reduced density matrix.
"""

from collections import Counter
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from squnitary._compiler.lower.folds import Folded, fold
from squnitary._compiler.lower.nodes import ONE, InputShape, SumShape
from squnitary.bases import Basis, Continuous
from squnitary.models import Mixture, Model
from squnitary.optim.stiefel import orthonormalize
from squnitary.training.marginals import clusters, smooth_functions

M = TypeVar("M", Model, Mixture)

NOISE = 0.02  # the length of the noise in a row
DECAY = 0.75  # input function k counts DECAY ** k, which blurs each row over nearby values
LATER_TERMS = 0.3  # the amplitude of a sum's other inputs, beside its first
SPECTRAL_ROWS = 4096
SPECTRAL_VALUES = 2**27  # rows × the widths of all layers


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
    folded = fold(model.circuit)
    blend = not model.unitary and any(
        term.product == "hadamard" for node in folded.nodes for term in node.terms
    )
    stacks = [_noise(stack.shape, model.dtype, rng) for stack in folded.stacks]
    weights = {}  # node -> a view of its rows in the stacks
    for stack, array in zip(folded.stacks, stacks, strict=True):
        shape, ends = stack.shapes[0], np.cumsum([shape.width for shape in stack.shapes])
        for member, matrix in zip(stack.members, array, strict=True):
            weights |= zip(member, np.split(matrix, ends[:-1]), strict=True)
        if isinstance(shape, InputShape):
            columns = rows[:, [folded.nodes[member[0]].variable or 0 for member in stack.members]]
            functions = smooth_functions(shape.basis, columns, shares, stack.shape[1])
            array *= 0.1  # more would put zeros on rare values
            array += _bumps(functions) if blend else functions
            if model.unitary:
                orthonormalize(array)
        elif blend:
            array += _blend(shape)
    if not blend:
        count = min(SPECTRAL_ROWS, max(SPECTRAL_VALUES // sum(folded.widths), 64))
        chosen = np.sort(rng.permutation(len(rows))[:count])
        _add_eigenvectors(folded, weights, rows[chosen], shares[chosen], rng)
    for stack, array in zip(folded.stacks, stacks, strict=True):
        if model.unitary and isinstance(stack.shapes[0], SumShape):
            orthonormalize(array)
    return Model(tuple(map(jnp.asarray, stacks)), model.circuit, model.unitary)


def _noise(shape: tuple[int, int, int], dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
    size = shape[2] * (2 if dtype.kind == "c" else 1)
    noise = rng.standard_normal((*shape[:2], size), np.finfo(dtype).dtype)
    return (noise * (NOISE / size**0.5)).view(dtype)


def _add_eigenvectors(
    folded: Folded,
    weights: dict[int, np.ndarray],
    rows: np.ndarray,
    shares: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Push the rows up the circuit as unit vectors, and fit each sum to those that reach it."""
    readers = Counter(operand for node in folded.nodes for operand in node.operands)
    values = {ONE: np.ones((len(rows), 1), np.float32)}
    for index, node in enumerate(folded.nodes[1:], 1):
        if isinstance(node.shape, InputShape):
            value = _features(node.shape.basis, weights[index], rows[:, node.variable])
        else:
            terms = [_product(kind, values[a], values[b]) for kind, a, b in node.terms]
            value = np.hstack([terms[0], *(LATER_TERMS * term for term in terms[1:])])
            if index in weights:
                leading = _leading(value, shares, node.shape.width, rng)
                weights[index][: len(leading)] += leading
                value = np.pad(value @ leading.T, ((0, 0), (0, node.shape.width - len(leading))))
            for operand in node.operands:
                readers[operand] -= 1
                if not readers[operand]:
                    del values[operand]
        values[index] = value / np.maximum(np.linalg.norm(value, axis=1, keepdims=True), 1e-30)


def _features(basis: Basis, weight: np.ndarray, column: np.ndarray) -> np.ndarray:
    """An input layer's damped values. A missing value counts as the marginal, which is row 0."""
    known = np.isfinite(column)
    if isinstance(basis, Continuous):
        known &= (column >= basis.low) & (column <= basis.high)
    distinct, places = np.unique(column[known].astype(float), return_inverse=True)
    functions = basis.scaled_functions(distinct)[0]
    table = functions @ (weight if np.iscomplexobj(functions) else np.real(weight)).T
    value = np.zeros((len(column), len(weight)), "complex64" if table.dtype.kind == "c" else "f4")
    value[:, 0] = 1
    value[known] = (table * np.maximum(DECAY ** np.arange(len(weight)), 1e-3))[places]
    return value


def _product(kind: str, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a * b if kind == "hadamard" else (a[:, :, None] * b[:, None]).reshape(len(a), -1)


def _leading(
    vectors: np.ndarray, shares: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Conjugated leading eigenvectors of Σ share · vv†, as rows, by subspace iteration."""
    basis = rng.standard_normal((vectors.shape[1], count + 8), np.float32)
    shares = shares.astype(np.float32)[:, None]
    for _ in range(3):
        basis = np.linalg.qr(vectors.conj().T @ (shares * (vectors @ basis)))[0]
    seen = vectors @ basis
    return (basis @ np.linalg.eigh(seen.conj().T @ (shares * seen))[1]).T[::-1][:count]


# With free weights and Hadamard products, a unit can only meet the same unit of its neighbour. Such
# a circuit starts as a mixture would: each unit favours one range of values, and sums blend them.


def _bumps(functions: np.ndarray) -> np.ndarray:
    k = np.arange(functions.shape[1])
    return np.cos(np.pi * np.outer(k + 0.5, k) / len(k)) * 0.5**k @ functions


def _blend(shape: SumShape) -> np.ndarray:
    mean = np.full((shape.width, shape.columns), 1 / shape.columns)
    return mean if shape.width != shape.columns else (mean + np.eye(shape.width)) / 2
