"""The dividing pass: a tree becomes a forest for each worker, and a small top above them.

A worker is a CPU core or a device. Forests share no weights and no values, so they train side by
side. Each worker also trains its own copy of the top, so workers meet only once in a step: at the
border, to exchange the values of their forests' roots.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from squnitary._compiler.lower.folds import Folded, runs
from squnitary._compiler.lower.layout import layout_of
from squnitary._compiler.lower.schedule import (
    MAX_BLOCK_SIZE,
    Stage,
    Sweep,
    best_lanes,
    in_steps,
    node_work,
    row_size,
)
from squnitary._compiler.lower.slots import IDLE, SlotMap
from squnitary._compiler.lower.targets import Costs, Target

MIN_WORK = 1 << 27  # FLOPs in a forest: below this, calls from Python cost more than they gain
MIN_EFFICIENCY = 0.7  # the fraction of a step for which the workers must do work of their own
_MAX_TREES = 8  # in a forest
_TOP = -1  # the owner of the top's nodes


@dataclass(frozen=True, eq=False)
class Division:
    """Sweeps with the same stages, lanes and sizes, so that one compiled program runs them all.

    The last stage is the root alone.
    """

    forests: tuple[Sweep, ...]
    top: Sweep
    members: tuple[tuple[tuple[int, ...], ...], ...]  # by worker and fold: indices in the stack
    border: dict[int, list[int]]  # width -> for each leading slot, the worker that fills it


class _Cut(NamedTuple):
    work: int  # of the busiest worker, the top included
    top: list[int]
    roots: list[list[int]]  # of each forest


def divide_among_cores(
    folded: Folded, costs: Costs, rows: int, target: Target, cores: int
) -> Division | None:
    """As `divide`, among as many of the cores as gain."""
    workers = min(cores, _subtree_work(folded, costs, rows)[-1] // MIN_WORK)
    while workers > 1:
        division = divide(folded, costs, rows, target, workers)
        if division is not None:
            return division
        workers = 3 * workers // 4
    return None


@lru_cache(maxsize=16)
def divide(
    folded: Folded, costs: Costs, rows: int, target: Target, workers: int
) -> Division | None:
    """None unless the circuit is a tree of whole matrices, its slots fit, and the cut is even."""
    if rows * row_size(folded, costs) > MAX_BLOCK_SIZE or not _is_divisible(folded):
        return None
    work = _subtree_work(folded, costs, rows)
    cut = _best_cut(folded, work, workers)
    if work[-1] < MIN_EFFICIENCY * workers * cut.work:
        return None
    owners = _owners(folded, cut)
    slots, border = _slots(folded, cut, owners)
    places, members = _weights(folded, owners, workers)
    local = replace(folded, places=places)
    stages = _stages(local, costs, rows, target, owners, workers)
    top, *forests = [Sweep(local, costs, target, rows, own, slots) for own in stages]
    return Division(tuple(forests), top, members, border)


def _is_divisible(folded: Folded) -> bool:
    """Whether it is a tree with a sum, and each fold is the stack of the same number."""
    stacks = layout_of(folded.circuit).stacks
    expected = [((shape,), [number]) for number, (shape, _) in enumerate(folded.folds)]
    actual = [
        (stack.shapes, [source.stack for source in fold.sources])
        for stack, fold in zip(stacks, folded.folds, strict=False)
    ]
    return folded.is_tree and bool(folded.nodes[-1].terms) and actual == expected


def _subtree_work(folded: Folded, costs: Costs, rows: int) -> list[int]:
    """For each node and all below it: three passes over the rows, and the optimiser's products."""
    own = [
        3 * node_work(shape, costs, rows) + 3 * 8 * shape.width**2 * shape.columns
        for shape, _ in folded.folds
    ]
    work = [0]
    for node in folded.computed:
        below = sum(work[operand] for operand in folded.nodes[node].operands)
        work.append(own[folded.places[node][0]] + below)
    return work


