"""A total holds exactly, whatever is done to the model."""

import json
from pathlib import Path

import dense
import graphs
import hypothesis.strategies as st
import jax
import numpy as np
import optax
import oracle
import pytest
from hypothesis import given

import squnitary as sq
from squnitary.models.files import FileError

KEPT = Path(__file__).parents[1] / "models" / "version_2.npz"  # never rewrite it
BINARY = sq.Categorical(2)
TREE = sq.regions.balanced_tree(4)
COUNTS = np.indices((2,) * 4).sum(0)


def two_of_four(**options):
    return sq.compile(TREE, BINARY, total=2, dtype="float32", **{"width": 3} | options)


def assert_conserves(model, is_in_sector):
    psi = oracle.dense(model.circuit, model.layer_weights())
    assert model.circuit.charges is not None
    assert not psi[~is_in_sector].any()
    assert np.linalg.norm(psi) == pytest.approx(1, abs=1e-5)
    assert sq.check(model).unitary


@given(graphs.trees(6), graphs.seeds, st.integers(1, 2), st.integers(1, 6))
def test_a_total_holds_through_the_algebra(graph, seed, kinds, width):
    rng = np.random.default_rng(seed)
    count = graph.num_variables
    charges = rng.integers(-1, 2, (count, 3, kinds))
    sums = sum(table[index] for table, index in zip(charges, np.indices((3,) * count), strict=True))
    total = sums[tuple(rng.integers(3, size=count))]
    is_in_sector = (sums == total).all(-1)
    options = {"charges": charges, "total": total, "key": jax.random.key(seed)}
    model = sq.compile(graph, sq.Categorical(3), width=width, **options)
    assert max(rows for rows, _ in model.circuit.weight_shapes.values()) <= width
    grown = sq.grow(model, width + 3)
    np.testing.assert_allclose(dense.state(grown), dense.state(model), atol=1e-5)
    wide = sq.compile(graph, sq.Categorical(3), width=27, **options)
    assert dense.state(wide)[is_in_sector].all()
    for each in model, grown, sq.compress(wide, 2)[0], sq.canonicalize(grown):
        assert_conserves(each, is_in_sector)
    plain = sq.compile(graph, sq.Categorical(3), width=2)
    assert_conserves(sq.multiply(plain, model), is_in_sector)
    if count > 1:
        first = np.argwhere(is_in_sector)[0, 0]
        assert_conserves(
            wide._conditioned(np.r_[first, [np.nan] * (count - 1)]), is_in_sector[first]
        )


def test_a_width_that_fits_every_count_makes_every_row_possible():
    model = sq.compile(sq.regions.chain(9), BINARY, width=5, total=4)
    assert np.array_equal(dense.state(model) != 0, np.indices((2,) * 9).sum(0) == 4)


def test_new_units_go_to_the_sectors_that_are_used():
    uniform = sq.compile(sq.regions.balanced_tree(16), BINARY, width=9, total=8, dtype="float32")
    site = [np.array([1, odds]).reshape(1, 2, 1) for odds in [0.3] * 8 + [1 / 0.3] * 8]
    tilt = sq.compile(
        uniform.circuit.__class__(uniform.circuit.layers, uniform.bases), unitary=False
    )
    weights = {i: np.eye(*shape) for i, shape in tilt.circuit.weight_shapes.items()}
    for [layer], vector in zip(tilt.circuit.input_layers, site, strict=True):
        weights[layer] = np.outer([1, 0], vector)
    tilt = sq.Model.from_layer_weights(tilt.circuit, weights, unitary=False)
    means = []
    for model in uniform, sq.multiply(uniform, tilt):
        circuit = sq.grow(model, 24).circuit
        left, _ = circuit.layers[-2].inputs
        means.append(circuit.unit_charges[left].mean())
    assert means[1] < means[0] - 0.5


