"""Run a sweep: one `scan` per stage, over tables of slots.

A slot holds a value near unit scale and an integer exponent: the true vector is value · 2^exponent.
Powers of two rescale exactly, so a chain of any length loses nothing to its scale.

The derivative is the same loops run backwards. It keeps only the slots and recomputes each product,
where differentiating the scans would store every product and copy the slots at every step.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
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
from squnitary.lower.schedule import IDLE, Groups, Stage, Sweep, compact, reads_once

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
    sweep: Sweep, groups: Groups, weights: list[Array], evidence: Evidence
) -> list[tuple[Value, Array]]:
    """`read` each group of nodes from a sweep that needs nothing from another.

    Unless it is being differentiated, the sweep overwrites the slots that it is done with.
    """
    return _results_forward(compact(sweep, groups), groups, weights, evidence)[0]


def _results_forward(
    sweep: Sweep, groups: Groups, weights: list[Array], evidence: Evidence
) -> tuple[list[tuple[Value, Array]], Any]:
    slots: Any = run(sweep, weights, evidence, start(sweep, weights[0].dtype))
    return [_apart(read(sweep, slots, nodes), slots) for nodes in groups], (
        weights,
        evidence,
        slots,
    )


def _results_backward(sweep: Sweep, groups: Groups, saved: Any, cotangents: Any) -> Any:
    weights, evidence, slots = saved
    in_place = reads_once(sweep, groups)
    seeds = slots if in_place else start(replace(sweep, given=()), weights[0].dtype)
    for nodes, (cotangent, _) in zip(groups, cotangents, strict=True):
        seeds = write(sweep, seeds, nodes, cotangent, 0)
    idle = jnp.zeros(2, jnp.int32) + _after(
        cotangents
    )  # must pull nothing back; two keep this a scatter
    tables = jax.tree.map(lambda table: table.at[idle].set(0), seeds.values)
    return backward(sweep, weights, evidence, slots, tables, in_place)[:2]


results.defvjp(_results_forward, _results_backward)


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
    sweep: Sweep,
    weights: list[Array],
    evidence: Evidence,
    slots: Slots,
    seeds: dict[int, Value],
    in_place: bool = False,
) -> tuple[list[Array], Evidence, dict[int, Value]]:
    """Pull cotangents of the slots' values back to the weights, the evidence and every slot.

    `in_place` means that the seeds lie among the values. Where a value has one reader, that
    reader's step is the last to need it, and leaves its cotangent in its slot.
    """
    algebra, bound = _algebra(sweep), _bound(sweep, slots, seeds)

    def retreat(stage: Stage, found: tuple[Any, ...], step: _Step) -> tuple[tuple[Any, ...], None]:
        to_weight, to_evidence, to_slots = found
        width, current = stage.shape.width, slots._replace(values=to_slots) if in_place else slots
        exponent = take(slots.exponents[width], step.result)

        def node(weight: Array, operands: Any) -> Value:
            return _combine(algebra, *_terms(sweep, stage, step, slots, weight, operands), exponent)

        fetched = _fetch(stage, step, weights, evidence, current)
        cotangent = bound(_apart(take(to_slots[width], step.result), slots))
        weight, operands = jax.vjp(node, *fetched)[1](cotangent)
        if isinstance(stage.shape, InputShape):
            to_evidence = _add(to_evidence, step.variable, operands)
        else:
            after = _after(weight) if in_place else 0  # this cotangent needs every operand
            to_slots, update = dict(to_slots), _put if in_place else _add
            for size, index, operand in zip(_widths(stage), step.operands, operands, strict=True):
                to_slots[size] = update(to_slots[size], index + after, operand)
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
    seed, _ = _apart(read(sweep, slots._replace(values=seeds), [sweep.folded.root]), slots)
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
    return _apart((take(weights[stage.fold], step.weight), operands), slots)


def _apart(lanes: Any, slots: Slots) -> Any:
    """What was gathered, computed before its readers.

    A gather of one lane is a slice, which XLA would fuse into its readers. On a CPU that triples
    the time of a product, and forces copies of the table. A branch that is always taken stops it.
    """
    if len(jax.tree.leaves(lanes)[0]) > 1:
        return lanes
    always = next(iter(slots.exponents.values()))[-1, 0] < jnp.iinfo(jnp.int32).max
    return jax.lax.cond(always, lambda: lanes, lambda: jax.tree.map(jnp.zeros_like, lanes))


def _after(tree: Any) -> Array:
    """Zero, once `tree` is computed. Added to an index, it makes a write to a table wait for the
    reads that `tree` needs. Without that order XLA copies the table."""
    return (0 * jax.tree.leaves(tree)[0].ravel()[0].real).astype(jnp.int32)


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
    return Slots(
        slots.values | {width: _put(slots.values[width], index, value)},
        slots.exponents | {width: _put(slots.exponents[width], index, exponent)},
    )


def _put(tree: Any, index: Any, update: Any) -> Any:
    return jax.tree.map(lambda t, u: t.at[index].set(u, mode="promise_in_bounds"), tree, update)


def _add(tree: Any, index: Array, update: Any) -> Any:
    return jax.tree.map(lambda t, u: t.at[index].add(u, mode="promise_in_bounds"), tree, update)
