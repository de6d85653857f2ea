"""log Z the usual way, from the squared circuit with its weights W ⊗ conj(W) written out.

The square has a layer for each pair of layers. Its weights are formed in batches, straight from the
model's stacks, so that the program's size follows the number of shapes and the baseline is fair.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.lower.layout import layout_of
from squnitary.circuit.ir import Circuit
from squnitary.circuit.square import Squared, square
from squnitary.models import Model


class _Operand(NamedTuple):
    """A band of rows in some members of one of the model's stacks."""

    stack: int
    start: int
    stop: int


class _Batch(NamedTuple):
    """Layers of the square whose weights come from one batched product."""

    layer: int  # any one of them
    operands: tuple[_Operand | None, ...]
    members: np.ndarray  # (3, layers): the place of each in the squared stack, and of its operands


def materialised_log_norm(model: Model) -> Array:
    """log Z of a structured model, by squaring it. It can be jitted and differentiated.

    This is the baseline that unitarity does away with. `model.log_norm()` gives the same number
    from Gram matrices, for far less: a Kronecker sum of width K has K⁶ weights in the square.

    Raises:
        CircuitError: The model is not structured.
        ValueError: The square would be too large.

    Example:
        >>> gradient = jax.grad(sq.networks.materialised_log_norm)(model)
    """
    model = model.to_dense()
    squared, recipe = _recipe(model.circuit)
    with jax.default_matmul_precision("highest"):
        stacks = tuple(
            jnp.concatenate([_form(squared, band, model.weights) for band in bands], axis=1)
            for bands in recipe
        )
    integral = Model(stacks, squared.circuit, unitary=False)
    return integral.log_amplitude(np.zeros((1, model.num_variables)))[0].real


def _form(squared: Squared, batches: list[_Batch], stacks: Sequence[Array]) -> Array:
    """One band of a stack of the square, with its members in the stack's order."""
    pieces = []
    for layer, operands, (_, *members) in batches:
        a, b = (
            None if operand is None else stacks[operand.stack][rows, operand.start : operand.stop]
            for operand, rows in zip(operands, members, strict=True)
        )
        pieces.append(squared.weight(layer, a, b))
    if len(pieces) == 1:
        return pieces[0]
    return jnp.concatenate(pieces)[np.argsort(np.concatenate([b.members[0] for b in batches]))]


@lru_cache(maxsize=8)
def _recipe(circuit: Circuit) -> tuple[Squared, list[list[list[_Batch]]]]:
    """The integrated square, and the batches that make each band of each of its stacks."""
    squared = square(circuit, range(circuit.num_variables))
    stacks = layout_of(squared.circuit).stacks
    by_stack = (zip(*stack.members, strict=True) for stack in stacks)
    return squared, [[_batches(circuit, squared, band) for band in bands] for bands in by_stack]


def _batches(circuit: Circuit, squared: Squared, layers: Sequence[int]) -> list[_Batch]:
    """Group one band's layers by the stacks and rows that their two factors come from."""
    places = layout_of(circuit).places
    groups = defaultdict(list)
    for member, layer in enumerate(layers):
        factors = [
            None if factor is None else places.get(factor) for factor in squared.pairs[layer]
        ]
        operands = tuple(p and _Operand(p.stack, p.start, p.stop) for p in factors)
        members = [place.member if place else 0 for place in factors]
        columns = squared.columns[layer].tobytes() if layer in squared.columns else None
        groups[operands, columns].append((layer, member, *members))
    return [
        _Batch(rows[0][0], operands, np.array(rows).T[1:]) for (operands, _), rows in groups.items()
    ]
