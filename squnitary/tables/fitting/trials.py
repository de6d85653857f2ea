"""The mixtures that a search has tried, their scores on validation rows, and their best blend."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import numpy as np
from scipy.special import softmax

from squnitary.tables.fitting.rows import Rows
from squnitary.tables.model import inquiry
from squnitary.tables.model.evidence import Evidence
from squnitary.tables.model.inquiry import Padded

_PRIOR_ROWS = 0.1  # that each candidate is taken to explain, so that a few rows decide little
_LEAST_SHARE = 0.1  # of the largest share. Below it, a mixture is not worth its time in queries
_LEAST_SCORE = -1e4


class _Sized(Protocol):
    @property
    def components(self) -> int: ...


Setting = TypeVar("Setting", bound=_Sized)


@dataclass
class Trials(Generic[Setting]):
    """By setting, a mixture that was fitted to `train`, and its log p of each validation row."""

    train: Rows
    validation: Evidence
    say: Callable[[str], None]
    mixtures: dict[Setting, Padded] = field(default_factory=dict)
    scores: dict[Setting, np.ndarray] = field(default_factory=dict)

    @property
    def best(self) -> Setting:
        return max(self.scores, key=lambda setting: self.scores[setting].mean())

    def add(self, setting: Setting, mixture: Padded) -> None:
        self.mixtures[setting] = mixture
        self.scores[setting] = self.score(mixture)
        self.say(f"  {setting!s:<32} {self.scores[setting].mean():10.3f}")

    def score(self, mixture: Padded) -> np.ndarray:
        """(validation rows,)."""
        states_only = Evidence(self.validation.states, np.zeros(len(self.validation)))
        logs = np.maximum(inquiry.log_probabilities(mixture, states_only), _LEAST_SCORE)
        return logs + self.validation.log_factor

    def blend(self, most_components: int) -> dict[Setting, float]:
        """The shares of the settings that are worth keeping."""
        shares = dict(zip(self.scores, _shares(list(self.scores.values())), strict=True))
        least_share = _LEAST_SHARE * max(shares.values())
        kept: list[Setting] = []
        for setting in sorted(shares, key=shares.__getitem__, reverse=True):
            useful = setting.components == 1 or shares[setting] >= least_share
            size = sum(other.components for other in (*kept, setting))
            if not kept or (useful and size <= most_components):
                kept.append(setting)
        return dict(zip(kept, _shares([self.scores[setting] for setting in kept]), strict=True))


def _shares(logs: list[np.ndarray]) -> list[float]:
    """The mixture of the candidates that explains the validation rows best."""
    shares = np.ones(len(logs))
    for _ in range(50):
        shares = softmax(np.log(shares)[:, None] + logs, axis=0).sum(axis=1) + _PRIOR_ROWS
    return (shares / shares.sum()).tolist()
