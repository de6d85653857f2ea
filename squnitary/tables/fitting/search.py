"""Choosing width, components and smoothing on validation rows, within a fixed amount of work."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from squnitary.tables.fitting.mixtures import ROUNDS, SMOOTHING, Setting, Trainer
from squnitary.tables.fitting.rows import Rows
from squnitary.tables.fitting.trials import Trials
from squnitary.tables.model.inquiry import Padded

WIDTHS = (4, 2)
# Work is counted in complete cells that a circuit evaluates, so a seed fixes the result.
WORK = 7e8
HOLE_WORK = 12  # a cell of a row with holes
_STEP_WORK = 3  # a cell of a gradient step
_COMPONENTS = (1, 4, 12, 32)
_COMPONENT_ROWS = 30  # the fewest, on average
_EPOCHS = 20
_STEPS = (100, 400)  # the fewest and the most for a component


@dataclass
class Search:
    """Climbs from one circuit to whichever neighbouring setting validates better."""

    trainer: Trainer
    trials: Trials[Setting]
    widths: tuple[int, ...]
    components: int | None
    epochs: int | None
    most_components: int = 80  # in the final mixture

    def run(self) -> None:
        rows = len(self.train)
        smoothing = "heavy" if rows < 1000 else ("medium" if rows < 3000 else "light")
        first = Setting(self.widths[0], self.components or 1, smoothing)
        self._try(first)
        for setting in self._variations(first):  # these are cheapest now
            if self._affordable(setting):
                self._try(setting)
        while True:
            best = self.trials.best
            neighbours = filter(self._affordable, [*self._larger(best), *self._variations(best)])
            setting = next(neighbours, None)
            if setting is None:
                return
            self._try(setting)

    def fits(self, setting: Setting, share: float, rows: Rows) -> list[Padded]:
        """The mixture that was tried, once it has learned any validation rows in `rows`."""
        mixture = self.trials.mixtures[setting]
        if len(self.train) == len(rows):
            return [mixture]
        noise, rate = SMOOTHING[setting.smoothing]
        return [self.trainer.refine(mixture, rows, noise, rate / 2, self.steps(setting) // 3)]

    def width(self, settings: Iterable[Setting]) -> int:
        """Of a circuit that holds the mixtures of all these settings."""
        return max(setting.width for setting in settings)

    @property
    def train(self) -> Rows:
        return self.trials.train

    def steps(self, setting: Setting) -> int:
        """For each component."""
        per_epoch = len(self.train) / setting.components / self.trainer.steps.batch
        if self.epochs is not None:
            return math.ceil(self.epochs * per_epoch)
        affordable = WORK / 12 / setting.components / self._row_work / self._step_rows
        return int(np.clip(min(_EPOCHS * per_epoch, affordable), *_STEPS))

    def _try(self, setting: Setting) -> None:
        self.trials.add(setting, self.trainer.fit(self.train, setting, self.steps(setting)))

    def _larger(self, setting: Setting) -> list[Setting]:
        most = 0 if self.components else len(self.train) // _COMPONENT_ROWS
        counts = [count for count in _COMPONENTS if setting.components < count <= most]
        return [setting._replace(components=count) for count in counts[:1]]

    def _variations(self, setting: Setting) -> list[Setting]:
        levels = list(SMOOTHING)
        level = levels.index(setting.smoothing)
        return [
            *(setting._replace(smoothing=name) for name in levels[max(level - 1, 0) : level + 2]),
            *(setting._replace(width=width) for width in self.widths),
        ]

    def _affordable(self, setting: Setting) -> bool:
        tried = self.trials.scores
        return setting not in tried and sum(map(self._work, (*tried, setting))) <= WORK

    def _work(self, setting: Setting) -> float:
        asked = len(self.train) * (ROUNDS - 2) * (setting.components > 1)
        asked += len(self.trials.validation)
        return setting.components * self._row_work * (self.steps(setting) * self._step_rows + asked)

    @property
    def _step_rows(self) -> int:
        return _STEP_WORK * self.trainer.steps.batch

    @property
    def _row_work(self) -> float:
        return row_work(self.train.states, self.trainer.steps.masked)


def row_work(states: np.ndarray, masked: bool) -> float:
    """The work of scoring an average row. Four cells stand for a step's fixed cost."""
    incomplete = 1.0 if masked else np.isnan(states).any(axis=1).mean()
    return float((states.shape[1] + 4) * (1 + (HOLE_WORK - 1) * incomplete))
