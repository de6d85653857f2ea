"""The scheduling pass: a set of nodes becomes a few loops over a table of slots.

Each step of a loop evaluates several independent nodes of one shape, its lanes. A step reads its
operands by slot, so one loop serves every level of a tree, and every site of a chain.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple

from squnitary._compiler.lower.costs import Algebra, Purity, flops, scratch, value_size
from squnitary._compiler.lower.folds import FEW_STAGES, Folded, runs
from squnitary._compiler.lower.nodes import ONE, Shape

Groups = tuple[tuple[int, ...], ...]  # nodes, in groups of one width

IDLE = -1  # a lane with nothing to do; it reads and writes slot 0, which holds nothing else


class Target(NamedTuple):
    """What the schedule needs to know about a device. Sizes are in numbers, not bytes."""

    name: Literal["cpu", "accelerator"]
    step_size: int  # scratch for one step: on a CPU, what stays in cache
    step_flops: int  # the fixed cost of a step
    block_size: int  # the slots of one block of rows


CPU = Target("cpu", step_size=1 << 18, step_flops=1 << 22, block_size=1 << 23)
ACCELERATOR = Target("accelerator", step_size=1 << 26, step_flops=1 << 30, block_size=1 << 27)


class Stage(NamedTuple):
    """One loop."""

    fold: int
    shape: Shape
    purity: Purity
    steps: tuple[tuple[int, ...], ...]  # the node in each lane of each step

    @property
    def size(self) -> int:
        return sum(node != IDLE for step in self.steps for node in step)


@dataclass(frozen=True, eq=False)
class Sweep:
    """One pass from the inputs up. Values of one width share a table of slots."""

    folded: Folded
    algebra: Algebra
    rows: int
    stages: tuple[Stage, ...]
    given: tuple[int, ...]  # nodes that the sweep reads but does not compute
    slots: dict[int, int]
    counts: dict[int, int]  # width -> number of slots
    clip: float | None = None  # bounds the cotangents of the backward pass: see `log_prob`


def schedule(
    folded: Folded,
    nodes: Collection[int],
    algebra: Algebra,
    rows: int,
    target: Target,
    pure: Collection[int] = (),
) -> Sweep:
    """Schedule `nodes`. Operands in `pure` are plain vectors, which makes a density cheaper."""

    def purity(node: int) -> Purity:
        return tuple((t.left in pure, t.right in pure) for t in folded.nodes[node].terms)

    found = runs(folded.nodes, {node: (folded.places[node][0], purity(node)) for node in nodes})
    if pure and len(found) > 2 * FEW_STAGES:
        return schedule(folded, nodes, algebra, rows, target)
    stages = []
    for run in found:
        number = folded.places[run[0]][0]
        stage = Stage(number, folded.folds[number].shape, purity(run[0]), ())
        lanes = best_lanes(folded, run, stage, algebra, rows, target)
        stages.append(stage._replace(steps=in_steps(folded, run, lanes)))
    given = operands_outside(folded, nodes)
    counts: Counter[int] = Counter()
    slots = {IDLE: 0}
    for node in (*given, *(node for run in found for node in run)):
        counts[folded.widths[node]] += 1
        slots[node] = counts[folded.widths[node]]
    sizes = {width: count + 1 for width, count in counts.items()}
    return Sweep(folded, algebra, rows, tuple(stages), given, slots, sizes)


@lru_cache(maxsize=64)
def compact(sweep: Sweep, kept: Groups) -> Sweep:
    """The same sweep in fewer slots: each is reused once its last reader has run."""
    nodes, widths = sweep.folded.nodes, sweep.folded.widths
    steps = [[n for n in step if n != IDLE] for stage in sweep.stages for step in stage.steps]
    readers = _readers(sweep, kept)
    slots, counts = {IDLE: 0}, dict.fromkeys(sweep.counts, 1)
    spare: dict[int, list[int]] = defaultdict(list)
    for number, step in enumerate([sweep.given, *steps]):
        for operand in (operand for n in step for operand in nodes[n].operands if number):
            readers[operand] -= 1
            if not readers[operand]:
                spare[widths[operand]].append(slots[operand])
        for node in step:
            if not spare[widths[node]]:
                spare[widths[node]].append(counts[widths[node]])
                counts[widths[node]] += 1
            slots[node] = spare[widths[node]].pop()
    return replace(sweep, slots=slots, counts=counts)


def reads_once(sweep: Sweep, kept: Groups) -> bool:
    """Whether the sweep is a forest that reads nothing from outside, with `kept` as its roots."""
    return not sweep.given and set(_readers(sweep, kept).values()) == {1}


def _readers(sweep: Sweep, kept: Groups) -> Counter[int]:
    nodes = (sweep.folded.nodes[n] for n in sweep.slots.keys() - {IDLE, *sweep.given})
    return Counter(itertools.chain(*kept, *(node.operands for node in nodes)))


def operands_outside(folded: Folded, nodes: Collection[int]) -> tuple[int, ...]:
    read = {operand for node in nodes for operand in folded.nodes[node].operands}
    return tuple(sorted(read.difference(nodes)))


def row_size(folded: Folded, nodes: Iterable[int], algebra: Algebra) -> int:
    """Numbers in the slots of `nodes`, for one row."""
    return sum(value_size(folded.widths[node], algebra) for node in nodes)


def every_node(folded: Folded) -> range:
    return range(ONE + 1, len(folded.nodes))


def node_work(shape: Shape, algebra: Algebra, purity: Purity, rows: int) -> int:
    """FLOPs, with the traffic to memory counted as some more."""
    return rows * flops(shape, algebra, purity) + 32 * _node_size(shape, algebra, purity, rows)


def best_lanes(
    folded: Folded, run: list[int], stage: Stage, algebra: Algebra, rows: int, target: Target
) -> int:
    """The number of lanes with which a run costs least."""
    work = node_work(stage.shape, algebra, stage.purity, rows)
    most = max(2, target.step_size // _node_size(stage.shape, algebra, stage.purity, rows))
    best: tuple[int, list[list[int]]] | None = None
    for lanes in dict.fromkeys(min(1 << n, len(run)) for n in range(1, most.bit_length())):
        steps = _steps(folded, run, lanes)
        cost = len(steps) * (target.step_flops + max(map(len, steps)) * work)
        if best is not None and len(steps) == len(best[1]):
            break
        if best is None or cost < best[0]:
            best = cost, steps
    assert best is not None
    # With one lane, XLA turns reads and writes into slices, and copies a table at every step.
    return max(min(2, len(best[1])), *map(len, best[1]))


def in_steps(folded: Folded, run: list[int], lanes: int) -> tuple[tuple[int, ...], ...]:
    return tuple((*step, *[IDLE] * (lanes - len(step))) for step in _steps(folded, run, lanes))


def _node_size(shape: Shape, algebra: Algebra, purity: Purity, rows: int) -> int:
    return rows * scratch(shape, algebra, purity) + shape.width * shape.columns


def _steps(folded: Folded, run: list[int], lanes: int) -> list[list[int]]:
    steps: list[list[int]] = []
    current: set[int] = set()
    for node in run:
        if len(current) in (0, lanes) or not current.isdisjoint(folded.nodes[node].operands):
            steps.append([])
            current = set()
        steps[-1].append(node)
        current.add(node)
    return steps
