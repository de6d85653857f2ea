"""Where arrays live: on the default device, or spread over a mesh by folds and by rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from squnitary._jax import Tree

FOLDS = "folds"


@dataclass(frozen=True)
class Devices:
    """The mesh axis named "folds" divides the weight stacks. All other axes divide the rows."""

    mesh: Mesh | None = None

    @classmethod
    def of(cls, mesh: Mesh | None) -> Self:
        """Of a user's `mesh` argument. Raises a TypeError unless that is a mesh or None."""
        if mesh is None:
            return cls()
        if not isinstance(mesh, Mesh):
            raise TypeError(
                f"mesh is {mesh!r}. Make one with jax.make_mesh((2, 2), ('rows', 'folds'))."
            )
        # `jax.make_mesh` gives explicit axes, and the kernels leave partitioning to the compiler.
        return cls(Mesh(mesh.devices, mesh.axis_names))

    @property
    def folds(self) -> int:
        """Among how many devices the weights are divided."""
        return 1 if self.mesh is None else self.mesh.shape.get(FOLDS, 1)

    @property
    def rows(self) -> int:
        """Among how many devices the rows are divided."""
        return 1 if self.mesh is None else self.mesh.size // self.folds

    @property
    def row_axes(self) -> tuple[str, ...]:
        """The names of the mesh's axes that divide the rows."""
        names = () if self.mesh is None else self.mesh.axis_names
        return tuple(name for name in names if name != FOLDS)

    @property
    def has_other_processes(self) -> bool:
        """Whether the mesh spans several hosts."""
        return self.mesh is not None and self.mesh.is_multi_process

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes files and shows progress."""
        return not self.has_other_processes or jax.process_index() == 0

    def agree(self, choice: bool) -> bool:
        """The leading process's choice."""
        if not self.has_other_processes:
            return choice
        return bool(multihost_utils.broadcast_one_to_all(choice))

    def put_model(self, model: Tree) -> Tree:
        """The model on the mesh, with spare matrices appended so that every stack divides."""
        if self.mesh is None:
            return model
        padded = jax.tree.map(lambda weight: _with_spares(np.asarray(weight), self.folds), model)
        return jax.tree.map(put, padded, self._shardings(padded, padded))

    def put_rows(self, batch: Tree) -> Tree:
        """Arrays shaped (steps, rows, …), divided by rows."""
        if self.mesh is None:
            return batch
        sharding = NamedSharding(self.mesh, PartitionSpec(None, self.row_axes or None))
        return jax.tree.map(lambda array: put(array, sharding), batch)

    def on_own_rows(
        self, query: Callable[[Tree, jax.Array], jax.Array], model: Tree, x: jax.Array
    ) -> jax.Array:
        """Under `jit`: `query(model, x)`, which each device answers for the rows that it holds.

        XLA cannot divide a foreign call, or a marginal's sorting of its rows into tiles, and would
        gather all rows on every device. The axis "folds" stays with XLA, which divides the portable
        program's reads of the weights.
        """
        if self.mesh is None or self.rows == 1:
            return query(model, x)
        by_rows = PartitionSpec(self.row_axes)
        mapped = jax.shard_map(
            query,
            mesh=self.mesh,
            in_specs=(PartitionSpec(), by_rows),
            out_specs=by_rows,
            axis_names=frozenset(self.row_axes if self.folds > 1 else self.mesh.axis_names),
            check_vma=False,
        )
        return mapped(model, x)

    def constrain(self, tree: Tree, model: Tree) -> Tree:
        """Under `jit`: keep every array that has one entry per fold of the model divided."""
        if self.mesh is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, self._shardings(tree, model))

    def take_model(self, model: Tree, like: Tree) -> Tree:
        """Undo `put_model(like)`."""
        if self.mesh is None:
            return model
        return jax.tree.map(lambda a, b: jnp.asarray(fetch(a, b.shape)), model, like)

    def refill(self, array: jax.Array, values: np.ndarray) -> jax.Array:
        """An array placed like `array` that starts with `values` and keeps its spare entries."""
        if self.mesh is None:
            return jnp.array(values)
        if values.shape != array.shape:
            values = np.concatenate([values, fetch(array, array.shape)[len(values) :]])
        return put(values, array.sharding)

    def specs(self, tree: Tree, model: Tree) -> Tree:
        """For each array its partition: by folds if it has an entry for each matrix of a stack."""
        stacks = {weight.shape[:1] for weight in jax.tree.leaves(model) if weight.ndim == 3}
        whole = PartitionSpec()
        divided = PartitionSpec(FOLDS) if self.folds > 1 else whole
        return jax.tree.map(lambda array: divided if array.shape[:1] in stacks else whole, tree)

    def _shardings(self, tree: Tree, model: Tree) -> Tree:
        assert self.mesh is not None
        return jax.tree.map(partial(NamedSharding, self.mesh), self.specs(tree, model))


def fetch(array: jax.Array, shape: tuple[int, ...]) -> np.ndarray:
    """The array in this process's memory, cut to `shape`. Every process must make the call."""
    if not getattr(array, "is_fully_addressable", True):
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)[(*map(slice, shape), ...)]


def put(array: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Every process must make the call with the same array. Each device gets a copy of its part."""
    return jax.make_array_from_callback(array.shape, sharding, lambda part: np.array(array[part]))


@contextmanager
def outside_any_mesh() -> Iterator[None]:
    """For code that places its arrays itself, whatever `jax.set_mesh` says around it."""
    with jax.set_mesh(None):
        yield


def off_its_mesh(tree: Tree) -> Tree:
    """Arrays that lie on a mesh with explicit axes, on the default device instead."""

    def move(leaf: jax.Array) -> jax.Array:
        is_on_mesh = bool(jax.typeof(leaf).sharding.mesh.explicit_axes)
        return jax.device_put(np.asarray(leaf)) if is_on_mesh else leaf

    return jax.tree.map(move, tree)


def _with_spares(weight: np.ndarray, multiple: int) -> np.ndarray:
    if weight.ndim != 3 or len(weight) % multiple == 0:
        return weight
    # Spare matrices are semi-unitary too, so that optimisers and projections leave them be.
    spare = np.eye(weight.shape[1], weight.shape[2], dtype=weight.dtype)
    return np.concatenate([weight, np.tile(spare, (-len(weight) % multiple, 1, 1))])
