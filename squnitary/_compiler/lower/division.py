"""The dividing pass: a tree becomes a forest for each CPU core, and a small top above them.

Forests share no weights and no values, so they train side by side. They meet only at the border:
their roots, and the root of the tree.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

from squnitary._compiler.lower.folds import Folded, runs
from squnitary._compiler.lower.nodes import ONE, Shape
from squnitary._compiler.lower.plans import MAX_BLOCK_SIZE
from squnitary._compiler.lower.schedule import (
    CPU,
    IDLE,
    Stage,
    Sweep,
    best_lanes,
    every_node,
    in_steps,
    node_work,
    row_size,
)

MIN_WORK = 1 << 27  # FLOPs in a forest: below this, calls from Python cost more than they gain
MIN_EFFICIENCY = 0.7  # the share of a step for which the cores must be busy
MAX_FORESTS = 32
_TREES = 8  # for each forest, at most


@dataclass(frozen=True, eq=False)
class Division:
    """Sweeps with the same stages, lanes and sizes, so that one compiled program runs them all.

    Each forest has slots and weights of its own, and the top shares those of the first. The last
    stage is the root alone.
    """

    forests: tuple[Sweep, ...]
    top: Sweep
    members: tuple[tuple[tuple[int, ...], ...], ...]  # by forest and fold: indices in the stack
    border: dict[int, list[int]]  # width -> for each leading slot, the forest that fills it


@lru_cache(maxsize=16)
def divide(folded: Folded, rows: int, cores: int) -> Division | None:
    """None unless the circuit is a tree of whole matrices, its slots fit, and two cores gain."""
    size = rows * row_size(folded, every_node(folded), "vectors")
    if size > MAX_BLOCK_SIZE or not _is_plain_tree(folded):
        return None
    costs = [_cost(shape, rows) for shape, _ in folded.folds]
    below = [0]  # the cost of each node's subtree
    for node in every_node(folded):
        below.append(
            costs[folded.places[node][0]] + sum(below[n] for n in folded.nodes[node].operands)
        )
    count = min(cores, MAX_FORESTS, below[-1] // MIN_WORK)
    while count > 1:
        time, top, forests = _cut(folded, below, count)
        if below[-1] >= MIN_EFFICIENCY * count * time:
            return _schedule(folded, rows, top, forests)
        count = 3 * count // 4
    return None


def _is_plain_tree(folded: Folded) -> bool:
    """Whether each node has one reader, and each fold is the stack of the same number."""
    operands = [operand for node in folded.nodes for operand in node.operands]
    return (
        sorted(operands) == list(range(ONE + 1, folded.root))
        and bool(operands)
        and [(stack.shapes, number) for number, stack in enumerate(folded.stacks)]
        == [((shape,), source.stack) for shape, sources in folded.folds for source in sources]
    )


def _cost(shape: Shape, rows: int) -> int:
    """Three passes over the rows, and the optimiser's three products."""
    return 3 * node_work(shape, "vectors", (), rows) + 24 * shape.width**2 * shape.columns


def _cut(folded: Folded, below: list[int], count: int) -> tuple[int, list[int], list[list[int]]]:
    """The time of the quickest cut found, the nodes of its top, and the roots of its forests."""
    top, roots, cuts = [], [folded.root], []
    while len(roots) < _TREES * count and folded.nodes[roots[0]].operands:
        top = [*top, roots[0]]
        roots = sorted([*roots[1:], *folded.nodes[roots[0]].operands], key=lambda n: -below[n])
        loads, forests = [0] * count, [[] for _ in range(count)]
        for root in roots:
            lightest = loads.index(min(loads))
            loads[lightest] += below[root]
            forests[lightest].append(root)
        cuts.append((below[-1] - sum(loads) + max(loads), top, forests))
    return min(cuts, key=lambda cut: cut[0])


def _schedule(folded: Folded, rows: int, top: list[int], roots: list[list[int]]) -> Division:
    border = [folded.root, *(root for forest in roots for root in forest)]
    task = dict.fromkeys(top, -1) | {root: n for n, forest in enumerate(roots) for root in forest}
    for node in reversed(every_node(folded)):
        task |= {n: task[node] for n in folded.nodes[node].operands if n not in task}

    slots, owners = {IDLE: 0}, {width: [0] for width in folded.widths[ONE + 1 :]}
    for node in border:
        slots[node] = len(owners[folded.widths[node]])
        owners[folded.widths[node]].append(max(task[node], 0))
    used, places = [{width: len(own) for width, own in owners.items()} for _ in roots], {}
    members: list[list[list[int]]] = [[[] for _ in folded.folds] for _ in roots]
    for node in every_node(folded):
        owner, width, (fold, index) = max(task[node], 0), folded.widths[node], folded.places[node]
        places[node] = fold, len(members[owner][fold])
        members[owner][fold].append(index)
        if node not in slots:
            slots[node] = used[owner][width]
            used[owner][width] += 1

    stages: list[list[Stage]] = []
    kinds = {node: places[node][0] for node in every_node(folded) if node != folded.root}
    for run in [*runs(folded.nodes, kinds), [folded.root]]:
        fold = places[run[0]][0]
        purity = ((False, False),) * len(folded.nodes[run[0]].terms)
        stage = Stage(fold, folded.folds[fold].shape, purity, ())
        parts = [[node for node in run if task[node] == n] for n in range(-1, len(roots))]
        lanes = max(2, best_lanes(folded, max(parts, key=len), stage, "vectors", rows, CPU))
        steps = [in_steps(folded, part, lanes) for part in parts]
        idle = ((IDLE,) * lanes,) * max(map(len, steps))
        stages.append([stage._replace(steps=own + idle[len(own) :]) for own in steps])

    local, counts = replace(folded, places=places), {w: max(u[w] for u in used) for w in owners}
    sweeps = [
        Sweep(local, "vectors", rows, own, (), slots, counts) for own in zip(*stages, strict=True)
    ]
    frozen = tuple(tuple(map(tuple, folds)) for folds in members)
    return Division(tuple(sweeps[1:]), sweeps[0], frozen, owners)