def _best_cut(folded: Folded, work: list[int], workers: int) -> _Cut:
    """Split the heaviest subtree again and again, and deal the subtrees to the idlest workers."""
    cuts = []
    top: list[int] = []
    subtrees = [folded.root]
    while len(subtrees) < _MAX_TREES * workers and folded.nodes[subtrees[0]].operands:
        heaviest, *others = subtrees
        top = [*top, heaviest]
        subtrees = sorted([*others, *folded.nodes[heaviest].operands], key=lambda n: -work[n])
        loads = [0] * workers
        roots: list[list[int]] = [[] for _ in range(workers)]
        for subtree in subtrees:
            idlest = loads.index(min(loads))
            loads[idlest] += work[subtree]
            roots[idlest].append(subtree)
        cuts.append(_Cut(work[-1] - sum(loads) + max(loads), top, roots))
    return min(cuts, key=lambda cut: cut.work)


def _owners(folded: Folded, cut: _Cut) -> dict[int, int]:
    """For each node, its worker or `_TOP`."""
    owners = dict.fromkeys(cut.top, _TOP)
    for worker, roots in enumerate(cut.roots):
        owners.update(dict.fromkeys(roots, worker))
    for node in reversed(folded.computed):
        for operand in folded.nodes[node].operands:
            owners.setdefault(operand, owners[node])
    return owners


def _slots(
    folded: Folded, cut: _Cut, owners: dict[int, int]
) -> tuple[SlotMap, dict[int, list[int]]]:
    """A worker's tables hold the border, then the top, then its own sums and inputs."""
    of_node = {IDLE: 0}
    border = {folded.widths[node]: [0] for node in folded.computed}
    for worker, roots in enumerate(cut.roots):
        for node in roots:
            of_node[node] = len(border[folded.widths[node]])
            border[folded.widths[node]].append(worker)
    shared = {width: len(workers) for width, workers in border.items()}
    for node in cut.top:
        of_node[node] = shared[folded.widths[node]]
        shared[folded.widths[node]] += 1
    used = [dict(shared) for _ in cut.roots]

    def assign(nodes: Iterable[int]) -> dict[int, int]:
        """Gives the length of the longest table of each width."""
        for node in nodes:
            of_node[node] = used[owners[node]][folded.widths[node]]
            used[owners[node]][folded.widths[node]] += 1
        return {width: max(own[width] for own in used) for width in shared}

    rest = [node for node in folded.computed if node not in of_node]
    sum_counts = assign(node for node in rest if folded.nodes[node].terms)
    used = [dict(sum_counts) for _ in cut.roots]
    counts = assign(node for node in rest if not folded.nodes[node].terms)
    return SlotMap(of_node, counts, sum_counts), border


def _weights(
    folded: Folded, owners: dict[int, int], workers: int
) -> tuple[dict[int, tuple[int, int]], tuple[tuple[tuple[int, ...], ...], ...]]:
    """Each node's place among its worker's weights, and those weights' indices in the stacks."""
    members: list[list[list[int]]] = [[[] for _ in folded.folds] for _ in range(workers)]
    places = {}
    # The top comes first, so that its places are the same for every worker.
    for node in sorted(folded.computed, key=lambda node: owners[node] != _TOP):
        fold, index = folded.places[node]
        for worker in range(workers) if owners[node] == _TOP else [owners[node]]:
            places[node] = fold, len(members[worker][fold])
            members[worker][fold].append(index)
    return places, tuple(tuple(map(tuple, own)) for own in members)


def _stages(
    folded: Folded, costs: Costs, rows: int, target: Target, owners: dict[int, int], workers: int
) -> list[tuple[Stage, ...]]:
    """The stages of the top and of each forest, filled up with idle steps to one length."""
    folds = {node: folded.places[node][0] for node in folded.computed[:-1]}
    stages: dict[int, list[Stage]] = {owner: [] for owner in (_TOP, *range(workers))}
    for run in [*runs(folded.nodes, folds), [folded.root]]:
        fold = folded.places[run[0]][0]
        parts = {owner: [node for node in run if owners[node] == owner] for owner in stages}
        busiest = Counter(owners[node] for node in run).most_common(1)[0][0]
        lanes = max(target.least_lanes, best_lanes(folded, costs, parts[busiest], rows, target))
        steps = {owner: in_steps(folded, costs, part, lanes) for owner, part in parts.items()}
        length = max(map(len, steps.values()))
        for owner, own in steps.items():
            idle = ((IDLE,) * lanes,) * (length - len(own))
            stages[owner].append(Stage(fold, folded.folds[fold].shape, own + idle))
    return [tuple(own) for own in stages.values()]
