"""The start of a table's circuits. All of it is NumPy, so nothing compiles."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import ndtri
from table_oracles import dense

import squnitary as sq
from squnitary.circuit import build
from squnitary.tables.columns.inference import infer_columns
from squnitary.tables.fitting import padding
from squnitary.tables.fitting.clusters import Clusters, Sampler
from squnitary.tables.fitting.frequencies import Counts, prior_strength, smoothed
from squnitary.tables.fitting.normals import as_circuits
from squnitary.tables.fitting.rows import Rows
from squnitary.tables.fitting.scales import cuts_on
from squnitary.tables.model.evidence import Evidence
from squnitary.tables.model.fits import Fits
from squnitary.tables.model.inquiry import Padded


def sampler(frame, scale="values"):
    columns = infer_columns(frame, {}, ())
    rows = Rows(columns, Evidence.of_rows(columns, frame).states)
    return Sampler(rows, cuts_on(scale, columns), np.random.default_rng(0))


@pytest.mark.parametrize("seed", range(4))
def test_a_clusters_circuit_is_its_binned_normal_distribution(seed):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(4, 4))
    covariance = factors @ factors.T / 6 + np.eye(4) / 4
    mean = rng.normal(0, 0.3, 4)
    edges = ndtri(np.linspace(0, 1, 25))
    sd = np.sqrt(np.diag(covariance))
    margins = [np.diff(stats.norm.cdf(edges, mean[v], sd[v]))[None] for v in range(4)]
    label = np.array([[0.2, 0.5, 0.3]])
    graph = sq.regions.from_nested([[0, [1, 4]], [2, 3]])
    circuit = build(graph, [sq.Categorical(n) for n in (24, 24, 24, 24, 3)], width=8)
    clusters = Clusters(np.ones(1), mean[None], covariance[None], [*margins, label])
    other = clusters._replace(covariances=np.eye(4)[None])
    _, mixture = as_circuits([other, clusters], dict.fromkeys(range(4), edges), circuit)
    [padded] = mixture.components
    joint = np.abs(dense(padding.trim(padded, circuit))) ** 2

    # In 4 × 4 × 4 × 4 boxes, against a million draws.
    draws = rng.multivariate_normal(mean, covariance, 10**6)
    boxes = np.ravel_multi_index(tuple(np.searchsorted(edges[6:-1:6], draws).T), (4,) * 4)
    expected = np.bincount(boxes, minlength=256).reshape(4, 4, 4, 4) / len(draws)
    found = joint.reshape(*(4, 6) * 4, 3).sum(axis=(1, 3, 5, 7))
    independent = np.einsum("a,b,c,d->abcd", *(each.reshape(4, 6).sum(1) for each in margins))
    assert np.abs(found - expected[..., None] * label).sum() / 2 < 0.03
    assert np.abs(independent - expected).sum() / 2 > 0.15


def test_a_narrow_cluster_leaves_every_state_a_mass_that_single_precision_holds():
    edges = ndtri(np.linspace(0, 1, 25))
    margins = [np.diff(stats.norm.cdf(edges, 0, 0.01))[None]] * 2
    circuit = build(sq.regions.chain(2), sq.Categorical(24), width=8)
    clusters = Clusters(np.ones(1), np.zeros((1, 2)), np.eye(2)[None] * 0.01**2, margins)
    [([padded], _)] = as_circuits([clusters], {0: edges, 1: edges}, circuit)
    joint = np.abs(dense(padding.trim(padded, circuit))) ** 2
    assert joint[11:13, 11:13].sum() == pytest.approx(1, abs=1e-4) and joint.min() > 1e-22


def test_holes_that_depend_on_another_column_bias_no_correlation():
    rng = np.random.default_rng(0)
    x, y = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 4000).T
    frame = pd.DataFrame({"x": np.where(y > 0.3, np.nan, x), "y": y})
    chain = sampler(frame)
    chain.sweep(40)
    [covariance] = chain.clusters(10, is_drawn=False).covariances
    assert frame.corr().x.y < 0.7
    assert covariance[0, 1] / np.sqrt(np.diag(covariance).prod()) == pytest.approx(0.8, abs=0.03)


def test_sweeps_find_the_clusters_of_a_mixture():
    rng = np.random.default_rng(0)
    group = rng.random(900) < 1 / 3
    x = rng.normal(size=900)
    chain = sampler(pd.DataFrame({"x": x, "y": 8 * group + x + rng.normal(0, 0.5, 900)}))
    chain.split(2)
    chain.sweep(30)
    assert abs(np.corrcoef(chain.cluster_of, group)[0, 1]) > 0.99


def test_only_a_cluster_with_dependent_labels_is_divided():
    rng = np.random.default_rng(0)
    city = rng.integers(30, size=300)
    frame = pd.DataFrame({"city": city, "region": city % 2, "coin": rng.integers(2, size=300)})
    frame = frame.map("label {}".format)
    chain = sampler(frame)
    chain.divide(5)
    assert abs(np.corrcoef(chain.cluster_of, city % 2)[0, 1]) == pytest.approx(1)
    chain.divide(5)
    assert chain.cluster_of.max() == 1


@pytest.mark.parametrize("strength", [0.5, 5, 50])
def test_the_smoothing_finds_how_far_the_clusters_differ(strength):
    rng = np.random.default_rng(0)
    prior = np.array([0.4, 0.3, 0.2, 0.1])
    truth = rng.dirichlet(strength * prior, 500)
    counts = rng.multinomial(30, truth).astype(float)
    assert 0.5 < prior_strength(counts, prior) / strength < 2
    errors = [
        np.square(guess - truth).mean()
        for guess in (smoothed(Counts(counts, counts), prior), counts / 30, prior)
    ]
    assert errors[0] < 1.01 * min(errors[1:])


def test_a_drawn_fit_is_one_of_each_setting_and_they_average_to_the_mixture():
    shares = np.array([0.1, 0.3, 0.15, 0.05, 0.2, 0.2])
    mixture = Padded(list("abcdef"), shares)
    fits = Fits(rows=50, sizes=((2, 3), (1,)))
    rng = np.random.default_rng(0)
    draws = [fits.draw(mixture, rng) for _ in range(4000)]
    assert {"".join(draw.components) for draw in draws} == {"abf", "cdef"}
    weights = pd.DataFrame([dict(zip(*draw, strict=True)) for draw in draws]).fillna(0)
    np.testing.assert_allclose(weights.mean()[list("abcdef")], shares, atol=0.015)
    assert weights.f.std() == pytest.approx(np.sqrt(0.2 * 0.8 / 51), rel=0.1)
