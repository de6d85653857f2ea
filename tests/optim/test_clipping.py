import jax
import numpy as np
import pytest

import squnitary as sq

MODEL = sq.compile(sq.regions.balanced_tree(8), sq.Categorical(4), width=4)
ROWS = np.random.default_rng(0).integers(4, size=(64, 1, 8))


def row_gradients(clip):
    """The gradient of each row's log p with respect to the input layers."""
    each = jax.vmap(jax.grad(lambda m, x: m.log_prob(x, clip=clip).sum()), (None, 0))
    return np.asarray(each(MODEL, ROWS).weights[0]).reshape(len(ROWS), 8, -1)


def test_clipping_shortens_only_long_gradients_and_keeps_their_direction():
    exact, clipped = row_gradients(None), row_gradients(4.0)
    factors = np.linalg.norm(clipped, axis=-1) / np.linalg.norm(exact, axis=-1)
    np.testing.assert_allclose(clipped, exact * factors[..., None], rtol=1e-3, atol=1e-4)
    assert factors.max() == pytest.approx(1, abs=1e-5) and factors.min() < 0.5
    np.testing.assert_array_equal(MODEL.log_prob(ROWS[:, 0], clip=4.0), MODEL.log_prob(ROWS[:, 0]))


def test_a_clip_below_one_is_refused():
    with pytest.raises(ValueError, match="at least 1"):
        MODEL.log_prob(ROWS[0], clip=0)
