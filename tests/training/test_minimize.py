"""`minimize` reaches what exact diagonalisation gives."""

import shutil
from pathlib import Path

import dense
import jax
import numpy as np
import pytest
import zoo

import squnitary as sq

SPINS = 6
TERMS = [*dense.ising(SPINS), (0.3, {0: dense.Y, 3: dense.X})]
HAMILTONIAN = sq.Operator(TERMS)
LOWEST = np.linalg.eigvalsh(dense.matrix(TERMS, [2] * SPINS))[0]


def energy(model):
    return model.expectation(HAMILTONIAN).real


def start():
    return zoo.built(sq.regions.from_nested((((0, 1), (2, 3)), (4, 5))), sq.Categorical(2), width=4)


@pytest.mark.slow
def test_the_natural_gradient_finds_the_ground_state_and_resumes(x64, tmp_path):
    options = {"steps": 200, "progress": False}
    model, history = sq.minimize(start(), energy, **options)
    assert dense.expectation(model, TERMS).real == pytest.approx(LOWEST, rel=1e-9)
    assert history.best.train.nats == pytest.approx(LOWEST, rel=1e-9)
    assert np.diff(history.train).max() < 1e-12 and sq.check(model).u3_error < 1e-12
    assert history.epochs[-1].steps < 200  # it stopped by itself

    options["checkpoint"] = tmp_path / "run.npz"
    _, part = sq.minimize(start(), energy, callback=lambda _, h: len(h.epochs) > 5, **options)
    assert part.epochs[-1].steps == 10
    assert sq.minimize(start(), energy, **options)[1] == history
    with pytest.raises(ValueError, match="its loss began at"):
        sq.minimize(start(), lambda m: m.weights[0].real.sum(), **options)


@pytest.mark.slow
def test_a_hadamard_circuit_learns_a_state_by_its_fidelity():
    """Its square matrices can only rotate, which no parent can do for them."""
    graph = sq.regions.chain(3)
    target, model = (
        zoo.built(graph, sq.Categorical(2), "complex64", product="hadamard", seed=seed)
        for seed in (0, 1)
    )
    model, _ = sq.minimize(
        model, lambda m: -sq.networks.overlap(target, m).real, steps=100, progress=False
    )
    assert np.vdot(dense.state(target), dense.state(model)).real > 0.9999


@pytest.mark.slow
def test_any_loss_keeps_a_total_and_stays_orthogonal_to_given_states(x64):
    model = sq.compile(sq.regions.chain(3), sq.Categorical(2), width=2, total=1, dtype="float64")
    terms = [(1.0, {0: dense.X, 1: dense.X}), (0.7, {1: dense.X, 2: dense.X}), (3, {0: dense.Z})]
    exact = np.linalg.eigvalsh(dense.matrix(terms, [2] * 3)[np.ix_([1, 2, 4], [1, 2, 4])])
    operator = sq.Operator(terms)
    ground, _ = sq.minimize(model, operator, progress=False)
    options = {"orthogonal_to": [ground], "optimizer": "natural", "progress": False}
    excited, _ = sq.minimize(model, operator, **options)
    assert dense.expectation(excited, terms).real == pytest.approx(exact[1], abs=1e-7)
    assert not dense.state(excited)[np.indices((2,) * 3).sum(0) != 1].any()
    assert sq.check(excited).unitary


def test_free_weights_take_adam():
    model = sq.compile(sq.regions.chain(1), sq.Categorical(3), width=1, unitary=False)
    model, history = sq.minimize(
        model, lambda m: jax.numpy.abs(m.weights[0] - 0.5).sum(), steps=301, progress=False
    )
    np.testing.assert_allclose(model.weights[0], 0.5, atol=0.01)
    assert history.epochs[-1].steps == 301


@pytest.mark.parametrize(
    ("loss", "options", "error", "message"),
    [
        (lambda m: m.weights[0].sum(), {}, TypeError, "complex"),
        (lambda m: m.weights[0].real, {}, ValueError, "a scalar"),
        (energy, {"optimizer": "natural", "learning_rate": 0.1}, ValueError, "own steps"),
        (energy, {"optimizer": "adam"}, ValueError, "cannot train unitary"),
        (energy, {"steps": -1}, ValueError, "steps"),
    ],
)
def test_bad_arguments_are_named(loss, options, error, message):
    model = sq.compile(sq.regions.chain(1), sq.Categorical(3), width=1)
    with pytest.raises(error, match=message):
        sq.minimize(model, loss, progress=False, **options)


def hopping(field):
    """Particles on a ring of 6 sites, which sweeps give other charges than they start with."""
    raising = np.array([[0, 0], [1, 0]])
    hops = [(-1.0, {site: raising, (site + 1) % 6: raising.T}) for site in range(6)]
    hops += [(-1.0, {site: raising.T, (site + 1) % 6: raising}) for site in range(6)]
    return [*hops, *((field * site, {site: np.diag([0, 1])}) for site in range(6))]


@pytest.mark.parametrize("total", [None, 2])
def test_a_checkpoint_resumes_the_same_sweeps(total, tmp_path):
    model = sq.compile(sq.regions.chain(6), sq.Categorical(2), width=3, total=total)
    operator = sq.Operator(hopping(0.7))
    expected, history = sq.minimize(model, operator, progress=False)
    options = {"checkpoint": tmp_path / "run.npz", "progress": False}
    _, part = sq.minimize(model, operator, callback=lambda *_: True, **options)
    found, resumed = sq.minimize(model, operator, **options)
    assert len(part.epochs) == 2 < len(history.epochs) and resumed == history
    assert found.circuit == expected.circuit
    np.testing.assert_array_equal(dense.state(found), dense.state(expected))

    matrix = dense.matrix(hopping(0.7), [2] * 6)
    state = dense.state(found).ravel()
    variance = np.linalg.norm(matrix @ state) ** 2 - np.vdot(state, matrix @ state).real ** 2
    assert history.variance[-1] == pytest.approx(variance, abs=1e-4)
    with pytest.raises(ValueError, match="another run: its loss began at"):
        sq.minimize(model, sq.Operator(hopping(0.8)), **options)
    with pytest.raises(ValueError, match="another run: its orthogonal_to is empty"):
        sq.minimize(model, operator, orthogonal_to=[found], **options)


def test_a_kept_checkpoint_of_gradient_steps_on_an_operator_goes_on_with_them(tmp_path):
    """Never rewrite the file. It stopped after 2 of 30 steps."""
    qubit = sq.compile(sq.regions.chain(1), sq.Categorical(2), width=1)
    operator = sq.Operator([(-1.0, {0: dense.Z}), (-2.0, {0: dense.X})])
    path = shutil.copy(Path(__file__).with_name("version_2_natural.npz"), tmp_path)
    _, history = sq.minimize(qubit, operator, steps=30, checkpoint=path, progress=False)
    assert history.train[1] == pytest.approx(-1.57034, abs=1e-5)  # one sweep would be exact
    assert history.best.train.nats == pytest.approx(-np.sqrt(5))
