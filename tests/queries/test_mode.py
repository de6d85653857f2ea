"""`mode` keeps the evidence, and no change of one variable improves its answer."""

import jax
import numpy as np
import oracle
import pytest
import zoo

import squnitary as sq

nan = np.nan


def assert_local_and_mostly_global(model):
    x, _ = zoo.every_marginal(model)
    p = oracle.joint(model)
    modes = np.asarray(model.mode(x, key=jax.random.key(0)))
    np.testing.assert_array_equal(modes[~np.isnan(x)], x[~np.isnan(x)])
    is_global = []
    for row, mode in zip(x, modes.astype(int), strict=True):
        for variable in np.flatnonzero(np.isnan(row)):
            alternatives = oracle.restrict(p, mode, np.arange(len(row)) != variable)
            assert alternatives.max() <= p[tuple(mode)] * (1 + 2e-4)
        if np.isnan(row).sum() > 1:
            is_global.append(p[tuple(mode)] == oracle.restrict(p, row, ~np.isnan(row)).max())
    assert np.mean(is_global) > 0.85


@zoo.each("real", "free")
def test_the_answer_is_a_local_maximum_and_mostly_the_global_one(model):
    assert_local_and_mostly_global(model)


def test_a_mixture_climbs_its_own_density(x64):
    parts = [zoo.built(sq.regions.chain(2), sq.Categorical(3), seed=seed) for seed in range(3)]
    assert_local_and_mostly_global(sq.Mixture(parts, [0.5, 0.2, 0.3]))


def test_continuous_variables_reach_their_peaks(x64):

    model = zoo.built(sq.regions.chain(3), [sq.Legendre(5, 0, 5)] * 2 + [sq.Hermite(4)], seed=1)
    rows = np.array([[nan, nan, nan], [0.4, nan, nan], [nan, 4.9, -0.3]])
    weights = model.layer_weights()
    for row, mode in zip(rows, np.asarray(model.mode(rows, starts=1)), strict=True):
        reached = np.abs(oracle.amplitude(model.circuit, weights, mode[None])[0])
        for variable in np.flatnonzero(np.isnan(row)):
            changed = np.tile(mode, (20_001, 1))
            changed[:, variable] = np.linspace(*[(0, 5), (0, 5), (-6, 6)][variable], len(changed))
            best = np.abs(oracle.amplitude(model.circuit, weights, changed)).max()
            assert best <= reached * (1 + 1e-7)


@zoo.each("real")
def test_one_missing_variable_is_exact_and_starts_are_checked(model):
    with pytest.raises(ValueError, match="starts must be an integer"):
        model.mode([0, 1, nan, 2], starts=0)
    x = np.nan_to_num(zoo.every_marginal(model)[0])
    x[:, 2] = nan
    best = oracle.joint(model).argmax(2)
    modes = np.asarray(model.mode(x)).astype(int)
    np.testing.assert_array_equal(modes[:, 2], best[modes[:, 0], modes[:, 1], modes[:, 3]])
