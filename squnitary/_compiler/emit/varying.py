"""Inside `shard_map`, a type says along which mesh axes its array differs between devices.

A loop's state must keep its type, and so must the branches of a choice. So a table of zeros is
declared to vary as the rows do, before a loop fills it.
"""

from typing import Any

import jax


def varying_like(tree: Any, others: Any) -> Any:
    """`tree`, declared to vary wherever any array of `others` does. Elsewhere it does nothing."""
    axes = frozenset().union(*map(_varying_axes, jax.tree.leaves(others)))
    if not axes:
        return tree

    def declare(leaf: Any) -> Any:
        return jax.lax.pcast(leaf, tuple(sorted(axes - _varying_axes(leaf))), to="varying")

    return jax.tree.map(declare, tree)


def _varying_axes(leaf: Any) -> frozenset[str]:
    if not isinstance(leaf, jax.core.Tracer):  # pyright: ignore[reportAttributeAccessIssue]
        return frozenset()
    return jax.typeof(leaf).manual_axis_type.varying
