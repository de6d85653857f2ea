"""`fit`: maximum likelihood with minibatches, validation, early stopping and checkpoints."""

import os
import sys
from pathlib import Path
from typing import Any, Literal, TypeVar

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from tqdm import tqdm

from squnitary._compiler.parallel.meshes import off_its_mesh, outside_any_mesh
from squnitary.models import Mixture, Model
from squnitary.training import defaults
from squnitary.training.checkpoints import Checkpoint
from squnitary.training.history import Epoch, History
from squnitary.training.rows import Rows
from squnitary.training.run import Run
from squnitary.training.settings import resolve, seed_of
from squnitary.training.steps import Stepper

M = TypeVar("M", Model, Mixture)


@outside_any_mesh()
def fit(
    model: M,
    train: Any,
    *,
    validation: Any = None,
    key: jax.Array | None = None,
    epochs: int | None = None,
    batch_size: int = defaults.BATCH_SIZE,
    learning_rate: float | optax.Schedule | None = None,
    optimizer: str | optax.GradientTransformation | None = None,
    clip: float | None = defaults.CLIP,
    patience: int | None = defaults.PATIENCE,
    initialize: bool | Literal["auto"] = "auto",
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
) -> tuple[M, History]:
    """Train a model, and return the projected model that did best on validation, and the history.

    Args:
        model: A `Model` or a `Mixture`. It is left as it is.
        train: (rows, variables), possibly memory-mapped. NaN marks a missing value, and such a row
            contributes its exact marginal likelihood.
        validation: Rows like `train`; None to hold out a part of `train`; False for none, which
            returns the last epoch's model.
        key: Decides the held-out rows, the order of the rows and the start.
        epochs: The length of the run and of its schedule. By default it follows the data's size.
        batch_size: The most rows in a step.
        learning_rate: The peak of the default schedule, or a schedule of your own.
        optimizer: "landing_pc" (the default), "landing" or "retraction" for unitary weights,
            "adam" for free ones, or an optax transformation, which gets `jax.grad`'s output as is.
        clip: Bounds the gradient of a complete row of a unitary model, as in `log_prob`.
        patience: Stop after this many epochs without a better validation score. None: never.
        initialize: Whether to restart the weights from the data with `sq.initialize`. "auto" does
            so unless the given model is better on a sample of the training rows.
        progress: Show a progress bar.
        checkpoint: A file to save the run in as it goes. If it exists, the run resumes from it.
        mesh: Devices to train on. The axis named "folds" divides the weights, others the rows.

    Raises:
        squnitary.training.Diverged: The loss stopped being finite. Holds the last good model.
    """
    if not isinstance(model, Model | Mixture):
        raise TypeError(f"fit needs a Model or a Mixture, not {type(model).__name__}.")
    model = off_its_mesh(model)
    seed = seed_of(key)
    rows, held_out = _hold_out(Rows.of(train, "train"), validation, seed)
    settings = resolve(
        unitary=model.unitary,
        rows=len(rows),
        optimizer=optimizer,
        learning_rate=learning_rate,
        epochs=epochs,
        batch_size=batch_size,
        clip=clip,
        patience=patience,
        initialize=initialize,
        seed=seed,
    )
    stepper = Stepper(settings.optimizer, mesh, settings.clip)
    run = Run(model, rows, held_out, settings, stepper)
    file = None if checkpoint is None else run.checkpoint(Path(checkpoint))
    if file and file.exists():
        run.resume(file)
    else:
        run.begin()
        if file:
            run.save(file)
    _train(run, settings.steps, file, progress and stepper.devices.leads)
    return run.result()


def _hold_out(train: Rows, validation: Any, seed: tuple[int, ...]) -> tuple[Rows, Rows | None]:
    if validation is False:
        return train, None
    if validation is not None:
        return train, Rows.of(validation, "validation")
    held_out, rest = train.split(defaults.validation_rows(len(train)), np.random.default_rng(seed))
    return rest, held_out or None


def _train(run: Run, steps: int, checkpoint: Checkpoint | None, progress: bool) -> None:
    position = run.position
    interval = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30  # spare log files
    with tqdm(
        total=steps, initial=position.step, unit="step", disable=not progress, mininterval=interval
    ) as bar:
        for _ in run.dispatches():
            if checkpoint and checkpoint.is_due():
                run.save(checkpoint)
            bar.set_description(f"epoch {len(position.history.epochs) - 1}", refresh=False)
            bar.set_postfix_str(_summary(position.history.epochs[-1]), refresh=False)
            bar.update(position.step - bar.n)
    if checkpoint:
        run.save(checkpoint)


def _summary(epoch: Epoch) -> str:
    text = f"bits/dim: train {epoch.train.bits_per_dimension:.4f}"
    if epoch.validation:
        text += f", validation {epoch.validation.bits_per_dimension:.4f}"
    return text
