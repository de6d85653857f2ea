import tracemalloc

import jax
import numpy as np
import oracle
import pytest

import squnitary as sq
from squnitary.models import start as starts
from squnitary.models.protocol import is_fitted

RNG = np.random.default_rng(0)
ROWS = RNG.binomial(5, RNG.choice([0.25, 0.75], (4000, 1)), (4000, 3)).astype(float)


@pytest.mark.parametrize("options", [{}, {"unitary": False}, {"dtype": "float32"}])
def test_the_start_already_beats_independent_variables_from_rows_with_holes(options):
    holed = np.where(np.random.default_rng(1).random(ROWS.shape) < 0.3, np.nan, ROWS)
    model = sq.compile(sq.regions.chain(3), sq.Categorical(6), width=4, **options)
    p, values = oracle.joint(sq.initialize(model, holed)), ROWS.T.astype(int)
    independent = sum(np.log(np.bincount(v)[v] / len(v)).mean() for v in values)
    assert abs(p.sum() - 1) < 1e-5
    assert np.log(p[*values]).mean() > independent + 0.2


def test_components_of_a_mixture_start_from_different_clusters():
    rows = np.repeat([[0, 0, 0], [5, 5, 5]], [300, 100], axis=0)
    model = sq.compile(sq.regions.chain(3), sq.Categorical(6), width=2)
    p = oracle.joint(sq.initialize(sq.Mixture([model, model]), rows))
    assert p[0, 0, 0] > 0.6 and p[5, 5, 5] > 0.15  # independent values would give 0.42 and 0.016


@pytest.mark.parametrize("basis", [sq.Hermite(16), sq.Legendre(16, -6, 6), sq.Fourier(17, -6, 6)])
def test_a_continuous_start_is_near_the_density(basis):
    rows = np.random.default_rng(0).normal(1, 1, (4000, 1))
    start = sq.initialize(sq.compile(sq.regions.chain(1), basis, width=1), rows)
    t = np.linspace(-6, 6, 601)
    p = np.abs(oracle.amplitude(start.circuit, start.layer_weights(), t[:, None])) ** 2
    assert np.trapezoid(np.abs(p - np.exp(-((t - 1) ** 2) / 2) / np.sqrt(2 * np.pi)), t) < 0.15


def test_the_start_takes_memory_linear_in_the_size_of_a_basis(monkeypatch):
    """All 256 functions at all their nodes would take 21 MiB."""
    values = np.random.default_rng(0).uniform(-1, 1, (100, 2))
    arguments = sq.Legendre(256), values, np.ones(100), 3
    whole = starts.smooth_functions(*arguments)
    monkeypatch.setattr(starts, "_BLOCK_SIZE", 1 << 17)
    tracemalloc.start()
    in_blocks = starts.smooth_functions(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(in_blocks, whole, atol=1e-10)
    assert peak < 10 * 2**20


RAW = np.random.default_rng(0).normal([170, 70], [2, 2.5], (200, 2))


@pytest.mark.parametrize(
    ("basis", "rows"),
    [
        (sq.Hermite(16), RAW),
        (sq.Hermite(16, 170, 2), RAW),  # which covers only the first column
        (sq.Hermite(16), (RAW - RAW.mean(0)) * 1e-4),
        (sq.Legendre(8), (RAW - RAW.mean(0)) / RAW.std(0)),
        (sq.Fourier(9, 0, 1e6), RAW),
    ],
)
def test_a_basis_in_the_wrong_units_is_refused(basis, rows):
    model = sq.compile(sq.regions.chain(2), basis, width=2)
    chain = sq.SequenceModel(basis, width=2)
    for call in (
        lambda: sq.initialize(model, rows),
        lambda: sq.fit(model, rows, initialize=False),
        lambda: sq.fit(sq.Mixture([model, model]), rows),
        lambda: sq.fit(sq.GeneratedModel(model), rows),
        lambda: sq.fit(chain, rows),
    ):
        with pytest.raises(ValueError, match="has values from .* but its basis .* standardise"):
            call()


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float32"}, {"total": 8}, {"unitary": False, "product": "hadamard"}]
)
def test_random_weights_are_told_from_a_start(options):
    graph = sq.regions.chain(8)
    rows = np.random.default_rng(0).permuted(np.tile([0, 0, 0, 1, 1, 2, 2, 2], (100, 1)), axis=1)
    for seed in range(30):
        model = sq.compile(graph, sq.Categorical(3), width=9, key=jax.random.key(seed), **options)
        assert not is_fitted(model)
    assert is_fitted(sq.initialize(model, rows))
    assert not model.unitary or not is_fitted(sq.Mixture([model] * 50))
