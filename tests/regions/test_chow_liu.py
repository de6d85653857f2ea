import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import mutual_info_score

from squnitary.regions.chow_liu import chow_liu, mutual_information


def scopes(graph):
    return {frozenset(graph.scope(region)) for region in range(len(graph.regions))}


@pytest.mark.parametrize("block", [1, 1 << 22])
def test_information_is_the_corrected_estimate_on_the_rows_that_hold_both(monkeypatch, block):
    monkeypatch.setitem(chow_liu.__globals__, "_BLOCK", block)
    rng = np.random.default_rng(0)
    shared = rng.integers(0, 3, (2000, 1))
    data = np.where(rng.random((2000, 4)) < 0.6, shared, rng.integers(0, 3, (2000, 4))) * 1.0
    data[rng.random(data.shape) < 0.2] = np.nan
    measured = mutual_information(data)
    for i, j in zip(*np.triu_indices(4, 1), strict=True):
        a, b = data[~np.isnan(data[:, [i, j]]).any(axis=1)][:, [i, j]].T.astype(int)
        expected = (len(a) * mutual_info_score(a, b) - 2 * 2 / 2) / len(data)
        assert measured[i, j] == measured[j, i] == pytest.approx(expected, rel=1e-5)


def test_a_shuffled_markov_chain_is_cut_into_runs():
    rng = np.random.default_rng(0)
    order = rng.permutation(24)
    chain = np.cumsum(rng.random((5000, 24)) < 0.15, axis=1) % 2
    for scope in scopes(chow_liu(chain[:, order])):
        assert np.ptp(order[list(scope)]) == len(scope) - 1


def test_groups_are_found_across_types_and_holes():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 1000))
    frame = pd.DataFrame(
        {
            "skewed": np.exp(3 * a),
            "text": np.array(["x", "q", "z"])[np.digitize(b, [-0.5, 0.5])],
            "flag": a + 0.3 * rng.normal(size=1000) > 0,
            "bent": b**2,
            "count": rng.poisson(np.exp(a + 1)),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta((100 * b).round(), unit="D"),
        }
    )
    graph = chow_liu(frame.astype(object).mask(rng.random(frame.shape) < 0.3))
    assert {frozenset({0, 2, 4}), frozenset({1, 3, 5})} <= scopes(graph)


@given(st.integers(1, 70), st.integers(1, 60), st.sampled_from([0, 0.5, 1]), st.integers(0, 9))
def test_the_tree_is_binary_and_shallow_even_for_a_star(variables, rows, holes, seed):
    rng = np.random.default_rng(seed)
    data = rng.normal(size=(rows, 1)) + rng.normal(size=(rows, variables)) * np.arange(variables)
    graph = chow_liu(np.where(rng.random(data.shape) < holes, np.nan, data))
    assert graph.num_variables == variables
    assert len(graph.regions) == 2 * variables - 1
    assert graph.heights[-1] <= math.ceil(math.log2(variables)) + 1


@pytest.mark.parametrize(
    ("shape", "message"), [((3,), "shape"), ((0, 3), "at least"), ((1, 10_001), "10,000")]
)
def test_bad_shapes_are_named(shape, message):
    with pytest.raises(ValueError, match=message):
        chow_liu(np.zeros(shape))
