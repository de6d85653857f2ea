"""The files that a run writes."""

import json
from pathlib import Path
from typing import Any

import msgspec

from squnitary.experiments import reader
from squnitary.experiments.config import Config
from squnitary.files import replacing
from squnitary.training import History, Score

RESOLVED = "resolved.yaml"
CHECKPOINT = "checkpoint.npz"
MODEL = "model.npz"
LAST_GOOD_MODEL = "last_good_model.npz"
METRICS = "metrics.json"
CURVE = "curve.png"

_RESULTS = (CHECKPOINT, MODEL, LAST_GOOD_MODEL, METRICS, CURVE)
_FREE_TO_CHANGE = ("output", "test", "mesh", "fit.progress", "model.memory_limit")


def claim(folder: Path, config: Config, restart: bool) -> None:
    """Make the folder this experiment's, unless it holds the results of another."""
    folder.mkdir(parents=True, exist_ok=True)
    if restart:
        for name in _RESULTS:
            (folder / name).unlink(missing_ok=True)
    if conflict := _conflict(folder, config):
        raise ValueError(
            f"{folder} holds another run: {conflict}. "
            "Set output to another folder, or pass --restart to replace that run."
        )
    reader.dump(config, folder / RESOLVED)


def _conflict(folder: Path, config: Config) -> str | None:
    if not any((folder / name).exists() for name in _RESULTS):
        return None
    if not (folder / RESOLVED).exists():
        return f"it has results but no {RESOLVED}"
    old, new = (msgspec.to_builtins(one) for one in (reader.load(folder / RESOLVED), config))
    return _difference(old, new, "")


def _difference(old: Any, new: Any, key: str) -> str | None:
    if key in _FREE_TO_CHANGE or old == new:
        return None
    if not (isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys()):
        return f"its {key} is {json.dumps(old)[:80]}, not {json.dumps(new)[:80]}"
    found = (_difference(old[name], new[name], f"{key}.{name}".lstrip(".")) for name in new)
    return next(filter(None, found), None)


def figures(score: Score | None) -> dict[str, Any] | None:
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
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(metrics, indent=2) + "\n")


def draw_curve(history: History, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    # A poor start would flatten the rest of the curve.
    first = 1 if len(history.epochs) > 3 and history.best_epoch else 0
    for part, label in [("train", "training sample"), ("validation", "validation")]:
        if all(scores := [getattr(epoch, part) for epoch in history.epochs[first:]]):
            bits = [score.bits_per_dimension for score in scores]
            axes.plot(range(first, len(history.epochs)), bits, marker=".", label=label)
    axes.axvline(history.best_epoch, color="grey", linestyle=":", label="saved model")
    axes.set(xlabel="epoch", ylabel="bits per dimension")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False)
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=150)
