"""One training step of a divided tree, or of a mixture of them, as each worker takes it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from squnitary._compiler.emit import sweep
from squnitary._compiler.emit.arithmetic import Backward
from squnitary._compiler.emit.scaled import log_mass, log_sum
from squnitary._compiler.emit.steps import Route, whole_route
from squnitary._compiler.emit.sweep import Store
from squnitary._compiler.parallel import passes
from squnitary._compiler.parallel.passes import StepRows, Tree
from squnitary._compiler.queries.loss import LossSums, loss_sums

Trees = tuple[Tree, ...]  # one for each component


class Share(NamedTuple):
    """What a worker trains. A store holds planar weights, and the rule's state for them."""

    trees: list[list[Store]]  # by component and fold
    amplitudes: Store | None  # of a mixture; every worker trains its own copy


class Scratch(NamedTuple):
    """One component's large arrays. They pass from step to step, since fresh memory is slow."""

    slots: Any
    cotangents: Any  # None where they overwrite the slots
    borders: Any  # the leading slots of every worker, on a further first axis


class Programs(NamedTuple):
    """The passes, without their static arguments."""

    forward: list[Callable[..., Any]]  # by component
    root_step: Callable[..., Any]
    backward: list[list[Callable[..., Any]]]  # by component and stage

    @classmethod
    def uncompiled(cls, trees: Trees) -> "Programs":
        forward = [partial(passes.forward, tree) for tree in trees]
        backward = [[partial(passes.backward, tree, s) for s in tree.stages] for tree in trees]
        return cls(forward, partial(root_step, trees), backward)


class Routes(NamedTuple):
    """By component and stage."""

    forest: list[list[Route]]
    top: list[list[Route]]


def train_step(
    trees: Trees,
    programs: Programs,
    all_gather: Callable[[Any], Any],
    routes: Routes,
    worker: tuple[Share, list[Scratch]],
    rows: StepRows,
) -> tuple[tuple[Share, list[Scratch]], LossSums]:
    """`all_gather` is the workers' one meeting."""
    share, scratches = worker
    stores = [list(own) for own in share.trees]

    def forward(number: int, slots: Any, borders: Any, route: list[Route]) -> tuple[Any, Any]:
        weights = [weight for weight, _ in stores[number]]
        return programs.forward[number](slots, borders, weights, route, rows)

    # A forest reads nothing from the border. It takes the old one so as to share a program.
    forests = [forward(n, s.slots, s.borders, routes.forest[n]) for n, s in enumerate(scratches)]
    borders = all_gather([border for _, border in forests])
    slots = [forward(n, own, borders[n], routes.top[n])[0] for n, (own, _) in enumerate(forests)]

    spent = [scratch.cotangents for scratch in scratches]
    roots, amplitudes, sums = programs.root_step(
        root_stores(trees, share), share.amplitudes, slots, spent, rows
    )
    scratches = []
    for number, (tree, (root_store, state)) in enumerate(zip(trees, roots, strict=True)):
        own = stores[number]
        own[tree.root_stage.fold] = root_store
        for route in (routes.top[number], routes.forest[number]):
            for index, stage in reversed(list(enumerate(tree.stages))):
                backward = programs.backward[number][index]
                own[stage.fold], state = backward(own[stage.fold], state, route[index], rows)
        scratches.append(_scratch(state, borders[number]))
    return (Share(stores, amplitudes), scratches), sums


def root_stores(trees: Trees, share: Share) -> list[Store]:
    return [own[tree.root_stage.fold] for tree, own in zip(trees, share.trees, strict=True)]


def blank_scratches(trees: Trees, dtype: Any) -> list[Scratch]:
    scratches = []
    for tree in trees:
        slots, borders = passes.blank_slots(tree, dtype)
        has_own_cotangents = not tree.sweep.arithmetic.overwrites_slots
        scratches.append(Scratch(slots, slots if has_own_cotangents else None, borders))
    return scratches


def root_step(
    trees: Trees,
    stores: list[Store],
    amplitudes: Store | None,
    slots: list[Any],
    spent: list[Any],
    rows: StepRows,
) -> tuple[list[tuple[Store, Backward]], Store | None, LossSums]:
    """Go up to the roots, find the loss, and take the first step back.

    `spent` are the last step's cotangents. They are not read, but lend their memory to the new.
    """
    routes = [whole_route(tree.sweep, tree.root_stage) for tree in trees]
    filled = [
        sweep.forward_stage(tree.sweep, tree.root_stage, route, store[0], rows.given, own)
        for tree, route, store, own in zip(trees, routes, stores, slots, strict=True)
    ]
    pairs = zip(trees, filled, strict=True)
    roots = [tree.sweep.arithmetic.root(tree.sweep, rows.given, own) for tree, own in pairs]
    weight = None if amplitudes is None else amplitudes[0]
    _, pull_back, sums = jax.vjp(partial(_loss, trees, rows), roots, weight, has_aux=True)
    sums = trees[0].sum_over_rows(sums)
    to_roots, gradient = pull_back(sums.row_weight)
    if amplitudes is not None:
        rule = trees[0].rule_at(rows.rate)
        update, state = rule.update(trees[0].sum_over_rows(gradient), amplitudes[1], weight)
        amplitudes = amplitudes[0] + jnp.asarray(update), state
    results = []
    for tree, route, store, own, seed in zip(trees, routes, stores, filled, to_roots, strict=True):
        state = tree.sweep.arithmetic.seed(tree.sweep, rows.given, own, seed, None)
        results.append(passes.backward(tree, tree.root_stage, store, state, route, rows))
    return results, amplitudes, sums


def _loss(
    trees: Trees, rows: StepRows, roots: list[Any], amplitudes: Array | None
) -> tuple[Array, LossSums]:
    pairs = zip(trees, roots, strict=True)
    logs = jnp.stack([tree.sweep.arithmetic.log_mass(root) for tree, root in pairs])
    if amplitudes is not None:
        logs += log_mass(jnp.square(amplitudes).sum(0)).T
    sums = loss_sums(log_sum(logs), rows.counted)
    return sums.total, sums


def _scratch(state: Backward, borders: Any) -> Scratch:
    if not jax.tree.leaves(state.slots):
        return Scratch(state.cotangents, None, borders)
    return Scratch(state.slots, state.cotangents, borders)
