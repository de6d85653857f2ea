"""The arithmetic of free weights in training: vectors and Gram matrices, step by step together.

A weight's whole gradient, that of log |ψ|² − log Z, is then known at its own step.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit.arithmetic import Arithmetic, Backward, Given
from squnitary._compiler.emit.grams import Grams
from squnitary._compiler.emit.steps import Step
from squnitary._compiler.emit.vectors import Vectors
from squnitary._compiler.lower.nodes import Shape
from squnitary._compiler.lower.schedule import Sweep

_HALVES = (Vectors(), Grams())


@dataclass(frozen=True)
class Normalised(Arithmetic):
    """Slots, roots and cotangents are pairs. The costs are the vectors', which grow with rows."""

    def slot_size(self, shape: Shape) -> int:
        return Vectors().slot_size(shape)

    def flops(self, shape: Shape) -> int:
        return Vectors().flops(shape)

    def scratch(self, shape: Shape) -> int:
        return Vectors().scratch(shape)

    def start(self, sweep: Sweep, given: Given, dtype: jnp.dtype) -> Any:
        return [half.start(sweep, given, dtype) for half in _HALVES]

    def forward_step(self, step: Step, weight: Array, given: Given, slots: Any) -> Any:
        pairs = zip(_HALVES, slots, strict=True)
        return [half.forward_step(step, weight, given, own) for half, own in pairs]

    def root(self, sweep: Sweep, given: Given, slots: Any) -> Any:
        return [half.root(sweep, given, own) for half, own in zip(_HALVES, slots, strict=True)]

    def log_mass(self, root: Any) -> Array:
        amplitude, norm = root
        return Vectors().log_mass(amplitude) - Grams().log_mass(norm)

    def seed(
        self, sweep: Sweep, given: Given, slots: Any, to_root: Any, to_given: Given | None
    ) -> Backward:
        states = [
            half.seed(sweep, given, own, to_own, None)
            for half, own, to_own in zip(_HALVES, slots, to_root, strict=True)
        ]
        return _join(states, to_given)

    def backward_step(
        self, step: Step, weight: Array, given: Given, state: Backward
    ) -> tuple[Array, Backward]:
        vectors = Backward(state.slots[0], state.cotangents[0], state.root[0], state.to_given)
        grams = Backward(state.slots[1], state.cotangents[1], state.root[1], None)
        by_rows, vectors = Vectors().backward_step(step, weight, given, vectors)
        by_norm, grams = Grams().backward_step(step, weight, given, grams)
        return by_rows + by_norm, _join([vectors, grams], vectors.to_given)


def _join(states: list[Backward], to_given: Given | None) -> Backward:
    return Backward(
        [state.slots for state in states],
        [state.cotangents for state in states],
        [state.root for state in states],
        to_given,
    )
