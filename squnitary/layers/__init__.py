"""Kinds of sum whose weight is not one dense matrix. docs/layers.md explains them."""

from squnitary.layers.base import Blocks, SumKind
from squnitary.layers.block_product import LowRank, Monarch

# By the names that configurations give them. A class's dataclass fields are its arguments.
BUILT_IN = {"monarch": Monarch, "low_rank": LowRank}

__all__ = ["Blocks", "LowRank", "Monarch", "SumKind"]
