"""What a run of `fit` or `minimize` reports."""

from dataclasses import dataclass, field
from typing import Any, Literal

from squnitary.training.scores import Score


@dataclass(frozen=True)
class Epoch:
    """The projected model's scores after `steps` steps. `train` is of a fixed sample of rows.

    `skipped` counts the rows that this epoch's steps left out for having probability zero. The
    times run from the start of training, across resumed runs.
    """

    steps: int
    train: Score
    validation: Score | None
    skipped: int
    seconds: float = field(compare=False)
    cpu_seconds: float = field(compare=False)


@dataclass(repr=False)
class History:
    """`epochs[i]` is the state after i epochs, and `fit` returns the model of `best_epoch`.

    `start` says where epoch 0 came from: the "given" model, or one "initialized" from the data.
    """

    start: Literal["given", "initialized"]
    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: int = 0

    @property
    def best(self) -> Epoch:
        """The epoch whose model `fit` returned."""
        return self.epochs[self.best_epoch]

    @property
    def train(self) -> list[float]:
        """Nats per training row, or the mean of your own loss, by epoch."""
        return [epoch.train.nats for epoch in self.epochs]

    @property
    def validation(self) -> list[float]:
        """Nats per validation row, by epoch. Empty without validation."""
        return [epoch.validation.nats for epoch in self.epochs if epoch.validation]

    def record(self, epoch: Epoch, by_train: bool = False) -> bool:
        """Add an epoch, and say whether it is the best. Without validation the latest is."""
        self.epochs.append(epoch)
        new, best = (each.train if by_train else each.validation for each in (epoch, self.best))
        if new is None or best is None or new.beats(best):
            self.best_epoch = len(self.epochs) - 1
        return self.best is epoch

    def __repr__(self) -> str:
        best = self.best
        figure = f"validation {best.validation}" if best.validation else f"train {best.train}"
        return (
            f"History({len(self.epochs) - 1} epochs from the {self.start} model; "
            f"best at epoch {self.best_epoch}: {figure})"
        )


class Diverged(FloatingPointError):
    """The loss stopped being finite. `model` is the best model until then, projected."""

    def __init__(self, message: str, model: Any, history: History) -> None:
        super().__init__(message, model, history)
        self.model = model
        self.history = history

    def __str__(self) -> str:
        return self.args[0]
