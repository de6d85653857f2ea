"""An experiment from its configuration to its files."""

import contextlib
from pathlib import Path
from typing import Any

import jax
import msgspec
from jax.sharding import Mesh
from msgspec.structs import replace

import squnitary as sq
from squnitary.experiments import config, folder
from squnitary.experiments.config import Config
from squnitary.experiments.datasets import Dataset, load_dataset
from squnitary.experiments.models import new_model, saved_model
from squnitary.training import Diverged, History, defaults, score, settings
from squnitary.training.rows import stratify


def run(experiment: Config, *, restart: bool = False) -> dict[str, Any]:
    """Train, or resume from the output folder's checkpoint, and return the metrics it writes."""
    mesh = _mesh(experiment.mesh)
    data = load_dataset(experiment.data)
    wide = experiment.model is not None and experiment.model.dtype in ("complex128", "float64")
    with jax.enable_x64(True) if wide else contextlib.nullcontext():
        experiment, model = _prepare(experiment, data)
        output = Path(experiment.output or "runs/experiment").expanduser()
        if jax.process_index() == 0:
            folder.claim(output, experiment, restart)
        model, history = _fit(experiment, model, data, mesh, output)
        metrics = _metrics(experiment, model, history, data, mesh)
        if jax.process_index() == 0:
            sq.save(model, output / folder.MODEL)
            folder.draw_curve(history, output / folder.CURVE)
            folder.write_metrics(metrics, output / folder.METRICS)
    return metrics


def _mesh(given: config.Mesh | None) -> Mesh | None:
    if given is None:
        return None
    if (cluster := given.distributed) is not None and not jax.distributed.is_initialized():
        stated = None not in msgspec.structs.astuple(cluster)
        jax.distributed.initialize(
            cluster.coordinator,
            cluster.processes,
            cluster.process,
            cluster_detection_method="deactivate" if stated else None,
        )
    needed, found = given.rows * given.folds, jax.device_count()
    if needed > found or (needed < found and jax.process_count() > 1):
        raise ValueError(
            f"mesh.rows × mesh.folds is {needed}, but JAX sees {found} device(s). "
            "Change the mesh, or on a CPU set JAX_NUM_CPU_DEVICES."
        )
    return jax.make_mesh((given.rows, given.folds), ("rows", "folds"))


def _prepare(experiment: Config, data: Dataset) -> tuple[Config, sq.Model | sq.Mixture]:
    """The configuration with its defaults spelled out, and the model to start from."""
    key = jax.random.key(experiment.seed)
    if experiment.start is not None:
        model = saved_model(experiment.start, key)
    else:
        given = experiment.model or config.Model()
        if given.graph is None:
            given = replace(given, graph=config.QuadTree() if data.shape else config.BalancedTree())
        experiment, model = replace(experiment, model=given), new_model(given, data, key)
    if model.num_variables != data.num_variables:
        raise ValueError(
            f"The model has {model.num_variables} variables, but the data has {data.num_variables}."
        )
    for part in filter(None, [data.train, data.validation, data.test if experiment.test else None]):
        stratify(part, model)  # bad data is refused now, not after hours of training
    fit = _resolve_fit(experiment.fit, model.unitary, len(data.train))
    return replace(experiment, fit=fit), model


def _resolve_fit(fit: config.Fit, unitary: bool, rows: int) -> config.Fit:
    chosen = settings.resolve(
        unitary=unitary,
        rows=rows,
        optimizer=fit.optimizer,
        learning_rate=fit.learning_rate,
        epochs=fit.epochs,
        batch_size=fit.batch_size or defaults.BATCH_SIZE,
        clip=defaults.CLIP if fit.clip == "default" else fit.clip,
        patience=defaults.PATIENCE if fit.patience == "default" else fit.patience,
        initialize=fit.initialize,
        seed=(),
    )
    names = "epochs", "batch_size", "optimizer", "learning_rate", "clip", "patience"
    return replace(fit, **{name: getattr(chosen, name) for name in names})


def _fit(
    experiment: Config, model: Any, data: Dataset, mesh: Mesh | None, output: Path
) -> tuple[Any, History]:
    try:
        return sq.fit(
            model,
            data.train,
            validation=data.validation or False,
            key=jax.random.fold_in(jax.random.key(experiment.seed), 1),
            checkpoint=output / folder.CHECKPOINT,
            mesh=mesh,
            **msgspec.structs.asdict(experiment.fit),
        )
    except Diverged as error:
        path = output / folder.LAST_GOOD_MODEL
        if jax.process_index() == 0:
            sq.save(error.model, path)
        raise Diverged(f"{error} It is in {path}.", error.model, error.history) from None


def _metrics(
    experiment: Config, model: Any, history: History, data: Dataset, mesh: Mesh | None
) -> dict[str, Any]:
    last, test = history.epochs[-1], data.test if experiment.test else None
    return {
        "parameters": model.num_parameters,
        "seed": experiment.seed,
        "start": history.start,
        "epochs": len(history.epochs) - 1,
        "best_epoch": history.best_epoch,
        "steps": last.steps,
        "wall_seconds": round(last.seconds, 2),
        "cpu_seconds": round(last.cpu_seconds, 2),
        "train": folder.figures(score(model, data.train, mesh=mesh)),
        "validation": folder.figures(history.best.validation),
        "test": folder.figures(score(model, test, mesh=mesh) if test else None),
        "curve": {"train_nats": history.train, "validation_nats": history.validation},
        "versions": {"squnitary": sq.__version__, "jax": jax.__version__},
    }
