import tracemalloc

import numpy as np
import oracle
import pytest

import squnitary as sq
from squnitary.models import start as starts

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
