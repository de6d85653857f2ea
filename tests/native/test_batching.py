"""`vmap` keeps a query one foreign call, whatever it maps over."""

import re

import jax
import numpy as np
import oracle
import pytest
import zoo

import squnitary as sq
from squnitary._compiler.native import library

GRAPH = sq.regions.balanced_tree(4)
MODELS = [zoo.built(GRAPH, sq.Categorical(3), "complex64", seed=seed) for seed in range(3)]
STACKED = jax.tree.map(lambda *stacks: np.stack(stacks), *MODELS)
X = np.random.default_rng(0).integers(3, size=(3, 5, 4)).astype(np.float32)
MASKS = np.random.default_rng(1).random((3, 4)) < 0.5


def calls(function, *arguments):
    """The instances and the rows of each foreign call."""
    text = jax.jit(function).lower(*arguments).as_text()
    assert "stablehlo.while" not in text
    return [
        tuple(map(int, each)) for each in re.findall(r"counts = dense<\[\d, (\d+), (\d+)", text)
    ]


@pytest.mark.parametrize(
    ("axes", "instances", "rows"),
    [
        ((None, 0, None), 1, 15),
        ((None, None, 0), 1, 15),
        ((0, None, None), 3, 5),
        ((0, 0, 0), 3, 5),
    ],
)
def test_models_become_instances_and_all_else_becomes_rows(axes, instances, rows):
    choices = zip(axes, (STACKED, X, MASKS), (MODELS[0], X[0], MASKS[0]), strict=True)
    arguments = [one if axis is None else all_three for axis, all_three, one in choices]
    mapped = jax.vmap(sq.Model.log_marginal, axes)
    assert calls(mapped, *arguments) == [(instances, rows)]
    for number, logs in enumerate(jax.jit(mapped)(*arguments)):
        model, x, mask = (
            own[0 if axis is None else number]
            for axis, own in zip(axes, (MODELS, X, MASKS), strict=True)
        )
        zoo.assert_close(model, logs, np.log(oracle.marginals(oracle.joint(model), x, mask)))


def test_a_pull_back_gives_the_same_bits_once_its_saved_values_are_spent():
    _, pull_back = jax.vjp(lambda model: model.log_marginal(X[0], MASKS[0]), MODELS[0])
    jax.vjp(lambda model: model.log_marginal(X[1], MASKS[0]), MODELS[1])  # saves, and never reads
    first, second = (pull_back(np.ones(5, np.float32))[0] for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)

    def expected(model):
        return np.log(oracle.marginals(oracle.joint(model), X[0], MASKS[0])).sum()

    zoo.assert_gradient(MODELS[0], first, expected, tangent=True)


def test_a_gradient_for_each_row_and_the_gradient_of_mapped_rows():
    model = MODELS[0]
    each = jax.jit(jax.vmap(jax.grad(sq.Model.log_prob), (None, 0)))(model, X[0])
    total = jax.grad(lambda m: jax.vmap(m.log_prob)(X[0]).sum())
    assert calls(total, model) == [(1, 5), (1, 5)]

    def expected(model, rows):
        return np.log(oracle.joint(model)[tuple(rows.astype(int).T)]).sum()

    zoo.assert_gradient(model, jax.tree.map(lambda g: g[2], each), lambda m: expected(m, X[0, 2:3]))
    zoo.assert_gradient(model, jax.jit(total)(model), lambda m: expected(m, X[0]))


@pytest.mark.slow
def test_both_back_ends_clip_a_gradient_alike():
    def gradient(clip):
        return jax.jit(jax.grad(lambda m: m.log_prob(X[0], clip=clip).sum()))(MODELS[0]).weights

    with library.chosen("portable"):
        expected = gradient(1.0)
    np.testing.assert_allclose(gradient(1.0)[0], expected[0], rtol=1e-3, atol=1e-4)
    assert np.abs(gradient(None)[0] - expected[0]).max() > 0.1
