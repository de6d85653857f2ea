"""Plans print, count their work, and stay short however large the circuit."""

import re

import jax
import numpy as np
import pytest
import zoo

import squnitary as sq
from squnitary._compiler.native import library

QUERIES = (
    "log_prob",
    "log_norm",
    "log_marginal",
    "posterior",
    "sample",
    "complete",
    "leave_one_out",
)


@zoo.each("tree", "hadamard", "free", "u2", "by hand", "curves")
@pytest.mark.parametrize("backend", ["native", "portable"])
def test_every_plan_prints(model, backend):
    for query in QUERIES:
        with library.chosen(backend):
            plan = model.explain(query, batch=100)
        first, header, *loops, total = str(plan).splitlines()
        assert first.startswith(f"{query} of ") and first.endswith(f"the {backend} back end")
        assert ("lanes" in header) == (backend == "portable")
        assert {"shape", "folds", "FLOPs"} <= set(header.split())
        assert loops and all("→" in line for line in loops)
        assert total.startswith("total: ") and plan.flops > 0 and plan.bytes > 0
    assert str(model.plan) == str(model.explain("log_prob"))
    assert not hasattr(model.plan, "_repr_svg_")  # so a notebook shows the loops


def test_a_shared_mask_prunes_the_plan():
    model = sq.compile(sq.regions.quad_tree(8, 8), sq.Categorical(8), width=8)
    top = np.arange(64) < 32
    half = model.explain("log_marginal", top)
    assert "94 pruned, 94 pure, 2 mixed" in str(half)
    assert half.flops < 0.6 * model.plan.flops < 0.1 * model.explain("log_marginal").flops
    assert model.explain("log_marginal", top | True).flops == model.plan.flops
    assert "190 pruned" in str(model.explain("log_marginal", top & False))


def test_a_plan_counts_the_work_that_each_rows_mask_needs():
    model = sq.compile(sq.regions.balanced_tree(4), sq.Categorical(3), width=3)

    def flops(*masks):
        return model.explain("log_marginal", np.array(masks, bool)).flops

    vector, root_vector = 8 * 3 * 9, 8 * 9
    one_sided = 3 * (8 * 9 + 3 * (8 * 3 + 8 * 3))
    root_one_sided, root_general = 8 * 9 + 3 * (8 * 3 + 8), 9 * (8 * 3 + 8 * 3 + 8)
    masks = [1, 1, 1, 1], [0, 0, 0, 0], [0, 1, 1, 1], [0, 1, 1, 0]
    expected = [
        2 * vector + root_vector,
        0,
        one_sided + vector + root_one_sided,
        2 * one_sided + root_general,
    ]
    assert [flops(mask) for mask in masks] == expected
    assert flops(*masks) == sum(expected)
    assert model.explain("posterior", np.array(masks, bool)).batch == 4


def test_flops_count_the_weights_of_the_sums():
    model = sq.compile(sq.regions.balanced_tree(4), sq.Categorical(3), width=3)
    assert model.explain("log_prob", batch=10).flops == 10 * 8 * (2 * 3 * 9 + 9)


def test_a_bad_request_for_a_plan_is_named():
    model = zoo.get("hadamard")
    with pytest.raises(ValueError, match="no query 'map'"):
        model.explain("map")
    with pytest.raises(ValueError, match="at least one row"):
        model.explain("sample", batch=0)
    with pytest.raises(ValueError, match="Only the plans of log_marginal"):
        model.explain("sample", np.ones(4, bool))


@pytest.mark.parametrize("graph", [sq.regions.chain, sq.regions.balanced_tree])
def test_the_program_grows_only_as_the_logarithm_of_the_variables(graph):
    def length(variables):
        model = sq.compile(graph(variables), sq.Categorical(2), width=2, dtype="float32")
        model = model.assume_unitary()
        x = np.zeros((8, variables))
        traced = jax.jit(lambda m, x: m.log_prob(x)).trace(model, x)
        return traced.lower(lowering_platforms=("cuda",)).as_text().count("stablehlo.")

    assert length(1024) < 1.8 * length(64)


def test_the_portable_sampler_and_the_lookups_gradient_suit_a_gpu():
    model = sq.compile(sq.regions.balanced_tree(8), sq.Categorical(5), width=2, dtype="float32")

    def text(function):
        return jax.jit(function).trace(model).lower(lowering_platforms=("cuda",)).as_text()

    model = model.assume_unitary()
    assert "stablehlo.case" not in text(lambda m: m.sample(jax.random.key(0), 8))
    gradient = text(jax.grad(lambda m: m.log_prob(np.zeros((24, 8), int)).sum()))
    scatter = r"unique_indices = (\w+)\}> \(.*?\}\) : \(tensor<[^>]*>, tensor<([^>]*)xi32>, tensor<"
    scatters = re.findall(scatter, gradient, re.DOTALL)
    repeating = [shape.split("x") for is_unique, shape in scatters if is_unique == "false"]
    assert scatters and not any("24" in shape for shape in repeating)  # none adds row by row
