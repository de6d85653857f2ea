"""The algebra keeps rows that are far less likely than the rounding of the likeliest."""

import jax
import numpy as np
import oracle
import pytest
from scipy.special import logsumexp

import squnitary as sq
from squnitary._compiler.host.tree import Node, Tree, to_circuit

HEADS = np.array([0.01, 0.99])  # in each of two classes
COINS = 48
SPLICED = np.array([[0] * 20 + [1] * 28, [1] * 24 + [0] * 24, [0] * 48, [0, 1] * 24])

precisions = pytest.mark.parametrize("dtype", ["float32", "complex128"])
pytestmark = pytest.mark.usefixtures("x64")


def sites(count, heads=HEADS):
    site = np.einsum("ab,ap->apb", np.eye(2), np.sqrt(np.stack([1 - heads, heads], 1)))
    return [site.sum(0, keepdims=True), *[site] * (count - 2), site.sum(2, keepdims=True)]


def free_chain(dtype, count=COINS):
    """In exactly the gauge of `sites`."""
    first, *others = sites(count)
    nodes = [Node(first[0].T, (), 0)]
    for variable, site in enumerate(others, 1):
        nodes.append(Node(np.eye(2), (), variable))
        nodes.append(Node(site.transpose(2, 0, 1), (len(nodes) - 2, len(nodes) - 1), 0))
    circuit, weights = to_circuit(Tree(nodes, (sq.Categorical(2),) * count, False))
    return sq.Model.from_layer_weights(circuit, weights, unitary=False, dtype=dtype)


def by_class(rows):
    """(rows, 2): the log amplitude of each class."""
    ones = rows.sum(1, keepdims=True)
    return (ones * np.log(HEADS) + (rows.shape[1] - ones) * np.log(1 - HEADS)) / 2


def expected_logs(rows):
    """log |ψ| / √Z. On so many coins the classes are as good as orthogonal."""
    return logsumexp(by_class(rows), 1) - np.log(2) / 2


def logs(model, rows):
    return np.log(np.abs(oracle.amplitude(model.circuit, model.layer_weights(), rows)))


def product_state(vectors, dtype):
    return sq.networks.from_mps([np.reshape(each, (1, 2, 1)) for each in vectors], dtype=dtype)


@precisions
def test_a_constraint_may_pick_rows_that_a_unitary_form_would_lose(dtype):
    constraint = product_state([[1, 0]] * 20 + [[0, 1]] * 20 + [[1, 1]] * 8, dtype)
    rows = np.tile(SPLICED[0], (256, 1))
    rows[:, 40:] = np.indices((2,) * 8).reshape(8, -1).T
    expected = expected_logs(rows) - logsumexp(2 * expected_logs(rows)) / 2
    product = sq.multiply(free_chain(dtype), constraint)
    np.testing.assert_allclose(logs(product, rows), expected, atol=1e-3)
    assert product.unitary


@precisions
def test_canonicalize_refuses_to_lose_rows_unless_it_is_told_to(dtype):
    model = free_chain(dtype, 100)
    with pytest.raises(ValueError, match="cannot hold this model's rare rows"):
        sq.canonicalize(model)
    lossy = sq.canonicalize(model, keep_rare_rows=False)
    likely = np.array([[0] * 100, [1] * 100])
    np.testing.assert_allclose(logs(lossy, likely), expected_logs(likely), atol=1e-3)
    assert lossy.unitary and sq.canonicalize(free_chain(dtype, 4)).unitary


@pytest.mark.parametrize("label_first", [True, False])
def test_an_imported_label_may_come_first_or_last(label_first):
    tensors = [*sites(COINS + 1)[:-1], np.eye(2)[:, :, None]]
    rows = np.column_stack([SPLICED, [1, 0, 1, 0]])
    expected = by_class(SPLICED)[range(4), rows[:, -1]] - np.log(2) / 2
    if label_first:
        tensors = [tensor.T for tensor in reversed(tensors)]
        rows = rows[:, ::-1]
    model = sq.networks.from_mps(tensors, dtype="float32")
    np.testing.assert_allclose(logs(model, rows), expected, atol=1e-3)
    assert model.unitary == label_first


@pytest.mark.parametrize(
    "change",
    [
        lambda m: sq.compress(m, 2)[0],
        lambda m: sq.grow(m, 3),
        lambda m: sq.compress(sq.grow(m, 3), 2)[0],
        lambda m: sq.networks.from_mps(sq.networks.to_mps(m), dtype=m.dtype),
        lambda m: sq.networks.from_ttn(*sq.networks.to_ttn(m), dtype=m.dtype),
        lambda m: sq.networks.from_circuit(m.circuit, m.layer_weights(), dtype=m.dtype),
        lambda m: sq.multiply(m, product_state([[1, 1]] * COINS, m.dtype), width=2),
    ],
)
def test_what_changes_no_amplitude_keeps_the_rare_ones(change):
    found = logs(change(free_chain("float32")), SPLICED)
    expected = expected_logs(SPLICED)
    np.testing.assert_allclose(found - found[2], expected - expected[2], atol=1e-3)


@precisions
@pytest.mark.parametrize("observed", [slice(0, 60), slice(60, 120), slice(0, 120, 2)])
def test_a_condition_keeps_the_class_that_the_rest_may_favour(dtype, observed):
    values = np.full(120, np.nan)
    values[observed] = 0
    rows = np.where(np.isnan(values), [[0], [1]], 0)
    found = logs(free_chain(dtype, 120)._conditioned(values), rows[:, np.isnan(values)])
    np.testing.assert_allclose(
        found, expected_logs(rows) - expected_logs(rows)[0] + found[0], atol=1e-3
    )
    assert found[0] == pytest.approx(30 * np.log(0.99), abs=1e-3)


@precisions
def test_the_overlap_with_a_rare_row_is_its_amplitude(dtype):
    row = product_state(np.eye(2)[SPLICED[1]], dtype)
    expected = expected_logs(SPLICED[[1]])[0]
    assert sq.networks.log_overlap(row, free_chain(dtype)) == pytest.approx(expected, abs=1e-3)
    traced = jax.jit(sq.networks.log_overlap)(row, free_chain(dtype))
    assert traced == pytest.approx(expected, abs=1e-3)
