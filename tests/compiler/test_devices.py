"""The accelerator's schedule gives the right numbers, and lowers for CUDA and for TPU."""

import math
import re

import jax
import numpy as np
import oracle
import pytest
import zoo

import squnitary as sq
from squnitary._compiler.lower.layout import layout_of
from squnitary.training import Batch
from squnitary.training.steps import Stepper, run_steps

KEY = jax.random.key(0)
TPU_CALLS = {"Sharding", "Eigh", "Qr", "ProductOfElementaryHouseholderReflectors"}
WIDE = re.compile(r"(?:[<x])(?:f64|u?i64)>")


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    """Plan as on a GPU. Traces are cached by circuit, so no other file uses these circuits."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    # JAX's default generator counts in uint64. Without it, any 64-bit value is one of ours.
    with jax.threefry_partitionable(False):
        yield


def operations(operation):
    yield operation
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield from operations(inner.operation)


def is_precise(product):
    attributes = product.attributes
    return "precision_config" in attributes and "HIGHEST" in str(attributes["precision_config"])


def tpu_faults(traced):
    """64-bit values, calls that a TPU lacks, and products that it would round to bfloat16."""
    faults = set()
    for op in operations(traced.lower(lowering_platforms=("tpu",)).compiler_ir().operation):
        if any(WIDE.search(str(result.type)) for result in op.results):
            faults.add(f"64-bit {op.name}")
        elif op.name == "stablehlo.custom_call":
            faults |= {op.attributes["call_target_name"].value} - TPU_CALLS
        elif op.name == "stablehlo.dot_general" and not is_precise(op):
            faults.add(f"coarse product {op.results[0].type}")
    return faults


def assert_lowers(traced):
    assert "lapack" not in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert not tpu_faults(traced)


def test_the_search_for_faults_finds_them(x64):
    def faults(function, dtype):
        return tpu_faults(jax.jit(function).trace(np.ones((2, 2), dtype)))

    for dtype in ("float64", "int64", "complex128"):
        assert faults(lambda a: a + a, dtype) == {"64-bit stablehlo.add"}
    assert faults(lambda a: a @ a, "float32") == {"coarse product tensor<2x2xf32>"}
    assert faults(lambda a: jax.ffi.ffi_call("unknown", a)(a), "float32") == {"unknown"}


def tree(**options):
    return sq.compile(sq.regions.random_tree(7, seed=11), sq.Categorical(2), width=2, **options)


@pytest.mark.slow
def test_the_accelerators_schedule_is_exact_and_lowers():
    model = tree()
    assert model.plan.backend == "portable"
    p, states = oracle.joint(model), zoo.states(model)
    holes = np.where(np.random.default_rng(0).random(states.shape) < 0.5, states, np.nan)

    @jax.jit
    def queries(model, states, holes):
        posterior = model.posterior(holes)
        return (
            jax.value_and_grad(lambda m: m.log_prob(states).sum())(model),
            (posterior.log_evidence, posterior[4].probs),
            model.sample(KEY, 4000),
        )

    assert_lowers(queries.trace(model, states, holes))
    (total, gradient), (evidence, probs), samples = queries(model, states, holes)
    zoo.assert_close(model, total, np.log(p).sum())
    zoo.assert_gradient(model, gradient, lambda m: np.log(oracle.joint(m)).sum())
    zoo.assert_close(model, evidence, np.log(oracle.marginals(p, holes, ~np.isnan(holes))))
    zoo.assert_close(model, probs, oracle.posteriors(model, holes, 4))
    counts = np.bincount(np.ravel_multi_index(np.asarray(samples).T, p.shape), minlength=p.size)
    assert (np.abs(counts - 4000 * p.ravel()) < 4.5 * np.sqrt(4000 * p.ravel()) + 2).all()


@pytest.mark.parametrize("basis", [sq.Legendre(4), sq.Fourier(4), sq.Categorical(4)], ids=str)
def test_the_other_bases_lower(basis):
    assert_lowers(jax.jit(basis.scaled_functions).trace(np.zeros(8, np.float32)))


@pytest.mark.slow
def test_every_query_lowers_with_mixed_bases_and_cross_terms():
    bases = [sq.Hermite(2), sq.Hermite(2), sq.Cosine(5, 2), sq.Cosine(5, 2)]
    model = sq.compile(sq.regions.multi_split(2, 2), bases, width=1, product="hadamard")

    def queries(model, x, observed):
        conditional = model.posterior(x, observed)[0]
        return (
            (model.log_amplitude(x), model.log_norm(), model.project()),
            model.log_marginal(x, observed, lower=-x, upper=x, sets={2: [1]}),
            (conditional.quantile(0.5), conditional.cdf(0), conditional.log_prob(0)),
            (conditional.variance(), model.complete(KEY, x, observed)),
        )

    assert_lowers(jax.jit(queries).trace(model, np.ones((8, 4)), np.ones((8, 4), bool)))


@pytest.mark.parametrize("optimizer", ["landing_pc", "landing", "adam"])
def test_the_training_step_lowers(optimizer):
    model, stepper = tree(unitary=optimizer != "adam"), Stepper(optimizer)
    state = model, jax.eval_shape(stepper.transformation().init, model)
    batch = Batch(np.zeros((2, 128, 7), np.float32), np.ones((2, 128), bool))
    incomplete = batch if optimizer == "landing_pc" else None
    assert_lowers(run_steps.trace(stepper, state, batch, incomplete, np.ones(2, np.float32), 2))


def largest_buffer(traced, platform):
    """In numbers."""
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    shapes = set(re.findall(r"tensor<((?:\d+x)+)", text))
    return max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_no_buffer_of_a_projection_or_a_step_is_out_of_proportion(platform):
    """A full SVD of the sums' 32 × 1,024 matrices would need 32 times their stack."""
    circuit = sq.circuit.build(sq.regions.quad_tree(8, 8), sq.Categorical(256), width=32)
    stacks = [jax.ShapeDtypeStruct(stack.shape, "complex64") for stack in layout_of(circuit).stacks]
    model = sq.Model(tuple(stacks), circuit, True)
    planar_size = 2 * max(stack.size for stack in stacks)
    assert largest_buffer(jax.jit(sq.Model.project).trace(model), platform) <= planar_size
    stepper = Stepper("landing_pc")
    state = model, jax.eval_shape(stepper.transformation().init, model)
    batch = Batch(np.zeros((1, 16, 64), np.float32), np.ones((1, 16), bool))
    step = run_steps.trace(stepper, state, batch, None, np.ones(1, np.float32), 1)
    # The terms of a row that is repeated with an exponent for each entry are written as an array,
    # which XLA fuses into their sum. `make h100` measures what is really held.
    assert largest_buffer(step, platform) <= 16 * max(stack.size for stack in stacks) // 2


def test_operators_lower():
    model = sq.compile(sq.regions.chain(2), sq.Categorical(2), width=2)
    operator = sq.Operator([(1, {0: np.eye(2)[::-1]})])
    matrix = {1: np.ones((1, 2, 2))}

    def answers(m, x):
        marginal = m.log_marginal(x, likelihoods=matrix)
        return marginal, m.expectation(operator), sq.networks.overlap(m, model)

    assert_lowers(jax.jit(answers).trace(model, np.ones((8, 2))))


def test_the_plan_follows_the_default_device():
    model = tree()
    with jax.default_device(jax.devices("cpu")[0]):
        assert model.plan.backend == "native"
    assert model.plan.backend == "portable"
