"""What a run of `fit` or `minimize` reports. A checkpoint stores these fields by their names."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, repr=False)
class Score:
    """A negative log-likelihood of `total` nats for `rows` rows with `values` observed values.

    Attributes:
        impossible: counts further rows, which have probability zero and are in no other figure.
        is_likelihood: if False, `total` is of a loss of your own, and `nats` is that loss's mean.

    Example:
        >>> Score(total=8 * math.log(2), rows=2, values=4, impossible=0).bits_per_dimension
        2.0
    """

    total: float
    rows: int
    values: int
    impossible: int
    is_likelihood: bool = True

    @property
    def nats(self) -> float:
        """Per row."""
        return self.total / self.rows if self.rows else math.inf

    @property
    def bits_per_dimension(self) -> float:
        """Per observed value. It is NaN for a loss of your own."""
        if not self.is_likelihood:
            return math.nan
        return self.total / max(self.values, 1) / math.log(2) if self.rows else math.inf

    def beats(self, other: "Score") -> bool:
        """Whether it has fewer impossible rows, or as many and a lower loss."""
        return (self.impossible, self.nats) < (other.impossible, other.nats)

    def __repr__(self) -> str:
        if not self.is_likelihood:
            return f"loss {self.nats:.10g}"
        text = f"{self.bits_per_dimension:.4f} bits per dimension, {self.nats:.3f} nats per row"
        if self.impossible:
            text += f", leaving out {self.impossible} rows of probability zero"
        return text


@dataclass(frozen=True)
class Epoch:
    """The projected model's scores after `steps` steps.

    Attributes:
        train: the score of a fixed sample of the training rows.
        skipped: the rows that this epoch's steps left out for having probability zero.
        seconds, cpu_seconds: from the start of training, across resumed runs.
        variance: ⟨H²⟩ − ⟨H⟩² of the operator H that sweeps minimise. It is 0 for an eigenstate.
    """

    steps: int
    train: Score
    validation: Score | None
    skipped: int
    seconds: float = field(compare=False)
    cpu_seconds: float = field(compare=False)
    variance: float | None = None


@dataclass(repr=False)
class History:
    """The course of a run.

    Attributes:
        start: where epoch 0 came from: the "given" model, or one "initialized" from the data.
        epochs: `epochs[i]` is the state after i epochs.
        best_epoch: the one whose model was returned.

    Example:
        >>> model, history = sq.fit(model, rows, epochs=3)
        >>> len(history.validation)
        4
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

    @property
    def variance(self) -> list[float]:
        """The variance of the energy, by epoch. Empty unless `minimize` took sweeps."""
        return [epoch.variance for epoch in self.epochs if epoch.variance is not None]

    def record(self, epoch: Epoch, by_train: bool = False) -> bool:
        """Add an epoch, and say whether it is the best. Without a score to go by, the latest is."""
        self.epochs.append(epoch)
        new = epoch.train if by_train else epoch.validation
        best = self.best.train if by_train else self.best.validation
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


@dataclass
class Position:
    """How far a run has come. `skipped` is the count of the epoch under way."""

    history: History
    step: int = 0
    skipped: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    feed: Any = None  # JSON data: the state of a source of batches, or of sweeps

    def record(
        self,
        train: Score,
        validation: Score | None = None,
        variance: float | None = None,
        by_train: bool = False,
    ) -> bool:
        """End the epoch under way with these figures, and say whether it is the best."""
        times = self.seconds, self.cpu_seconds
        epoch = Epoch(self.step, train, validation, self.skipped, *times, variance)
        self.skipped = 0
        return self.history.record(epoch, by_train)


class Diverged(FloatingPointError):
    """The loss stopped being finite.

    Attributes:
        model: the best model until then, projected.
        history: the epochs that finished.
    """

    def __init__(self, message: str, model: Any, history: History) -> None:
        super().__init__(message, model, history)  # all three, so that it can be pickled
        self.model = model
        self.history = history

    def __str__(self) -> str:
        return self.args[0]
