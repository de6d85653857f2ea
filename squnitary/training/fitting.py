"""The public functions of training. They check their arguments, and hand them to the one loop."""

import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, TypeVar

import jax
import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from squnitary._checks import require_integer
from squnitary._compiler.devices import Devices, outside_any_mesh
from squnitary.models import Model
from squnitary.models.arguments import rank
from squnitary.models.protocol import PyTree, Trainable, is_model, project
from squnitary.operators import Operator
from squnitary.training import eigenstates, feeds, run
from squnitary.training.history import History, Score
from squnitary.training.natural import suits_natural
from squnitary.training.objectives import Likelihood, Objective, UserLoss
from squnitary.training.run import Callback, Descent
from squnitary.training.settings import (
    BATCH_SIZE,
    CLIP,
    MAX_SEQUENCE_LENGTH,
    MINIMIZE_RECORDS,
    MINIMIZE_STEPS,
    PATIENCE,
    Settings,
    as_clip,
    seed_of,
    validation_rows,
)

M = TypeVar("M")


@outside_any_mesh()
def fit(
    model: M,
    train: Any,
    *,
    validation: Any = None,
    key: jax.Array | None = None,
    epochs: int | None = None,
    batch_size: int = BATCH_SIZE,
    learning_rate: float | optax.Schedule | None = None,
    optimizer: str | optax.GradientTransformation | None = None,
    clip: float | None = CLIP,
    patience: int | None = PATIENCE,
    initialize: bool | Literal["auto"] = "auto",
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
    loss: Callable[[M, Any], jax.Array] | None = None,
    weights: Any = None,
    validation_weights: Any = None,
    steps_per_epoch: int | None = None,
    callback: Callback | None = None,
) -> tuple[M, History]:
    """Train a model, and return the projected model that did best on validation, and the history.

    Args:
        model: A `Model`, a `Mixture`, a `SequenceModel`, a `Trainable` of your own, or any
            Equinox module that holds or produces them. It is left as it is.
        train: (rows, variables) or images, possibly memory-mapped. Rows may also be lazy. NaN marks
            a missing value, and such a row contributes its exact marginal likelihood. With `loss`,
            any array of rows, or a tuple or dictionary of such. Or an iterable of batches, such as
            a data loader. For a `SequenceModel`, also a list of sequences of any lengths.
        validation: Rows like `train`; None to hold out a part of an array `train`; False for none,
            which returns the last epoch's model.
        key: Decides the held-out rows, the order of the rows and the start.
        epochs: The length of the run and of its schedule. By default it follows the data's size.
        batch_size: The most rows in a step. A source of batches has its own.
        learning_rate: The peak of the default schedule, or a schedule of your own.
        optimizer: "landing_pc" (the default), "landing" or "retraction" for unitary weights,
            or the published steps "landing_pc_plain" and "landing_plain"; "adam" for free ones. A
            module's other arrays get Adam. Or any optax transformation: it gets the gradient
            conjugated if it needs that, and unitary weights are projected after each step if it
            does not keep them so.
        clip: Bounds the gradient of a complete row of a unitary model, as in `log_prob`.
        patience: Stop after this many epochs without a better validation score. None: never.
        initialize: Whether to restart the weights from the data with `sq.initialize`. "auto" does
            so only for weights that look random and are worse on a sample of the training rows.
        progress: Show a progress bar.
        checkpoint: A file to save the run in as it goes. If it exists, the run resumes from it.
        mesh: Devices to train on. The axis named "folds" divides the weights, others the rows.
        loss: `loss(model, batch)` gives a number for each row, from that row alone. By default it
            is −log p.
        weights, validation_weights: A number of at least 0 for each row, by which its loss counts.
        steps_per_epoch: The batches in an epoch, for a source that has no length.
        callback: `callback(model, history)` is called after each epoch, with that epoch's projected
            model. If it returns True, training stops.

    Raises:
        squnitary.training.Diverged: The loss stopped being finite. Holds the last good model.
        ValueError: for a bad value, with its row; for a bad option; and for data that the bases do
            not cover.

    Example:
        >>> start = sq.compile(sq.regions.chain(4), sq.Categorical(3), width=3)
        >>> model, history = sq.fit(start, np.random.default_rng(0).integers(0, 3, (500, 4)))
    """
    objective = _objective(model, loss, as_clip(clip))
    devices = Devices.of(mesh)
    if devices.folds > 1 and not (is_model(model) and model._stored_circuits()):
        raise ValueError('Only a Model or a Mixture can be divided over the axis "folds".')
    seed = seed_of(key)
    held_out = None
    if validation is not None and validation is not False:
        held_out = feeds.read_whole(validation, objective, "validation")
        held_out = held_out.weighted(validation_weights, "validation_weights")
    elif validation_weights is not None:
        raise ValueError("validation_weights needs validation rows of your own.")
    options = optimizer, learning_rate, epochs, batch_size, clip, patience, initialize, seed
    if feeds.is_source(train):
        if weights is not None:
            raise ValueError("weights needs rows. Put a source's in its batches, and use a loss.")
        settings = Settings(model, feeds.count_batches(train, steps_per_epoch), *options)
        feed = feeds.SourceFeed(train, objective, devices.rows)
    else:
        if steps_per_epoch is not None:
            raise ValueError("steps_per_epoch is for a source of batches. For rows use batch_size.")
        rows = objective.rows(train, "train").weighted(weights, "weights")
        if objective.takes_sequences and rows.row_size > MAX_SEQUENCE_LENGTH:
            raise ValueError(
                f"A training sequence may have {MAX_SEQUENCE_LENGTH:,} symbols. Cut a longer one "
                "into rows: np.array_split(symbols, len(symbols) // 128)."
            )
        if validation is None:
            held_out, rows = rows.split(validation_rows(len(rows)), np.random.default_rng(seed))
        steps = math.ceil(len(rows) / require_integer("batch_size", batch_size))
        settings = Settings(model, steps, *options)
        feed = feeds.ArrayFeed(rows, objective, settings, devices.rows)
    method = Descent(objective, feed, settings, held_out or None, mesh)
    return run.train(method, checkpoint, progress, callback)


