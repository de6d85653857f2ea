"""The files that a run writes."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from squnitary.experiments import reader
from squnitary.experiments.config import Config, GraphFile
from squnitary.files import replacing

if TYPE_CHECKING:
    from squnitary.training import History, Score

RESOLVED = "resolved.yaml"
CHECKPOINT = "checkpoint.npz"
MODEL = "model.npz"
LAST_GOOD_MODEL = "last_good_model.npz"
METRICS = "metrics.json"
CURVE = "curve.png"

RESULTS = (CHECKPOINT, MODEL, LAST_GOOD_MODEL, METRICS, CURVE)
_FREE_TO_CHANGE = ("output", "test", "mesh", "fit.progress", "model.memory_limit")


def output_folder(config: Config) -> Path:
    """The folder that an experiment writes."""
    return Path(config.output or "runs/experiment").expanduser()


def require_inputs_kept(config: Config) -> None:
    """Raise a ValueError if the experiment reads a file that it would also write or remove."""
    for key, path in _input_paths(config):
        if path is not None:
            require_not_written(key, Path(path).expanduser(), config, (RESOLVED, *RESULTS))


def require_not_written(role: str, path: Path, config: Config, names: Iterable[str]) -> None:
    """Raise a ValueError if `path` is one of the output folder's files `names`, by any route."""
    folder = output_folder(config)
    for name in names:
        if path.exists() and (folder / name).exists() and path.samefile(folder / name):
            raise ValueError(
                f"{role} is {path}, which this run would replace with its own {name}. "
                f"Set output to another folder than {folder}, or move the file out of it."
            )


def _input_paths(config: Config) -> Iterator[tuple[str, str | None]]:
    """Each key that can name a file to read, with its value."""
    yield "data.path", config.data.path
    yield "data.test_path", config.data.test_path
    if config.start is not None:
        yield "start.path", config.start.path
    if config.model is not None:
        given = config.model.graph
        for graph in given if isinstance(given, list) else [given]:
            if isinstance(graph, GraphFile):
                yield "model.graph.path", graph.path


def claim(config: Config, restart: bool) -> None:
    """Make the output folder, and write the configuration into it.

    Raises:
        ValueError: The folder holds the results of another experiment, and `restart` is False.
    """
    folder = output_folder(config)
    folder.mkdir(parents=True, exist_ok=True)
    if restart:
        for name in RESULTS:
            (folder / name).unlink(missing_ok=True)
    conflict = _conflict(folder, config)
    if conflict:
        raise ValueError(
            f"{folder} holds another run: {conflict}. "
            "Set output to another folder, or pass --restart to replace that run."
        )
    reader.dump(config, folder / RESOLVED)


def _conflict(folder: Path, config: Config) -> str | None:
    """Why the results in the folder are not this experiment's, or None if they can be."""
    if not any((folder / name).exists() for name in RESULTS):
        return None
    if not (folder / RESOLVED).exists():
        return f"it has results but no {RESOLVED}"
    previous = reader.load(folder / RESOLVED)
    return _difference(msgspec.to_builtins(previous), msgspec.to_builtins(config), "")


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


def figures(score: "Score | None") -> dict[str, Any] | None:
    """A score as JSON data. One impossible row makes it infinite, which JSON writes as null."""
    if score is None:
        return None
    return {
        "bits_per_dimension": None if score.impossible else score.bits_per_dimension,
        "nats": None if score.impossible else score.nats,
        "rows": score.rows + score.impossible,
        "impossible_rows": score.impossible,
    }


def write_metrics(metrics: dict[str, Any], path: Path) -> None:
    """Write the metrics as JSON."""
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(metrics, indent=2) + "\n", encoding="utf-8")


def draw_curve(history: "History", path: Path) -> None:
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
