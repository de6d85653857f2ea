import functools
import math

import graphs
import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given
from structured import free_model, normalised, odd_circuit, random_mps, state, unitary_model

import squnitary as sq
from squnitary.networks import from_mps, from_ttn, to_mps, to_ttn

pytestmark = pytest.mark.usefixtures("x64")


def contract_mps(tensors):
    return functools.reduce(lambda a, b: np.tensordot(a, b, 1), tensors)[0, ..., 0]


def contract(tensors, labels):
    names = list({label: None for each in labels for label in each})
    operands = [x for t, each in zip(tensors, labels) for x in (t, [*map(names.index, each)])]  # noqa: B905
    variables = sorted(label for label in names if isinstance(label, int))
    return np.einsum(*operands, [names.index(v) for v in variables], optimize="greedy")


@given(st.lists(st.integers(1, 6), max_size=6), graphs.seeds, st.booleans())
def test_an_mps_keeps_its_amplitudes_on_the_way_in_and_out(bonds, seed, real):
    tensors = random_mps(bonds, seed, real=real)
    model = from_mps(tensors)
    assert sq.check(model).unitary and model.dtype == tensors[0].dtype
    expected = normalised(contract_mps(tensors))
    np.testing.assert_allclose(state(model), expected, atol=1e-12)
    exported = to_mps(model)
    np.testing.assert_allclose(contract_mps(exported), expected, atol=1e-12)
    for tensor, original in zip(exported, tensors, strict=True):
        rows = tensor.reshape(-1, tensor.shape[2])
        np.testing.assert_allclose(rows.conj().T @ rows, np.eye(rows.shape[1]), atol=1e-12)
        assert tensor.shape[2] <= original.shape[2]


@given(st.integers(1, 8), graphs.seeds)
def test_any_tree_over_consecutive_variables_becomes_an_mps(variables, seed):
    rng = np.random.default_rng(seed)
    parts = list(range(variables))
    while len(parts) > 1:
        i = rng.integers(len(parts) - 1)
        parts[i : i + 2] = [(parts[i], parts[i + 1])[:: rng.choice([1, -1])]]
    model = unitary_model(sq.regions.from_nested(parts[0]), sq.Categorical(2), seed, width=3)
    np.testing.assert_allclose(contract_mps(to_mps(model)), state(model), atol=1e-12)


@pytest.mark.parametrize("tree", [(0, (1, (2, (3, (4, 5))))), (((0, 1), 2), (3, (4, 5)))])
def test_a_chain_rooted_anywhere_exports_with_its_own_widths(tree):
    model = unitary_model(sq.regions.from_nested(tree), sq.Categorical(4), width=3)
    assert [tensor.shape[2] for tensor in to_mps(model)] == [3, 3, 3, 3, 3, 1]


def test_a_long_mps_far_from_canonical_form_imports_without_overflow():
    rng = np.random.default_rng(0)
    tensors = random_mps(rng.integers(2, 7, 499), 0)
    # Every tensor is huge, and the units of one bond differ by up to 10¹⁰⁰.
    gauges = [np.ones(1), *(10.0 ** rng.uniform(-50, 50, len(t)) for t in tensors[1:]), np.ones(1)]
    wild = [1e100 * t * gauges[i + 1] / gauges[i][:, None, None] for i, t in enumerate(tensors)]
    x = np.stack([rng.integers(t.shape[1], size=3) for t in tensors], axis=1)
    expected = np.zeros(3)
    gram = np.ones((1, 1))
    vectors = np.ones((3, 1))
    for tensor, column in zip(tensors, x.T, strict=True):
        gram = np.einsum("ab,apc,bpd->cd", gram, tensor, tensor.conj())
        vectors = np.einsum("na,anc->nc", vectors, tensor[:, column])
        norms = np.linalg.norm(vectors, axis=1)
        expected += 2 * np.log(norms) - np.log(gram.trace().real)
        gram = gram / gram.trace()
        vectors = vectors / norms[:, None]
    np.testing.assert_allclose(from_mps(wild).log_prob(x), expected, rtol=1e-10)