def _objective(model: PyTree, loss: Callable | None, clip: float | None) -> Objective:
    if loss is not None:
        return UserLoss(model, loss)
    if is_model(model):
        return Likelihood(model, clip)
    if hasattr(model, "log_prob"):
        return UserLoss(model, lambda module, x: -module.log_prob(x))
    raise TypeError(
        f"fit needs a Model or a Mixture, a module with a log_prob method, or a loss; this "
        f"{type(model).__name__} came with none."
    )


@outside_any_mesh()
def minimize(
    model: M,
    loss: Callable[[M], jax.Array] | Operator,
    *,
    orthogonal_to: Iterable[Model] = (),
    steps: int = MINIMIZE_STEPS,
    optimizer: str | optax.GradientTransformation | None = None,
    learning_rate: float | optax.Schedule | None = None,
    progress: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
) -> tuple[M, History]:
    """Minimise any function of a model. Return the projected model of least loss, and the history.

    The history has up to 100 epochs of equally many steps, and `history.train` their losses.

    Args:
        model: As in `fit`.
        loss: Gives a real scalar, and can be jitted and differentiated. Or an `Operator`, for the
            real part of its expectation. On a unitary tree of Kronecker sums, with no `optimizer`
            or `learning_rate`, that takes sweeps of local eigenproblems, which are far quicker and
            compile nothing. A step and an epoch are then one sweep.
        orthogonal_to: Models on the same tree, whose overlaps with the result are to vanish. With
            the states below it, that gives an excited state.
        steps: The length of the run. Sweeps and "natural" stop sooner once they have converged.
        optimizer: "natural", the natural gradient with L-BFGS, or as in `fit`. It is the default
            for a unitary model or mixture, unless there is a `learning_rate`, which it has no use
            for.
        learning_rate, progress, checkpoint, callback: As in `fit`.

    Raises:
        squnitary.training.Diverged: The loss stopped being finite. Holds the last good model.
        ValueError: No state orthogonal to `orthogonal_to` was found.

    Example:
        >>> qubit = sq.compile(sq.regions.chain(1), sq.Categorical(2), width=1)
        >>> ground, history = sq.minimize(qubit, sq.Operator([(1.0, {0: np.diag([1, -1])})]))
    """
    steps = require_integer("steps", steps, 0)
    others = eigenstates.checked_states(model, orthogonal_to)
    if isinstance(loss, Operator):
        is_default = optimizer is None and learning_rate is None
        if is_default and eigenstates.can_sweep(model) and not _took_gradient_steps(checkpoint):
            method = eigenstates.Sweeps(model, loss, others, steps)
            return run.train(method, checkpoint, progress, callback)
        loss = eigenstates.energy(model, loss)
    per_epoch = max(1, math.ceil(steps / MINIMIZE_RECORDS))
    options = optimizer, learning_rate, math.ceil(steps / per_epoch)
    settings = Settings(
        model, per_epoch, *options, most_steps=steps, allows_natural=suits_natural(model)
    )

    def descend(start: M, function: Callable[[M], jax.Array], is_first: bool) -> tuple[M, History]:
        if (
            settings.optimizer == "natural"
        ):  # its steps stay on the manifold, so it must start there
            start = project(start)
        method = Descent(UserLoss(start, function, takes_rows=False), feeds.NoRows(), settings)
        return run.train(method, checkpoint if is_first else None, progress, callback)

    if others:
        return eigenstates.with_penalty(descend, model, loss, others)
    return descend(model, loss, True)


