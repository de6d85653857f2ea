"""Rows sorted into tiles by what they need get the answers of enumeration.

Small circuits would otherwise compute all rows at once, so these tests lower the threshold.
"""

import graphs
import jax
import numpy as np
import oracle
import pytest
import zoo

import squnitary as sq
from squnitary._compiler.portable import matrices

pytestmark = pytest.mark.portable


@pytest.fixture(autouse=True)
def tiled(monkeypatch):
    """A setting that these tests do not depend on keeps their programs apart in JAX's caches."""
    monkeypatch.setattr(matrices, "TILE_FLOPS", 1 << 5)
    with jax.default_matmul_precision("highest"):
        yield


def weighted_sum(values):
    return (values * np.cos(np.arange(len(values)))).sum()


def assert_marginals_and_gradient(model):
    """Every mask with every value: complete rows and the row with nothing among them."""
    x, expected = zoo.every_marginal(model)

    def total(m):
        logs = m.log_marginal(x)
        return weighted_sum(logs), logs

    lowered = jax.jit(jax.grad(total, has_aux=True)).lower(model)
    assert "stablehlo.sort" in lowered.as_text()
    gradient, logs = lowered.compile()(model)
    zoo.assert_close(model, logs, np.log(expected))
    zoo.assert_gradient(
        model, gradient, lambda m: weighted_sum(np.log(zoo.every_marginal(m)[1])), model.unitary
    )


@pytest.mark.slow
def test_a_generated_tree_with_free_weights_and_tiles_of_several_lanes(x64):
    graph = graphs.random_graph(6, 3, binary=True)
    circuit = sq.circuit.build(graph, sq.Categorical(2), width=2, unitary=False)
    assert_marginals_and_gradient(zoo.weighted(circuit, unitary=False))


@pytest.mark.slow
def test_posteriors(x64):
    model = zoo.built(sq.regions.chain(3), sq.Categorical(2), width=2)
    x, _ = zoo.every_marginal(model)
    posterior = model.posterior(x)
    for variable in range(model.num_variables):
        zoo.assert_close(model, posterior[variable].probs, oracle.posteriors(model, x, variable))
