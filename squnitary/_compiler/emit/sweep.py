"""Run a sweep: one `scan` per stage.

The derivative is the same loops run backwards. It keeps only the slots and recomputes each product,
where differentiating the scans would store every product and copy the slots at every step.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit import vectors
from squnitary._compiler.emit.evidence import Evidence
from squnitary._compiler.emit.slots import (
    Slots,
    Value,
    add,
    after,
    algebra_of,
    apart,
    put,
    read,
    start,
    take,
    write,
)
from squnitary._compiler.emit.steps import Step, advance, fetch, operand_widths, recompute, steps_of
from squnitary._compiler.lower.nodes import InputShape
from squnitary._compiler.lower.schedule import Groups, Stage, Sweep, compact, reads_once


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


def _forward(sweep: Sweep, weights: list[Array], evidence: Evidence, slots: Slots) -> Slots:
    algebra = algebra_of(sweep)

    def body(stage: Stage, slots: Slots, step: Step) -> tuple[Slots, None]:
        weight, operands = fetch(stage, step, weights[stage.fold], evidence, slots)
        return advance(sweep, stage, step, slots, algebra.prepare(weight), operands), None

    for stage in sweep.stages:
        slots, _ = jax.lax.scan(partial(body, stage), slots, steps_of(sweep, stage))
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
    algebra, bound = algebra_of(sweep), _bound(sweep, slots, seeds)

    def retreat(stage: Stage, found: tuple[Any, ...], step: Step) -> tuple[tuple[Any, ...], None]:
        to_weight, to_evidence, to_slots = found
        width, current = stage.shape.width, slots._replace(values=to_slots) if in_place else slots

        def node(weight: Array, operands: Any) -> Value:
            return recompute(sweep, stage, step, slots, algebra.prepare(weight), operands)

        fetched = fetch(stage, step, weights[stage.fold], evidence, current)
        cotangent = bound(apart(take(to_slots[width], step.result), slots))
        weight, operands = jax.vjp(node, *fetched)[1](cotangent)
        if isinstance(stage.shape, InputShape):
            to_evidence = add(to_evidence, step.variable, operands)
        else:
            wait = after(weight) if in_place else 0  # this cotangent needs every operand
            to_slots, update = dict(to_slots), put if in_place else add
            for size, index, operand in zip(
                operand_widths(stage), step.operands, operands, strict=True
            ):
                to_slots[size] = update(to_slots[size], index + wait, operand)
        return (add(to_weight, step.weight, weight), to_evidence, to_slots), None

    to_weights, to_evidence = jax.tree.map(jnp.zeros_like, (weights, evidence))
    for stage in reversed(sweep.stages):
        (to_weights[stage.fold], to_evidence, seeds), _ = jax.lax.scan(
            partial(retreat, stage),
            (to_weights[stage.fold], to_evidence, seeds),
            steps_of(sweep, stage),
            reverse=True,
        )
    return to_weights, to_evidence, seeds


def _bound(sweep: Sweep, slots: Slots, seeds: dict[int, Value]) -> Callable[[Value], Value]:
    if sweep.clip is None:
        return lambda cotangent: cotangent
    seed, _ = apart(read(sweep, slots._replace(values=seeds), [sweep.folded.root]), slots)
    return vectors.bound(sweep.clip, seed)


def _run_forward(
    sweep: Sweep, weights: list[Array], evidence: Evidence, slots: Slots
) -> tuple[Slots, Any]:
    slots = _forward(sweep, weights, evidence, slots)
    return slots, (weights, evidence, slots)


def _run_backward(sweep: Sweep, saved: Any, cotangent: Slots) -> tuple[Any, ...]:
    weights, evidence, slots = saved
    to_weights, to_evidence, to_slots = backward(sweep, weights, evidence, slots, cotangent.values)
    return to_weights, to_evidence, Slots(to_slots, cotangent.exponents)


def _results_forward(
    sweep: Sweep, groups: Groups, weights: list[Array], evidence: Evidence
) -> tuple[list[tuple[Value, Array]], Any]:
    slots: Any = run(sweep, weights, evidence, start(sweep, weights[0].dtype))
    found = [apart(read(sweep, slots, nodes), slots) for nodes in groups]
    return found, (weights, evidence, slots)


def _results_backward(sweep: Sweep, groups: Groups, saved: Any, cotangents: Any) -> Any:
    weights, evidence, slots = saved
    in_place = reads_once(sweep, groups)
    seeds = slots if in_place else start(replace(sweep, given=()), weights[0].dtype)
    for nodes, (cotangent, _) in zip(groups, cotangents, strict=True):
        seeds = write(sweep, seeds, nodes, cotangent, 0)
    # Idle lanes must pull nothing back. Two indices keep this a scatter, which is done in place.
    idle = jnp.zeros(2, jnp.int32) + after(cotangents)
    tables = jax.tree.map(lambda table: table.at[idle].set(0), seeds.values)
    return backward(sweep, weights, evidence, slots, tables, in_place)[:2]


run.defvjp(_run_forward, _run_backward)
results.defvjp(_results_forward, _results_backward)
