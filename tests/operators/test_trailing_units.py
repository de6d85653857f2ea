"""Overlaps and expectations keep a unit that trails by more than the range of the floats."""

import dense
import jax
import numpy as np
import pytest
import zoo

import squnitary as sq

BITS = 60
SITE = np.einsum("ab,ap->apb", np.eye(2), np.sqrt([[0.99, 0.01], [0.01, 0.99]]))
LIKELY = np.zeros(BITS + 1, int)  # a label, and bits that agree with it


def two_classes():
    return sq.networks.from_mps([np.eye(2)[None], *[SITE] * (BITS - 1), SITE.sum(2, keepdims=True)])


def basis_state(row):
    """With the label left open, so that both classes are there."""
    vectors = [[1, 1], *np.eye(2)[row[1:]]]
    return sq.networks.from_mps([np.reshape(each, (1, 2, 1)) for each in vectors])


def by_class(row):
    ones = row[1:].sum()
    return np.array([0.01**ones * 0.99 ** (BITS - ones), 0.99**ones * 0.01 ** (BITS - ones)])


def in_double(model):
    return {i: np.asarray(weight, float) for i, weight in model.layer_weights().items()}


@pytest.mark.slow
def test_a_traced_overlap_and_its_gradient_by_every_weight():
    model = two_classes()
    slope = jax.jit(jax.value_and_grad(lambda m, row: sq.networks.log_overlap(row, m).real))
    for row in LIKELY, np.r_[0, [1] * 25, [0] * 35], np.r_[0, [1] * 30, [0] * 30]:
        value, gradient = slope(model, basis_state(row))
        assert value == pytest.approx(np.log(np.sqrt(by_class(row)).sum() / 2), abs=1e-3)
        expected = log_overlap_slopes(model, row)
        for layer, found in gradient.layer_weights().items():
            np.testing.assert_allclose(found, expected[layer], rtol=1e-3, atol=1e-4)


def log_overlap_slopes(model, row):
    """In double precision, whose range is enough. ψ is linear in each weight."""
    weights = in_double(model)
    layers = model.circuit.layers
    vectors = [np.ones(2), *np.eye(2)[row[1:]]]
    values = {}
    reads = {}
    for index, layer in enumerate(layers):
        below = [values[i] for i in layer.inputs] or [vectors[layer.variable]]
        reads[index] = np.kron(*below) if len(below) == 2 else below[0]
        values[index] = weights[index] @ reads[index] if index in weights else reads[index]
    root = model.circuit.root
    down = {root: 1 / values[root]}
    densities = {root: np.ones((1, 1))}
    slopes = {}
    for index, layer in reversed(list(enumerate(layers))):
        if index in weights:
            weight = weights[index]
            slopes[index] = np.outer(down[index], reads[index]) - densities[index] @ weight
            for i in layer.inputs:
                down[i], densities[i] = down[index] @ weight, weight.T @ densities[index] @ weight
        else:
            a, b = layer.inputs
            shape = len(values[a]), len(values[b])
            down[a], down[b] = (
                down[index].reshape(shape) @ values[b],
                values[a] @ down[index].reshape(shape),
            )
            joint = densities[index].reshape(*shape, *shape)
            densities[a], densities[b] = np.einsum("ijkj->ik", joint), np.einsum("ijil->jl", joint)
    return slopes


@pytest.mark.slow
def test_an_expectation_keeps_the_class_that_trails_and_returns():
    """The operator is 10 times a projector on each bit, so the answer itself is of order 1."""
    row = np.r_[0, [1] * 30, [0] * 30]
    operator = sq.Operator([(1, {v: 10 * np.diag(np.eye(2)[row[v]]) for v in range(1, BITS + 1)})])
    model = two_classes()
    value, gradient = jax.jit(jax.value_and_grad(lambda m: m.expectation(operator).real))(model)
    assert value == pytest.approx(0.99**30, rel=1e-4)
    # At the root, d(w²·A / w²) by each class's weight w is zero, as both classes give the same.
    root = model.circuit.root
    weight, slope = model.layer_weights()[root], gradient.layer_weights()[root]
    np.testing.assert_allclose((weight * slope).reshape(2, 2).sum(1), 0, atol=1e-4)
    assert np.abs(slope).max() > 0.1


@zoo.each("free")
def test_badly_scaled_free_weights_have_their_expectation(model):
    weights = model.layer_weights()
    for layer, above in zip(list(weights)[2:-1:2], list(weights)[4::2], strict=True):
        scales = 10.0 ** np.array([-100, 0, 100])
        weights[layer] = weights[layer] * scales[:, None]
        weights[above] = weights[above] / np.repeat(scales, 3)
    scaled = sq.Model.from_layer_weights(model.circuit, weights, unitary=False)
    terms = dense.ising(4)
    zoo.assert_close(model, scaled.expectation(sq.Operator(terms)), dense.expectation(model, terms))


def test_unitary_weights_may_have_drifted_past_the_range_of_the_floats():
    model = zoo.built(sq.regions.chain(2), sq.Categorical(2), "float32", 2)
    drifted = jax.tree.map(lambda weight: 1e10 * weight, model)
    terms = [(1, {0: dense.X, 1: dense.Z})]
    zoo.assert_close(
        model, drifted.expectation(sq.Operator(terms)), dense.expectation(model, terms)
    )


def test_an_operator_between_two_models():
    a, b = (
        zoo.built(sq.regions.chain(2), sq.Categorical(2), "complex64", 2, seed) for seed in (0, 1)
    )
    terms = [(0.5, {}), (1j, {0: dense.X, 1: dense.Y}), (2, {1: np.eye(2, k=1)})]
    expected = np.vdot(dense.state(a), dense.matrix(terms, [2, 2]) @ dense.state(b).ravel())
    assert sq.networks.overlap(a, b, sq.Operator(terms)) == pytest.approx(expected, abs=1e-5)
