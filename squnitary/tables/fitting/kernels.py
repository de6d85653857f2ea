"""Scores and gradient steps for padded circuits, in batches of one size."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from squnitary import optim
from squnitary.models import Model
from squnitary.optim.stiefel import excess, times
from squnitary.tables.model.evidence import blocks
from squnitary.training.defaults import CLIP


@dataclass(frozen=True)
class Kernels:
    """Rows with holes need a slower program. If `masked`, it serves the complete rows too."""

    masked: bool

    @property
    def batch(self) -> int:
        return 64 if self.masked else 128

    def score(self, padded: Model, rows: np.ndarray) -> np.ndarray:
        logs = np.empty(len(rows))
        for block, batch in blocks(_complete_first(rows)):
            found = _score(padded, rows[batch], self._needs_mask(rows[batch]))
            logs[block] = np.asarray(found)[: len(block)]
        return logs

    def descend(
        self, padded: Model, rows: np.ndarray, rates: np.ndarray, rng: np.random.Generator
    ) -> Model:
        """A gradient step at each of the learning rates, on `batch` of the rows."""
        rows = rows if self.masked else rows[_complete_first(rows)]
        batches = rng.permutation(rows.reshape(len(rates), self.batch, -1))
        state = padded, _begin(padded)
        for batch, rate in zip(batches, rates.astype(np.float32), strict=True):
            state = _step(*state, batch, rate, self._needs_mask(batch))
        return state[0]

    def _needs_mask(self, batch: np.ndarray) -> bool:
        return self.masked or bool(np.isnan(batch).any())


def _complete_first(rows: np.ndarray) -> np.ndarray:
    return np.argsort(np.isnan(rows).any(axis=1), kind="stable")


def _optimizer(rate: Any) -> optax.GradientTransformation:
    """The direction of `landing_pc`, and a Newton-Schulz step back to the manifold.

    Landing itself would take the rows of zeros for a distance to be closed.
    """

    def move(direction: Any, weight: Any) -> Array:
        moved = weight - rate * (direction.free + times(direction.mix, weight))
        return moved - times(excess(moved), moved) / 2 - weight

    step = optax.stateless(move)
    parts = optax.ema(0.9, debias=False), optim.tangent(), optim.scale_by_matrix_rms(), step
    return optim.matrixwise(optax.chain(*parts))


_begin = jax.jit(_optimizer(0).init)


@partial(jax.jit, static_argnames="holes")
def _score(model: Model, rows: Array, holes: bool) -> Array:
    return model.log_marginal(rows) if holes else model.log_prob(rows, clip=CLIP)


@partial(jax.jit, static_argnames="holes")
def _step(model: Any, moments: Any, rows: Array, rate: Array, holes: bool) -> tuple[Any, Any]:
    grads = jax.grad(lambda model: -_score(model, rows, holes).mean())(model)
    updates, moments = _optimizer(rate).update(grads, moments, model)
    return optax.apply_updates(model, updates), moments
