"""The one training loop, and its method of gradient steps.

`train` owns what every run has: the history, the callback, the checkpoint, the clock and the
progress bar. A `Method` owns the model, and moves it.
"""

import math
import os
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from squnitary._compiler.devices import Devices
from squnitary.models.compiler import generator_of
from squnitary.models.protocol import PyTree, is_fitted, is_model, project, split
from squnitary.training.feeds import Batches, Feed
from squnitary.training.history import Diverged, Epoch, History, Position, Score
from squnitary.training.natural import has_converged
from squnitary.training.objectives import Objective, real_dtype
from squnitary.training.optimizers import at_rate
from squnitary.training.rows import Rows
from squnitary.training.settings import SCORED_ROWS, START_VALUES, Settings
from squnitary.training.steps import Stepper

# Checkpoints need msgspec, so they are imported only by a run that has one.
if TYPE_CHECKING:
    from squnitary.training.checkpoints import Checkpoint

Callback = Callable[[Any, History], object]

_NO_START = (
    "initialize=True needs a model with a start_from method, such as a Model or a Mixture, and one "
    "array of its rows. Start the circuits in a module yourself, with sq.initialize."
)


class Method(Protocol):
    """A way to move a model. Its state can be saved between any two calls.

    Attributes:
        steps: the most that the run takes.
        devices: where it runs.
    """

    steps: int
    devices: Devices

    def begin(self) -> Position:
        """Choose the start of a new run."""
        ...

    def advance(self, position: Position) -> bool:
        """Take a few steps, count them in `position`, and say whether an epoch has ended."""
        ...

    def close_epoch(self, position: Position) -> None:
        """Score the model, record that in `position`, and keep the model if it is the best."""

    def is_finished(self, history: History) -> bool:
        """Whether to stop before `steps`."""
        ...

    def model(self, best: bool) -> PyTree:
        """The best model, or that of the latest epoch, as the user gets it."""

    def checkpoint(self, path: Path) -> "Checkpoint":
        """The file that belongs to this run."""
        ...

    def save(self, file: Any, position: Position) -> None:
        """Write the state to the file that `checkpoint` gave."""

    def resume(self, file: Any) -> Position:
        """Read it again, in place of `begin`."""
        ...


def train(
    method: Method,
    checkpoint: str | os.PathLike[str] | None,
    progress: bool,
    callback: Callback | None,
) -> tuple[PyTree, History]:
    """Run to the end, from the checkpoint if it exists. Gives the best model and the history."""
    clock = time.monotonic(), time.process_time()

    def add_elapsed_time() -> None:
        nonlocal clock
        before = clock
        clock = time.monotonic(), time.process_time()
        position.seconds += clock[0] - before[0]
        position.cpu_seconds += clock[1] - before[1]

    def save(only_if_due: bool) -> None:
        if file and (not only_if_due or file.is_due()):
            add_elapsed_time()
            method.save(file, position)

    file = None if checkpoint is None else method.checkpoint(Path(checkpoint))
    position = method.resume(file) if file and file.exists() else method.begin()
    history = position.history
    if not history.epochs:  # the start is epoch 0
        add_elapsed_time()
        method.close_epoch(position)
        save(only_if_due=False)
    is_stopped = False
    is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
    with tqdm(
        total=method.steps,
        initial=position.step,
        unit="step",
        disable=not (progress and method.devices.leads),
        mininterval=0.2 if is_live else 30,  # which spares log files
    ) as bar:
        while position.step < method.steps and not is_stopped and not method.is_finished(history):
            if method.advance(position):
                add_elapsed_time()
                method.close_epoch(position)
                if callback is not None:
                    answer = callback(method.model(best=False), history)
                    is_stopped = method.devices.agree(bool(answer))
            save(only_if_due=True)
            bar.set_description(f"epoch {len(history.epochs) - 1}", refresh=False)
            bar.set_postfix_str(_summary(history.epochs[-1]), refresh=False)
            bar.update(position.step - bar.n)
    save(only_if_due=False)
    return method.model(best=True), history


