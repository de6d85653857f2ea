"""Threads on a CPU's cores."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import joblib

from squnitary import _xla

MAX_THREADS = 32

T = TypeVar("T")


def available_cores() -> int:
    """The cores that affinity and container allow, or 1 if programs go to an accelerator."""
    return min(joblib.cpu_count(), MAX_THREADS) if _xla.runs_on_cpu() else 1


def in_threads(function: Callable[[Any], T], items: Iterable[Any], threads: int) -> list[T]:
    """`map`, on this many threads. The first item's error is the one raised."""
    if threads == 1:
        return list(map(function, items))
    # Each thread has settings of its own, which start as the global ones.
    x64 = jax.enable_x64.value
    device = jax.default_device.value

    def with_callers_settings(item: Any) -> T:
        with jax.enable_x64(x64), jax.default_device(device):
            return function(item)

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(with_callers_settings, items))
