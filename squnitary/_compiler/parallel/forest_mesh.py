"""A divided tree on a mesh, under `shard_map`: a forest for each device of the axis "folds"."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from squnitary._compiler.emit.sweep import Store
from squnitary._compiler.parallel import devices, forests, shares
from squnitary._compiler.parallel.devices import FOLDS, Devices
from squnitary._compiler.parallel.forests import Passes, Setup, StepRows, Worker
from squnitary._compiler.queries.loss import LossSums

_BY_WORKER = PartitionSpec(FOLDS)


class ForestMesh:
    """Its state is the workers' stores, stacked on a first axis that the mesh divides."""

    def __init__(self, setup: Setup, dtype: np.dtype, where: Devices) -> None:
        assert where.mesh is not None
        self._setup = setup
        self._dtype = dtype
        self._devices = where
        self._mesh = where.mesh
        self._routes = self._stack(map(forests.routes_of, setup.division.forests))

    def put(self, by_worker: Iterable[list[Store]]) -> list[Store]:
        stores = self._stack(by_worker)
        if stores[0][1] is not None:
            return stores
        weights = [weight for weight, _ in stores]
        return list(zip(weights, _fresh_states(self._setup, self._mesh, weights), strict=True))

    def get(self, stores: list[Store], part: Callable[[list[Store]], Any]) -> list[Any]:
        """Some part of each worker's stores, in NumPy. Every process must make the call."""
        whole = jax.tree.map(lambda array: devices.fetch(array, array.shape), part(stores))
        return [_of_worker(whole, number) for number in range(self._devices.folds)]

    def run(
        self, stores: list[Store], x: np.ndarray, counted: np.ndarray, rates: np.ndarray, count: int
    ) -> tuple[list[Store], LossSums]:
        """Take `count` steps on x (steps, rows, variables). The sums are (count,)."""
        rows = self._devices.put_rows((x, counted))
        arguments = stores, self._routes, rows, rates, count
        stores, sums = train_steps(self._setup, self._mesh, self._dtype, *arguments)
        return stores, jax.tree.map(lambda array: np.asarray(array)[:count], sums)

    def _stack(self, by_worker: Iterable[Any]) -> Any:
        sharding = NamedSharding(self._mesh, _BY_WORKER)
        return jax.tree.map(lambda *own: devices.put(np.stack(own), sharding), *by_worker)


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def train_steps(
    setup: Setup,
    mesh: Mesh,
    dtype: np.dtype,
    stores: Any,
    routes: Any,
    rows: Any,
    rates: Any,
    count: Any,
) -> tuple[list[Store], LossSums]:
    def on_one_device(stores: Any, routes: Any, rows: Any, rates: Any, count: Any) -> Any:
        x, counted = rows
        all_gather = partial(jax.lax.all_gather, axis_name=FOLDS)
        both_routes = _of_worker(routes, 0), forests.routes_of(setup.division.top)
        train_step = partial(forests.train_step, setup, Passes.of(setup), all_gather, both_routes)

        def step(number: Any, carry: tuple[Worker, LossSums]) -> tuple[Worker, LossSums]:
            worker, sums = carry
            worker, own = train_step(worker, StepRows(x[number].T, counted[number], rates[number]))
            return worker, jax.tree.map(lambda every, one: every.at[number].set(one), sums, own)

        worker = Worker(_of_worker(stores, 0), *forests.blank_slots(setup, dtype))
        counts = jnp.zeros(len(x), jnp.int32)
        sums = LossSums(jnp.zeros(len(x), x.dtype), counts, counts)
        worker, sums = jax.lax.fori_loop(0, count, step, (worker, sums))
        return _with_worker_axis(worker.stores), sums

    whole = PartitionSpec()
    by_rows = PartitionSpec(None, setup.row_axes or None)
    specs = _BY_WORKER, _BY_WORKER, by_rows, whole, whole
    mapped = _on_each_device(on_one_device, mesh, specs, (_BY_WORKER, whole))
    return mapped(stores, routes, rows, rates, count)


@partial(jax.jit, static_argnums=(0, 1))
def _fresh_states(setup: Setup, mesh: Mesh, weights: list[Any]) -> list[Any]:
    def on_one_device(weights: list[Any]) -> list[Any]:
        return _with_worker_axis(shares.fresh_states(setup, _of_worker(weights, 0)))

    return _on_each_device(on_one_device, mesh, _BY_WORKER, _BY_WORKER)(weights)


def _on_each_device(function: Any, mesh: Mesh, in_specs: Any, out_specs: Any) -> Any:
    # JAX cannot see that all copies of the top agree, so it must not check what varies.
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


def _of_worker(tree: Any, number: int) -> Any:
    return jax.tree.map(lambda array: array[number], tree)


def _with_worker_axis(tree: Any) -> Any:
    return jax.tree.map(lambda array: array[None], tree)
