"""Run a sweep: one `scan` per stage, over tables of slots.

A slot holds a value near unit scale and an integer exponent: the true vector is value · 2^exponent.
Powers of two rescale exactly, so a chain of any length loses nothing to its scale.

The derivative is the same loops run backwards. It keeps only the slots and recomputes each product,
where differentiating the scans would store every product and copy the slots at every step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary.emit import densities, vectors
from squnitary.emit.evidence import Evidence
from squnitary.emit.planar import power_of_two
from squnitary.emit.weights import split_terms
from squnitary.lower.nodes import ONE, InputShape
from squnitary.lower.schedule import IDLE, Stage, Sweep, compact

Value = Any  # a planar vector or a Density, with a leading axis of lanes or slots


class Slots(NamedTuple):
    values: dict[int, Value]  # by width
    exponents: dict[int, Array]  # by width: (slots, rows)


class _Step(NamedTuple):
    """Indices, one per lane."""

    weight: Any
    result: Any
    variable: Any
    operands: list[Any]


def start(sweep: Sweep, dtype: jnp.dtype) -> Slots:
    """Empty slots, but for the constant `ONE`."""
    algebra = _algebra(sweep)
    slots = Slots(
        {w: algebra.blank(count, w, sweep.rows, dtype) for w, count in sweep.counts.items()},
        {w: jnp.zeros((count, sweep.rows), jnp.int32) for w, count in sweep.counts.items()},
    )
    if ONE not in sweep.given:
        return slots
    one = vectors.blank(1, sweep.folded.widths[ONE], 1, dtype).at[:, 0, 0].set(1)
    return write(sweep, slots, [ONE], one if algebra is vectors else densities.from_planar(one), 0)


def read(sweep: Sweep, slots: Slots, nodes: Sequence[int]) -> tuple[Value, Array]:
    """The values and exponents of nodes of one width."""
    width, index = sweep.folded.widths[nodes[0]], np.array([sweep.slots[n] for n in nodes])
    return take((slots.values[width], slots.exponents[width]), index)


def write(
    sweep: Sweep, slots: Slots, nodes: Sequence[int], value: Value, exponent: Array | int
) -> Slots:
    width, index = sweep.folded.widths[nodes[0]], np.array([sweep.slots[n] for n in nodes])
    return _store(slots, width, index, value, exponent)


def take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda array: array.at[index].get(mode="promise_in_bounds"), tree)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def run(sweep: Sweep, weights: list[Array], evidence: Evidence, slots: Slots) -> Slots:
    """Fill the slots of the sweep's nodes, given those of the nodes that it only reads."""
    return _forward(sweep, weights, evidence, slots)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def results(
    sweep: Sweep, groups: tuple[tuple[int, ...], ...], weights: list[Array], evidence: Evidence
) -> list[tuple[Value, Array]]:
    """`read` each group of nodes from a sweep that needs nothing from another.

    Unless it is being differentiated, the sweep overwrites the slots that it is done with.
    """
    return _results(compact(sweep, groups), groups, weights, evidence)


def _results(
    sweep: Sweep, groups: tuple[tuple[int, ...], ...], weights: list[Array], evidence: Evidence
) -> list[tuple[Value, Array]]:
    slots: Any = run(sweep, weights, evidence, start(sweep, weights[0].dtype))
    return [read(sweep, slots, nodes) for nodes in groups]


results.defvjp(
    lambda sweep, groups, *inputs: jax.vjp(partial(_results, sweep, groups), *inputs),
    lambda sweep, groups, pull, cotangent: pull(cotangent),
)


def _forward(sweep: Sweep, weights: list[Array], evidence: Evidence, slots: Slots) -> Slots:
    algebra = _algebra(sweep)

    def advance(stage: Stage, slots: Slots, step: _Step) -> tuple[Slots, None]:
        terms, exponents = _terms(
            sweep, stage, step, slots, *_fetch(stage, step, weights, evidence, slots)
        )
        exponent = vectors.common_exponent([algebra.magnitude(term) for term in terms], exponents)
        value = _combine(algebra, terms, exponents, exponent)
        return _store(slots, stage.shape.width, step.result, value, exponent), None

    for stage in sweep.stages:
        slots, _ = jax.lax.scan(partial(advance, stage), slots, _steps(sweep, stage))
    return slots


