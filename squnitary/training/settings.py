"""The options of a run, checked, and every number that training chooses if the caller does not."""

import math
from dataclasses import InitVar, dataclass
from typing import Any, Literal

import jax
import numpy as np
import optax

from squnitary._checks import is_integer, require_integer
from squnitary.models.protocol import PyTree, is_model, unitary_leaves

# The peak of the schedule, for each named optimiser. The first is the default for unitary weights.
LEARNING_RATES = {"landing_pc": 0.1, "landing": 0.5, "retraction": 0.1, "adam": 0.01}
LEARNING_RATES |= {"landing_pc_plain": 0.1, "landing_plain": 0.5}
FORMER_LANDING_RATE = 0.05  # the default with which earlier releases wrote checkpoints
WARMUP_FRACTION = 0.02
CLIP = 4.0

BATCH_SIZE = 256
TARGET_STEPS = 2000  # a run has enough epochs for these, between the two limits below
MIN_EPOCHS = 5
MAX_EPOCHS = 100
PATIENCE = 20

VALIDATION_FRACTION = 0.1
MAX_VALIDATION_ROWS = 5000

# Samples of the training rows: one is scored after every epoch, one goes to `initialize`.
SCORED_ROWS = 1024
START_VALUES = 2**25
SOURCE_ROWS = 4096  # of a source of batches, these come from its first rows
MAX_SEQUENCE_LENGTH = 2**14  # in training, whose gradient keeps a vector for each symbol
MAX_EPOCH_STEPS = 10**12

MINIMIZE_STEPS = 1000
MINIMIZE_RECORDS = 100  # the most epochs in the history of `minimize`

# A checkpoint waits for this long, and for long enough that saving takes this much of the time.
CHECKPOINT_SECONDS = 1.0
CHECKPOINT_FRACTION = 0.02


def validation_rows(rows: int) -> int:
    """How many of the training rows to hold out."""
    return min(int(VALIDATION_FRACTION * rows), MAX_VALIDATION_ROWS)


def seed_of(key: jax.Array | None) -> tuple[int, ...]:
    """The words from which NumPy draws all that is random in a run."""
    if is_integer(key):
        raise TypeError(f"key must be a JAX key, such as jax.random.key({key}).")
    words = jax.random.bits(jax.random.key(0) if key is None else key, (2,), "uint32")
    return tuple(np.asarray(words).tolist())


def as_clip(clip: Any) -> float | None:
    """The option `clip`, checked."""
    clip = _as_number(clip)
    if clip is not None and not (isinstance(clip, int | float) and clip >= 1):
        raise ValueError(f"clip must be a number of at least 1, or None, not {clip!r}.")
    return clip and float(clip)


@dataclass
class Settings:
    """The options of `fit` or `minimize` for a model. Making it checks them and fills in the Nones.

    Raises:
        ValueError: for an option that is out of range, or does not suit the model.
    """

    model: InitVar[PyTree]
    steps_per_epoch: int
    optimizer: Any = None  # a name, or an optax transformation
    learning_rate: Any = None  # a number, or a schedule
    epochs: Any = None
    batch_size: int = 1
    clip: float | None = None
    patience: int | None = None
    initialize: bool | Literal["auto"] = False
    seed: tuple[int, ...] = ()
    most_steps: float = math.inf  # which may cut the last epoch short
    allows_natural: bool = False

    def __post_init__(self, model: PyTree) -> None:
        if self.epochs is None:
            enough = math.ceil(TARGET_STEPS / self.steps_per_epoch)
            self.epochs = min(max(enough, MIN_EPOCHS), MAX_EPOCHS)
        require_integer("epochs", self.epochs, 0)
        require_integer("batch_size", self.batch_size)
        if self.patience is not None:
            require_integer("patience", self.patience)
        self.clip = as_clip(self.clip)
        if self.initialize not in (True, False, "auto"):
            raise ValueError(f"initialize must be True, False or 'auto', not {self.initialize!r}.")
        self.optimizer = self._checked_optimizer(any(unitary_leaves(model)))
        self._has_default_rate = self.learning_rate is None
        self.learning_rate = self._checked_rate(_as_number(self.learning_rate), model)

    @property
    def steps(self) -> int:
        """In the whole run."""
        return int(min(self.epochs * self.steps_per_epoch, self.most_steps))

    def rates(self, steps: np.ndarray) -> np.ndarray:
        """The learning rate at each of these steps: by default a short rise and a fall to zero."""
        if callable(self.learning_rate):
            return np.asarray(jax.vmap(self.learning_rate)(steps), float)
        total = max(self.steps, 1)
        rise = np.minimum((steps + 1) / (WARMUP_FRACTION * total + 1), 1)
        return self.learning_rate * (rise * (1 - steps / total))

    def rng(self, purpose: str, epoch: int = 0) -> np.random.Generator:
        """A stream that depends on nothing drawn before it, so that a resumed run repeats it."""
        return np.random.default_rng([*self.seed, epoch, *purpose.encode()])

    def identity(self) -> dict[str, str]:
        """What must be the same for a checkpoint to be resumed. These texts are in its format."""
        rates = self.rates(np.linspace(0, max(self.steps - 1, 0), 7).astype(int))
        return {
            "optimizer": self.optimizer if isinstance(self.optimizer, str) else "your own",
            "epochs": str(self.epochs),
            "batch_size": str(self.batch_size),
            "learning_rate": f"the schedule {', '.join(f'{rate:.4g}' for rate in rates)}",
            "clip": str(self.clip),
            "patience": str(self.patience),
            "initialize": str(self.initialize),
            "key": "".join(f"{word:08x}" for word in self.seed),
        }

    def follow(self, stored: dict[str, str]) -> None:
        """Go back to the former default rate, if a checkpoint with this identity began with it."""
        if self._has_default_rate and self.optimizer in ("landing", "landing_plain"):
            present = self.learning_rate
            self.learning_rate = FORMER_LANDING_RATE
            if self.identity()["learning_rate"] != stored.get("learning_rate"):
                self.learning_rate = present

    def _checked_optimizer(self, is_unitary: bool) -> Any:
        names = [name for name in LEARNING_RATES if (name != "adam") == is_unitary]
        names += ["natural"] if self.allows_natural else []
        if self.optimizer is None:
            return "natural" if self.allows_natural and self.learning_rate is None else names[0]
        is_transformation = isinstance(
            self.optimizer, optax.GradientTransformation | optax.MultiSteps
        )
        if is_transformation or self.optimizer in names:
            return self.optimizer
        raise ValueError(
            f"optimizer {self.optimizer!r} cannot train {'unitary' if is_unitary else 'free'} "
            f"weights here. Use {' or '.join(map(repr, names))}, or an optax transformation."
        )

    def _checked_rate(self, rate: Any, model: PyTree) -> float | optax.Schedule:
        if not isinstance(self.optimizer, str) or self.optimizer == "natural":
            if rate is not None:
                raise ValueError(
                    'An optax transformation has its own learning rate, and "natural" searches for '
                    "its own steps. Leave learning_rate out."
                )
            return 0.0
        if rate is None:
            preferred = model._learning_rate(self.optimizer) if is_model(model) else None
            return preferred or LEARNING_RATES[self.optimizer]
        if callable(rate) or (isinstance(rate, int | float) and 0 < rate < math.inf):
            return rate  # pyright: ignore[reportReturnType]
        raise ValueError(f"learning_rate must be a positive number or a schedule, not {rate!r}.")


def _as_number(value: Any) -> Any:
    """A NumPy or JAX scalar as Python's, and anything else as it is."""
    return value.item() if getattr(value, "shape", None) == () else value
