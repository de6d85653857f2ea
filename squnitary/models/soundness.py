"""What a circuit must pass before it gets weights, since a fault would give wrong probabilities."""

from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from squnitary._compiler.factors import Factors
from squnitary._compiler.lower.layout import layout_of
from squnitary._compiler.lower.nodes import Structure
from squnitary._orthonormal import orthonormalize
from squnitary.circuit.ir import Circuit
from squnitary.circuit.properties import require, witnesses
from squnitary.layers import BUILT_IN

_DTYPES = ("complex64", "complex128", "float32", "float64")
_TOLERANCE = 1e-3  # far above rounding, and far below what a mistake gives


def require_sound(circuit: Circuit, unitary: bool, dtype: np.dtype) -> None:
    """Raise unless the circuit has the properties that it needs, and so has a user's kind of sum.

    Raises:
        CircuitError: with the report of `sq.check`.
        ValueError: for free weights at a fork, or a kind that breaks the contract of `SumKind`.
    """
    require(circuit, unitary)
    for layer in () if unitary else witnesses(circuit):
        raise ValueError(
            f"Sum layer {layer} has several inputs, whose cross terms do not vanish with free "
            "weights. Merge its inputs into one wider layer, or keep unitary=True."
        )
    for stack in layout_of(circuit).stacks:
        structure = stack.shapes[0].structure
        if structure is not None and type(structure.kind) not in BUILT_IN.values():
            fault = _fault(structure, stack.shapes[0].width, unitary, dtype)
            if fault:
                raise ValueError(f"{structure.kind!r} at layer {stack.members[0][0]} {fault}")


def weight_dtype(circuit: Circuit, dtype: DTypeLike) -> np.dtype:
    """The dtype, if JAX has it and it can hold the circuit's functions."""
    dtype = np.dtype(dtype)
    if dtype.name not in _DTYPES:
        raise ValueError(f"Weights cannot be {dtype}. Choose from {', '.join(_DTYPES)}.")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"{dtype} needs JAX's 64-bit mode: set JAX_ENABLE_X64=1, or call "
            'jax.config.update("jax_enable_x64", True) first.'
        )
    for basis in set(circuit.bases):
        if dtype.kind != "c" and np.iscomplexobj(basis.functions(basis.quadrature()[0][:1])):
            raise ValueError(f"{basis} has complex functions, so it needs a complex dtype.")
    return dtype


@lru_cache(maxsize=256)
def _fault(structure: Structure, outputs: int, unitary: bool, dtype: np.dtype) -> str | None:
    """What is wrong with a kind of sum, from a trial at random weights."""
    rng = np.random.default_rng(0)

    def random(*shape: int) -> np.ndarray:
        real, imaginary = rng.standard_normal((2, *shape))
        return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)

    weights = tuple(random(*blocks.shape) for blocks in structure.blocks)
    for array, blocks in zip(weights, structure.blocks, strict=True):
        if unitary and blocks.unitary:
            orthonormalize(array)
    x = random(*structure.inputs)
    roots = [random(width, width) for width in structure.inputs]
    hermitian = [root @ root.conj().T for root in roots]
    kind = structure.kind
    result = jax.eval_shape(kind.apply, weights, x)
    if (result.shape, result.dtype) != ((outputs,), dtype):
        return (
            f"must give {outputs} numbers of {dtype} from `apply`, but gives the shape "
            f"{result.shape} of {result.dtype}."
        )

    def trial() -> tuple[jax.Array, ...]:
        arrays = tuple(map(jnp.asarray, weights))
        matrix = Factors(tuple(array[None] for array in arrays), structure).dense()[0]
        sandwich = None
        if len(hermitian) == 2:
            sandwich = kind.sandwich(arrays, *map(jnp.asarray, hermitian))
        return matrix, kind.apply(arrays, jnp.asarray(x)), sandwich  # pyright: ignore

    with jax.default_matmul_precision("highest"):
        # Compiled ahead of time, so that it gives numbers under a caller's trace too.
        matrix, applied, sandwich = jax.device_get(jax.jit(trial).lower().compile()())
    if not _is_close(applied, matrix @ x.ravel()):
        return "has an `apply` that is not linear in x."
    if unitary and not _is_close(matrix @ matrix.conj().T, np.eye(outputs)):
        return (
            "fails U3: its rows are not orthonormal when those of its blocks are. Fix `apply`, "
            "or compile with unitary=False."
        )
    if sandwich is not None:
        tensor = matrix.reshape(outputs, *structure.inputs)
        half = (hermitian[0].T @ tensor @ hermitian[1]).reshape(outputs, -1)
        if not _is_close(sandwich, half @ matrix.conj().T):
            return "has a `sandwich` that is not W (A ⊗ B) W† for the W of `apply`."
    return None


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    bound = _TOLERANCE * np.abs(expected).max()
    return actual.shape == expected.shape and np.abs(actual - expected).max() <= bound
