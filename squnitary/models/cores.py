"""One query on all cores of a CPU, with a thread for each run of rows.

XLA spreads only large operations over cores, and a query consists of small ones. Programs that
different threads start do run side by side.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import joblib
import numpy as np
from jax import Array

from squnitary._compiler.queries.cross_terms import is_concrete
from squnitary.models.request import Request, rows_of

MIN_ROWS = 64  # for a thread: each one reads all the weights
MIN_WORK = 1 << 25  # rows times parameters for a thread, a few milliseconds
MAX_THREADS = 32


def on_all_cores(query: Callable[[Any, Request], Array], model: Any, whole: Request) -> Array:
    """`query(model, whole)`, for a query that gives each row a number whatever the other rows."""
    rows = len(whole.x)
    count = _threads(model, whole)
    if count < 2:
        return query(model, whole)
    whole, size = jax.tree.map(np.asarray, whole), -(-rows // count)
    x64, device = jax.enable_x64.value, jax.default_device.value  # each thread has its own

    def answer(start: int) -> Array:
        overlap = max(start + size - rows, 0)  # runs of one length share one compiled program
        with jax.enable_x64(x64), jax.default_device(device):
            found = query(model, rows_of(whole, start - overlap, size))
            return found[overlap:].block_until_ready()

    with ThreadPoolExecutor(count) as threads:
        return jnp.concatenate(list(threads.map(answer, range(0, rows, size))))


def _threads(model: Any, whole: Request) -> int:
    rows, parameters = len(whole.x), sum(weight.size for weight in jax.tree.leaves(model))
    count = min(rows // MIN_ROWS, rows * parameters // MIN_WORK, MAX_THREADS)
    if count < 2 or jax.default_backend() != "cpu" or not is_concrete((model, whole)):
        return 1
    # Programs over several devices must start in the same order on each, which threads upset.
    arrays = [leaf for leaf in jax.tree.leaves((model, whole)) if isinstance(leaf, Array)]
    return 1 if any(len(a.devices()) > 1 for a in arrays) else min(count, joblib.cpu_count())
