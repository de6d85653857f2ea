"""Binary trees over the variables 0 to n − 1."""

from collections.abc import Callable, Sequence

import numpy as np

from squnitary.regions.graph import Leaf, RegionGraph, require_size
from squnitary.regions.unfold import unfold


def chain(n: int) -> RegionGraph:
    """The left-deep tree ((0, 1), 2)…, whose Kronecker circuit is a matrix product state."""
    return _tree(range(require_size("n", n)), lambda start, stop: stop - 1)


def balanced_tree(n: int) -> RegionGraph:
    """The tree that halves the variables in their order. The left half takes an odd one."""
    return _tree(range(require_size("n", n)), _middle)


def random_tree(n: int, seed: int = 0) -> RegionGraph:
    """A balanced tree over a random order of the variables."""
    return _tree(np.random.default_rng(seed).permutation(require_size("n", n)).tolist(), _middle)


def _middle(start: int, stop: int) -> int:
    return (start + stop + 1) // 2


def _tree(order: Sequence[int], cut: Callable[[int, int], int]) -> RegionGraph:
    def rule(run: tuple[int, int]) -> Leaf | list[list[tuple[int, int]]]:
        start, stop = run
        if stop - start == 1:
            return Leaf(order[start])
        return [[(start, cut(start, stop)), (cut(start, stop), stop)]]

    return unfold((0, len(order)), rule)
