"""From a region graph or a circuit to a model with random weights."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from squnitary import _planar
from squnitary._compiler.lower.layout import layout_of, within_sectors
from squnitary._compiler.program import Program
from squnitary._compiler.queries.plans import plan
from squnitary._compiler.rows import is_concrete
from squnitary._orthonormal import orthonormalize
from squnitary.bases import Basis, check_orthonormal
from squnitary.circuit.build import build
from squnitary.circuit.charges import conserving, state_charges
from squnitary.circuit.ir import Circuit
from squnitary.layers import SumKind
from squnitary.models.model import Model
from squnitary.models.soundness import require_sound, weight_dtype
from squnitary.regions import RegionGraph

MEMORY_LIMIT = 16 * 2**30
_COPIES = 4  # of the weights while training: themselves, the gradient, the momentum, the best yet


def compile(
    graph: RegionGraph | Circuit,
    inputs: Basis | Sequence[Basis] | None = None,
    *,
    width: int | Sequence[int] | None = None,
    input_width: int | Sequence[int] | None = None,
    product: str = "kronecker",
    sums: SumKind | None = None,
    unitary: bool = True,
    witnesses: str = "all",
    total: int | Sequence[int] | None = None,
    charges: Sequence[Sequence[int | Sequence[int]]] | None = None,
    dtype: DTypeLike = jnp.complex64,
    key: Array | None = None,
    memory_limit: float = MEMORY_LIMIT,
) -> Model:
    """Build a circuit, check it, and give it random semi-unitary weights.

    Args:
        graph: a region graph, or a circuit written by hand, which has its bases and widths.
        inputs, width, input_width, product, sums, witnesses: as in `squnitary.circuit.build`.
        unitary: False gives free weights, whose Z every query computes.
        total: makes every row impossible whose charges do not sum to this, whatever the weights
            become. It needs a tree, Kronecker products and Categorical variables.
        charges: charges[variable][state], an integer or a tuple like `total`. By default a state's
            charge is its value.
        dtype: complex64, complex128, float32 or float64.
        key: seeds the weights; by default `jax.random.key(0)`. It may be traced.
        memory_limit: refuse a model whose training is estimated to need more bytes than this.

    Raises:
        CircuitError: with the report of `sq.check`, if the circuit lacks a property it needs.
        ValueError: past `memory_limit`, if a basis of your own is not orthonormal, or if no row has
            the total.

    Example:
        >>> model = sq.compile(sq.regions.quad_tree(8, 8), sq.Categorical(17), width=8)
    """
    if isinstance(graph, Circuit):
        if not (inputs is None and width is None and input_width is None and sums is None):
            raise ValueError(
                "A circuit has its own bases and widths, and sums: drop inputs, width and sums."
            )
        circuit = graph
    elif inputs is None or width is None:
        raise ValueError(
            "A region graph needs inputs and a width, as in "
            "sq.compile(graph, sq.Categorical(256), width=16)."
        )
    else:
        circuit = build(
            graph,
            inputs,
            width=width,
            input_width=input_width,
            product=product,
            sums=sums,
            unitary=unitary,
            witnesses=witnesses,
        )
    if total is not None or charges is not None:
        if circuit.blocks:
            raise ValueError("Charges need dense sums. Leave out either total or sums.")
        circuit = conserving(circuit, *state_charges(circuit.bases, charges, total))
    dtype = weight_dtype(circuit, dtype)
    require_sound(circuit, unitary, dtype)
    for basis in dict.fromkeys(circuit.bases):
        if not type(basis).__module__.startswith("squnitary.bases."):
            check_orthonormal(basis, tolerance=1e-6)  # or every probability would be wrong
    require_memory(circuit, dtype, memory_limit)
    if is_concrete(key):
        weights = jax.device_put(_random_stacks(circuit, dtype, generator_of(key)))
    else:
        weights = _traced_stacks(circuit, dtype, jax.random.key_data(key))  # pyright: ignore
    return Model(weights, circuit, unitary)


def generator_of(key: Array | None) -> np.random.Generator:
    """NumPy draws all weights, which saves compiling a random generator for each shape."""
    key = jax.random.key(0) if key is None else key
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def require_memory(circuit: Circuit, dtype: np.dtype, limit: float) -> None:
    """Raise a ValueError if training is estimated to need more than `limit` bytes."""
    estimate = _COPIES * circuit.num_parameters * dtype.itemsize
    stacks = [jax.ShapeDtypeStruct(stack.shape, dtype) for stack in layout_of(circuit).stacks]
    program = Program(stacks, circuit, True)  # pyright: ignore[reportArgumentType]
    estimate += 2 * plan(program, "log_prob", 256).bytes  # the slots, and their cotangents
    if estimate > limit:
        raise ValueError(
            f"Training these {circuit.num_parameters:,} parameters needs about "
            f"{estimate / 2**30:,.3g} GiB, and the limit is {limit / 2**30:,.3g} GiB. "
            "Lower the width, or raise memory_limit."
        )


def _traced_stacks(circuit: Circuit, dtype: np.dtype, key_data: Array) -> tuple[Array, ...]:
    """Drawn on the host too, so that a key gives the same weights under `jit` and `vmap`."""

    def draw(key_data: Array) -> list[np.ndarray]:
        stacks = _random_stacks(circuit, dtype, np.random.default_rng(np.asarray(key_data)))
        # The callback runs on another thread, where 64-bit mode may be off.
        return [stack.view(np.uint32) for stack in stacks]

    shapes = [stack.shape for stack in layout_of(circuit).stacks]
    words = dtype.itemsize // 4
    results = [jax.ShapeDtypeStruct((*s[:2], s[2] * words), np.uint32) for s in shapes]
    stacks = jax.pure_callback(draw, results, key_data, vmap_method="sequential")
    return tuple(stack.view(dtype) for stack in stacks)


def _random_stacks(
    circuit: Circuit, dtype: np.dtype, generator: np.random.Generator
) -> tuple[np.ndarray, ...]:
    real = np.finfo(dtype).dtype
    parts = _planar.count_parts(dtype)
    stacks = []
    for stack in layout_of(circuit).stacks:
        count, rows, columns = stack.shape
        stacks.append(generator.standard_normal((count, rows, columns * parts), real).view(dtype))
    stacks = within_sectors(circuit, stacks)
    for array, stack in zip(stacks, layout_of(circuit).stacks, strict=True):
        _, rows, columns = array.shape
        if stack.is_unitary and rows > columns:  # only free weights are this tall
            array /= np.sqrt(columns * parts, dtype=real)  # for rows of about length 1
        elif stack.is_unitary:  # the blocks of charges may be square in a wide matrix
            orthonormalize(array, is_well_conditioned=columns >= 4 * rows and array.all())
    return within_sectors(circuit, stacks)  # again, for the rounding errors
