"""Loading the kernels, and the switch between them and the portable program."""

import ctypes
import os
import warnings
from functools import cache
from pathlib import Path

import jax

from squnitary._checks import require_choice
from squnitary._compiler.native.build import FOLDER, library_name, vector_sizes, widest_vectors

_SETTING = os.environ.get("SQUNITARY_BACKEND") or "native"
require_choice("SQUNITARY_BACKEND", _SETTING, ("native", "portable"))

_TARGETS = "squnitary_sweep", "squnitary_landing", "squnitary_probe", "squnitary_sequences"

# JAX keeps its traces apart by this value, so `with chosen("portable"):` compares both in one run.
chosen = jax.make_user_context(default_value=_SETTING)


def is_enabled() -> bool:
    """Whether what is traced now will run natively if it goes to a CPU."""
    return chosen.value == "native" and _load()


def is_default_device_a_cpu() -> bool:
    """Whether an array that names no device goes to a CPU."""
    device = jax.default_device.value
    if device is None:
        return jax.default_backend() == "cpu"
    return getattr(device, "platform", device) == "cpu"  # a device, or a platform's name


def library_path(folder: Path = FOLDER) -> Path:
    """The library with the widest vectors among those that are here and that this CPU can run.

    Tests may name another.
    """
    if "SQUNITARY_KERNELS" in os.environ:
        return Path(os.environ["SQUNITARY_KERNELS"])
    widest = widest_vectors(folder)
    paths = [folder / library_name(size) for size in vector_sizes()[::-1] if size <= widest]
    return next(filter(Path.exists, paths), paths[0])


@cache
def _load() -> bool:
    """Register the kernels with XLA. False, after a warning, if they are missing or unsound."""
    try:
        library = ctypes.CDLL(str(library_path()))
        # A library from older sources lacks this symbol, which raises the AttributeError.
        library.squnitary_self_test.restype = ctypes.c_char_p
        if failure := library.squnitary_self_test():  # see kernels/self_test.h
            raise OSError(f"they fail their self-test on this machine: {failure.decode()}")
        # XLA refuses a library that was built with the headers of a newer or far older jaxlib.
        for name in _TARGETS:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    except (OSError, AttributeError, jax.errors.JaxRuntimeError) as error:
        warnings.warn(
            f"squnitary's native kernels cannot be loaded ({error}), so it runs its portable "
            "program, which is far slower on a CPU. Install squnitary again with `pip install -v` "
            "to see how they are built. SQUNITARY_BACKEND=portable silences this.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True
