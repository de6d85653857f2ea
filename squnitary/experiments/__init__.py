"""Experiments described in YAML: `run(load("configs/digits.yaml"))`.

The names are listed in __init__.pyi, and imported on first use. Reading a configuration thus does
not import JAX, and a mistake in one is reported at once.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
