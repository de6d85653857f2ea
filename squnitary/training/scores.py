"""The likelihood of many rows under a projected model, in bounded memory."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from squnitary._compiler.parallel import cores
from squnitary._compiler.parallel.devices import Devices
from squnitary._compiler.parallel.meshes import off_its_mesh, outside_any_mesh
from squnitary._compiler.queries.loss import loss_sums
from squnitary.models import Mixture, Model, watch
from squnitary.training.batches import Batch, fill, round_up
from squnitary.training.rows import Rows, Strata, stratify

BLOCK_ROWS = 256


@dataclass(frozen=True, repr=False)
class Score:
    """A negative log-likelihood of `total` nats for `rows` rows with `values` observed values.

    `impossible` counts further rows, which have probability zero and are in none of the figures.
    """

    total: float
    rows: int
    values: int
    impossible: int

    @property
    def nats(self) -> float:
        """Per row."""
        return self.total / self.rows if self.rows else math.inf

    @property
    def bits_per_dimension(self) -> float:
        """Per observed value."""
        return self.total / max(self.values, 1) / math.log(2) if self.rows else math.inf

    def beats(self, other: "Score") -> bool:
        """Whether it has fewer impossible rows, or as many and a lower loss."""
        return (self.impossible, self.nats) < (other.impossible, other.nats)

    def __repr__(self) -> str:
        text = f"{self.bits_per_dimension:.4f} bits per dimension, {self.nats:.3f} nats per row"
        if self.impossible:
            text += f", leaving out {self.impossible} rows of probability zero"
        return text


@outside_any_mesh()
def score(model: Model | Mixture, data: Any, *, mesh: Mesh | None = None) -> Score:
    """The score of the projected model, in bounded memory.

    Args:
        model: a `Model` or a `Mixture`.
        data: (rows, variables), possibly memory-mapped. NaN marks a missing value.
        mesh: devices to use, as in `fit`.

    Raises:
        ValueError: for a bad value, with its row.
    """
    model = off_its_mesh(model)
    devices = Devices.of(mesh)
    strata = stratify(Rows.of(data, "the data"), model)
    return score_strata(projected(devices, devices.put_model(model)), strata, devices)


def score_strata(model: Model | Mixture, strata: Strata, devices: Devices) -> Score:
    """As `score`, for checked rows and a model that is already projected and on the devices."""
    sums = np.zeros(4)
    watched = watch.is_needed(model, model._circuits)
    for rows, has_holes in [(strata.complete, False), (strata.incomplete, True)]:

        def block_sums(block: Rows, has_holes: bool = has_holes) -> Any:
            size = round_up(BLOCK_ROWS, devices.rows)
            batch = fill([block], 1, size, block[:1], real_dtype(model))
            batch = devices.put_rows(batch)
            return jax.device_get(_sums(devices, has_holes, watched, model, batch))

        threads = cores.available_cores() if devices.mesh is None else 1
        for each in cores.in_threads(block_sums, rows.blocks(BLOCK_ROWS), threads):
            sums += each
    return Score(float(sums[0]), *map(int, sums[1:]))


def real_dtype(model: Model | Mixture) -> np.dtype:
    return np.finfo(jax.tree.leaves(model)[0].dtype).dtype


@partial(jax.jit, static_argnums=0)
def projected(devices: Devices, model: Any) -> Any:
    """The normalised model, in memory of its own: training goes on to overwrite the original."""
    return devices.constrain(jax.tree.map(jnp.copy, model.project()), model)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _sums(
    devices: Devices, has_holes: bool, watched: bool, model: Any, batch: Batch
) -> tuple[jax.Array, ...]:
    """The fields of a `Score`."""
    x = batch.x[0]
    counted = batch.counted[0]
    with watch.decided(watched):
        if has_holes:
            log_p = devices.on_own_rows(type(model).log_marginal, model, x)
        else:
            log_p = model.log_prob(x)
    total, possible, impossible = loss_sums(log_p, counted)
    is_scored = (counted & ~jnp.isneginf(log_p))[:, None] & ~jnp.isnan(x)
    return total, possible, is_scored.sum(), impossible
