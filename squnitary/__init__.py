"""A JAX compiler for squared unitary circuits.

The names are listed in __init__.pyi, and imported on first use, so that the frontend and the
command line start without JAX.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
