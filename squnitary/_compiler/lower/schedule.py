"""The scheduling pass: the nodes become a few stages, each of which evaluates nodes of one shape.

A stage has steps, and a step has lanes: nodes that are evaluated side by side. A GPU pays for every
step, so a level of a tree is one stage of one step, with no idle lane. Three cases differ:

- A level that would need too much memory at once is a loop over parts of it.
- Many levels of similar size are one loop, so that a deep circuit still has a short program.
- A long path, such as an MPS, is one step, whose nodes are computed in logarithmic depth.

Each stage leaves its results in arrays of its own. A `Read` says where a later stage finds them.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from squnitary._compiler.lower.folds import Folded, runs
from squnitary._compiler.lower.nodes import ONE, InputShape, Shape

STEP_SIZE = 1 << 17  # numbers in the products of one step, for one row
_LOOPED_LEVELS = 3  # or more, of similar size
_LEAST_PATH = 32  # nodes
_WIDEST_PATH = 32  # beyond this, a node's own work outweighs the launches that a path saves

# What a stage leaves for each node, besides an *edge* 0, 1, … for each of its operands.
VALUE = -1
ENVIRONMENT = -2

Key = tuple[int, int]  # names one array of results: the stage's number, and one of the above
OUTSIDE = -1  # the stage of what a sweep is given: the constant's value, and the root's edge

Level = list[int]


class Stage(NamedTuple):
    """Some nodes of one fold."""

    fold: int
    nodes: np.ndarray  # (steps, lanes). An idle lane repeats the first node of its step
    is_idle: np.ndarray  # (steps, lanes)
    side: int | None = None  # in a path, the operand by which each lane reads the one before


class Read(NamedTuple):
    """`positions` points into the arrays `keys`, laid end to end. −1 stands for zero."""

    keys: tuple[Key, ...]
    positions: np.ndarray


@dataclass(frozen=True, eq=False)
class Schedule:
    """The stages of a circuit, from the inputs up."""

    folded: Folded
    stages: tuple[Stage, ...]

    def size(self, number: int) -> int:
        """The length of a stage's results."""
        return 1 if number == OUTSIDE else self.stages[number].nodes.size

    def of_nodes(self, nodes: np.ndarray | Sequence[int], role: int) -> Read:
        """Where the values or the environments of these nodes are. They must have one width."""
        stages, positions = np.moveaxis(self._places[np.asarray(nodes)], -1, 0)
        return self._read(stages, np.full_like(stages, role), positions)

    def of_operands(self, stage: Stage) -> list[Read]:
        """Where the values of each operand of a stage's nodes are."""
        operands = np.array([self.folded.nodes[node].operands for node in stage.nodes.flat], int)
        return [self.of_nodes(nodes.reshape(stage.nodes.shape), VALUE) for nodes in operands.T]

    def of_readers(self, stage: Stage) -> Read:
        """(steps, lanes, most readers): where the edges that lead to a stage's nodes are."""
        by_node = [self._edges[node] for node in stage.nodes.flat]
        most = max(map(len, by_node))
        table = np.array([edges + [(*edges[0][:2], -1)] * (most - len(edges)) for edges in by_node])
        return self._read(*table.T.swapaxes(1, 2).reshape(3, *stage.nodes.shape, most))

    @cached_property
    def _places(self) -> np.ndarray:
        """(nodes, 2): each node's stage, and its position in that stage's results."""
        places = np.zeros((len(self.folded.nodes), 2), int)
        places[ONE] = OUTSIDE, 0
        for number, stage in enumerate(self.stages):
            positions = np.flatnonzero(~stage.is_idle)
            places[stage.nodes.flat[positions]] = np.stack(
                np.broadcast_arrays(number, positions), 1
            )
        return places

    @cached_property
    def _edges(self) -> dict[int, list[tuple[int, int, int]]]:
        """For each reader of each node: its stage, which of its operands that is, its position."""
        edges = defaultdict(list, {self.folded.root: [(OUTSIDE, 0, 0)]})
        for reader, (number, position) in enumerate(self._places.tolist()):
            for role, operand in enumerate(self.folded.nodes[reader].operands):
                edges[operand].append((number, role, position))
        return edges

    def _read(self, stages: np.ndarray, roles: np.ndarray, positions: np.ndarray) -> Read:
        pairs = np.stack([stages.ravel(), roles.ravel()], 1)
        keys, which = np.unique(pairs, axis=0, return_inverse=True)
        starts = np.cumsum([0, *(self.size(number) for number, _ in keys)])
        index = np.where(positions < 0, -1, starts[which.reshape(positions.shape)] + positions)
        return Read(tuple(map(tuple, keys.tolist())), index.astype(np.int32))


