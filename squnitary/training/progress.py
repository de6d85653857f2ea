"""Taking a run to its end, with a progress bar and checkpoints."""

import os
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from squnitary.training.history import Epoch, History
from squnitary.training.run import Job, Run


def train(
    job: Job, checkpoint: str | os.PathLike[str] | None, progress: bool
) -> tuple[Any, History]:
    """The best model, and the history. If the checkpoint exists, the run resumes from it."""
    run = Run(job)
    file = None if checkpoint is None else run.checkpoint(Path(checkpoint))
    if file and file.exists():
        run.resume(file)
    else:
        run.begin()
        if file:
            run.save(file)
    position = run.position
    interval = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30  # spare log files
    with tqdm(
        total=job.settings.steps,
        initial=position.step,
        unit="step",
        disable=not (progress and job.stepper.devices.leads),
        mininterval=interval,
    ) as bar:
        for _ in run.dispatches():
            if file and file.is_due():
                run.save(file)
            bar.set_description(f"epoch {len(position.history.epochs) - 1}", refresh=False)
            bar.set_postfix_str(_summary(position.history.epochs[-1]), refresh=False)
            bar.update(position.step - bar.n)
    if file:
        run.save(file)
    return run.result()


def _summary(epoch: Epoch) -> str:
    if not epoch.train.is_likelihood:
        held_out = f", validation {epoch.validation.nats:.6g}" if epoch.validation else ""
        return f"loss: {epoch.train.nats:.10g}{held_out}"
    text = f"bits/dim: train {epoch.train.bits_per_dimension:.4f}"
    if epoch.validation:
        text += f", validation {epoch.validation.bits_per_dimension:.4f}"
    return text
