"""An experiment from its configuration to its output folder, on one device or on a mesh."""

import contextlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from msgspec.structs import replace

import squnitary as sq
from squnitary.experiments import config, reader
from squnitary.experiments.config import Config
from squnitary.experiments.datasets import Dataset, load_dataset
from squnitary.experiments.models import new_model, saved_model, start_rows
from squnitary.files import replacing
from squnitary.models import Trainable
from squnitary.training import Diverged, History, Score, score
from squnitary.training.objectives import Likelihood
from squnitary.training.settings import BATCH_SIZE, CLIP, PATIENCE, SCORED_ROWS, Settings

RESOLVED = "resolved.yaml"
CHECKPOINT = "checkpoint.npz"
MODEL = "model.npz"
LAST_GOOD_MODEL = "last_good_model.npz"
METRICS = "metrics.json"
CURVE = "curve.png"

RESULTS = (CHECKPOINT, MODEL, LAST_GOOD_MODEL, METRICS, CURVE)
_FREE_TO_CHANGE = ("output", "test", "mesh", "fit.progress", "model.memory_limit")
_AXES = ("rows", "folds")


def run(experiment: Config, *, restart: bool = False) -> dict[str, Any]:
    """Train, or resume from the output folder's checkpoint, and write the results there.

    Args:
        experiment: The configuration, as `load` returns it.
        restart: Remove the results that the output folder holds, and start again.

    Returns:
        The content of metrics.json.

    Raises:
        ValueError: The data and the model do not fit together, the output folder holds another
            run, or the run would replace a file that it reads. Nothing has been written then.
        squnitary.training.Diverged: The loss stopped being finite. The last good model is saved.

    Example:
        >>> run(load("configs/digits.yaml"))["test"]["bits_per_dimension"]
    """
    _require_inputs_kept(experiment)
    mesh = make_mesh(experiment.mesh)
    data = load_dataset(experiment.data)
    double = experiment.model is not None and experiment.model.dtype in ("complex128", "float64")
    with jax.enable_x64(True) if double else contextlib.nullcontext():
        resolved, model = _prepare(experiment, data)
        output = _output_folder(resolved)
        # No process may look for a checkpoint before a restart has removed the old one.
        run_on_first_process(lambda: claim(resolved, restart), f"start a run in {output}")
        trained, history = _fit(resolved, model, data, mesh, output)
        metrics = _metrics(resolved, trained, history, data, mesh)
        if jax.process_index() == 0:
            sq.save(_ordinary(experiment, trained), output / MODEL)
            _draw_curve(history, output / CURVE)
            with replacing(output / METRICS) as temporary:
                temporary.write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")
    return metrics


