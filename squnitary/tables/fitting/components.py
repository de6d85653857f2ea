"""Scoring and training one padded component, in batches of one size, with `fit`'s `Stepper`."""

import itertools
from dataclasses import dataclass

import jax
import numpy as np

from squnitary.models import Model
from squnitary.optim.padded import padded_landing
from squnitary.tables.fitting import padding
from squnitary.tables.model.evidence import blocks
from squnitary.training import Batch, Stepper

_DISPATCH_STEPS = 32
_STEPPER = Stepper(padded_landing)
# Traced, so that rows are not checked again, and `masked` alone decides which program is compiled.
_log_prob = jax.jit(Model.log_prob)
_log_marginal = jax.jit(Model.log_marginal)


@dataclass(frozen=True)
class ComponentSteps:
    """Rows with holes need a slower program. If `masked`, it serves the complete rows too."""

    masked: bool

    @property
    def batch(self) -> int:
        """The rows of a step."""
        return 64 if self.masked else 128

    def score(self, padded: Model, rows: np.ndarray) -> np.ndarray:
        """log p of each row."""
        logs = np.empty(len(rows))
        for block, filled in blocks(_complete_first(rows)):
            query = _log_marginal if self._needs_mask(rows[filled]) else _log_prob
            logs[block] = np.asarray(query(padded, rows[filled]))[: len(block)]
        return logs

    def batches(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """(steps, batch, variables), with the holes in as few batches as can be."""
        rows = rows if self.masked else rows[_complete_first(rows)]
        return rng.permutation(rows.reshape(-1, self.batch, rows.shape[1])).astype(np.float32)

    def descend(self, padded: Model, batches: np.ndarray, rates: np.ndarray) -> Model:
        """The projected model, after a step on each batch at its learning rate."""
        state = _STEPPER.begin(padded)
        counted = np.ones((_DISPATCH_STEPS, self.batch), bool)
        numbers = range(len(batches))
        for has_holes, run in itertools.groupby(numbers, lambda n: self._needs_mask(batches[n])):
            steps = list(run)
            for start in range(0, len(steps), _DISPATCH_STEPS):
                taken = steps[start : start + _DISPATCH_STEPS]
                filled = np.resize(taken, _DISPATCH_STEPS)  # one shape, so one compilation
                batch = Batch(batches[filled], counted)
                rows = (None, batch) if has_holes else (batch, None)
                state, _, _ = _STEPPER.run(
                    state, *rows, rates[filled].astype(np.float32), len(taken)
                )
        return padding.project(state[0])

    def _needs_mask(self, batch: np.ndarray) -> bool:
        return self.masked or bool(np.isnan(batch).any())


def _complete_first(rows: np.ndarray) -> np.ndarray:
    return np.argsort(np.isnan(rows).any(axis=1), kind="stable")
