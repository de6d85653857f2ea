"""The portable program's loops, paths and blocks, and its derivatives at weights that are zero."""

import jax
import numpy as np
import oracle
import pytest
import zoo

import squnitary as sq
from squnitary._compiler.evidence import Evidence, Given
from squnitary._compiler.lower import schedule, tape
from squnitary._compiler.lower.folds import fold
from squnitary._compiler.native import library
from squnitary._compiler.portable import operations
from squnitary._compiler.program import BackEnd
from squnitary.circuit import Input, Sum
from squnitary.optim import fused

BACK_ENDS = pytest.mark.parametrize("back_end", ["native", "portable"])
CHAIN = sq.circuit.build(sq.regions.chain(6), sq.Categorical(2), width=2)


def sparse_unitary(seed, span):
    """Each column has one entry, which is as small as 2^−span of its row's largest."""
    generator = np.random.default_rng(seed)
    weights = {}
    for layer, (rows, columns) in CHAIN.weight_shapes.items():
        owners = np.r_[np.arange(rows), generator.integers(rows, size=columns - rows)]
        weight = np.zeros((rows, columns))
        sizes = 2.0 ** generator.uniform(-span, 0, columns)
        weight[generator.permutation(owners), np.arange(columns)] = sizes
        weights[layer] = np.float32(weight / np.linalg.norm(weight, axis=1, keepdims=True))
    return weights


def mass(kets, bras, row):
    """∫ ψ ψ′ over a row's missing values in long double, with I for each pruned layer."""
    matrices = {}
    for index, layer in enumerate(CHAIN.layers):
        if np.isnan(row[list(CHAIN.scope(index))]).all():
            matrices[index] = np.eye(CHAIN.widths[index], dtype=np.longdouble)
        elif isinstance(layer, Input):
            state = int(row[layer.variable])
            matrices[index] = np.outer(
                kets[index][:, state].astype(np.longdouble), bras[index][:, state]
            )
        elif isinstance(layer, Sum):
            matrices[index] = kets[index] @ matrices[layer.inputs[0]] @ bras[index].T
        else:
            matrices[index] = np.kron(*(matrices[below] for below in layer.inputs))
    return matrices[CHAIN.root][0, 0]


def log_mass_slopes(weights, row):
    """The mass is linear in each weight on either side, so a unit matrix picks out one slope."""
    slopes = {layer: np.zeros(weight.shape, np.longdouble) for layer, weight in weights.items()}
    for layer, weight in weights.items():
        is_pruned = np.isnan(row[list(CHAIN.scope(layer))]).all()
        for place in [] if is_pruned else np.ndindex(weight.shape):
            unit = np.zeros(weight.shape)
            unit[place] = 1
            slopes[layer][place] = 2 * mass(weights | {layer: unit}, weights, row)
    return jax.tree.map(lambda slope: slope / mass(weights, weights, row), slopes)


@jax.jit
def both_modes(model, direction, row):
    def log_marginal(model):
        return model.assume_unitary().log_marginal(row)

    return jax.grad(log_marginal)(model), jax.jvp(log_marginal, (model,), (direction,))[1]


@pytest.mark.slow
@BACK_ENDS
def test_both_modes_of_derivative_are_right_at_zeros_among_weights_of_any_scale(back_end):
    largest = []
    for seed in range(150):
        generator = np.random.default_rng(seed)
        weights = sparse_unitary(seed, span=generator.choice([30, 60, 100]))
        row = np.float32(generator.choice([0, 1, np.nan], 6))
        if mass(weights, weights, row) == 0:
            continue
        expected = log_mass_slopes(weights, row)
        largest.append(max(np.abs(slope).max() for slope in expected.values()))
        if largest[-1] > 1e30:  # which single precision may not hold
            continue
        model = sq.Model.from_layer_weights(CHAIN, weights)
        ones = jax.tree.map(np.ones_like, model)
        with library.chosen(back_end):
            gradient, change = both_modes(model, ones, row)
        for layer, found in gradient.layer_weights().items():
            np.testing.assert_allclose(found, expected[layer], 1e-4, 1e-6, err_msg=f"seed {seed}")
        assert change == pytest.approx(sum(s.sum() for s in expected.values()), rel=1e-4, abs=1e-6)
    assert (np.array(largest) > 1e6).sum() > 10 and len(largest) > 50


