"""One training run: its state, and the moves that take it from epoch to epoch."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NoReturn

import jax
import numpy as np

from squnitary.training import defaults
from squnitary.training.batches import Batches
from squnitary.training.checkpoints import Checkpoint, Position
from squnitary.training.history import Diverged, Epoch, History
from squnitary.training.rows import Rows, stratify
from squnitary.training.scores import Score, projected, real_dtype, score_strata
from squnitary.training.settings import Settings
from squnitary.training.start import initialize
from squnitary.training.steppers import select_stepper
from squnitary.training.steps import Stepper


class Run:
    """Call `begin` or `resume`, then exhaust `dispatches`. The state can be saved between any."""

    def __init__(
        self, model: Any, train: Rows, validation: Rows | None, settings: Settings, stepper: Stepper
    ) -> None:
        self._clock = time.monotonic(), time.process_time()
        self._given = model
        self._train = train
        self._held_out = validation
        self._settings = settings
        self._stepper = stepper
        self._devices = stepper.devices
        self._batches = Batches(
            stratify(train, model),
            settings.batch_size,
            parameters=model.num_parameters,
            devices=self._devices.rows,
            dtype=real_dtype(model),
        )
        self._steps = select_stepper(stepper, model, *self._batches.sizes)
        self._sample = stratify(train.sample(defaults.SCORED_ROWS, settings.rng("sample")), model)
        self._validation = None if validation is None else stratify(validation, model)

    def checkpoint(self, path: Path) -> Checkpoint:
        identity = {
            "training data": self._train.digest(),
            "validation data": "absent" if self._held_out is None else self._held_out.digest(),
            **self._settings.describe(),
        }
        moments = jax.eval_shape(self._stepper.transformation().init, self._given)
        shapes = (self._given, moments), self._given
        return Checkpoint(path, identity, self._given, shapes, self._devices)

    def begin(self) -> None:
        """Choose the start, and score it as epoch 0."""
        start, model = self._choose_start()
        self.position = Position(History(start))
        self._state = self._steps.begin(model)
        self._close_epoch()

    def resume(self, checkpoint: Checkpoint) -> None:
        fresh = self._stepper.begin(self._given)
        self.position, (whole, self._best) = checkpoint.load((fresh, fresh[0]))
        self._state = self._steps.resume(whole)

    def save(self, checkpoint: Checkpoint) -> None:
        self._add_elapsed_time()
        checkpoint.save(self.position, (self._steps.whole(self._state), self._best))

    def result(self) -> tuple[Any, History]:
        return self._devices.take_model(self._best, self._given), self.position.history

    def dispatches(self) -> Iterator[None]:
        """Train to the end, pausing after each dispatch."""
        batches = self._batches
        position = self.position
        while position.step < self._settings.steps and not self._out_of_patience():
            epoch, first = divmod(position.step, batches.steps)
            shuffled = batches.shuffle(self._settings.rng("order", epoch))
            for start in range(first, batches.steps, batches.per_dispatch):
                steps = range(start, min(start + batches.per_dispatch, batches.steps))
                self._dispatch(shuffled, steps)
                if steps.stop == batches.steps:
                    self._close_epoch()
                yield

    def _out_of_patience(self) -> bool:
        history = self.position.history
        patience = self._settings.patience
        return patience is not None and len(history.epochs) - 1 - history.best_epoch >= patience

    def _choose_start(self) -> tuple[Literal["given", "initialized"], Any]:
        given = self._given
        rng = self._settings.rng("start")
        if not self._settings.initialize:
            return "given", given
        rows = self._train.sample(max(1, defaults.START_VALUES // given.num_variables), rng)
        restarted = initialize(given, rows.read(), key=jax.random.key(rng.integers(2**31)))
        is_auto = self._settings.initialize == "auto"
        if is_auto and self._sample_score(given).beats(self._sample_score(restarted)):
            return "given", given
        return "initialized", restarted

    def _sample_score(self, model: Any) -> Score:
        model = projected(self._devices, self._devices.put_model(model))
        return score_strata(model, self._sample, self._devices)

    def _dispatch(self, shuffled: list[Rows], steps: range) -> None:
        position = self.position
        complete, incomplete = self._batches.read(shuffled, steps)
        rates = np.zeros(self._batches.per_dispatch, real_dtype(self._given))
        rates[: len(steps)] = self._settings.rates(position.step + np.arange(len(steps)))
        self._state, losses, skipped = self._steps.run(
            self._state, complete, incomplete, rates, len(steps)
        )
        for offset, loss in enumerate(np.asarray(losses)):
            if not math.isfinite(loss):
                self._diverge(f"The loss is {loss} at step {position.step + offset + 1}.")
        position.step += len(steps)
        position.skipped += int(np.asarray(skipped).sum())

    def _close_epoch(self) -> None:
        position = self.position
        devices = self._devices
        model = projected(devices, self._steps.model(self._state))
        train = score_strata(model, self._sample, devices)
        validation = score_strata(model, self._validation, devices) if self._validation else None
        if not math.isfinite(train.nats):
            self._diverge(f"The loss is {train.nats} after step {position.step}.")
        self._add_elapsed_time()
        times = position.seconds, position.cpu_seconds
        epoch = Epoch(position.step, train, validation, position.skipped, *times)
        if position.history.record(epoch):
            self._best = model
        position.skipped = 0

    def _add_elapsed_time(self) -> None:
        before = self._clock
        self._clock = time.monotonic(), time.process_time()
        self.position.seconds += self._clock[0] - before[0]
        self.position.cpu_seconds += self._clock[1] - before[1]

    def _diverge(self, finding: str) -> NoReturn:
        if not self.position.history.epochs:
            raise ValueError(
                "The starting model gives no training row a finite likelihood. Check that the "
                "data lies inside the bases' intervals, and try initialize=True."
            )
        model, history = self.result()
        raise Diverged(
            f"{finding} Lower the learning rate. The model of epoch {history.best_epoch} is kept.",
            model,
            history,
        )
