"""Scoring and training one padded component, in batches of one size, with `fit`'s `Stepper`."""

import itertools
from dataclasses import dataclass

import numpy as np

from squnitary.models import Model
from squnitary.optim.padded import padded_landing
from squnitary.tables.fitting import padding
from squnitary.tables.model import inquiry
from squnitary.tables.model.evidence import Evidence
from squnitary.training import Batch, Stepper

_DISPATCH_STEPS = 32
_STEPPER = Stepper(padded_landing)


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
        has_holes = np.isnan(rows).any(axis=1)
        is_masked = has_holes | (self.masked and has_holes.any())
        for own in (is_masked, ~is_masked):
            if own.any():
                evidence = Evidence(rows[own], np.zeros(own.sum()))
                logs[own] = inquiry.log_terms(inquiry.Padded([padded], np.ones(1)), evidence)[0]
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
