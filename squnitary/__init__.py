"""A JAX compiler for squared unitary circuits.

Names are imported on first use, so the frontend and the command line start without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from squnitary import bases as bases
    from squnitary import circuit as circuit
    from squnitary import draw as draw
    from squnitary import networks as networks
    from squnitary import optim as optim
    from squnitary import regions as regions
    from squnitary import tables as tables
    from squnitary import training as training
    from squnitary import units as units
    from squnitary.bases import Categorical as Categorical
    from squnitary.bases import Cosine as Cosine
    from squnitary.bases import Fourier as Fourier
    from squnitary.bases import Hermite as Hermite
    from squnitary.bases import Legendre as Legendre
    from squnitary.circuit import check as check
    from squnitary.models import Mixture as Mixture
    from squnitary.models import Model as Model
    from squnitary.models import compile as compile
    from squnitary.models.files import load as load
    from squnitary.models.files import save as save
    from squnitary.networks import canonicalize as canonicalize
    from squnitary.networks import compress as compress
    from squnitary.networks import grow as grow
    from squnitary.optim import landing as landing
    from squnitary.optim import landing_pc as landing_pc
    from squnitary.training import fit as fit
    from squnitary.training import initialize as initialize

__version__ = "0.1.0"

_MODULES = (
    "bases",
    "circuit",
    "draw",
    "networks",
    "optim",
    "regions",
    "tables",
    "training",
    "units",
)
_NAMES = {
    "bases": ("Categorical", "Cosine", "Fourier", "Hermite", "Legendre"),
    "circuit": ("check",),
    "models": ("Mixture", "Model", "compile"),
    "models.files": ("load", "save"),
    "networks": ("canonicalize", "compress", "grow"),
    "optim": ("landing", "landing_pc"),
    "training": ("fit", "initialize"),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"squnitary.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"squnitary.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'squnitary' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_MODULES, *_HOMES, "__version__"])