def _summary(epoch: Epoch) -> str:
    def figure(score: Score) -> str:
        return f"{score.bits_per_dimension:.4f}" if score.is_likelihood else f"{score.nats:.10g}"

    name = "bits/dim: train" if epoch.train.is_likelihood else "loss:"
    held_out = f", validation {figure(epoch.validation)}" if epoch.validation else ""
    return f"{name} {figure(epoch.train)}{held_out}"


class Descent:
    """The `Method` of gradient steps on an objective, with the rows of a feed."""

    def __init__(
        self,
        objective: Objective,
        feed: Feed,
        settings: Settings,
        validation: Rows | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        self._objective = objective
        self._feed = feed
        self._settings = settings
        self._stepper = Stepper(settings.optimizer, mesh, loss=objective)
        self.steps = settings.steps
        self.devices = self._stepper.devices
        self._is_exhausted = False
        self._sample_rows = feed.pool.sample(SCORED_ROWS, settings.rng("sample"))
        self._sample = objective.stratify(self._sample_rows)
        self._validation_rows = validation
        self._validation = objective.stratify(validation) if validation else None
        if objective.is_likelihood:
            objective.model._require_learnable(self._sample_rows.read())

    def begin(self) -> Position:
        given = self._objective.trained
        restarted = self._restarted()
        if restarted is not None and self._settings.initialize == "auto":
            restarted = None if self._score(given).beats(self._score(restarted)) else restarted
        self._state = self._stepper.begin(given if restarted is None else restarted)
        return Position(History("given" if restarted is None else "initialized"))

    def advance(self, position: Position) -> bool:
        self._latest = None  # unless it is the best, its memory is free for the steps
        per_epoch = self._settings.steps_per_epoch
        epoch, first = divmod(position.step, per_epoch)
        last = min(per_epoch, first + self.steps - position.step)
        steps = range(first, min(first + self._feed.per_dispatch, last))
        batches, count = self._feed.read(epoch, steps)
        if count:
            self._dispatch(position, batches, count)
        if count < len(steps):
            self._is_exhausted = True
            warnings.warn(
                f"The source ended after {position.step:,} of {self.steps:,} steps and cannot be "
                "started again, so training stops early. Pass a loader, not its iterator, or lower "
                "epochs.",
                RuntimeWarning,
                stacklevel=2,
            )
        return first + count == last or (self._is_exhausted and first + count > 0)

    def close_epoch(self, position: Position) -> None:
        self._latest = model = projected(self.devices, self._state[0])
        train = self._objective.score(model, self._sample, self.devices)
        strata = self._validation
        validation = strata and self._objective.score(model, strata, self.devices)
        if not math.isfinite(train.nats):
            finding = f"The loss is {train.nats} after step {position.step}."
            self._diverge(position, finding, self._feed.suspects and self._sample_rows)
        if validation and not math.isfinite(validation.total):
            finding = f"The validation loss is {validation.total} after step {position.step}."
            self._diverge(position, finding, self._validation_rows)
        # Without rows nothing can be overfitted, so the lowest loss is the best.
        if position.record(train, validation, by_train=self._feed.suspects is None):
            self._best = model

    def is_finished(self, history: History) -> bool:
        if self._settings.optimizer == "natural":
            return has_converged(history, real_dtype(self._best))
        waited = len(history.epochs) - 1 - history.best_epoch
        return self._is_exhausted or waited >= (self._settings.patience or math.inf)

    def model(self, best: bool) -> PyTree:
        on_devices = self._best if best else self._latest
        trained = self.devices.take_model(on_devices, self._objective.trained)
        return eqx.combine(trained, self._objective.fixed)

    def checkpoint(self, path: Path) -> "Checkpoint":
        from squnitary.training.checkpoints import DescentCheckpoint, identity_of

        self._settings.follow(identity_of(path))
        objective = self._objective
        validation = self._validation_rows
        identity = self._feed.identity(self.steps)
        identity["validation data"] = validation.digest() if validation else "absent"
        identity |= self._settings.identity()
        loss = None
        if not (objective.is_likelihood and objective.model._stored_circuits()):
            identity["loss"] = "your own"  # code, which is known only by its values
            loss = self._score(objective.trained).nats
        init = at_rate(self._stepper._descending(objective.trained), 0.0).init
        return DescentCheckpoint(path, identity, objective.trained, loss, self.devices, init)

    def save(self, file: Any, position: Position) -> None:
        position.feed = self._feed.state()
        file.save(position, (self._state, self._best))

    def resume(self, file: Any) -> Position:
        fresh = self._stepper.begin(self._objective.trained)
        position, (self._state, self._best) = file.load((fresh, fresh[0]))
        self._feed.restore(position.feed)
        return position

    def _restarted(self) -> PyTree | None:
        """The trained arrays of the start from the data, or None to keep the given ones."""
        model = self._objective.model
        is_auto = self._settings.initialize == "auto"
        if not self._settings.initialize or (is_auto and is_fitted(model)):
            return None
        pool = self._feed.pool
        rng = self._settings.rng("start")
        rows = pool.sample(max(1, START_VALUES // pool.row_size), rng)
        try:
            restarted = started(model, rows, jax.random.key(rng.integers(2**31)))
        except ValueError:
            if is_auto and not self._objective.is_likelihood:  # its data need not be the model's
                return None
            raise
        if restarted is model and not is_auto:
            raise ValueError(_NO_START)
        trained, fixed = split(restarted)
        if not eqx.tree_equal(fixed, self._objective.fixed):
            raise ValueError("start_from may change only a model's floating-point arrays.")
        return None if restarted is model else trained

    def _score(self, trained: PyTree) -> Score:
        model = projected(self.devices, self.devices.put_model(trained))
        return self._objective.score(model, self._sample, self.devices)

    def _dispatch(self, position: Position, batches: Batches, count: int) -> None:
        rates = np.zeros(self._feed.per_dispatch, real_dtype(self._objective.trained))
        rates[:count] = self._settings.rates(position.step + np.arange(count))
        self._state, losses, skipped = self._stepper.run(self._state, *batches, rates, count)
        losses = np.asarray(losses)
        for offset in np.flatnonzero(~np.isfinite(losses))[:1]:
            finding = f"The loss is {losses[offset]} at step {position.step + offset + 1}."
            self._diverge(position, finding, self._feed.suspects)
        position.step += count
        position.skipped += int(np.asarray(skipped).sum())

    def _diverge(self, position: Position, finding: str, suspects: Rows | None) -> NoReturn:
        """Raise for a loss that is not finite.

        A row is to blame if it fails under a model that did not diverge: the best or the first.
        """
        history = position.history
        sound = self._best if history.epochs else self._latest
        failure = suspects and self._objective.first_failure(sound, suspects, self.devices)
        if not history.epochs:
            if self._objective.is_likelihood:
                finding = "It gives no training row a finite likelihood. Try initialize=True."
            raise ValueError(f"The starting model's loss is not finite. {failure or finding}")
        remedy = failure or "Lower the learning rate."
        message = f"{finding} {remedy} The model of epoch {history.best_epoch} is kept."
        raise Diverged(message, self.model(best=True), history)


def started(model: PyTree, rows: Rows, key: jax.Array | None) -> PyTree:
    """The model's start from these rows. Raises a ValueError if they are not rows for it."""
    if not is_model(model) or not hasattr(rows.source, "shape"):
        raise ValueError(_NO_START)
    values = rows.read()
    model.validate(values)
    model._require_learnable(values)
    return model.start_from(values, rows.counted.astype(float), generator_of(key))


@jax.jit(static_argnums=0)
def projected(devices: Devices, model: PyTree) -> PyTree:
    """The projected model, in memory of its own: training goes on to overwrite the original."""
    return devices.constrain(jax.tree.map(jnp.copy, project(model)), model)
