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
from squnitary.operators import boson, fermion, pauli, spin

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


def assert_exact(graph, operator, exact, seed, basis=BINARY, width=8, **options):
    model = sq.compile(graph, basis, width=width, key=jax.random.key(seed), **options)
    _, history = sq.minimize(model, operator, progress=False)
    assert history.best.train.nats == pytest.approx(exact, abs=1e-5)


@pytest.mark.parametrize("graph", [sq.regions.chain, sq.regions.balanced_tree])
@pytest.mark.parametrize(("particles", "hopping"), [(12, 0), (3, 0.25)])
def test_particles_find_the_deepest_wells_however_far_apart(graph, particles, hopping):
    wells = np.random.default_rng(particles).normal(size=24)
    hops = sum(fermion(f"{i}^ {i + 1}") for i in range(23))
    operator = sum(well * fermion(f"{i}^ {i}") for i, well in enumerate(wells))
    operator -= hopping * (hops + hops.adjoint())
    orbitals = np.linalg.eigvalsh(np.diag(wells) - hopping * np.eye(24, k=-1))
    assert_exact(graph(24), operator, orbitals[:particles].sum(), 1, total=particles)


@pytest.mark.parametrize(
    ("axis", "total", "penalty"), [("Z", None, 0), ("X", None, 0), ("Z", 7, 0), ("Z", None, 10)]
)
@pytest.mark.parametrize("seed", range(2))
def test_a_spin_glass_reaches_its_lowest_configuration(axis, total, penalty, seed):
    rng = np.random.default_rng(seed)
    couplings = np.triu(rng.normal(size=(14, 14)) + penalty, 1)
    fields = 0.3 * rng.normal(size=14)
    spins = 1 - 2 * np.indices((2,) * 14).reshape(14, -1).T
    spins = spins if total is None else spins[(spins < 0).sum(1) == total]
    exact = (((spins @ couplings) * spins).sum(1) + spins @ fields).min()
    [(_, single)] = pauli(f"{axis}0").terms
    terms = [(couplings[i, j], {i: single[0], j: single[0]}) for i, j in np.argwhere(couplings)]
    terms += [(field, {i: single[0]}) for i, field in enumerate(fields)]
    graph = sq.regions.random_tree(14, seed=seed) if seed else sq.regions.chain(14)
    assert_exact(graph, sq.Operator(terms), exact, seed, width=2, total=total, dtype="float64")


def test_bosons_with_a_total_in_a_disordered_trap():
    rng = np.random.default_rng(0)
    hops = sum(np.exp(0.3j) * boson(f"{i}^ {(i + 1) % 6}", 4) for i in range(6))
    operator = sum(3 * rng.normal() * boson(f"{i}^ {i}", 4) for i in range(6))
    operator += sum(boson(f"{i}^ {i}^ {i} {i}", 4) for i in range(6)) + 0.2 * (
        hops + hops.adjoint()
    )
    kept = np.flatnonzero(np.indices((4,) * 6).sum(0) == 4)
    exact = np.linalg.eigvalsh(operator.to_matrix([4] * 6, sparse=True)[kept][:, kept].toarray())[0]
    assert_exact(sq.regions.chain(6), operator, exact, 0, sq.Categorical(4), width=16, total=4)


def test_a_variable_that_no_term_reaches_may_be_the_largest():
    bases = [BINARY, sq.Legendre(40), BINARY]
    assert_exact(sq.regions.chain(3), pauli("X0 X2") + pauli("Z0"), -np.sqrt(2), 0, bases, width=2)


def test_a_start_that_is_another_eigenstate_is_left_and_degenerate_levels_are_all_found():
    ferromagnet = -sum(pauli(f"Z{i} Z{i + 1}") for i in range(7))
    model = sq.compile(sq.regions.chain(8), BINARY, width=4, dtype="float64")
    highest, _ = sq.minimize(model, -ferromagnet, progress=False)
    _, energies = levels(highest, ferromagnet, 4)
    np.testing.assert_allclose(energies, [-7, -7, -5, -5], atol=1e-8)


