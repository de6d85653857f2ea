"""Experiments described in YAML: `run(load("configs/digits.yaml"))`.

Reading a configuration does not import JAX, so that a mistake in one is reported at once.
"""

import importlib
from typing import TYPE_CHECKING, Any

from squnitary.experiments.cache import use_compilation_cache
from squnitary.experiments.config import Config, Data
from squnitary.experiments.reader import load

if TYPE_CHECKING:
    from squnitary.experiments.datasets import load_dataset
    from squnitary.experiments.runner import run

__all__ = ["Config", "Data", "load", "load_dataset", "run", "use_compilation_cache"]

_HOMES = {"load_dataset": "datasets", "run": "runner"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
