"""What a run minimises. An objective reads and checks the rows, and gives each row's loss.

The likelihood is one objective and a function of the user's own is another. The steps, the scores
and the loop treat both alike.
"""

import abc
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from squnitary._compiler.devices import Devices, fetch, off_its_mesh
from squnitary.images import flattened
from squnitary.models.arguments import as_numpy, rank
from squnitary.models.protocol import PyTree, is_model, split
from squnitary.models.ragged import Ragged, is_ragged
from squnitary.training.history import Score
from squnitary.training.rows import BLOCK_VALUES, Batch, Rows, Strata, fill, round_up
from squnitary.training.tracing import Traces, compiled, one_step

SCORED_AT_ONCE = 256  # rows


class Objective(abc.ABC):
    """A loss for each row, as a function of a model's trained arrays.

    Attributes:
        model: the model or module as the user gave it. That of a `Stepper` is None.
        trained, fixed: its arrays that are trained, and the rest.
        dtype: of the batches. None leaves them as they are, so that labels stay integers.
        traces: of the functions that call `losses`. They last as long as the objective.
    """

    is_likelihood: ClassVar[bool] = False
    dtype: np.dtype | None = None

    def __init__(self, model: PyTree) -> None:
        self.model = model
        trained, self.fixed = split(model)
        self.trained = off_its_mesh(trained)
        if model is not None and not jax.tree.leaves(trained):
            raise TypeError(
                "Only a Model, a Mixture or a module with floating-point arrays can be trained, "
                f"not this {type(model).__name__}."
            )
        self.takes_sequences = is_model(model) and model.takes_sequences
        self.traces = Traces()

    @abc.abstractmethod
    def rows(self, data: Any, name: str) -> Rows:
        """The user's data, whose shape and type are checked."""

    @abc.abstractmethod
    def batch(self, batch: Any, name: str) -> Rows:
        """One batch of a source, in memory of its own: a loader may use its buffers again."""

    @abc.abstractmethod
    def stratify(self, rows: Rows) -> Strata:
        """Check every value, and find the incomplete rows. Errors name the row."""

    @abc.abstractmethod
    def losses(self, model: PyTree, x: PyTree, complete: bool) -> Array:
        """(rows,), for the whole model. +inf marks an impossible row."""

    @property
    def exact(self) -> "Objective":
        """The same losses with their true gradient, which a line search needs."""
        return self

    def losses_on(self, devices: Devices, complete: bool, trained: PyTree, x: PyTree) -> Array:
        """Under a trace: `losses`, which each device computes for the rows that it holds."""

        def losses(trained: PyTree, x: PyTree) -> Array:
            return self.losses(eqx.combine(self.fixed, trained), x, complete)

        return devices.on_own_rows(losses, trained, x)

    def mean_loss(
        self, devices: Devices, trained: PyTree, rows: tuple[Batch | None, Batch | None]
    ) -> tuple[Array, Array]:
        """Under a trace: the mean loss of one step's complete and incomplete rows.

        Impossible rows are left out of it, and the second result counts them. The rows' weights
        have the mean 1 over all the data, so the sum is divided by the number of rows.
        """
        total = possible = impossible = 0
        for complete, batch in zip((True, False), rows, strict=True):
            if batch is not None:
                losses = self.losses_on(devices, complete, trained, batch.x)
                is_impossible = (batch.counted > 0) & jnp.isposinf(losses)
                is_kept = (batch.counted > 0) & ~is_impossible
                total += (jnp.where(is_kept, losses, 0) * batch.counted.astype(losses.dtype)).sum()
                possible += is_kept.sum(dtype=losses.dtype)
                impossible += is_impossible.sum(dtype=jnp.int32)
        return total / jnp.maximum(possible, 1), jnp.asarray(impossible)

    def score(self, trained: PyTree, strata: Strata, devices: Devices) -> Score:
        """Of a model that is on the devices."""
        sums = np.zeros(4)
        for block, x, losses in self._by_blocks(trained, strata, devices):
            is_possible = ~np.isposinf(losses)
            weights = block.counted * is_possible
            values = weights @ (~np.isnan(x[0, : len(block)])).sum(1) if self.is_likelihood else 0
            total = weights @ np.where(is_possible, losses, 0)
            sums += np.array([total, is_possible.sum(), values, (~is_possible).sum()])
        return Score(float(sums[0]), *map(round, sums[1:]), is_likelihood=self.is_likelihood)

    def first_failure(self, trained: PyTree, rows: Rows, devices: Devices) -> str | None:
        """A sentence about the first row whose loss is NaN or −inf, if there is one."""
        for block, _, losses in self._by_blocks(trained, self.stratify(rows), devices):
            for row in np.flatnonzero(~(losses > -math.inf))[:1]:
                return (
                    f"The loss is {losses[row]} in row {block.index[row]} of {rows.name}. Look "
                    "there for NaN, or for a value that the model does not have."
                )
        return None

    def _by_blocks(
        self, trained: PyTree, strata: Strata, devices: Devices
    ) -> Iterator[tuple[Rows, PyTree, np.ndarray]]:
        """Each block of rows, its values as one step of a batch, and its losses."""
        most = min(SCORED_AT_ONCE, 1 + BLOCK_VALUES // strata.complete.row_size)
        size = round_up(most, devices.rows)
        for complete, rows in zip((True, False), strata, strict=True):
            for block in rows.blocks(size):
                batch = fill([block], 1, size, block, self.dtype).x
                shapes = trained, one_step(batch)
                operations, constants = self.traces.of(self.losses_on, (devices, complete), *shapes)
                program = compiled(_first_step, operations)
                [losses] = program(constants, trained, devices.put_rows(batch))
                yield block, batch, fetch(losses, (len(block),)).astype(float)


def _first_step(operations: Callable, constants: list[Array], trained: PyTree, x: PyTree) -> list:
    return operations(constants, trained, jax.tree.map(lambda array: array[0], x))


class Likelihood(Objective):
    """−log p of each row's known values, under a model that follows the protocol.

    `clip` and `on_manifold` are those of `Trainable._log_likelihood`.
    """

    is_likelihood = True

    def __init__(self, model: PyTree, clip: float | None = None, on_manifold: bool = True) -> None:
        super().__init__(model)
        self._options = {"clip": clip, "on_manifold": on_manifold}
        self.dtype = real_dtype(self.trained)
        if not on_manifold:  # nothing is trained, so nothing is adjusted for training
            arrays, self.fixed = eqx.partition(model, eqx.is_inexact_array)
            self.trained = off_its_mesh(arrays)

    def rows(self, data: Any, name: str) -> Rows:
        if self.takes_sequences and (is_ragged(data) or getattr(data, "ndim", 2) == 1):
            data = Ragged.of(name, data)
        return Rows.of(self._flat(data, name), name)

    def _flat(self, data: Any, name: str) -> Any:
        """Images as rows. A lazy array has no `reshape`, and is refused by its shape."""
        is_images = getattr(data, "ndim", 2) > 2 and hasattr(data, "reshape")
        return flattened(name, data) if is_images and not self.takes_sequences else data

    def batch(self, batch: Any, name: str) -> Rows:
        if self.takes_sequences:
            # PyTorch's loaders wrap a batch in a list of one.
            is_wrapped = isinstance(batch, list | tuple) and len(batch) == 1 and rank(batch) == 3
            # Ragged rounds its length up, so that few shapes are compiled.
            return Rows.of(Ragged.of(name, batch[0] if is_wrapped else batch)[:], name)
        parts = jax.tree.leaves(batch) if isinstance(batch, dict) else batch
        if isinstance(parts, list | tuple) and len(parts) != 1:
            raise ValueError(
                f"{name.capitalize()} has {len(parts)} parts. The likelihood takes one array "
                "(rows, variables); a loss of your own can take several."
            )
        array = parts[0] if isinstance(parts, list | tuple) else parts
        return Rows.of(self._flat(as_numpy(name, array).copy(), name), name)

    def stratify(self, rows: Rows) -> Strata:
        holes = []
        for block in rows.blocks():
            values = block.read()
            self._validate(block, values)
            self.model._require_possible(values, block.index, rows.name)
            # In a sequence, NaN only fills a row after its end.
            holes.append(np.isnan(values).any(axis=1) & (not self.takes_sequences))
        is_incomplete = np.concatenate(holes)
        return Strata(rows[~is_incomplete], rows[is_incomplete])

    def losses(self, model: PyTree, x: Array, complete: bool) -> Array:
        logs = model._log_likelihood(x, complete=complete, **self._options)
        return -_require_real(logs, (len(x),), f"{type(model).__name__}.log_prob")

    @cached_property
    def exact(self) -> "Likelihood":  # pyright: ignore[reportIncompatibleMethodOverride]
        return Likelihood(self.model) if self._options["clip"] else self

    def _validate(self, block: Rows, values: np.ndarray) -> None:
        """The model numbers the rows of a block, so the bad one is sought again for its number."""
        try:
            self.model.validate(values)
        except ValueError:
            for number, row in zip(block.index, values, strict=True):
                try:
                    self.model.validate(row[None])
                except ValueError as error:
                    raise ValueError(f"Row {number} of {block.name}: {error}") from None
            raise


class UserLoss(Objective):
    """`function(model, batch)`, or `function(model)` unless `takes_rows`.

    Nothing is known of what the values mean, so all rows count as complete and keep their types.
    """

    def __init__(
        self, model: PyTree, function: Callable[..., Array], takes_rows: bool = True
    ) -> None:
        if not callable(function):
            raise TypeError(f"loss must be a function, not {function!r}.")
        super().__init__(model)
        self._function = function
        self._takes_rows = takes_rows

    def rows(self, data: Any, name: str) -> Rows:
        if self.takes_sequences and isinstance(data, list):
            return Rows.of(Ragged.of(name, data), name)
        return Rows.of_any_shape(data, name)

    def batch(self, batch: Any, name: str) -> Rows:
        # PyTorch's loaders give a list where their rows are tuples.
        batch = tuple(batch) if isinstance(batch, list) else batch
        return self.rows(jax.tree.map(lambda leaf: as_numpy(name, leaf).copy(), batch), name)

    def stratify(self, rows: Rows) -> Strata:
        """Refuse only an integer that JAX would wrap round."""
        for leaf in jax.tree.leaves(rows.source):
            dtype = leaf.dtype.newbyteorder("=")
            narrowed = jax.dtypes.canonicalize_dtype(dtype)
            if dtype.kind not in "iu" or narrowed == dtype:
                continue
            for block in replace(rows, source=leaf).blocks():
                values = block.read()
                for place in np.argwhere(values.astype(narrowed) != values)[:1]:
                    raise ValueError(
                        f"Row {block.index[place[0]]} of {rows.name} holds {values[tuple(place)]}, "
                        f"too wide for JAX's {narrowed}. Pass floats, or set JAX_ENABLE_X64=1."
                    )
        return Strata(rows, rows[:0])

    def losses(self, model: PyTree, x: PyTree, complete: bool) -> Array:
        shape = jax.tree.leaves(x)[0].shape[:1]
        if self._takes_rows:
            return _require_real(self._function(model, x), shape, "The loss")
        return jnp.broadcast_to(_require_real(self._function(model), (), "The loss"), shape)


def _require_real(losses: Array, shape: tuple[int, ...], name: str) -> Array:
    losses = jnp.asarray(losses)
    if jnp.iscomplexobj(losses):
        raise TypeError(f"{name} is complex. Minimise its real part, or its modulus.")
    if losses.shape != shape:
        wanted = f"one number for each of the {shape[0]} rows" if shape else "a scalar"
        raise ValueError(f"{name} must give {wanted}, not the shape {losses.shape}.")
    return losses


def real_dtype(tree: PyTree) -> np.dtype:
    """The precision of its arrays, and at least single."""
    return np.dtype(jnp.finfo(jnp.result_type(jnp.float32, *jax.tree.leaves(tree))).dtype)
