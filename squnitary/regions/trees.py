"""Binary trees over the variables 0 to n − 1."""

from collections.abc import Callable, Sequence

import numpy as np

from squnitary._checks import require_integer
from squnitary.regions.graph import MAX_VARIABLES, Leaf, RegionGraph
from squnitary.regions.unfold import unfold


def chain(n: int) -> RegionGraph:
    """The left-deep tree ((0, 1), 2)…, whose Kronecker circuit is a matrix product state.

    Args:
        n: The number of variables.

    Raises:
        ValueError: `n` is not an integer from 1 to a million.
    """
    return _tree(_variables(n), lambda start, stop: stop - 1)


def balanced_tree(n: int) -> RegionGraph:
    """The tree that halves the variables in their order. The left half takes an odd one.

    The argument and errors are those of `chain`.
    """
    return _tree(_variables(n), _middle)


def random_tree(n: int, seed: int = 0) -> RegionGraph:
    """A balanced tree over a random order of the variables.

    `n` and the errors are those of `chain`. `seed` decides the order.
    """
    order = np.random.default_rng(seed).permutation(len(_variables(n)))
    return _tree(order.tolist(), _middle)


def _variables(n: int) -> range:
    return range(require_integer("n", n, most=MAX_VARIABLES))


def _middle(start: int, stop: int) -> int:
    return (start + stop + 1) // 2


def _tree(order: Sequence[int], cut: Callable[[int, int], int]) -> RegionGraph:
    """The tree that splits each run `order[start:stop]` at `cut(start, stop)`."""

    def rule(run: tuple[int, int]) -> Leaf | list[list[tuple[int, int]]]:
        start, stop = run
        if stop - start == 1:
            return Leaf(order[start])
        at = cut(start, stop)
        return [[(start, at), (at, stop)]]

    return unfold((0, len(order)), rule)
