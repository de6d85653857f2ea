"""Queries among the caller's own meshes. The kernels know nothing of sharding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from squnitary._compiler.emit.varying import varying_like


def in_one_program(query: Callable[[Any, Any], Any], shared: Any, per_row: Any, rows: int) -> Any:
    """`query(shared, per_row)`, also inside `shard_map` and for arrays with explicit shardings."""
    arguments = varying_like((shared, per_row), (shared, per_row))
    sharded = [leaf for leaf in jax.tree.leaves(arguments) if _is_explicitly_sharded(leaf)]
    if not sharded:
        return query(*arguments)
    # Each device answers its own rows, and has all the weights.
    first_axes = [jax.typeof(leaf).sharding.spec[0] for leaf in jax.tree.leaves(per_row)]
    by_rows = PartitionSpec(next(filter(None, first_axes), None))
    whole = PartitionSpec()
    specs = (
        jax.tree.map(lambda _: whole, shared),
        jax.tree.map(lambda leaf: by_rows if len(leaf) == rows else whole, per_row),
    )
    # Only a traced array's type says where it lies.
    mesh = getattr(sharded[0], "sharding", jax.typeof(sharded[0]).sharding).mesh

    def place(leaf: Any, spec: PartitionSpec) -> Any:
        return jax.sharding.reshard(leaf, NamedSharding(mesh, spec))

    mapped = jax.shard_map(query, mesh=mesh, in_specs=specs, out_specs=by_rows, check_vma=False)
    return mapped(*jax.tree.map(place, arguments, specs))


@contextmanager
def outside_any_mesh() -> Iterator[None]:
    """For code that places its arrays itself, whatever `jax.set_mesh` says around it."""
    with jax.set_mesh(None):
        yield


def off_its_mesh(tree: Any) -> Any:
    """Arrays that lie on a mesh with explicit axes, on the default device instead."""

    def move(leaf: Any) -> Any:
        is_on_mesh = bool(jax.typeof(leaf).sharding.mesh.explicit_axes)
        return jax.device_put(np.asarray(leaf)) if is_on_mesh else leaf

    return jax.tree.map(move, tree)


def _is_explicitly_sharded(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and any(jax.typeof(leaf).sharding.spec)
