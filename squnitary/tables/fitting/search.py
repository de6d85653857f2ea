"""Choosing width, components and smoothing on validation rows, within a fixed amount of work."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.special import softmax

from squnitary.tables.fitting.mixtures import ROUNDS, SMOOTHING, Candidate, Setting, Trainer
from squnitary.tables.fitting.rows import Rows

WIDTHS = (4, 2)
# Work is counted in complete cells that a circuit evaluates, so a seed fixes the result.
WORK = 4e8
HOLE_WORK = 12  # a cell of a row with holes
_STEP_WORK = 3  # a cell of a gradient step
_COMPONENTS = (1, 4, 12, 32)
_COMPONENT_ROWS = 30  # the fewest, on average
_EPOCHS = 20
_STEPS = (100, 400)  # the fewest and the most for a component
_PRIOR_ROWS = 0.5  # that each candidate is taken to explain, so that a few rows decide little
_LEAST_SHARE = 0.1  # of the largest share. Below it, a mixture is not worth its time in queries
_MOST_COMPONENTS = 48


@dataclass
class Search:
    """Climbs from one circuit to whichever neighbouring setting validates better."""

    trainer: Trainer
    train: Rows
    validation: np.ndarray
    widths: tuple[int, ...]
    components: int | None
    epochs: int | None
    report: Callable[[Setting, np.ndarray], None]
    tried: dict[Setting, tuple[Candidate, np.ndarray]] = field(default_factory=dict)

    def run(self) -> None:
        rows = len(self.train)
        smoothing = "heavy" if rows < 1000 else ("medium" if rows < 3000 else "light")
        first = Setting(self.widths[0], self.components or 1, smoothing)
        self._try(first)
        for setting in self._variations(first):  # these are cheapest now
            if self._affordable(setting):
                self._try(setting)
        while True:
            best = max(self.tried, key=lambda setting: self.tried[setting][1].mean())
            neighbours = filter(self._affordable, [*self._larger(best), *self._variations(best)])
            setting = next(neighbours, None)
            if setting is None:
                return
            self._try(setting)

    def blend(self, independent: Candidate) -> tuple[dict[Setting, float], float]:
        """The shares of the candidates that are kept, and that of the independent component."""
        logs = {setting: scores for setting, (_, scores) in self.tried.items()}
        floor = self.trainer.score(independent, self.validation)
        shares = dict(zip(logs, _shares([*logs.values(), floor]), strict=False))
        least_share = _LEAST_SHARE * max(shares.values())
        kept: list[Setting] = []
        for setting in sorted(shares, key=shares.__getitem__, reverse=True):
            useful = setting.components == 1 or shares[setting] >= least_share
            size = sum(other.components for other in (*kept, setting))
            if not kept or (useful and size <= _MOST_COMPONENTS):
                kept.append(setting)
        *kept_shares, rest = _shares([*(logs[setting] for setting in kept), floor])
        return dict(zip(kept, kept_shares, strict=True)), rest

    def steps(self, setting: Setting) -> int:
        """For each component."""
        per_epoch = len(self.train) / setting.components / self.trainer.steps.batch
        if self.epochs is not None:
            return math.ceil(self.epochs * per_epoch)
        affordable = WORK / 12 / setting.components / self._row_work / self._step_rows
        return int(np.clip(min(_EPOCHS * per_epoch, affordable), *_STEPS))

    def _try(self, setting: Setting) -> None:
        candidate = self.trainer.fit(self.train, setting, self.steps(setting))
        scores = np.maximum(self.trainer.score(candidate, self.validation), -1e4)
        self.tried[setting] = candidate, scores
        self.report(setting, scores)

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
        return setting not in self.tried and sum(map(self._work, (*self.tried, setting))) <= WORK

    def _work(self, setting: Setting) -> float:
        asked = len(self.train) * (ROUNDS - 2) * (setting.components > 1) + len(self.validation)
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


def _shares(logs: list[np.ndarray]) -> list[float]:
    """The mixture of the candidates that explains the validation rows best."""
    shares = np.ones(len(logs))
    for _ in range(50):
        shares = softmax(np.log(shares)[:, None] + logs, axis=0).sum(axis=1) + _PRIOR_ROWS
    return (shares / shares.sum()).tolist()
