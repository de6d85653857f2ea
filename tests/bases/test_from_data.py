"""Bases from data are orthonormal on the whole line, whatever the column looks like."""

from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import integrate, stats

import squnitary as sq

RNG = np.random.default_rng(0)
COLUMNS = {
    "normal": RNG.normal(170, 10, 2000),
    "skewed": RNG.lognormal(0, 2, 2000),
    "heavy": RNG.standard_cauchy(2000),
    "bounded": RNG.uniform(-1e-6, 1e-6, 2000),
    "groups": np.r_[RNG.normal(size=1000), RNG.normal(500, 0.1, 999), 1e6],
    "zeros": np.maximum(RNG.normal(-1, 1, 2000), 0),
    "integers": RNG.poisson(3, 2000),
    "two": np.array([1.0, 2.0, np.nan]),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_it_is_orthonormal_and_covers_every_value(name):
    [basis] = sq.bases.from_data(COLUMNS[name][:, None], size=12)
    assert sq.bases.check_orthonormal(basis) < 1e-9
    values, exponents = basis.scaled_functions(np.array([-1e30, 1e30], np.float32))
    assert np.isfinite(values).all() and (values[:, 0] > 0).all() and (exponents < -100).all()


def test_the_first_function_is_the_root_of_the_datas_density():
    [basis] = sq.bases.from_data(COLUMNS["skewed"][:, None])
    points = np.geomspace(0.01, 100, 9)
    np.testing.assert_allclose(basis.levels(points), stats.lognorm(2).cdf(points), atol=0.025)
    for low, high in (-np.inf, basis.knots[0]), basis.knots[20:22], (basis.knots[-1], np.inf):
        mass = integrate.quad(
            lambda x: basis.functions(np.array(x))[0] ** 2, low, high, epsabs=1e-13
        )[0]
        assert mass == pytest.approx(
            np.diff(basis.levels(np.clip([low, high], -1e30, 1e30))), rel=1e-5
        )


def test_a_model_fits_raw_columns_and_answers_every_query(tmp_path):
    z = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 4000)
    x = np.c_[np.exp(2 * z[:, 0]), 1000 + 50 * z[:, 1]]
    true = stats.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]]).logpdf(z) - np.log(100 * x[:, 0])
    start = sq.compile(sq.regions.chain(2), sq.bases.from_data(x[:3000], size=12), width=5)
    model, _ = sq.fit(start, x[:3000], epochs=10, progress=False)
    assert model.log_prob(x[3000:]).mean() > true[3000:].mean() - 0.08
    assert np.isfinite(model.log_prob([[-5, 1e20]])).all()
    second = model.posterior([np.exp(2), np.nan])[1]
    assert second.mean() == pytest.approx(1040, abs=5)
    assert second.quantile(0.84) == pytest.approx(1070, abs=8)
    samples = np.asarray(model.sample(jax.random.key(0), 2000))
    assert (samples[:, 0] < 0.5).mean() == pytest.approx(
        np.exp(model.log_box(upper=[0.5, np.inf])), abs=0.04
    )
    sq.save(model, tmp_path / "model.npz")
    assert sq.load(tmp_path / "model.npz").bases == model.bases


def test_a_kept_file_opens():
    """Never rewrite it. The density is flat from 0 to 2, and each tail has a third of the mass."""
    model = sq.load(Path(__file__).with_name("warped.npz"))
    assert model.bases == (sq.bases.Warped(2, (0, 2), (1, 1), (6, 6)),)
    np.testing.assert_allclose(np.exp(model.log_prob([[1.0], [8.0]])), [1 / 6, 1 / 96], rtol=1e-5)


@pytest.mark.parametrize(
    ("x", "message"),
    [([[1, 2], [3, 2]], "Column 1"), ([[1], [np.inf]], "Column 0"), ([1, 2], "rows, variables")],
)
def test_a_column_with_no_density_is_named(x, message):
    with pytest.raises(ValueError, match=message):
        sq.bases.from_data(x)
