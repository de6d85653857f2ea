"""The likelihood of many rows under a projected model, in bounded memory."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from squnitary.models import Mixture, Model
from squnitary.training.batches import Batch, fill, round_up
from squnitary.training.devices import Devices
from squnitary.training.rows import Rows, Strata, stratify

COMPLETE_ROWS = 256  # per call
INCOMPLETE_ROWS = 64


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
        return (self.impossible, self.nats) < (other.impossible, other.nats)

    def __repr__(self) -> str:
        text = f"{self.bits_per_dimension:.4f} bits per dimension, {self.nats:.3f} nats per row"
        if self.impossible:
            text += f", leaving out {self.impossible} rows of probability zero"
        return text


def score(model: Model | Mixture, data: Any, *, mesh: Mesh | None = None) -> Score:
    """The score of the projected model on `data`, (rows, variables). NaN marks a missing value."""
    devices = Devices.of(mesh)
    strata = stratify(Rows.of(data, "the data"), model)
    return score_strata(projected(devices, devices.put_model(model)), strata, devices)


def score_strata(model: Model | Mixture, strata: Strata, devices: Devices) -> Score:
    """As `score`, for checked rows and a model that is already projected and on the devices."""
    sums = np.zeros(4)
    for rows, size, holes in [
        (strata.complete, COMPLETE_ROWS, False),
        (strata.incomplete, INCOMPLETE_ROWS, True),
    ]:
        for block in rows.blocks(size):
            batch = fill([block], 1, round_up(size, devices.rows), block[:1], real_dtype(model))
            sums += jax.device_get(_sums(holes, model, devices.put_rows(batch)))
    return Score(float(sums[0]), *map(int, sums[1:]))


def real_dtype(model: Model | Mixture) -> np.dtype:
    return np.finfo(jax.tree.leaves(model)[0].dtype).dtype


@partial(jax.jit, static_argnums=0)
def projected(devices: Devices, model: Any) -> Any:
    """The normalised model, in memory of its own: training goes on to overwrite the original."""
    return devices.constrain(jax.tree.map(jnp.copy, model.project()), model)


@partial(jax.jit, static_argnums=0)
def _sums(holes: bool, model: Any, batch: Batch) -> tuple[jax.Array, ...]:
    x, counted = batch.x[0], batch.counted[0]
    log_p = model.log_marginal(x) if holes else model.log_prob(x)
    zero = counted & jnp.isneginf(log_p)
    kept = counted & ~zero
    values = kept[:, None] & ~jnp.isnan(x)
    return -jnp.where(kept, log_p, 0).sum(), kept.sum(), values.sum(), zero.sum()