def _prepare(experiment: Config, data: Dataset) -> tuple[Config, Trainable]:
    """The configuration with its defaults spelled out, and the model to start from."""
    key = jax.random.key(experiment.seed)
    model: Any
    if experiment.start is not None:
        model = saved_model(experiment.start, key)
    else:
        section = experiment.model or config.Model()
        default = {"kind": "quad_tree" if data.shape else "balanced_tree"}
        section = replace(section, graph=section.graph or msgspec.convert(default, config.Graph))
        experiment = replace(experiment, model=section)
        model = new_model(section, data, key)
    if not model.takes_sequences and model.num_variables != data.num_variables:
        raise ValueError(
            f"The model has {model.num_variables} variables, but the data has {data.num_variables}."
        )
    # Bad rows are refused now: before a restart removes the old run, and before hours of training.
    for part in filter(None, [data.train, data.validation, data.test if experiment.test else None]):
        Likelihood(model).stratify(part)
    model._require_learnable(data.train.sample(SCORED_ROWS, np.random.default_rng(0)).read())
    key = jax.random.fold_in(key, 2)
    if _starts_before_fit(experiment) and experiment.fit.initialize:
        model = sq.initialize(model, start_rows(data, experiment.seed), key=key)
    if experiment.model is not None and experiment.model.generated is not None:
        model = sq.GeneratedModel(model, features=experiment.model.generated.features, key=key)
    # resolved.yaml gets the values that `sq.fit` would choose.
    names = "epochs", "batch_size", "optimizer", "learning_rate", "clip", "patience"
    options: dict[str, Any] = {"batch_size": BATCH_SIZE, "clip": CLIP, "patience": PATIENCE}
    for name in names:
        if getattr(experiment.fit, name) != getattr(config.Fit(), name):
            options[name] = getattr(experiment.fit, name)
    chosen = Settings(model, -(-len(data.train) // options["batch_size"]), **options)
    fit = replace(experiment.fit, **{name: getattr(chosen, name) for name in names})
    return replace(experiment, fit=fit), model


def _is_generated(experiment: Config) -> bool:
    return experiment.model is not None and experiment.model.generated is not None


def _starts_before_fit(experiment: Config) -> bool:
    """Networks have a fixed start, and of augmented batches `fit` would see only the first few."""
    is_augmented = experiment.data.flip or experiment.data.shift > 0
    return _is_generated(experiment) or (is_augmented and experiment.start is None)


def _ordinary(experiment: Config, trained: Any) -> Trainable:
    """The model to save: that which the networks give, if the weights are generated."""
    return trained.model() if _is_generated(experiment) else trained


def _fit(
    experiment: Config, model: Trainable, data: Dataset, mesh: Mesh | None, output: Path
) -> tuple[Trainable, History]:
    options = msgspec.structs.asdict(experiment.fit)
    if _starts_before_fit(experiment):
        options["initialize"] = False
    try:
        return sq.fit(
            model,
            data.batches(options["batch_size"]) if data.batches else data.train,
            validation=data.validation or False,
            key=jax.random.fold_in(jax.random.key(experiment.seed), 1),
            checkpoint=output / CHECKPOINT,
            mesh=mesh,
            **options,
        )
    except Diverged as error:
        path = output / LAST_GOOD_MODEL
        if jax.process_index() == 0:
            sq.save(_ordinary(experiment, error.model), path)
        raise Diverged(f"{error} It is in {path}.", error.model, error.history) from None


def _metrics(
    experiment: Config, model: Any, history: History, data: Dataset, mesh: Mesh | None
) -> dict[str, Any]:
    last = history.epochs[-1]
    test = data.test if experiment.test else None
    parts = {"train": data.train, "validation": data.validation, "test": test}
    return {
        "parameters": model.num_parameters,
        "seed": experiment.seed,
        "start": history.start,
        "epochs": len(history.epochs) - 1,
        "best_epoch": history.best_epoch,
        "steps": last.steps,
        "wall_seconds": round(last.seconds, 2),
        "cpu_seconds": round(last.cpu_seconds, 2),
        **{name: rows and _figures(score(model, rows, mesh=mesh)) for name, rows in parts.items()},
        "curve": {"train_nats": history.train, "validation_nats": history.validation},
        "versions": {"squnitary": sq.__version__, "jax": jax.__version__},
    }


def _output_folder(experiment: Config) -> Path:
    """The folder that an experiment writes."""
    return Path(experiment.output or "runs/experiment").expanduser()


def _require_inputs_kept(experiment: Config) -> None:
    """Raise a ValueError if the experiment reads a file that it would also write or remove."""
    given = experiment.model and experiment.model.graph
    graphs = given if isinstance(given, list) else [given]
    inputs = [
        ("data.path", experiment.data.path),
        ("data.test_path", experiment.data.test_path),
        ("start.path", experiment.start and experiment.start.path),
        *(("model.graph.path", getattr(graph, "path", None)) for graph in graphs),
    ]
    for key, path in inputs:
        if path:
            require_not_written(key, Path(path).expanduser(), experiment, (RESOLVED, *RESULTS))


def require_not_written(role: str, path: Path, experiment: Config, names: Iterable[str]) -> None:
    """Raise a ValueError if `path` is one of the output folder's files `names`, by any route."""
    folder = _output_folder(experiment)
    for name in names:
        if path.exists() and (folder / name).exists() and path.samefile(folder / name):
            raise ValueError(
                f"{role} is {path}, which this run would replace with its own {name}. "
                f"Set output to another folder than {folder}, or move the file out of it."
            )


def claim(experiment: Config, restart: bool) -> None:
    """Make the output folder, and write the configuration into it.

    Raises:
        ValueError: The folder holds the results of another experiment, and `restart` is False.
    """
    folder = _output_folder(experiment)
    folder.mkdir(parents=True, exist_ok=True)
    if restart:
        for name in RESULTS:
            (folder / name).unlink(missing_ok=True)
    conflict = _conflict(folder, experiment)
    if conflict:
        raise ValueError(
            f"{folder} holds another run: {conflict}. "
            "Set output to another folder, or pass --restart to replace that run."
        )
    reader.dump(experiment, folder / RESOLVED)


def _conflict(folder: Path, experiment: Config) -> str | None:
    """Why the results in the folder are not this experiment's, or None if they can be."""
    if not any((folder / name).exists() for name in RESULTS):
        return None
    if not (folder / RESOLVED).exists():
        return f"it has results but no {RESOLVED}"
    previous = reader.load(folder / RESOLVED)
    return _difference(msgspec.to_builtins(previous), msgspec.to_builtins(experiment), "")


def _difference(old: Any, new: Any, key: str) -> str | None:
    """The first setting at or below the dotted `key` that differs and matters, in words."""
    if key in _FREE_TO_CHANGE or old == new:
        return None
    if not (isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys()):
        return f"its {key} is {json.dumps(old)[:80]}, not {json.dumps(new)[:80]}"
    for name in new:
        difference = _difference(old[name], new[name], f"{key}.{name}".lstrip("."))
        if difference:
            return difference
    return None


def _figures(score: Score) -> dict[str, Any]:
    """A score as JSON data. One impossible row makes it infinite, which JSON writes as null."""
    return {
        "bits_per_dimension": None if score.impossible else score.bits_per_dimension,
        "nats": None if score.impossible else score.nats,
        "rows": score.rows + score.impossible,
        "impossible_rows": score.impossible,
    }


def _draw_curve(history: History, path: Path) -> None:
    """Write a picture of the training and validation scores of each epoch."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    # A poor start would flatten the rest of the curve.
    first = 1 if len(history.epochs) > 3 and history.best_epoch else 0
    for part, label in [("train", "training sample"), ("validation", "validation")]:
        scores = [getattr(epoch, part) for epoch in history.epochs[first:]]
        if all(scores):
            bits = [score.bits_per_dimension for score in scores]
            axes.plot(range(first, len(history.epochs)), bits, marker=".", label=label)
    axes.axvline(history.best_epoch, color="grey", linestyle=":", label="saved model")
    axes.set(xlabel="epoch", ylabel="bits per dimension")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=150)


def make_mesh(section: config.Mesh | None) -> Mesh | None:
    """Join the other processes, if there are any, and arrange the devices as (rows, folds).

    Raises:
        ValueError: There are too few devices, or several processes would leave some unused.
    """
    if section is None:
        return None
    if section.distributed is not None and not jax.distributed.is_initialized():
        _join(section.distributed)
    devices = jax.devices()
    needed = section.rows * section.folds
    if needed > len(devices) or (needed < len(devices) and jax.process_count() > 1):
        raise ValueError(
            f"mesh.rows × mesh.folds is {needed}, but JAX sees {len(devices)} device(s). "
            "Change the mesh, or on a CPU set JAX_NUM_CPU_DEVICES."
        )
    return _arrange(devices[:needed], (section.rows, section.folds))


def _join(cluster: config.Distributed) -> None:
    is_complete = None not in msgspec.structs.astuple(cluster)
    jax.distributed.initialize(
        cluster.coordinator,
        cluster.processes,
        cluster.process,
        # Detection asks the environment about the cluster, which is needless with every value.
        cluster_detection_method="deactivate" if is_complete else None,
    )


def _arrange(devices: Sequence[Any], shape: tuple[int, int]) -> Mesh:
    if len({_slice_index(device) for device in devices}) == 1:
        return jax.make_mesh(shape, _AXES, devices=devices)  # follows a TPU's physical links
    # `jax.make_mesh` refuses several slices, and each GPU host is one. The devices that divide the
    # weights exchange values all through a step, so neighbours go along that axis.
    ordered = sorted(devices, key=lambda one: (_slice_index(one), one.process_index, one.id))
    return Mesh(np.array(ordered).reshape(shape), _AXES)


def _slice_index(device: Any) -> int:
    return getattr(device, "slice_index", 0)


def run_on_first_process(action: Callable[[], None], task: str) -> None:
    """Call `action` in process 0 while the others wait. If it fails, every process raises."""
    succeeded = False
    try:
        if jax.process_index() == 0:
            action()
        succeeded = True
    finally:
        if jax.process_count() > 1:
            succeeded = bool(multihost_utils.broadcast_one_to_all(succeeded))
    if not succeeded:
        raise ValueError(f"Process 0 could not {task}. Its own error says why.")