def _took_gradient_steps(checkpoint: str | os.PathLike[str] | None) -> bool:
    """Before sweeps could be saved, a checkpoint made a run take "natural". Such a run goes on."""
    if checkpoint is None:
        return False
    from squnitary.training.checkpoints import identity_of

    return identity_of(Path(checkpoint)).get("optimizer") == "natural"


def initialize(
    model: M, data: Any, *, key: jax.Array | None = None, weights: ArrayLike | None = None
) -> M:
    """The same model, with weights that start from the data.

    Args:
        model: a `Model`, which gets a spectral fit; a `Mixture`, whose components each get that of
            a cluster of the rows; a `SequenceModel`, which starts from the commonest contexts; or
            a `Trainable` of your own.
        data: (rows, variables), or sequences. NaN marks a missing value.
        key: seeds the noise and the clusters; by default `jax.random.key(0)`.
        weights: how much each row counts, as in `fit`.

    Raises:
        ValueError: for a bad value, as a query would, and for data that the bases do not cover.

    Example:
        >>> start = sq.initialize(sq.compile(graph, sq.Categorical(3), width=3), rows)
    """
    likelihood = Likelihood(_require_model(model, "initialize"))
    is_one_row = not likelihood.takes_sequences and rank(data) == 1
    rows = likelihood.rows([data] if is_one_row else data, "data")
    return run.started(model, rows.weighted(weights, "weights"), key)


@outside_any_mesh()
def score(model: Trainable, data: Any, *, mesh: Mesh | None = None) -> Score:
    """The negative log-likelihood of many rows, as the model's queries give it, in bounded memory.

    Args:
        model: a `Model`, a `Mixture`, a `SequenceModel`, or any other `Trainable`.
        data: (rows, variables), possibly memory-mapped. NaN marks a missing value. Or sequences.
        mesh: devices to use, as in `fit`.

    Raises:
        ValueError: for a bad value, with its row.

    Example:
        >>> score(model, test).bits_per_dimension
    """
    likelihood = Likelihood(_require_model(model, "score"), on_manifold=False)
    devices = Devices.of(mesh)
    strata = likelihood.stratify(likelihood.rows(data, "the data"))
    trained = devices.put_model(likelihood.trained)
    result = likelihood.score(trained, strata, devices)
    if math.isnan(result.total):
        # Where the Z of drifted weights is intractable, a direct query projects them too.
        return likelihood.score(run.projected(devices, trained), strata, devices)
    return result


def _require_model(model: object, function: str) -> Trainable:
    if not is_model(model):
        raise TypeError(
            f"{function} takes a Model, a Mixture, a SequenceModel or another subclass of "
            f"sq.models.Trainable, not a {type(model).__name__}."
        )
    return model