def chain_from_the_right(count):
    partitions = {f"from {v}": [[v, f"from {v + 1}"]] for v in range(count - 2)}
    return sq.regions.from_partitions(partitions | {f"from {count - 2}": [[count - 2, count - 1]]})


@pytest.mark.parametrize(
    ("graph", "product"),
    [
        (sq.regions.chain(37), "kronecker"),
        pytest.param(chain_from_the_right(36), "hadamard", marks=pytest.mark.slow),
    ],
)
def test_a_path_has_the_values_of_its_definition_and_the_kernels_clipped_gradient(graph, product):
    model = zoo.built(graph, sq.Categorical(2), "complex64", 2, product=product).assume_unitary()
    assert any(
        s.side is not None for s in schedule.schedule(fold(model.circuit), paths=True).stages
    )
    x = np.random.default_rng(0).integers(2, size=(16, model.num_variables))

    def total(model, clip):
        logs = model.log_prob(x, clip=clip)
        return logs.sum(), logs

    gradient = jax.jit(jax.grad(total, has_aux=True), static_argnums=1)
    with library.chosen("portable"):
        found, logs = gradient(model, 1.5)
    amplitudes = oracle.amplitude(model.circuit, model.layer_weights(), x.astype(float))
    zoo.assert_close(model, logs, 2 * np.log(np.abs(amplitudes)))
    with library.chosen("native"):
        clipped, exact = (gradient(model, clip)[0].weights for clip in (1.5, None))
    assert np.abs(clipped[0] - exact[0]).max() > 1
    for stack, expected in zip(found.weights, clipped, strict=True):
        np.testing.assert_allclose(stack, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_loops_with_idle_lanes_and_blocks_of_rows_give_the_gradient(x64, monkeypatch):
    monkeypatch.setattr(schedule, "STEP_SIZE", 12)  # three nodes, so that levels are loops
    model = zoo.built(sq.regions.balanced_tree(15), sq.Categorical(2), width=2)
    x = np.random.default_rng(0).integers(2, size=(23, 15)).astype(float)
    given = Given(Evidence(x.T))
    run = operations.Run.of(BackEnd(memory=120_000), model._program, given)
    assert 1 < run.block_rows(23, False, 3) < 12
    assert any(stage.is_idle.any() for stage in run.schedule().stages)

    def total(model):
        return oracle.amplitude(model.circuit, model.layer_weights(), x).real.sum()

    cotangents = np.ones(23, complex), np.zeros(())
    exponents = np.zeros(23, np.int32)
    stacks, _ = jax.jit(lambda g: operations.gradient(run, g, exponents, cotangents, None, False))(
        given
    )
    zoo.assert_gradient(model, sq.Model(stacks, model.circuit, True), total)


def test_an_image_has_no_idle_lane_and_few_idle_places_on_its_tape():
    folded = fold(sq.circuit.build(sq.regions.quad_tree(28, 28), sq.Categorical(256), width=16))
    stages = schedule.schedule(folded).stages
    assert [len(stage.nodes) for stage in stages] == [1] * 11
    nodes = tape.Instruction(*tape.record(folded).steps.T).node
    assert (nodes == tape.IDLE).mean() < 0.25


def test_an_update_in_parts_is_the_kernels_update(monkeypatch):
    monkeypatch.setattr(
        fused, "PART_BYTES", 3 * 2 * 5 * 8
    )  # of seven matrices, so two parts overlap
    generator = np.random.default_rng(0)
    start, *gradients = generator.normal(size=(3, 7, 2, 10)).astype(np.float32).view(np.complex64)
    optimizer = sq.landing_pc(0.1)

    def two_steps(back_end):
        weights = sq.optim.semi_unitary(start)
        state = optimizer.init(weights)
        with library.chosen(back_end):
            for gradient in gradients:
                update, state = optimizer.update(gradient, state, weights)
                weights += update
        return jax.tree.leaves((weights, state))

    for found, expected in zip(two_steps("portable"), two_steps("native"), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
