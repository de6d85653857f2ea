"""A divided tree on a mesh, under `shard_map`: a forest for each device of the axis "folds"."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from squnitary._compiler.parallel import devices, forests, passes, shares
from squnitary._compiler.parallel.devices import FOLDS, Devices
from squnitary._compiler.parallel.forests import Programs, Routes, Share, Trees
from squnitary._compiler.parallel.passes import StepRows
from squnitary._compiler.queries.loss import LossSums

_BY_WORKER = PartitionSpec(FOLDS)


class ForestMesh:
    """Its state is the workers' shares, stacked on a first axis that the mesh divides."""

    def __init__(self, trees: Trees, dtype: np.dtype, where: Devices) -> None:
        assert where.mesh is not None
        self._trees = trees
        self._dtype = dtype
        self._devices = where
        self._mesh = where.mesh
        by_worker = zip(*(tree.division.forests for tree in trees), strict=True)
        self._routes = self._stack(list(map(passes.routes_of, own)) for own in by_worker)

    def put(self, by_worker: Iterable[Share], is_fresh: bool) -> Share:
        stacked = self._stack(by_worker)
        if not is_fresh:
            return stacked
        return shares.with_states(stacked, _fresh_states(self._trees, self._mesh, stacked))

    def get(self, stacked: Share, part: Callable[[Share], Share]) -> list[Share]:
        """Some part of each worker's share, in NumPy. Every process must make the call."""
        whole = jax.tree.map(lambda array: devices.fetch(array, array.shape), part(stacked))
        return [_of_worker(whole, number) for number in range(self._devices.folds)]

    def run(
        self, stacked: Share, batch: Any, rates: np.ndarray, count: int
    ) -> tuple[Share, LossSums]:
        """Take `count` steps on a `Batch`. The sums are (count,)."""
        arguments = self._routes, self._devices.put_rows(batch), rates, count
        stacked, sums = train_steps(self._trees, self._mesh, self._dtype, stacked, *arguments)
        return stacked, jax.tree.map(lambda array: np.asarray(array)[:count], sums)

    def _stack(self, by_worker: Iterable[Any]) -> Any:
        sharding = NamedSharding(self._mesh, _BY_WORKER)
        return jax.tree.map(lambda *own: devices.put(np.stack(own), sharding), *by_worker)


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def train_steps(
    trees: Trees, mesh: Mesh, dtype: np.dtype, stacked: Share, *arguments: Any
) -> tuple[Share, LossSums]:
    def on_one_device(share: Share, forest: Any, batch: Any, rates: Any, count: Any) -> Any:
        routes = Routes(_of_worker(forest, 0), [passes.routes_of(t.division.top) for t in trees])
        all_gather = partial(jax.lax.all_gather, axis_name=FOLDS)
        fixed = trees, Programs.uncompiled(trees), all_gather, routes

        def step(number: Any, carry: tuple[Any, LossSums]) -> tuple[Any, LossSums]:
            worker, sums = carry
            rows = StepRows(batch.x[number].T, batch.counted[number], rates[number])
            worker, own = forests.train_step(*fixed, worker, rows)
            return worker, jax.tree.map(lambda every, one: every.at[number].set(one), sums, own)

        worker = _of_worker(share, 0), forests.blank_scratches(trees, dtype)
        counts = jnp.zeros(len(rates), jnp.int32)
        sums = LossSums(jnp.zeros(len(rates), batch.x.dtype), counts, counts)
        (share, _), sums = jax.lax.fori_loop(0, count, step, (worker, sums))
        return _with_worker_axis(share), sums

    whole = PartitionSpec()
    by_rows = PartitionSpec(None, trees[0].row_axes or None)
    specs = _BY_WORKER, _BY_WORKER, by_rows, whole, whole
    return _on_each_device(on_one_device, mesh, specs, (_BY_WORKER, whole))(stacked, *arguments)


@partial(jax.jit, static_argnums=(0, 1))
def _fresh_states(trees: Trees, mesh: Mesh, stacked: Share) -> Share:
    def on_one_device(share: Share) -> Share:
        return _with_worker_axis(shares.fresh_states(trees, _of_worker(share, 0)))

    return _on_each_device(on_one_device, mesh, _BY_WORKER, _BY_WORKER)(stacked)


def _on_each_device(function: Any, mesh: Mesh, in_specs: Any, out_specs: Any) -> Any:
    # JAX cannot see that all copies of the top agree, so it must not check what varies.
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def _of_worker(tree: Any, number: int) -> Any:
    return jax.tree.map(lambda array: array[number], tree)


def _with_worker_axis(tree: Any) -> Any:
    return jax.tree.map(lambda array: array[None], tree)
