"""Likelihoods, imputations, samples and answers for tables with mixed columns and holes.

The names are listed in __init__.pyi, and imported on first use, so that the command line reports
a bad file before JAX has loaded.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