def test_a_branch_that_underflows_on_the_way_is_not_lost():
    # A GHZ state whose second branch falls to 10⁻⁶⁰⁰ of the first, and then catches up.
    sites = [
        np.einsum("ap,pb->apb", np.eye(2), np.diag([1, f])) for f in [1e-200] * 3 + [1e200] * 3
    ]
    sites[0], sites[-1] = sites[0].sum(0, keepdims=True), sites[-1].sum(2, keepdims=True)
    amplitudes = state(from_mps(sites)).ravel()
    np.testing.assert_allclose(amplitudes[[0, -1]], math.sqrt(0.5), atol=1e-12)


def test_an_mps_may_index_any_basis():
    tensors = random_mps([3], 0, sizes=[4, 4])
    basis = sq.Legendre(4)
    x = np.array([[0.3, -0.8], [0.9, 0.1]])
    a, b = basis.functions(x.T)
    amplitudes = np.einsum("ij,ni,nj->n", normalised(contract_mps(tensors)), a, b)
    np.testing.assert_allclose(np.exp(from_mps(tensors, basis).log_amplitude(x)), amplitudes)


@given(st.integers(1, 6), graphs.seeds)
def test_a_tree_network_goes_out_and_comes_back_from_any_root(variables, seed):
    model = free_model(odd_circuit(variables, seed), seed)
    tensors, labels = to_ttn(model)
    np.testing.assert_allclose(contract(tensors, labels), state(model), atol=1e-12)
    order = np.random.default_rng(seed).permutation(len(tensors))
    shuffled = from_ttn([tensors[i].T for i in order], [labels[i][::-1] for i in order])
    np.testing.assert_allclose(state(shuffled), state(model), atol=1e-12)


def test_a_network_may_have_bond_matrices_boundary_vectors_and_separate_parts():
    labels = [(2, "a", 0), ("a", "b"), ("b", "c", 3, "d"), ("c",), ("d", 4, "open"), (1,), ()]
    shapes = [(2, 3, 2), (3, 4), (4, 2, 3, 5), (2,), (5, 2, 1), (3,), ()]
    rng = np.random.default_rng(0)
    tensors = [rng.normal(size=shape) + 1j * rng.normal(size=shape) for shape in shapes]
    for shift in range(len(tensors)):
        model = from_ttn(tensors[shift:] + tensors[:shift], labels[shift:] + labels[:shift])
        np.testing.assert_allclose(state(model), normalised(contract(tensors, labels)), atol=1e-12)


ONES = np.ones((2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_mps([]), "at least one"),
        (lambda: from_mps([ONES, ONES]), r"Tensor 0 has shape \(2, 2\), not \(left"),
        (lambda: from_mps([ONES[None], np.ones((3, 2, 1))]), "Tensor 1 .* must have size 2"),
        (lambda: from_mps([ONES[None]]), "right bond must be 1"),
        (lambda: from_mps([ONES[None], np.nan * ONES[..., None]]), "Tensor 1 holds NaN"),
        (lambda: from_mps([ONES[None], 0 * ONES[..., None]]), "zero everywhere"),
        (lambda: from_mps([np.ones((1, 2, 1))], sq.Fourier(3)), "Variable 0 has an axis of size 2"),
        (lambda: from_mps([1j * np.ones((1, 2, 1))], dtype="float32"), "real dtype"),
        (lambda: from_ttn([ONES], [(0,)]), "2 axes but the labels"),
        (lambda: from_ttn([ONES], [(0, 2)]), "No tensor has variable 1"),
        (lambda: from_ttn([ONES], [(0, "a")]), "'a' of tensor 0 has size 2 and no other end"),
        (lambda: from_ttn([ONES] * 2, [(0, "a"), (0, "a")]), r"Label 0 is on tensors \[0, 1\]"),
        (lambda: from_ttn([ONES, np.eye(3)], [(0, "a"), (1, "a")]), "size 2 on tensor 0 but 3"),
        (lambda: from_ttn([np.ones((2, 2, 2))] * 2, [(0, *"ab"), (1, *"ab")]), "closes a loop"),
        (lambda: from_ttn([np.ones((2, 2, 2))], [(0, "a", "a")]), "closes a loop"),
    ],
)
def test_a_malformed_network_is_refused_with_its_place(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_tree_that_interleaves_variables_is_no_mps():
    model = unitary_model(sq.regions.from_nested(((0, 2), (1, 3))), sq.Categorical(2), width=2)
    with pytest.raises(ValueError, match="skips variable 1. Use to_ttn"):
        to_mps(model)
