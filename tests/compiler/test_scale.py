"""Circuits and batches that need many loops, padding, blocks or chunks."""

import jax
import numpy as np
import oracle
import pytest
import structured
import zoo

import squnitary as sq
from squnitary._compiler import rows as pieces
from squnitary._compiler.native import library
from squnitary.circuit import Input


def by_enumeration(model, row):
    """The marginal of a row of a large unitary model, summed over its few missing values."""
    missing = np.flatnonzero(np.isnan(row))
    sizes = [model.bases[variable].states for variable in missing]
    x = np.tile(row, (np.prod(sizes, dtype=int), 1))
    x[:, missing] = np.indices(sizes).reshape(len(sizes), len(x)).T
    return np.square(np.abs(oracle.amplitude(model.circuit, model.layer_weights(), x)))


@pytest.mark.parametrize(("product", "width"), [("kronecker", 16), ("hadamard", 32)])
def test_an_image_model_at_a_working_width(product, width):
    graph, basis = sq.regions.quad_tree(4, 5), sq.Categorical(width + 1)
    model = zoo.built(graph, basis, "complex64", width=width, product=product)
    x = np.random.default_rng(0).integers(0, width + 1, (70, 20)).astype(float)

    def expected(m):
        return 2 * np.log(np.abs(oracle.amplitude(m.circuit, m.layer_weights(), x)))

    def total(m):
        logs = m.log_prob(x)
        return logs.sum(), logs

    gradient, logs = jax.jit(jax.grad(total, has_aux=True))(model)
    zoo.assert_close(model, logs, expected(model))
    zoo.assert_gradient(model, gradient, lambda m: expected(m).sum())
    x = x[:4]
    x[[0, 0, 1, 1, 2], [0, 19, 7, 8, 12]] = np.nan
    zoo.assert_close(
        model, model.log_marginal(x), np.log([by_enumeration(model, r).sum() for r in x])
    )


def test_an_mps_whose_bonds_all_differ_is_padded_to_a_few_loops(x64):
    tensors = structured.random_mps([2, 4, 3, 6, 5, 9, 7, 10, 8, 11, 6, 3], 0, sizes=[3] * 13)
    model = sq.networks.from_mps(tensors)
    with library.chosen("portable"):
        plan = model.plan
    assert len(str(plan).splitlines()) - 3 <= 4 < len(model.weights)
    x = np.random.default_rng(0).integers(0, 3, (6, 13)).astype(float)
    gradient = jax.jit(jax.grad(lambda m: m.log_prob(x).sum()))(model)
    zoo.assert_gradient(model, gradient, lambda m: sum(np.log(by_enumeration(m, r)[0]) for r in x))

    x[:, [0, 1, 7]] = np.nan
    p = np.array([by_enumeration(model, row) for row in x])
    zoo.assert_close(model, model.log_marginal(x, ~np.isnan(x[0])), np.log(p.sum(1)))
    drawn = np.asarray(model.complete(jax.random.key(0), np.tile(x[0], (2000, 1))))
    counts = np.bincount((drawn[:, [0, 1, 7]] @ [9, 3, 1]).astype(int), minlength=27)
    expected = 2000 * p[0] / p[0].sum()
    assert (np.abs(counts - expected) < 4.5 * np.sqrt(expected) + 2).all()


def test_a_chain_of_ten_thousand_variables_has_values_and_gradients():
    model = sq.compile(sq.regions.chain(10_000), sq.Categorical(2), width=2)
    x = np.random.default_rng(0).integers(0, 2, (3, 10_000))
    logs, gradient = jax.jit(jax.value_and_grad(lambda m, x: m.log_prob(x).sum()))(model, x)

    weights, expected = model.layer_weights(), 0
    for index, weight in weights.items():  # one variable at a time, rescaled as it goes
        layer = model.circuit.layers[index]
        if isinstance(layer, Input):
            weights[index] = weight[:, x[:, layer.variable]].astype(complex)
        else:
            a, b = (weights[i] for i in model.circuit.layers[layer.inputs[0]].inputs)
            value = weight @ (a[:, None] * b).reshape(-1, 3)
            size = np.linalg.norm(value, axis=0)
            weights[index], expected = value / size, expected + 2 * np.log(size).sum()
    np.testing.assert_allclose(logs, expected, rtol=1e-6)
    # ψ is linear in each matrix, so scaling one by 1 + ε adds 2ε to the log of each of three rows.
    for weight, part in zip(model.weights, gradient.weights, strict=True):
        np.testing.assert_allclose(
            (np.asarray(weight) * np.asarray(part)).sum((1, 2)).real, 6, 2e-3
        )


@zoo.each("hadamard")
def test_blocks_of_rows_keep_their_order_and_their_gradients(model):
    x, expected = zoo.every_marginal(model)
    order = np.random.default_rng(0).integers(0, len(x), 5003)
    assert model.explain("log_marginal", batch=5003).rows < 5003

    def total(m):
        logs = m.log_marginal(x[order], upper=np.array([2, 2, 2, 2]))
        return logs.mean(), logs

    gradient, logs = jax.jit(jax.grad(total, has_aux=True))(model)
    zoo.assert_close(model, logs, np.log(expected[order]))
    zoo.assert_gradient(
        model, gradient, lambda m: np.log(zoo.every_marginal(m)[1][order]).mean(), tangent=True
    )


@zoo.each("tree")
def test_a_large_batch_runs_in_chunks_from_a_memory_map(model, monkeypatch, tmp_path):
    monkeypatch.setattr(pieces, "PIECE_VALUES", 1024)
    x, expected = zoo.every_marginal(model)
    order = np.random.default_rng(0).integers(0, len(x), 768)
    np.save(tmp_path / "x.npy", x[order])
    rows = np.load(tmp_path / "x.npy", mmap_mode="r+")
    zoo.assert_close(model, model.log_marginal(rows), np.log(expected[order]))
    held = jax.numpy.asarray(rows)
    assert jax.eval_shape(lambda m: m.log_marginal(held), model).shape == (768,)
    rows[700, 2] = 5
    with pytest.raises(ValueError, match="Column 2 holds 5.0 in row 700"):
        model.log_marginal(rows)
