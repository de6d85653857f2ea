"""What a statistician checks, with the default settings."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from squnitary.tables.model.learning import fit_table


def test_drawn_imputations_keep_a_slope_and_carry_the_uncertainty_of_the_fit():
    rng = np.random.default_rng(0)
    x, z, noise = rng.standard_normal((3, 400))
    y = x + z / 2 + noise
    is_missing = rng.random(400) < 1 / (1 + np.exp(0.7 - y))
    holes = pd.DataFrame({"x": np.where(is_missing, np.nan, x), "z": z, "y": y})
    model = fit_table(holes)

    def slope(x):
        return np.linalg.lstsq(np.c_[x, z, np.ones(400)], y)[0][0]

    # The oracle draws from the true model, x | y, z ~ N((y − z/2) / 2, ½).
    true_draws = (y - z / 2) / 2 + rng.normal(0, 0.5**0.5, (200, 400))
    expected = np.mean([slope(np.where(is_missing, draw, x)) for draw in true_draws])
    found = np.mean([slope(model.impute(holes, "draw", seed).x) for seed in range(12)])
    assert found == pytest.approx(expected, abs=0.07)  # which is about the slope's standard error

    # From one fixed fit, the mean of 2,000 draws would vary by √(½ / 2000) = 0.016.
    alike = pd.DataFrame({"x": np.nan, "z": 0.0, "y": [1.5] * 2000})
    means = [model.impute(alike, "draw", seed).x.mean() for seed in range(48)]
    assert 0.035 < np.std(means) < 0.2


def test_a_group_of_few_rows_gets_wide_intervals():
    rng = np.random.default_rng(0)
    sizes = {"a": 300, "b": 300, "rare": 3}
    centres = np.repeat([0, 10, 5], list(sizes.values()))
    group = np.repeat(list(sizes), list(sizes.values()))
    model = fit_table(pd.DataFrame({"group": group, "x": centres + rng.normal(0, 0.3, 603)}))
    ends = model.intervals(pd.DataFrame({"group": list(sizes), "x": np.nan}))
    lengths = ends.x_high - ends.x_low
    assert ((ends.x_low < [0, 10, 5]) & (ends.x_high > [0, 10, 5])).all()
    np.testing.assert_allclose(lengths[:2], 2 * 1.645 * 0.3, rtol=0.2)
    assert lengths[2] > 1.2 * lengths[:2].max()


def test_many_labels_make_no_impossible_pairs():
    rng = np.random.default_rng(0)
    city = rng.integers(120, size=1800)
    table = pd.DataFrame({"city": city, "region": city % 12}).map("label {}".format)
    table.loc[::10, "region"] = None
    drawn = fit_table(table).sample(5000).map(lambda label: int(label[6:]))
    assert drawn.city.nunique() == 120 and (drawn.city % 12 != drawn.region).mean() < 0.01


@pytest.mark.parametrize("seed", range(2))
def test_a_rare_group_with_few_observed_values_gets_no_confident_wrong_ones(seed):
    rng = np.random.default_rng(seed)
    sizes = [550, 390, 37, 23]
    group = np.repeat(np.arange(4), sizes)

    def skewed(medians, spreads):
        return rng.lognormal(np.log(medians)[group], np.array(spreads)[group])

    table = pd.DataFrame(
        {
            "method": np.array(["wobble", "transit", "image", "lens"])[group],
            "period": skewed([300, 7, 40_000, 3000], [1.8, 1.2, 1.2, 0.3]),
            "distance": skewed([40, 500, 50, 4000], [0.8, 0.9, 0.9, 0.5]),
            "year": rng.binomial(25, np.array([0.7, 0.88, 0.8, 0.85])[group]),
        }
    )
    holes = table.assign(period=table.period.mask(table.index >= 984))
    model = fit_table(holes[1:], random_state=seed)
    truth = table.period[984:]
    ends = model.intervals(holes[984:])
    assert truth.between(ends.period_low, ends.period_high).mean() >= 0.75
    assert (model.impute(holes[984:], "median").period / truth).between(0.2, 5).mean() >= 0.75


@pytest.mark.slow
def test_pooled_completions_of_many_clusters_have_the_error_of_the_observed_cells():
    rng = np.random.default_rng(0)
    angle = rng.uniform(1, 12, 1200)
    spiral = angle * np.array([np.cos(angle), np.sin(angle)]) + rng.normal(0, 0.1, (2, 1200))
    y = np.where(rng.random(1200) < 0.8, np.nan, rng.normal(size=1200))
    holes = pd.DataFrame({"u": spiral[0], "v": spiral[1], "y": y})
    model = fit_table(holes)
    drawn = pd.DataFrame({n: model.impute(holes, "draw", n).y for n in range(30)})
    rubin = np.sqrt(drawn.var().mean() / 1200 + (1 + 1 / 30) * drawn.mean().var())
    # Completions from one fixed fit would give 0.7 of it.
    assert rubin == pytest.approx(holes.y.sem(), rel=0.22)
    # Clusters that took y's noise for structure would cover three quarters.
    ends = model.intervals(holes, 0.9).dropna()
    assert 0.86 < np.mean(stats.norm.cdf(ends.y_high) - stats.norm.cdf(ends.y_low)) < 0.95