@pytest.mark.parametrize(
    ("graph", "width"),
    [(sq.regions.random_tree(6, seed=2), 2), (sq.regions.chain(6), 4), (sq.regions.chain(1), 1)],
)
def test_the_history_has_the_variance_of_each_sweep_s_model(graph, width):
    rng = np.random.default_rng(width)
    count = graph.num_variables
    terms = [(2.0, {})]
    for size in rng.integers(1, 4, 20):
        variables = rng.permutation(count)[:size]
        terms.append((1.0, {v: dense.random_matrix(rng, 3) for v in variables}))
    matrix = dense.matrix(terms, [3] * count)
    matrix = (matrix + matrix.conj().T) / 2
    models = [sq.compile(graph, sq.Categorical(3), width=width, dtype="complex128")]
    _, history = sq.minimize(
        models[0], sq.Operator(terms), progress=False, callback=lambda m, _: models.append(m)
    )
    states = [dense.state(model).ravel() for model in models]
    expected = [np.linalg.norm(matrix @ v - np.vdot(v, matrix @ v) * v) ** 2 for v in states]
    np.testing.assert_allclose(history.variance, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("steps", [1, 1000])
def test_a_wide_model_has_the_variance_of_its_last_sweep_only(monkeypatch, steps):
    operator = hubbard(4, 4)
    model = sq.compile(sq.regions.balanced_tree(8), BINARY, width=3, dtype="float64")
    _, whole = sq.minimize(model, operator, steps=steps, progress=False)
    monkeypatch.setattr("squnitary.training.eigenstates._CHEAP_VARIANCE", 1)
    _, history = sq.minimize(model, operator, steps=steps, progress=False)
    assert np.isnan(history.variance[:-1]).all()
    assert history.variance[-1] == pytest.approx(whole.variance[-1], rel=1e-9)


@pytest.mark.parametrize("options", [{}, {"learning_rate": 0.1}])
def test_a_real_model_refuses_a_hamiltonian_that_is_complex(options):
    model = sq.compile(sq.regions.chain(3), BINARY, width=2, dtype="float32")
    for operator in [pauli("X0 Y1") - pauli("Y0 X1"), 1e3 + pauli("Z0") + 1e-3 * pauli("Y2")]:
        with pytest.raises(ValueError, match='dtype="complex64"'):
            sq.minimize(model, operator, progress=False, **options)


def test_a_real_hamiltonian_may_be_written_with_complex_terms():
    model = sq.compile(sq.regions.chain(3), BINARY, width=4, dtype="float64")
    tilted = sq.Operator([(1, {0: np.array([[0, 1 - 1j], [1 + 1j, 0]])})])  # X + Y
    operator = (tilted - pauli("Y0")) @ pauli("Z1") + pauli("Y1 Y2") + 1j * pauli("Z2")
    matrix = operator.to_matrix([2] * 3)
    _, history = sq.minimize(model, operator, progress=False)
    exact = np.linalg.eigvalsh(matrix + matrix.conj().T)[0] / 2
    assert history.best.train.nats == pytest.approx(exact)
    _, history = sq.minimize(model, 0 * pauli("Z0") + 2, progress=False)
    assert history.best.train.nats == 2


def test_a_checkpoint_changes_nothing_and_resumes_where_it_stopped(tmp_path):
    model = sq.compile(sq.regions.balanced_tree(10), BINARY, width=4, total=5, dtype="float64")
    options = {"progress": False, "checkpoint": tmp_path / "run"}
    expected, history = sq.minimize(model, hubbard(5, 4), progress=False)

    def interrupt(_, so_far):
        if len(so_far.epochs) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sq.minimize(model, hubbard(5, 4), callback=interrupt, **options)
    found, resumed = sq.minimize(model, hubbard(5, 4), **options)
    assert resumed.train == history.train and resumed.variance == history.variance
    np.testing.assert_array_equal(dense.state(found), dense.state(expected))
