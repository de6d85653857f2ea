import math

import graphs
import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given
from structured import free_model, odd_circuit, state, unitary_model

import squnitary as sq
from squnitary.circuit import Circuit, Hadamard, Input, Kronecker, Sum
from squnitary.networks import cuts, entanglement, from_mps, log_overlap, overlap

pytestmark = pytest.mark.usefixtures("x64")


def uniform_mps(matrices, left, right, sites):
    tensor = np.stack(matrices, axis=1).astype(float)
    first = np.tensordot(left, tensor, 1)[None]
    last = (tensor @ right)[..., None]
    return from_mps([first, *[tensor] * (sites - 2), last])


def ghz(sites):
    return uniform_mps([np.diag([1, 0]), np.diag([0, 1])], [1, 1], [1, 1], sites)


def w(sites):
    return uniform_mps([np.eye(2), np.eye(2, k=1)], [1, 0], [0, 1], sites)


def test_ghz_has_two_outcomes_and_one_bit_at_every_cut():
    model = ghz(12)
    x = np.array([[0] * 12, [1] * 12, [0] * 11 + [1]])
    np.testing.assert_allclose(np.exp(model.log_prob(x)), [0.5, 0.5, 0], atol=1e-14)
    np.testing.assert_allclose([cut.entropy for cut in cuts(model)], math.log(2))
    assert overlap(model, w(12)) == pytest.approx(0)


def test_w_shares_one_excitation_evenly():
    model = w(12)
    np.testing.assert_allclose(np.exp(model.log_prob(np.eye(12)[:3])), 1 / 12)
    for cut in cuts(model):
        share = len(cut.variables) / 12
        np.testing.assert_allclose(cut.spectrum, sorted([share, 1 - share], reverse=True))


def test_aklt_has_its_bulk_entropy_and_spin_correlations():
    up = math.sqrt(2) * np.eye(2, k=1)
    model = uniform_mps([up, -np.diag([1, -1]), -up.T], [1, 0], [1, 0], 60)
    np.testing.assert_allclose(entanglement(model, range(30)).spectrum, [0.5, 0.5], atol=1e-12)
    assert entanglement(model, [30]).entropy == pytest.approx(math.log(3))
    distances = np.arange(1, 4)
    spins = [(0, 0, 1), (0, 2, -1), (2, 0, -1), (2, 2, 1)]
    x = np.full((3, 4, 60), np.nan)
    for row, distance in zip(x, distances, strict=True):
        row[:, [28, 28 + distance]] = np.array(spins)[:, :2]
    joint = np.exp(model.log_marginal(x.reshape(12, 60))).reshape(3, 4)
    np.testing.assert_allclose(joint @ np.array(spins)[:, 2], 4 / 3 * (-1 / 3) ** distances)


@given(st.integers(2, 6), graphs.seeds)
def test_spectra_are_the_squared_singular_values_of_the_dense_state(variables, seed):
    model = free_model(odd_circuit(variables, seed), seed)
    amplitudes = state(model)
    for cut in cuts(model):
        side = np.moveaxis(amplitudes, cut.variables, range(len(cut.variables)))
        matrix = side.reshape(math.prod(side.shape[: len(cut.variables)]), -1)
        expected = np.linalg.svd(matrix, compute_uv=False) ** 2
        padded = [np.pad(s, (0, amplitudes.size - len(s))) for s in (cut.spectrum, expected)]
        np.testing.assert_allclose(*padded, atol=1e-12)


def test_a_cut_is_found_from_either_side_or_refused():
    model = w(6)
    assert entanglement(model, [2, 3, 4, 5]).variables == (0, 1)
    for variables, message in [([1, 3], "No edge"), ([7], "no 7"), ([], "each side")]:
        with pytest.raises(ValueError, match=message):
            entanglement(model, variables)


@given(st.integers(1, 6), graphs.seeds)
def test_the_overlap_is_the_inner_product_of_the_dense_states(variables, seed):
    circuit = odd_circuit(variables, seed)
    a = free_model(circuit, seed)
    b = sq.compress(free_model(circuit, seed + 1), 2)[0]
    assert overlap(a, b) == pytest.approx(np.vdot(state(a), state(b)), abs=1e-12)


def test_one_tree_may_differ_in_products_widths_and_the_order_of_inputs():
    def flat(kind, order, width):
        layers = [*(Input(v, width) for v in range(4)), kind(order), Sum([4], 1)]
        return free_model(Circuit(layers, [sq.Categorical(3)] * 4), width)

    a = flat(Hadamard, [3, 1, 0, 2], 3)
    b = flat(Kronecker, [2, 0, 3, 1], 2)
    assert overlap(a, b) == pytest.approx(np.vdot(state(a), state(b)), abs=1e-12)


def test_the_log_overlap_survives_where_the_overlap_underflows():
    a, b = (from_mps([np.reshape(site, (1, 2, 1))] * 200) for site in ([1, 0], [1e-3, 1]))
    assert log_overlap(a, b) == pytest.approx(200 * math.log(1e-3 / math.hypot(1e-3, 1)))


def test_classes_that_agree_count_beside_far_larger_cross_terms():
    """Each class of one model has the other's opposite bits, and the last site matches them."""

    def labelled(odds):
        site = np.einsum("ab,ap->apb", np.eye(2), [[1, odds], [odds, 1]]) / math.hypot(1, odds)
        return from_mps([site.sum(0, keepdims=True), *[site] * 39, np.eye(2)[:, :, None]])

    assert log_overlap(labelled(1e-10), labelled(1e10)) == pytest.approx(40 * math.log(2e-10))


def test_an_overlap_names_the_first_difference_between_two_models():
    tree = unitary_model(sq.regions.from_nested(((0, 2), (1, 3))), sq.Categorical(2), width=2)
    other = unitary_model(sq.regions.chain(4), sq.Fourier(2), width=2)
    for a, message in [(tree, "region over variables 0, 2"), (w(5), "5 and 4"), (other, "Fourier")]:
        with pytest.raises(ValueError, match=message):
            overlap(a, w(4))
