"""Training. `fit` and `minimize` are the whole loop, and `Stepper` is its step, jitted.

    fitting       the public functions, which turn their arguments into the parts below
    run           the one loop, and its method of gradient steps
    eigenstates   its other method, sweeps
    objectives    what is minimised: the likelihood, or a loss of the user's own
    rows, feeds   the data, and the batches that are made of it
    steps         the compiled step, with `optimizers`, `natural` and `tracing`

They know a model only through `squnitary.models.Trainable`.
"""

from squnitary.training.fitting import fit, initialize, minimize, score
from squnitary.training.history import Diverged, History, Score
from squnitary.training.rows import Batch
from squnitary.training.steps import Stepper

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
