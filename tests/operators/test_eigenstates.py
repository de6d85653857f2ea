"""`minimize` of an operator finds the levels that exact diagonalisation gives."""

import dense
import graphs
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import scipy.sparse.linalg
from hypothesis import given, settings

import squnitary as sq
from squnitary.operators import fermion, pauli, spin

pytestmark = pytest.mark.usefixtures("x64")
BINARY = sq.Categorical(2)


def levels(model, operator, count, **options):
    states = []
    energies = []
    for _ in range(count):
        state, history = sq.minimize(
            model, operator, orthogonal_to=states, progress=False, **options
        )
        states.append(state)
        energies.append(history.best.train.nats)
    return states, energies


def hubbard(sites, repulsion, potential=0.0):
    hops = sum(fermion(f"{mode}^ {mode + 2}") for mode in range(2 * sites - 2))
    pairs = sum(fermion(f"{2 * i}^ {2 * i} {2 * i + 1}^ {2 * i + 1}") for i in range(sites))
    number = sum(fermion(f"{mode}^ {mode}") for mode in range(2 * sites))
    return repulsion * pairs - hops - hops.adjoint() - potential * number


@settings(max_examples=12)
@given(graphs.trees(5), graphs.seeds, st.sampled_from(["complex128", "float64"]))
def test_any_operator_on_any_tree(graph, seed, dtype):
    """It is not Hermitian, so what counts is its Hermitian part."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(2, 4, graph.num_variables).tolist()
    choices = [dense.random_matrix(rng, size, (2,)) for size in sizes]
    choices = [pair.real if dtype == "float64" else pair for pair in choices]
    terms = [(0.5, {})]
    for _ in range(15):
        variables = rng.permutation(len(sizes))[: rng.integers(1, 4)]
        terms.append((rng.normal(), {v: choices[v][rng.integers(2)] for v in variables}))
    matrix = dense.matrix(terms, sizes)
    matrix = (matrix + matrix.conj().T) / 2
    bases = list(map(sq.Categorical, sizes))
    model = sq.compile(graph, bases, width=9, dtype=dtype, key=jax.random.key(seed))
    states, energies = levels(model, sq.Operator(terms), 2)
    np.testing.assert_allclose(energies, np.linalg.eigvalsh(matrix)[:2], atol=1e-8)
    for state, energy in zip(states, energies, strict=True):
        assert state.circuit == model.circuit and sq.check(state).unitary
        assert dense.expectation(state, terms).real == pytest.approx(energy, abs=1e-9)


def test_the_first_three_levels_of_a_frustrated_chain():
    bonds = [(1, i, i + 1) for i in range(11)] + [(0.4, i, i + 2) for i in range(10)]
    chain = sum(j * spin(f"{axis}{a} {axis}{b}") for j, a, b in bonds for axis in "XYZ")
    matrix = chain.to_matrix([2] * 12, sparse=True).real
    # The second level is a triplet, which Lanczos's method would count once.
    start = np.random.default_rng(0).normal(size=(4096, 5))
    exact = scipy.sparse.linalg.lobpcg(matrix, start, largest=False, tol=1e-6, maxiter=500)[0]
    model = sq.compile(sq.regions.balanced_tree(12), BINARY, width=64, dtype="float64")
    states, energies = levels(model, chain, 3)
    np.testing.assert_allclose(energies, np.sort(exact)[:3], atol=1e-8)
    vectors = np.array([dense.state(state).ravel() for state in states])
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(3), atol=1e-6)


@pytest.mark.parametrize(("graph", "width"), [("balanced_tree", 8), ("chain", 8)])
def test_a_ground_state_stays_in_its_sector(graph, width):
    model = sq.compile(
        getattr(sq.regions, graph)(10), BINARY, width=width, total=2, dtype="float64"
    )
    state, history = sq.minimize(model, hubbard(5, 4, 2), progress=False)
    assert history.best.train.nats == pytest.approx(-6.995, abs=5e-4)
    assert not dense.state(state)[np.indices((2,) * 10).sum(0) != 2].any()


def test_sweeps_move_units_to_the_sectors_that_the_state_needs():
    """The field puts all particles on the left, where the narrow start has no unit for them."""
    field = sum(pauli(f"Z{i}") * (1 if i < 8 else -1) for i in range(16))
    hops = sum(spin(f"+{i} -{i + 1}") for i in range(15))
    model = sq.compile(sq.regions.balanced_tree(16), BINARY, width=2, total=8, dtype="float64")
    _, history = sq.minimize(model, field + 0.1 * hops, progress=False)
    assert history.best.train.nats < -16


def test_a_narrow_model_converges_to_what_it_reports_and_a_callback_stops_it():
    terms = dense.ising(10)
    model = sq.compile(sq.regions.balanced_tree(10), BINARY, width=4, dtype="float32")
    state, history = sq.minimize(model, sq.Operator(terms), progress=False)
    psi = dense.state(state).ravel()
    energy = np.vdot(psi, sq.Operator(terms).to_matrix([2] * 10, sparse=True) @ psi).real
    assert energy == pytest.approx(history.best.train.nats, rel=1e-6) and len(history.epochs) < 20
    assert energy == pytest.approx(-2 / np.sin(np.pi / 20), rel=1e-3) and state.dtype == model.dtype
    _, history = sq.minimize(model, sq.Operator(terms), callback=lambda *_: True, progress=False)
    assert len(history.epochs) == 2


def test_a_start_that_is_the_ground_state_still_gives_the_next():
    model = sq.compile(sq.regions.chain(2), BINARY, width=2, total=1, dtype="float64")
    operator = pauli("Z0")
    ground, _ = sq.minimize(model, operator, progress=False)
    excited, history = sq.minimize(ground, operator, orthogonal_to=[ground], progress=False)
    assert history.best.train.nats == pytest.approx(1)
    with pytest.raises(ValueError, match="No state orthogonal"):
        sq.minimize(model, operator, orthogonal_to=[ground, excited], progress=False)
    with pytest.raises(TypeError, match="single Models"):
        sq.minimize(sq.Mixture([model]), operator, orthogonal_to=[ground])
