"""One step of a loop: what its lanes read, and the values that they compute."""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.emit import vectors
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.planar import power_of_two
from squnitary._compiler.emit.slots import Slots, Value, algebra_of, apart, store, take
from squnitary._compiler.emit.weights import split_terms
from squnitary._compiler.lower.nodes import InputShape
from squnitary._compiler.lower.schedule import IDLE, Stage, Sweep


class Step(NamedTuple):
    """Indices, one per lane."""

    weight: Any
    result: Any
    variable: Any
    operands: list[Any]


def steps_of(sweep: Sweep, stage: Stage) -> Step:
    folded, slots = sweep.folded, sweep.slots
    idle = [0] * (3 + len(operand_widths(stage)))

    def lane(index: int) -> list[int]:
        if index == IDLE:
            return idle
        node = folded.nodes[index]
        operands = (slots[operand] for operand in node.operands)
        return [folded.places[index][1], slots[index], node.variable or 0, *operands]

    table = np.array([[lane(index) for index in step] for step in stage.steps], np.int32)
    weight, result, variable, *operands = np.moveaxis(table, -1, 0)
    return Step(weight, result, variable, operands)


def operand_widths(stage: Stage) -> list[int]:
    terms = () if isinstance(stage.shape, InputShape) else stage.shape.terms
    return [width for term in terms for width in (term.left, term.right)]


def advance(
    sweep: Sweep, stage: Stage, step: Step, slots: Slots, weight: Array, operands: Any
) -> Slots:
    """Fill the slots of the step's nodes. `weight` is in the form that the algebra multiplies."""
    algebra = algebra_of(sweep)
    terms, exponents = _terms(sweep, stage, step, slots, weight, operands)
    exponent = vectors.common_exponent([algebra.magnitude(term) for term in terms], exponents)
    value = _combine(algebra, terms, exponents, exponent)
    return store(slots, stage.shape.width, step.result, value, exponent)


def recompute(
    sweep: Sweep, stage: Stage, step: Step, slots: Slots, weight: Array, operands: Any
) -> Value:
    """The values that `advance` stored, as a function to differentiate."""
    exponent = take(slots.exponents[stage.shape.width], step.result)
    return _combine(
        algebra_of(sweep), *_terms(sweep, stage, step, slots, weight, operands), exponent
    )


def fetch(
    stage: Stage, step: Step, weights: Array, evidence: Evidence, slots: Slots
) -> tuple[Array, Any]:
    if isinstance(stage.shape, InputShape):
        operands = take(evidence, step.variable)
    else:
        pairs = zip(operand_widths(stage), step.operands, strict=True)
        operands = [take(slots.values[width], index) for width, index in pairs]
    return apart((take(weights, step.weight), operands), slots)


def _terms(
    sweep: Sweep, stage: Stage, step: Step, slots: Slots, weight: Array, operands: Any
) -> tuple[list[Value], list[Array]]:
    """Each term of the step's nodes, and its exponent."""
    algebra, shape = algebra_of(sweep), stage.shape
    if isinstance(shape, InputShape):
        value, exponent = algebra.leaf(shape.basis, weight, operands)
        return [value], [exponent]
    pairs = zip(operand_widths(stage), step.operands, strict=True)
    exponents = [take(slots.exponents[width], index) for width, index in pairs]
    parts = zip(
        shape.terms,
        split_terms(weight, shape),
        operands[::2],
        operands[1::2],
        stage.purity,
        strict=True,
    )
    return (
        [algebra.term(term.product, w, a, b, purity) for term, w, a, b, purity in parts],
        [a + b for a, b in zip(exponents[::2], exponents[1::2], strict=True)],
    )


def _combine(
    algebra: ModuleType, terms: list[Value], exponents: list[Array], exponent: Array
) -> Value:
    dtype = jnp.finfo(jax.tree.leaves(terms)[0].dtype).dtype
    pairs = zip(terms, exponents, strict=True)
    return algebra.total([algebra.scale(t, power_of_two(e - exponent, dtype)) for t, e in pairs])
