import graphs
import hypothesis.strategies as st
import jax
import numpy as np
import oracle
import pytest
from hypothesis import given
from structured import free_model, odd_circuit, random_mps, state, unitary_model

import squnitary as sq
from squnitary.circuit import Input, Sum

pytestmark = pytest.mark.usefixtures("x64")


def widths(model, kind=Input | Sum):
    return [layer.width for layer in model.circuit.layers if isinstance(layer, kind)]


def infidelity(a, b):
    return 1 - abs(np.vdot(state(a), state(b))) ** 2


@given(graphs.trees(7), graphs.seeds, st.integers(1, 5))
def test_compression_loses_no_more_fidelity_than_it_reports(graph, seed, width):
    model = unitary_model(graph, sq.Categorical(3), seed, width=6)
    smaller, discarded = sq.compress(model, width=width)
    assert sq.check(smaller).unitary and max(widths(smaller)) <= width
    # The bound is tight: the fidelity is a product of terms 1 − εᵢ, so it is below exp(−Σ εᵢ).
    assert -np.expm1(-discarded) - 1e-12 <= infidelity(model, smaller) <= discarded + 1e-12


@given(st.integers(2, 6), graphs.seeds)
def test_the_bound_holds_for_circuits_written_by_hand(variables, seed):
    model = free_model(odd_circuit(variables, seed), seed)
    smaller, discarded = sq.compress(model, width=2, input_width=1 + seed % 3)
    assert infidelity(model, smaller) <= discarded + 1e-12


def test_one_cut_discards_the_tail_of_its_spectrum():
    model = sq.networks.from_mps(random_mps([5], 0, sizes=[5, 5]))
    spectrum = np.linalg.svd(state(model), compute_uv=False) ** 2
    assert sq.compress(model, width=2)[1] == pytest.approx(spectrum[2:].sum())
    assert widths(sq.compress(model, cutoff=1.01 * spectrum[3:].sum())[0]) == [3, 3, 1]


def test_tied_cuts_agree_on_the_branch_that_they_keep():
    ghz = np.zeros((2,) * 4)
    ghz[0, 1, 1, 0] = ghz[1, 0, 0, 1] = 1
    model = sq.networks.from_ttn([ghz], [range(4)])
    smaller, discarded = sq.compress(model, width=1)
    assert (infidelity(model, smaller), discarded) == pytest.approx((0.5, 0.5))


@given(graphs.circuits(), graphs.seeds, st.integers(1, 7))
def test_a_unitary_model_grows_with_its_amplitudes_and_stays_unitary(circuit, seed, width):
    model = sq.Model.from_layer_weights(circuit, oracle.random_weights(circuit, seed))
    grown = sq.grow(model, width=width)
    assert grown.unitary and sq.check(grown).unitary
    assert all(a <= b <= max(a, width) for a, b in zip(widths(model), widths(grown), strict=True))
    np.testing.assert_allclose(state(grown), state(model), atol=1e-12)


@given(st.integers(1, 5), graphs.seeds, st.booleans())
def test_a_free_model_grows_with_its_amplitudes(variables, seed, real):
    model = free_model(odd_circuit(variables, seed), seed, real)
    grown = sq.grow(model, width=4)
    assert not grown.unitary and grown.dtype == model.dtype
    np.testing.assert_allclose(state(grown), state(model), atol=1e-12)


@pytest.mark.parametrize("product", ["hadamard", "kronecker"])
def test_growing_reaches_the_circuit_that_the_builder_makes_at_that_width(product):
    graph = sq.regions.quad_tree(3, 3)
    bases = [sq.Categorical(3 + v) for v in range(9)]
    model = unitary_model(graph, bases, width=2, product=product)
    expected = sq.circuit.build(graph, bases, width=7, input_width=5, product=product)
    assert sq.grow(model, width=7, input_width=5).circuit == expected


def test_compression_undoes_growth():
    model = unitary_model(sq.regions.balanced_tree(6), sq.Categorical(4), width=2)
    smaller, discarded = sq.compress(sq.grow(model, width=4), cutoff=1e-20)
    assert smaller.circuit == model.circuit and discarded < 1e-20
    np.testing.assert_allclose(state(smaller), state(model), atol=1e-12)


@pytest.mark.parametrize(("product", "unitary"), [("kronecker", True), ("hadamard", False)])
def test_every_new_unit_has_a_gradient_at_the_second_step(product, unitary):
    graph = sq.regions.balanced_tree(8)
    basis = sq.Categorical(4)
    circuit = sq.circuit.build(graph, basis, width=2, product=product, unitary=unitary)
    weights = oracle.random_weights(circuit, 0)
    grown = sq.grow(sq.Model.from_layer_weights(circuit, weights, unitary=unitary), width=4)
    x = np.random.default_rng(0).integers(4, size=(16, 8))
    gradient = jax.jit(jax.grad(lambda model: -model.log_prob(x).mean()))
    stepped = jax.tree.map(lambda w, g: w - 1e-3 * g.conj(), grown, gradient(grown))
    for rows in gradient(stepped).layer_weights().values():
        assert np.linalg.norm(rows, axis=1).min() > 1e-8


def test_a_mixture_grows_each_component_and_keeps_its_probabilities():
    trees = sq.regions.chain(4), sq.regions.balanced_tree(4)
    parts = [unitary_model(graph, sq.Categorical(3), width=2) for graph in trees]
    grown = sq.grow(sq.Mixture(parts, [0.3, 0.7]), width=3)
    np.testing.assert_allclose(grown.probabilities, [0.3, 0.7])
    for before, after in zip(parts, grown.components, strict=True):
        assert max(widths(after)) == 3 and infidelity(before, after) < 1e-12


def test_sizes_that_make_no_sense_are_refused():
    model = unitary_model(sq.regions.balanced_tree(16), sq.Categorical(64), width=2)
    for call, message in [
        (lambda: sq.compress(model), "needs a width"),
        (lambda: sq.compress(model, width=0), "width must be"),
        (lambda: sq.compress(model, cutoff=1), "cutoff must be"),
        (lambda: sq.grow(model, width=2.5), "width must be"),
        (lambda: sq.grow(model, width=4096), "would hold [0-9,]+ numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
