"""The free baseline against cirkit's answers, which record_cirkit.py stored."""

import json
from pathlib import Path

import numpy as np
import pytest

import squnitary as sq
from squnitary.circuit import Circuit, Hadamard, Input, Kronecker, Sum

ANSWERS = json.loads(Path(__file__).with_name("cirkit.json").read_text())


@pytest.mark.parametrize("kind", [Hadamard, Kronecker])
def test_log_z_and_log_p_agree_with_cirkit(kind, x64):
    case = ANSWERS[kind.__name__.lower()]
    merges = ANSWERS["merges"]
    width = ANSWERS["width"]
    regions = list(range(len(merges) + 1))
    layers = [Input(variable, width) for variable in regions]
    for merge in merges:
        layers.append(kind([regions[i] for i in merge]))
        layers.append(Sum([len(layers) - 1], 1 if merge is merges[-1] else width))
        regions.append(len(layers) - 1)
    circuit = Circuit(layers, [sq.Categorical(ANSWERS["states"])] * (len(merges) + 1))
    weights = (np.array(w["real"]) + 1j * np.array(w["imag"]) for w in case["weights"])
    weights = dict(zip(circuit.weight_shapes, weights, strict=True))
    model = sq.Model.from_layer_weights(circuit, weights, unitary=False)
    assert model.log_norm() == pytest.approx(case["log_norm"], abs=1e-10)
    np.testing.assert_allclose(model.log_prob(np.array(case["x"])), case["log_prob"], atol=1e-10)