def backward(
    sweep: Sweep, weights: list[Array], evidence: Evidence, slots: Slots, seeds: dict[int, Value]
) -> tuple[list[Array], Evidence, dict[int, Value]]:
    """Pull cotangents of the slots' values back to the weights, the evidence and every slot."""
    algebra, bound = _algebra(sweep), _bound(sweep, slots, seeds)

    def retreat(stage: Stage, found: tuple[Any, ...], step: _Step) -> tuple[tuple[Any, ...], None]:
        to_weight, to_evidence, to_slots = found
        width = stage.shape.width
        exponent = take(slots.exponents[width], step.result)

        def node(weight: Array, operands: Any) -> Value:
            return _combine(algebra, *_terms(sweep, stage, step, slots, weight, operands), exponent)

        _, pull = jax.vjp(node, *_fetch(stage, step, weights, evidence, slots))
        weight, operands = pull(bound(take(to_slots[width], step.result)))
        if isinstance(stage.shape, InputShape):
            to_evidence = _add(to_evidence, step.variable, operands)
        else:
            to_slots = dict(to_slots)
            for size, index, operand in zip(_widths(stage), step.operands, operands, strict=True):
                to_slots[size] = _add(to_slots[size], index, operand)
        return (_add(to_weight, step.weight, weight), to_evidence, to_slots), None

    to_weights, to_evidence = jax.tree.map(jnp.zeros_like, (weights, evidence))
    for stage in reversed(sweep.stages):
        (to_weights[stage.fold], to_evidence, seeds), _ = jax.lax.scan(
            partial(retreat, stage),
            (to_weights[stage.fold], to_evidence, seeds),
            _steps(sweep, stage),
            reverse=True,
        )
    return to_weights, to_evidence, seeds


def _run_forward(
    sweep: Sweep, weights: list[Array], evidence: Evidence, slots: Slots
) -> tuple[Slots, Any]:
    slots = _forward(sweep, weights, evidence, slots)
    return slots, (weights, evidence, slots)


def _run_backward(sweep: Sweep, saved: Any, cotangent: Slots) -> tuple[Any, ...]:
    weights, evidence, slots = saved
    to_weights, to_evidence, to_slots = backward(sweep, weights, evidence, slots, cotangent.values)
    return to_weights, to_evidence, Slots(to_slots, cotangent.exponents)


run.defvjp(_run_forward, _run_backward)


def _bound(sweep: Sweep, slots: Slots, seeds: dict[int, Value]) -> Callable[[Value], Value]:
    """Shorten each row's cotangent to `clip` times the root's. All values are near unit scale."""
    if sweep.clip is None:
        return lambda cotangent: cotangent
    seed, _ = read(sweep, slots._replace(values=seeds), [sweep.folded.root])
    limit = sweep.clip * vectors.magnitude(seed)

    def bound(cotangent: Array) -> Array:
        size = vectors.magnitude(cotangent)
        return vectors.scale(cotangent, jnp.where(size > limit, limit / size, 1))

    return bound


def _algebra(sweep: Sweep) -> ModuleType:
    return vectors if sweep.algebra == "vectors" else densities


def _widths(stage: Stage) -> list[int]:
    terms = () if isinstance(stage.shape, InputShape) else stage.shape.terms
    return [width for term in terms for width in (term.left, term.right)]


def _steps(sweep: Sweep, stage: Stage) -> _Step:
    folded, slots = sweep.folded, sweep.slots
    idle = [0] * (3 + len(_widths(stage)))

    def lane(index: int) -> list[int]:
        if index == IDLE:
            return idle
        node = folded.nodes[index]
        operands = (slots[operand] for operand in node.operands)
        return [folded.places[index][1], slots[index], node.variable or 0, *operands]

    table = np.array([[lane(index) for index in step] for step in stage.steps], np.int32)
    weight, result, variable, *operands = np.moveaxis(table, -1, 0)
    return _Step(weight, result, variable, operands)


def _fetch(
    stage: Stage, step: _Step, weights: list[Array], evidence: Evidence, slots: Slots
) -> tuple[Array, Any]:
    if isinstance(stage.shape, InputShape):
        operands = take(evidence, step.variable)
    else:
        pairs = zip(_widths(stage), step.operands, strict=True)
        operands = [take(slots.values[width], index) for width, index in pairs]
    fetched = take(weights[stage.fold], step.weight), operands
    if len(step.weight) > 1:
        return fetched
    # A gather of one lane is a slice. XLA would fuse it into the products, which then run three
    # times slower on a CPU. A branch that is always taken keeps them apart.
    never = partial(jax.tree.map, jnp.zeros_like, fetched)
    return jax.lax.cond(step.weight[0] >= 0, lambda: fetched, never)


def _terms(
    sweep: Sweep, stage: Stage, step: _Step, slots: Slots, weight: Array, operands: Any
) -> tuple[list[Value], list[Array]]:
    """Each term of the step's nodes, and its exponent."""
    algebra, shape = _algebra(sweep), stage.shape
    if isinstance(shape, InputShape):
        value, exponent = algebra.leaf(shape.basis, weight, operands)
        return [value], [exponent]
    pairs = zip(_widths(stage), step.operands, strict=True)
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


def _store(slots: Slots, width: int, index: Any, value: Value, exponent: Array | int) -> Slots:
    def put(table: Array, new: Array | int) -> Array:
        return table.at[index].set(new, mode="promise_in_bounds")

    return Slots(
        slots.values | {width: jax.tree.map(put, slots.values[width], value)},
        slots.exponents | {width: put(slots.exponents[width], exponent)},
    )


def _add(tree: Any, index: Array, update: Any) -> Any:
    return jax.tree.map(lambda t, u: t.at[index].add(u, mode="promise_in_bounds"), tree, update)
