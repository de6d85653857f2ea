"""Where cross terms would be needed, a query is refused. It is never answered wrongly."""

import graphs
import jax
import numpy as np
import oracle
import pytest
import zoo

import squnitary as sq
from squnitary.circuit.properties import witnesses


def needs_cross_terms(circuit, missing, free):
    return np.any(
        [
            missing[:, circuit.scope(layer)].any(1) & ~free[:, able].any(1)
            for layer, able in witnesses(circuit).items()
        ],
        axis=0,
    )


def assert_right_or_refused(model):
    assert not sq.check(model.circuit).u4
    x, expected = zoo.every_marginal(model)
    refused = needs_cross_terms(model.circuit, np.isnan(x), np.isnan(x))
    found = np.asarray(jax.jit(sq.Model.log_marginal)(model, x))
    assert refused.any()
    np.testing.assert_array_equal(np.isnan(found), refused)
    zoo.assert_close(model, found[~refused], np.log(expected[~refused]))
    with pytest.raises(ValueError, match=f"cross terms of sum layer .* row {np.argmax(refused)}:"):
        model.log_marginal(x)


@zoo.each("u2")
def test_u2_marginals_are_right_or_refused(model):
    assert_right_or_refused(model)


def test_generated_u2_marginals_are_right_or_refused(x64):
    assert_right_or_refused(zoo.weighted(graphs.random_circuit(4, 5, 2, width=2, witnesses="one")))


@zoo.each("u2")
def test_a_shared_mask_needs_a_missing_witness(model):
    [able] = witnesses(model.circuit).values()
    x, observed = zoo.states(model), np.arange(4) != able[0]
    expected = oracle.marginals(oracle.joint(model), x, observed)
    zoo.assert_close(model, model.log_marginal(x, observed), np.log(expected))
    with pytest.raises(ValueError, match=f"none of its witnesses .variables {able[0]}"):
        model.log_marginal(x, np.isin(np.arange(4), able))


@zoo.each("u2")
def test_u2_posteriors_are_right_or_refused(model):
    [able] = witnesses(model.circuit).values()
    other = min(set(range(4)) - set(able))
    x, _ = zoo.every_marginal(model)
    x = x[np.isnan(x[:, able[0]])]
    posterior = model.posterior(x)
    zoo.assert_close(model, posterior[other].probs, oracle.posteriors(model, x, other))
    with pytest.raises(ValueError, match="cross terms"):
        posterior[able[0]]


@zoo.each("u4")
def test_an_event_needs_a_witness_that_is_integrated_in_full(model):
    generator, states = np.random.default_rng(0), zoo.states(model)
    lower, upper = generator.integers(0, 2, (100, 4)), generator.integers(2, 5, (100, 4))
    refused = ((lower > 0) | (upper < 3)).all(1)
    inside = ((states >= lower[:, None]) & (states <= upper[:, None])).all(2)
    found = np.asarray(jax.jit(sq.Model.log_box)(model, lower, upper))
    np.testing.assert_array_equal(np.isnan(found), refused)
    expected = np.log(inside @ oracle.joint(model).ravel())
    zoo.assert_close(model, found[~refused], expected[~refused])
    with pytest.raises(ValueError, match="cross terms"):
        model.log_box(lower, upper)
    with pytest.raises(ValueError, match="cross terms"):
        model.log_box(sets=dict.fromkeys(range(4), (0, 1)))
    with pytest.raises(ValueError, match="cross terms"):
        model.complete(jax.random.key(0), np.full(4, np.nan), lower=1)
