"""The `mesh` section as a mesh of devices, which may belong to several processes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import msgspec
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from squnitary.experiments import config

AXES = ("rows", "folds")


def make_mesh(section: config.Mesh | None) -> Mesh | None:
    """Join the other processes, if there are any, and arrange the devices as (rows, folds).

    Raises:
        ValueError: There are too few devices, or several processes would leave some unused.
    """
    if section is None:
        return None
    if section.distributed is not None and not jax.distributed.is_initialized():
        _join(section.distributed)
    devices = jax.devices()
    needed = section.rows * section.folds
    if needed > len(devices) or (needed < len(devices) and jax.process_count() > 1):
        raise ValueError(
            f"mesh.rows × mesh.folds is {needed}, but JAX sees {len(devices)} device(s). "
            "Change the mesh, or on a CPU set JAX_NUM_CPU_DEVICES."
        )
    return _arrange(devices[:needed], (section.rows, section.folds))


def _join(cluster: config.Distributed) -> None:
    is_complete = None not in msgspec.structs.astuple(cluster)
    jax.distributed.initialize(
        cluster.coordinator,
        cluster.processes,
        cluster.process,
        # Detection asks the environment about the cluster, which is needless with every value.
        cluster_detection_method="deactivate" if is_complete else None,
    )


def _arrange(devices: Sequence[Any], shape: tuple[int, int]) -> Mesh:
    if len({_slice_index(device) for device in devices}) == 1:
        return jax.make_mesh(shape, AXES, devices=devices)  # follows a TPU's physical links
    # `jax.make_mesh` refuses several slices, and each GPU host is one. The devices that divide the
    # weights exchange values all through a step, so neighbours go along that axis.
    ordered = sorted(devices, key=lambda one: (_slice_index(one), one.process_index, one.id))
    return Mesh(np.array(ordered).reshape(shape), AXES)


def _slice_index(device: Any) -> int:
    return getattr(device, "slice_index", 0)


def run_on_first_process(action: Callable[[], None], task: str) -> None:
    """Call `action` in process 0 while the others wait. If it fails, every process raises."""
    succeeded = False
    try:
        if jax.process_index() == 0:
            action()
        succeeded = True
    finally:
        if jax.process_count() > 1:
            succeeded = bool(multihost_utils.broadcast_one_to_all(succeeded))
    if not succeeded:
        raise ValueError(f"Process 0 could not {task}. Its own error says why.")
