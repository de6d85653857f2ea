"""Likelihoods, imputations, samples and answers for tables with mixed columns and holes.

Names are imported on first use, so the command line reports a bad file before JAX has loaded.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from squnitary.tables.estimators import DensityEstimator, Imputer
    from squnitary.tables.model import TableModel, load
    from squnitary.tables.notes import TableWarning

__all__ = ["DensityEstimator", "Imputer", "TableModel", "TableWarning", "load"]
_HOMES = dict(zip(__all__, ("estimators", "estimators", "model", "notes", "model"), strict=True))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'squnitary.tables' has no attribute {name!r}")
    return getattr(importlib.import_module(f"squnitary.tables.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
