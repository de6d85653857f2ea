"""Record cirkit's log Z and log p for two tiny squared circuits, in cirkit.json beside this file.

Run it in an environment of its own: pip install torch libcirkit. squnitary is not imported.
"""

import json
from importlib.metadata import version
from pathlib import Path

import cirkit.symbolic.functional as operators
import numpy as np
import torch
from cirkit.pipeline import PipelineContext
from cirkit.symbolic import layers as symbolic
from cirkit.symbolic.circuit import Circuit
from cirkit.symbolic.dtypes import DataType
from cirkit.symbolic.initializers import ConstantTensorInitializer
from cirkit.symbolic.parameters import Parameter, TensorParameter
from cirkit.utils.scope import Scope

STATES = 4
WIDTH = 3
MERGES = [(0, 1), (2, 3), (6, 4), (5, 7)]  # regions 0-4 are the variables; each merge adds one


def record(product, random):
    weights = []
    layers = []
    inputs = {}
    regions = []

    def weight(*shape):
        value = (random.normal(size=shape) + 1j * random.normal(size=shape)).round(3)
        weights.append({"real": value.real.tolist(), "imag": value.imag.tolist()})
        start = ConstantTensorInitializer(value)
        return Parameter.from_input(
            TensorParameter(*shape, initializer=start, dtype=DataType.COMPLEX)
        )

    for variable in range(len(MERGES) + 1):
        scope = Scope([variable])
        embedding = weight(WIDTH, STATES)
        layers.append(symbolic.EmbeddingLayer(scope, WIDTH, num_states=STATES, weight=embedding))
        regions.append(layers[-1])
    for merge in MERGES:
        kind = symbolic.HadamardLayer if product == "hadamard" else symbolic.KroneckerLayer
        joined = kind(WIDTH, arity=2)
        rows = 1 if merge == MERGES[-1] else WIDTH
        columns = joined.num_output_units
        mixed = symbolic.SumLayer(columns, rows, weight=weight(rows, columns))
        inputs[joined], inputs[mixed] = [regions[i] for i in merge], [joined]
        layers += [joined, mixed]
        regions.append(mixed)

    circuit = Circuit(layers, inputs, [layers[-1]])
    norm = operators.integrate(operators.multiply(circuit, operators.conjugate(circuit)))
    context = PipelineContext(backend="torch", semiring="complex-lse-sum", fold=True, optimize=True)
    x = random.integers(STATES, size=(12, len(MERGES) + 1))
    with torch.no_grad():
        log_amplitude = context.compile(circuit)(torch.as_tensor(x)).ravel()
        log_norm = context.compile(norm)().real.item()
    log_prob = (2 * log_amplitude.real - log_norm).tolist()
    return {"weights": weights, "x": x.tolist(), "log_norm": log_norm, "log_prob": log_prob}


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    answers = {"cirkit": version("libcirkit"), "states": STATES, "width": WIDTH, "merges": MERGES}
    for seed, product in enumerate(["hadamard", "kronecker"]):
        answers[product] = record(product, np.random.default_rng(seed))
    Path(__file__).with_name("cirkit.json").write_text(json.dumps(answers) + "\n")
