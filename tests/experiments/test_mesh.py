from dataclasses import dataclass

import jax
import numpy as np
import pytest

from squnitary.experiments import config, runner


@dataclass(frozen=True)
class Gpu:
    id: int
    process_index: int
    slice_index: int
    platform = "gpu"
    device_kind = "mock"


@pytest.mark.parametrize("rows, folds", [(2, 4), (4, 2), (8, 1), (1, 8)])
def test_devices_of_two_hosts_form_a_mesh_with_neighbours_along_the_folds(monkeypatch, rows, folds):
    devices = [Gpu(number, number % 2, number % 2) for number in range(8)]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    made = runner.make_mesh(config.Mesh(rows, folds))
    assert dict(made.shape) == {"rows": rows, "folds": folds}
    assert [device.id for device in made.devices.flat] == [0, 2, 4, 6, 1, 3, 5, 7]


def test_every_process_stops_if_the_first_one_fails(monkeypatch):
    sent = []

    def broadcast(value):
        sent.append(value)
        return np.array(sent[0])

    def refuse():
        raise ValueError("another run")

    monkeypatch.setattr(runner.multihost_utils, "broadcast_one_to_all", broadcast)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(ValueError, match="another run"):
        runner.run_on_first_process(refuse, "start")
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    with pytest.raises(ValueError, match="Process 0 could not start"):
        runner.run_on_first_process(refuse, "start")
