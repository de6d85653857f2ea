"""Work that is large enough for several threads. `make sanitise-threads` watches it for races."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import squnitary as sq


@jax.jit
def every_goal(model, rows, with_holes):
    """Each thing that the kernels can be asked for, and a Landing update."""
    gradient = jax.grad(lambda model: model.log_prob(rows).sum())(model)
    optimizer = sq.landing_pc(0.01)
    return (
        gradient,
        optimizer.update(gradient, optimizer.init(model), model)[0] if model.unitary else None,
        jax.grad(lambda model: model.log_marginal(with_holes).sum())(model),
        model.leave_one_out(rows),
        model.posterior(with_holes)[0].probs,
        model.complete(jax.random.key(0), with_holes),
    )


@pytest.mark.parametrize(
    ("graph", "unitary"), [(sq.regions.balanced_tree(16), True), (sq.regions.chain(16), False)]
)
def test_calls_from_several_threads_give_the_bits_of_a_single_call(graph, unitary):
    model = sq.compile(graph, sq.Categorical(8), width=8, unitary=unitary)
    rng = np.random.default_rng(0)
    rows = rng.integers(8, size=(300, 16)).astype("float32")
    arguments = model, rows, np.where(rng.random(rows.shape) < 0.2, np.nan, rows)
    expected = jax.tree.leaves(every_goal(*arguments))
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(lambda _: jax.device_get(every_goal(*arguments)), range(3)):
            for result, array in zip(jax.tree.leaves(results), expected, strict=True):
                np.testing.assert_array_equal(result, array)
