"""Which slot holds each node's value. Values of one width share a table of slots.

Slot 0 of a table is for idle lanes. The sums come next and the inputs last, so that an arithmetic
which keeps something for the sums alone can use a shorter table.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from squnitary._compiler.lower.folds import Folded
from squnitary._compiler.lower.nodes import ONE

IDLE = -1  # the node of a lane with nothing to do


@dataclass(frozen=True, eq=False)
class SlotMap:
    of_node: dict[int, int]
    counts: dict[int, int]  # width -> the length of its table
    sum_counts: dict[int, int]  # width -> the length up to the last sum


@lru_cache(maxsize=64)
def separate_slots(folded: Folded) -> SlotMap:
    """A slot for each node, as a backward pass needs."""
    return _assign(folded, [_stored_nodes(folded)], Counter(), True)


def reused_slots(folded: Folded, steps: Iterable[Sequence[int]], sums_first: bool) -> SlotMap:
    """Few slots: each is free again from the step after its last reader.

    Without `sums_first`, sums take over the slots of inputs too.
    """
    readers = Counter(operand for node in folded.nodes for operand in node.operands)
    constant = [ONE] if readers[ONE] else []
    return _assign(folded, [constant, *steps], readers, sums_first)


def _stored_nodes(folded: Folded) -> list[int]:
    reads_one = any(ONE in node.operands for node in folded.nodes)
    return [ONE, *folded.computed] if reads_one else list(folded.computed)


def _assign(
    folded: Folded, steps: Iterable[Sequence[int]], readers: Counter[int], sums_first: bool
) -> SlotMap:
    def pool_of(node: int) -> tuple[int, bool]:
        return folded.widths[node], not sums_first or bool(folded.nodes[node].terms)

    sizes: Counter[tuple[int, bool]] = Counter()
    free: dict[tuple[int, bool], list[int]] = defaultdict(list)
    numbers: dict[int, int] = {}  # within the node's pool
    for step in steps:
        for node in step:
            pool = pool_of(node)
            if not free[pool]:
                free[pool].append(sizes[pool])
                sizes[pool] += 1
            numbers[node] = free[pool].pop()
        for node in step:
            for operand in folded.nodes[node].operands:
                readers[operand] -= 1
                if readers[operand] == 0:
                    free[pool_of(operand)].append(numbers[operand])
    sum_counts = {width: 1 + sizes[width, True] for width, _ in sizes}
    counts = {width: count + sizes[width, False] for width, count in sum_counts.items()}
    of_node = {IDLE: 0}
    for node, number in numbers.items():
        width, is_sum = pool_of(node)
        of_node[node] = number + (1 if is_sum else sum_counts[width])
    return SlotMap(of_node, counts, sum_counts)
