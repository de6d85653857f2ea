"""The sampler's tape: a depth-first walk, written down so that it runs as a loop with no branch.

A visit to a node starts with a vector v, draws the node's variables from |vᵀℓ(x)|², and ends with
ℓ(x) if a later draw needs it. The walk holds one current vector, and for each depth the v and the
left operand's ℓ of the sum that it is in.

A right operand's v depends on all that was drawn on the left, so the nodes of a level cannot be
drawn side by side. Instead every step of the loop runs one fixed *pattern* of operations, any of
which may be idle. A GPU pays for an idle operation too, so the pattern is chosen to fit the walk.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from squnitary._compiler.lower.folds import Folded
from squnitary._compiler.lower.nodes import ONE, fuse
from squnitary.bases.base import Array
from squnitary.circuit.ir import Circuit

MAX_VISITS = 1_000_000
IDLE = -1  # the node of an operation that does nothing

# The operations of a pattern, and the one that may follow a run of steps.
DOWN = 0  # choose a term and a column of Wᵀv, which is the left operand's v
DRAW = 1  # sample an input's variable
UP = 2  # compute ℓ from the operands
ACROSS = 3  # contract Wᵀv with the left operand's ℓ, which gives the right operand's v
REDRAW = 4  # sample a witness of a sum with several terms again, now with its cross terms
NAMES = ("down", "draw", "up", "across", "redraw")

# A pattern walks a perfect tree of some height, and has room for some sums above that tree.
_HEIGHTS_AND_SUMS = (0, 1), (1, 1), (2, 2), (3, 3), (4, 4)
_COMPILING = 16  # an operation of the pattern counts as this many that run


class Instruction(NamedTuple):
    """One operation at one node. The fields are integers, or traced ones."""

    node: Array = IDLE
    depth: Array = 0  # from 1 at the root, so that an idle operation overwrites nothing
    term: Array = 0
    noise: Array = 0  # which uniform number it uses


class Tape(NamedTuple):
    """Runs of steps, with a redraw after each."""

    pattern: tuple[int, ...]
    steps: np.ndarray  # (runs, steps, operations of the pattern, fields of an instruction)
    redraws: np.ndarray  # (runs, fields)


Walk = list[tuple[int, Instruction]]


class _Visit(NamedTuple):
    node: int
    depth: int
    is_read: bool  # whether its ℓ is needed


@lru_cache(maxsize=16)
def record(folded: Folded) -> Tape:
    """The walk, in the pattern that costs least to compile and to run."""
    instructions = list(walk(folded))
    used = {operation for operation, _ in instructions}
    tapes = []
    for height, sums in _HEIGHTS_AND_SUMS:
        tree = [DRAW]
        for _ in range(height):
            tree = [DOWN, *tree, ACROSS, *tree, UP]
        pattern = [DOWN] * sums + tree + [UP] * sums + [ACROSS]
        tapes.append(_packed(instructions, tuple(filter(used.__contains__, pattern))))
    return min(tapes, key=lambda tape: tape.steps[..., 0].size + _COMPILING * len(tape.pattern))


@lru_cache(maxsize=64)
def noise_count(circuit: Circuit) -> int:
    """The uniform numbers that a row may use: two for each visit of a depth-first walk."""
    visits = [0]
    for node in fuse(circuit)[1:]:
        below = sum(visits[operand] for operand in node.operands)
        structure = node.shape.structure
        here = 1 if structure is None else len(structure.blocks)  # the kernels visit each factor
        visits.append(min(here + below, MAX_VISITS + 1))  # capped, or the integers grow without end
    if visits[-1] > MAX_VISITS:
        raise ValueError(
            f"Sampling visits a shared layer once for each path to it, and this circuit has more "
            f"than {MAX_VISITS:,} paths. Use fewer levels of sums with several inputs."
        )
    return 2 * visits[-1]


def walk(folded: Folded) -> Iterator[tuple[int, Instruction]]:
    """From the root. A stack stands in for recursion, since a chain may be very deep."""
    noise = iter(range(0, noise_count(folded.circuit), 2))
    pending: list[tuple[int, Instruction] | _Visit] = [_Visit(folded.root, 1, False)]
    while pending:
        item = pending.pop()
        if isinstance(item, _Visit):
            first_noise = 0 if item.node == ONE else next(noise)
            pending.extend(reversed(list(_visit(folded, item, first_noise))))
        else:
            yield item


def _visit(folded: Folded, visit: _Visit, noise: int) -> Iterator[tuple[int, Instruction] | _Visit]:
    node, depth, is_read = visit
    terms = folded.nodes[node].terms
    # Every row walks through every term. In a term that it did not choose, its v is zero.
    for number, term in enumerate(terms):
        yield DOWN, Instruction(node, depth, number, noise)
        yield _Visit(term.left, depth + 1, True)
        yield ACROSS, Instruction(node, depth, number)
        yield _Visit(term.right, depth + 1, is_read and len(terms) == 1)
    if not terms:
        yield DRAW, Instruction(node, noise=noise)
    elif len(terms) > 1:
        yield REDRAW, Instruction(node, depth, noise=noise + 1)
    elif is_read:
        yield UP, Instruction(node, depth)


def _packed(instructions: Walk, pattern: tuple[int, ...]) -> Tape:
    """Each instruction takes the next place of its operation. Runs are cut to one length."""
    stretches: list[list[Instruction]] = [[]]  # between redraws
    redraws = []
    for operation, instruction in instructions:
        if operation == REDRAW:
            redraws.append(instruction)
            stretches.append([])
            continue
        while pattern[len(stretches[-1]) % len(pattern)] != operation:
            stretches[-1].append(Instruction())
        stretches[-1].append(instruction)
    # With the mean stretch for a run, filling the runs up at most doubles the steps.
    filled = [stretch for stretch in stretches if stretch]
    steps = -(-sum(map(len, filled)) // (len(filled) * len(pattern)))
    length = steps * len(pattern)
    places = []
    endings = []
    for stretch, redraw in zip(stretches, [*redraws, Instruction()], strict=True):
        count = max(-(-len(stretch) // length), redraw.node != IDLE)
        places += stretch + [Instruction()] * (count * length - len(stretch))
        endings += ([Instruction()] * count + [redraw])[1:]
    table = np.array(places, np.int32).reshape(len(endings), steps, len(pattern), -1)
    return Tape(pattern, table, np.array(endings, np.int32))
