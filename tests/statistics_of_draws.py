"""Seeded tests of drawn rows against an exact distribution."""

import jax
import numpy as np
import scipy.stats

KEY = jax.random.key(0)
COUNT = 4000
PASSES = 1e-4  # p-values
FAILS = 1e-9


def chi_square(samples, p):
    """The p-value of rows of categories. Rare cells are pooled, and impossible ones fail."""
    cells = np.ravel_multi_index(tuple(np.asarray(samples).astype(int).T), p.shape)
    counts, expected = np.bincount(cells, minlength=p.size), p.ravel() * cells.size / p.sum()
    if counts[expected == 0].any():
        return 0.0
    order = np.argsort(expected)
    rare = max(np.sum(expected < 5), np.sum(np.cumsum(expected[order]) < 5) + 1)
    seen, due = (np.append(a[order[rare:]], a[order[:rare]].sum()) for a in (counts, expected))
    return scipy.stats.chisquare(seen, due).pvalue if len(seen) > 1 else 1.0


def completions(model, rows, count=COUNT, **bounds):
    """(rows, count, variables), from one call in which neighbouring rows have different masks."""
    x = np.tile(rows, (count, 1))
    bounds = {name: np.tile(bound, (count, 1)) for name, bound in bounds.items()}
    drawn = np.asarray(model.complete(KEY, x, **bounds))
    np.testing.assert_array_equal(drawn[~np.isnan(x)], x[~np.isnan(x)].astype(drawn.dtype))
    return drawn.reshape(count, *np.shape(rows)).swapaxes(0, 1)
