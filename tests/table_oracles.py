"""A table of known distribution, and a table's circuit as a dense tensor."""

from unittest import mock

import numpy as np
import pandas as pd

from squnitary.circuit import Input, Sum
from squnitary.tables.columns.inference import infer_columns
from squnitary.tables.model import drawing, inquiry
from squnitary.tables.model.conditions import read_given
from squnitary.tables.rules.finding import find_schema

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


def sales(n, seed):
    """A table with a rule of each kind."""
    rng = np.random.default_rng(seed)
    city = rng.integers(24, size=n)
    is_paid = rng.random(n) < 0.6
    price = rng.lognormal(2 + city % 4 / 2, 0.3).round(2)
    quantity = rng.integers(1, 6, n)
    size = rng.choice(["small", "medium", "large"], n, p=[0.5, 0.3, 0.2])
    days = np.busday_offset("2024-01-01", rng.integers(200, size=n))
    columns = {
        "email": [f"buyer{number}@example.com" for number in rng.integers(50, size=n)],
        "city": [f"city {number}" for number in city],
        "region": [f"region {number % 4}" for number in city],
        "status": np.where(is_paid, "paid", "open"),
        "paid_on": pd.Series(days).where(is_paid),
        "at": [f"{minute // 60:02}:{minute % 60:02}" for minute in rng.integers(480, 1020, n)],
        "price": price,
        "quantity": quantity,
        "total": (price * quantity).round(2),
        "returns": rng.poisson(0.45, n),
    }
    return pd.DataFrame(columns | {name: size == name for name in ("small", "medium", "large")})


def schema_of(frame, drop=(), bounds=None, **options):
    return find_schema(infer_columns(frame, {}, drop, bounds), frame, **options)


def completed(schema, holed, rng, given=None):
    """Drawn values, with independent variables in place of a circuit, so that nothing compiles."""

    def complete(mixture, rows, seeds):
        states = rows.states[:, None].repeat(seeds.shape[1], axis=1)
        for place, column in enumerate(schema.variables):
            masses = column.masses * (rows.likelihoods or {}).get(place, np.ones((1, 1)))
            ends = (masses.cumsum(axis=1) / masses.sum(axis=1, keepdims=True))[:, None, :-1]
            drawn = np.sum(ends < rng.random((*seeds.shape, 1)), axis=2)
            states[..., place] = np.where(np.isnan(states[..., place]), drawn, states[..., place])
        return states

    with mock.patch.object(inquiry, "complete", complete):
        if given:
            row = read_given(schema, given)
            values, _ = drawing.Drawer(schema, None).sample(row, len(holed), 0, schema.modelled)
        else:
            rows = drawing.as_given(schema, schema.read(holed))
            seeds = rng.integers(2**64, size=len(holed), dtype=np.uint64)
            values = drawing.Drawer(schema, None).completions(rows, seeds)
    return pd.DataFrame(values)[holed.columns]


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
