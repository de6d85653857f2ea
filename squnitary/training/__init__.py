"""Training. `fit` and `minimize` are the whole loop; `Stepper` is its step, jitted."""

from squnitary.training.history import Diverged, History
from squnitary.training.loop import fit, minimize
from squnitary.training.scores import Score, score
from squnitary.training.start import initialize
from squnitary.training.steps import Batch, Stepper

__all__ = [
    "Batch",
    "Diverged",
    "History",
    "Score",
    "Stepper",
    "fit",
    "initialize",
    "minimize",
    "score",
]