@lru_cache(maxsize=256)
def schedule(
    folded: Folded, *, by_levels: bool = True, paths: bool = False, rows: int = 1
) -> Schedule:
    """Pack a circuit's nodes into stages.

    Args:
        folded: the circuit.
        by_levels: False makes one loop of each run of nodes, which compiles soonest.
        paths: whether the sweep can compute a path in one step.
        rows: how many rows' worth of memory one row of the sweep takes.
    """
    stages = []
    for run in runs(folded.nodes, {node: folded.places[node][0] for node in folded.computed}):
        fold = folded.places[run[0]][0]
        most_lanes = max(STEP_SIZE // (rows * lane_size(folded.folds[fold].shape)), 1)
        levels = _levels(folded, run)
        for group in _similar_levels(levels) if by_levels else [levels]:
            side = _side_of_path(folded, group) if paths else None
            if side is None:
                stages.append(_loop(fold, group, most_lanes))
            else:
                nodes = np.array(group, np.int32).T
                stages.append(Stage(fold, nodes, np.zeros(nodes.shape, bool), side))
    return Schedule(folded, tuple(stages))


def lane_size(shape: Shape) -> int:
    """Numbers in the largest array that one node needs for one row's vector."""
    # The functions of an input are real as a rule, so each is half a number.
    return max(shape.width, shape.columns // 2 if isinstance(shape, InputShape) else shape.columns)


def _levels(folded: Folded, run: list[int]) -> list[Level]:
    """The run's nodes by their height above those that read nothing in it."""
    heights: dict[int, int] = {}
    levels: dict[int, Level] = defaultdict(list)
    for node in run:
        below = (heights.get(operand, 0) for operand in folded.nodes[node].operands)
        heights[node] = 1 + max(below, default=0)
        levels[heights[node]].append(node)
    return [sorted(levels[height]) for height in sorted(levels)]


def _similar_levels(levels: list[Level]) -> Iterator[list[Level]]:
    """Consecutive levels whose sizes lie between two powers of two, or else single levels."""
    for _, similar in itertools.groupby(levels, lambda level: len(level).bit_length()):
        group = list(similar)
        yield from [group] if len(group) >= _LOOPED_LEVELS else ([level] for level in group)


def _side_of_path(folded: Folded, levels: list[Level]) -> int | None:
    """The operand by which each level's one node reads the one before, if there is such."""
    shape = folded.nodes[levels[0][0]].shape
    is_long = len(levels) >= _LEAST_PATH and len(levels[0]) == 1
    is_narrow = shape.width <= _WIDEST_PATH and shape.structure is None
    if is_long and is_narrow and folded.is_binary_tree:
        for side in range(2):
            pairs = itertools.pairwise(node for [node] in levels)
            if all(folded.nodes[above].operands[side] == below for below, above in pairs):
                return side
    return None


def _loop(fold: int, levels: list[Level], most_lanes: int) -> Stage:
    """With the mean level's size for lanes, there are at most twice as many steps as levels."""
    count = sum(map(len, levels))
    lanes = -(-count // max(len(levels), -(-count // most_lanes)))
    steps = [level[i : i + lanes] for level in levels for i in range(0, len(level), lanes)]
    nodes = np.array([step + step[:1] * (lanes - len(step)) for step in steps], np.int32)
    return Stage(fold, nodes, np.arange(lanes) >= np.array([[len(step)] for step in steps]))
