"""A table of known distribution, and a table's circuit as a dense tensor."""

import numpy as np
import pandas as pd

from squnitary.circuit import Input, Sum

TOWNS = np.array(["Oslo", "Rome", "=Bern"])


def members(n, seed):
    """Town decides age, age decides income, and only members have an income."""
    rng = np.random.default_rng(seed)
    town, member = rng.integers(3, size=n), rng.random(n) < 0.7
    age = rng.poisson(20 + 20 * town)
    return pd.DataFrame(
        {
            "id": np.arange(n),
            "town": TOWNS[town],
            "member": member,
            "age": age,
            "income": member * rng.lognormal(age / 20, 0.3),
            "joined": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(30, size=n), "D"),
            "planet": "Earth",
        }
    )


def dense(model):
    """The amplitude of every row of states, with an axis for each variable."""
    circuit = model.circuit
    weights = model.layer_weights()
    grid = np.indices([basis.size for basis in circuit.bases])
    values = {}
    for index, layer in enumerate(circuit.layers):
        if isinstance(layer, Input):
            values[index] = np.asarray(weights[index])[:, grid[layer.variable]]
        elif isinstance(layer, Sum):
            a, b = (values[child] for child in circuit.layers[layer.inputs[0]].inputs)
            product = (a[:, None] * b).reshape(-1, *grid.shape[1:])
            values[index] = np.tensordot(np.asarray(weights[index]), product, 1)
    return values[circuit.root][0]
