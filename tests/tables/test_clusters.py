"""The start of a table's circuits."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import ndtri
from table_oracles import dense

import squnitary as sq
from squnitary.circuit import build
from squnitary.tables.columns.inference import infer_columns
from squnitary.tables.fitting.clusters import Sampler, dependent_rows
from squnitary.tables.fitting.frequencies import Counts, prior_strength, smoothed
from squnitary.tables.fitting.scales import cuts_on
from squnitary.tables.fitting.start import as_mixture, independent, next_clusters
from squnitary.tables.model.fits import Fits
from squnitary.tables.rules.schema import Schema

EDGES = ndtri(np.linspace(0, 1, 25))


def sampler(frame, scale="values"):
    columns = [infer_columns(frame[[name]], {}, ())[0] for name in frame]  # so without any rule
    schema = Schema(tuple(columns))
    states = schema.states(schema.read(frame))
    masses = [column.masses for column in columns]
    return Sampler(states, masses, cuts_on(scale, columns), np.random.default_rng(0))


def normal_cluster(mean, covariance):
    edges = [
        ((EDGES - m) / sd)[None] for m, sd in zip(mean, np.diag(covariance) ** 0.5, strict=True)
    ]
    cluster = independent([np.diff(stats.norm.cdf(own[0])) + 1e-10 for own in edges])
    return cluster._replace(edges=edges, covariances=covariance[None])


@pytest.mark.parametrize("seed", range(4))
def test_a_clusters_circuit_is_its_binned_normal_distribution(seed):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(4, 4))
    covariance = factors @ factors.T / 6 + np.eye(4) / 4
    mean = rng.normal(0, 0.3, 4)
    circuit = build(sq.regions.from_nested([[0, 1], [2, 3]]), sq.Categorical(24), width=8)
    cluster = normal_cluster(mean, covariance)
    mixture = as_mixture([normal_cluster(mean, np.eye(4)), cluster], [1, 1], circuit)
    joint = np.abs(dense(mixture.components[1])) ** 2

    # In 4 × 4 × 4 × 4 boxes, against a million draws.
    draws = rng.multivariate_normal(mean, covariance, 10**6)
    boxes = np.ravel_multi_index(tuple(np.searchsorted(EDGES[6:-1:6], draws).T), (4,) * 4)
    expected = np.bincount(boxes, minlength=256).reshape(4, 4, 4, 4) / len(draws)
    found = joint.reshape(*(4, 6) * 4).sum(axis=(1, 3, 5, 7))
    product = np.einsum("a,b,c,d->abcd", *(each.reshape(4, 6).sum(1) for each in cluster.margins))
    assert np.abs(found - expected).sum() / 2 < 0.03
    assert np.abs(product - expected).sum() / 2 > 0.15


def test_a_narrow_cluster_leaves_every_state_a_mass_that_single_precision_holds():
    circuit = build(sq.regions.chain(2), sq.Categorical(24), width=8)
    mixture = as_mixture([normal_cluster(np.zeros(2), np.eye(2) * 0.01**2)], [1], circuit)
    joint = np.abs(dense(mixture.components[0])) ** 2
    assert joint[11:13, 11:13].sum() == pytest.approx(1, abs=1e-4) and joint.min() > 1e-22


def test_holes_that_depend_on_another_column_bias_no_correlation():
    rng = np.random.default_rng(0)
    x, y = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 4000).T
    frame = pd.DataFrame({"x": np.where(y > 0.3, np.nan, x), "y": y})
    chain = sampler(frame)
    chain.sweep(40)
    [covariance] = next_clusters(chain, set(), is_drawn=False).covariances
    assert frame.corr().x.y < 0.7
    assert covariance[0, 1] / np.sqrt(np.diag(covariance).prod()) == pytest.approx(0.8, abs=0.03)


def test_sweeps_find_the_clusters_of_a_mixture():
    rng = np.random.default_rng(0)
    group = rng.random(900) < 1 / 3
    x = rng.normal(size=900)
    chain = sampler(pd.DataFrame({"x": x, "y": 8 * group + x + rng.normal(0, 0.5, 900)}))
    chain.grow(2)
    chain.sweep(30)
    assert abs(np.corrcoef(chain.cluster_of, group)[0, 1]) > 0.99


def test_only_a_cluster_with_dependent_labels_is_divided():
    rng = np.random.default_rng(0)
    city = rng.integers(30, size=300)
    frame = pd.DataFrame({"city": city, "region": city % 2, "coin": rng.integers(2, size=300)})
    frame = frame.map("label {}".format)
    chain = sampler(frame)
    leaving = dependent_rows(chain.cluster_of, chain.labels, 5, rng)
    assert abs(np.corrcoef(leaving, city % 2)[0, 1]) == pytest.approx(1)
    assert not dependent_rows(leaving.astype(int), chain.labels, 5, rng).any()


def test_a_single_cluster_finds_the_order_of_a_label_and_its_effect():
    rng = np.random.default_rng(0)
    effects = rng.permutation(6) / 3
    grade = rng.integers(6, size=3000)
    frame = pd.DataFrame({"grade": np.array(list("abcdef"))[grade]})
    chain = sampler(frame.assign(x=effects[grade] + rng.normal(size=3000)), "ranks")
    cluster = next_clusters(chain, {0}, is_drawn=False)
    counts = [own.shape[1] for own in cluster.margins]
    circuit = build(sq.regions.chain(2), [sq.Categorical(n) for n in counts], width=8)
    joint = np.abs(dense(as_mixture([cluster], [1], circuit).components[0])) ** 2
    found = joint @ np.arange(counts[1]) / joint.sum(axis=1)
    expected = pd.Series(chain.states[:, 1]).groupby(chain.states[:, 0]).mean()
    assert np.abs(found - expected).max() < 0.15 * np.ptp(expected)


def test_a_cluster_with_no_observed_cell_in_a_column_is_unsure_of_it():
    rng = np.random.default_rng(0)
    group = np.arange(600) < 200
    frame = pd.DataFrame({"x": 9 * group + rng.normal(size=600), "y": rng.normal(size=600)})
    chain = sampler(frame.assign(y=frame.y.mask(group)))
    chain.grow(2)
    _, values = chain.sweep(30)
    means = values[:, group, 1].mean(axis=1)
    assert np.diff(means).std() > 0.5  # from its own filled holes, it would move by about 0.1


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
    circuit = build(sq.regions.chain(1), sq.Categorical(6), width=1)
    mixture = sq.Mixture.from_layer_weights(circuit, {0: np.eye(6)[:, None]}, shares)
    fits = Fits(rows=50, sizes=((2, 3), (1,)))
    rng = np.random.default_rng(0)
    draws = [fits.draw(mixture, rng) for _ in range(600)]
    # Component c has only the state c.
    weights = np.array([np.asarray(d.probabilities) @ d.layer_weights()[0][:, 0] for d in draws])
    assert {tuple(np.flatnonzero(own)) for own in weights} == {(0, 1, 5), (2, 3, 4, 5)}
    np.testing.assert_allclose(weights.mean(axis=0), shares, atol=0.035)  # three standard errors
    assert weights[:, 5].std() == pytest.approx(np.sqrt(0.2 * 0.8 / 51), rel=0.1)


def test_a_drawn_fit_moves_each_mean_by_its_standard_error():
    circuit = build(sq.regions.chain(2), sq.Categorical(24), width=8)
    mixture = as_mixture([normal_cluster(np.zeros(2), np.eye(2))], [1], circuit)
    fits = Fits(rows=100, sizes=((1,),), support=((25, 0),))
    rng = np.random.default_rng(0)
    joints = np.array([dense(fits.draw(mixture, rng).components[0]) ** 2 for _ in range(200)])
    middles = ndtri((np.arange(24) + 0.5) / 24)
    np.testing.assert_allclose(joints.sum(axis=(1, 2)), 1, atol=1e-5)
    assert (joints.sum(axis=2) @ middles).std() == pytest.approx(1 / 5, rel=0.15)
    assert (joints.sum(axis=1) @ middles).std() < 1e-4