def test_any_optimiser_in_a_loop_of_your_own_keeps_the_total():
    rows = oracle.states(two_of_four())
    optimizer = optax.chain(optax.add_noise(1.0, 0.0, key=0), optax.sgd(0.1))

    @jax.jit
    def step(model, state):
        gradient = jax.grad(lambda m: -m.log_prob(rows[[3, 5]]).sum())(model)
        updates, state = optimizer.update(gradient, state)
        model = optax.apply_updates(model, updates)
        return model, gradient, model.log_prob(rows)

    model = two_of_four(unitary=False)
    model, gradient, logs = step(model, optimizer.init(model))
    assert np.array_equal(np.isfinite(logs), COUNTS.ravel() == 2)
    assert np.exp(logs).sum() == pytest.approx(1, abs=1e-5)
    for raw, masked in zip(gradient.weights, gradient._program.stacks, strict=True):
        assert np.array_equal(raw, masked) and raw.any()


def test_fit_learns_a_fixed_count_and_names_a_row_that_breaks_it():
    rows = np.repeat([[1, 1, 0, 0], [0, 1, 0, 1], [0, 1, 1, 0]], [16, 8, 8], 0)
    options = {"validation": False, "epochs": 30, "progress": False}
    model, history = sq.fit(two_of_four(), rows, **options)
    assert_conserves(model, COUNTS == 2)
    assert history.train[-1] == pytest.approx(1.5 * np.log(2), abs=0.02)
    assert history.start == "initialized" and history.train[0] < 1.5 * np.log(2) + 0.4
    for start, row, message in [
        (model, [1, 1, 0, 1], "Row 32 of train sums to 3, but the model has the total 2"),
        (model, [0, 0, np.nan, 0], "Row 32 of train sums to 0 to 1"),
        (two_of_four(width=2), [0, 0, 1, 1], "no unit there has that charge"),
    ]:
        with pytest.raises(ValueError, match=message):
            sq.fit(start, np.vstack([rows, row]), **options)


def test_files_keep_the_charges_and_only_those_need_the_second_format(tmp_path):
    path = tmp_path / "model.npz"
    plain = sq.compile(TREE, BINARY, width=2)
    for model, version in [(plain, 1), (sq.Mixture([two_of_four()] * 2), 2), (two_of_four(), 2)]:
        sq.save(model, path)
        assert jax.tree.structure(sq.load(path)) == jax.tree.structure(model)
        with np.load(path) as file:
            arrays = dict(file)
        header = json.loads(arrays["squnitary"].tobytes())
        assert header["version"] == version
    header["circuits"][0]["charges"]["units"][0].pop()
    np.savez(path, **arrays | {"squnitary": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    with pytest.raises(FileError, match="damaged.*one entry for each unit"):
        sq.load(path)


def test_the_second_format_still_opens():
    model = sq.load(KEPT)
    assert model.circuit.unit_charges[-1].tolist() == [[1, 1]]
    assert_conserves(model, np.isin(np.arange(16), [3, 6, 9, 12]).reshape(2, 2, 2, 2))
    np.testing.assert_allclose(oracle.joint(model).ravel()[[3, 6]], [0.08361, 0.10217], atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"total": 5}, "No row has the total 5"),
        ({"total": 3, "charges": [[0, 2]] * 4}, "No row has the total 3"),
        ({"total": 1.5}, "must hold integers"),
        ({"total": (1, 1)}, "total has 2 charges"),
        ({"charges": [[0, 1]] * 4}, "needs the total"),
        ({"total": 1, "charges": [0, 1]}, "each of the 4 variables"),
        ({"total": 1, "charges": [[0, 1, 2]] * 4}, "each of the 2 states"),
        ({"total": 1, "product": "hadamard"}, "kronecker"),
        ({"total": 1, "inputs": sq.Legendre(2)}, "Categorical"),
    ],
)
def test_a_bad_total_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        sq.compile(TREE, **{"inputs": BINARY, "width": 2} | options)
