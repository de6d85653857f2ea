"""The training loss: the mean −log p of the rows that count and are possible."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array


class LossSums(NamedTuple):
    """Sums over rows, which add up over the parts of a batch."""

    total: Any  # of −log p
    possible: Any
    impossible: Any  # rows of probability zero, which are left out

    @property
    def row_weight(self) -> Any:
        """What each row counts in the mean."""
        xp = self.total.__array_namespace__()
        return 1 / xp.maximum(self.possible, 1).astype(self.total.dtype)

    @property
    def mean(self) -> Any:
        return self.total * self.row_weight


def loss_sums(log_p: Array, counted: Array) -> LossSums:
    """`counted` is a mask, or weights whose mean over all the data is 1."""
    is_counted = counted > 0
    is_impossible = is_counted & jnp.isneginf(log_p)
    is_kept = is_counted & ~is_impossible
    total = -(jnp.where(is_kept, log_p, 0) * counted.astype(log_p.dtype)).sum()
    return LossSums(total, is_kept.sum(dtype=jnp.int32), is_impossible.sum(dtype=jnp.int32))
