"""Every graph, product and dtype, and circuits that are generated or written by hand."""

import graphs
import jax
import numpy as np
import oracle
import pytest
import structured
import zoo

import squnitary as sq
from squnitary.circuit import Circuit, Hadamard, Input, Kronecker, Sum

regions = sq.regions


def assert_exact(model):
    zoo.assert_close(model, np.exp(model.log_prob(zoo.states(model))).sum(), 1.0)
    x, expected = zoo.every_marginal(model)
    found, likely = np.asarray(model.log_marginal(x)), expected > 1e-4
    zoo.assert_close(model, np.exp(found), expected)
    zoo.assert_close(model, found[likely], np.log(expected[likely]))
    complete = ~np.isnan(x).any(1)  # however unlikely, these are as accurate as amplitudes are
    np.testing.assert_allclose(found[complete], np.log(expected[complete]), rtol=0, atol=2e-3)


# With the models of test_exact.py, each product meets each graph and each dtype.
@pytest.mark.parametrize(
    ("graph", "states", "product", "dtype"),
    [
        (regions.chain(5), 2, "kronecker", "complex64"),
        (regions.balanced_tree(5), 2, "hadamard", "complex128"),
        (regions.random_tree(5, seed=2), 3, "hadamard", "float32"),
        (regions.quad_tree(2, 3), 2, "kronecker", "float64"),
        (regions.quad_tree(2, 2), 2, "hadamard", "float64"),
        (regions.multi_split(2, 2), 4, "hadamard", "complex64"),
        (regions.chain(1), 3, "kronecker", "complex64"),
    ],
    ids=lambda value: getattr(value, "num_variables", value),
)
def test_fixed_graphs_are_exact(graph, states, product, dtype):
    with jax.enable_x64(np.finfo(dtype).bits == 64):
        assert_exact(zoo.built(graph, sq.Categorical(states), dtype, product=product))


@pytest.mark.parametrize(
    ("variables", "seed", "forks", "product", "dtype"),
    [
        (5, 0, 0, "kronecker", "complex64"),
        (4, 1, 0, "hadamard", "complex128"),
        (4, 2, 1, "kronecker", "complex128"),
    ],
)
def test_generated_graphs_are_exact(variables, seed, forks, product, dtype):
    circuit = graphs.random_circuit(variables, seed, forks, product=product)
    with jax.enable_x64(dtype == "complex128"):
        assert_exact(zoo.weighted(circuit, dtype, seed=seed))


@zoo.each("forked", "by hand", "odd")
def test_nested_sums_and_layers_written_by_hand_are_exact(model):
    assert_exact(model)


@zoo.each("by hand")
def test_layers_written_by_hand_can_be_pruned(model):
    x, observed = zoo.states(model), np.array([False, True, False, True])
    expected = oracle.marginals(oracle.joint(model), x, observed)
    zoo.assert_close(model, model.log_marginal(x, observed), np.log(expected))


def test_the_root_may_be_a_product(x64):
    circuit = Circuit([Input(1, 1), Input(0, 1), Kronecker((0, 1))], [sq.Categorical(3)] * 2)
    assert_exact(zoo.weighted(circuit))


@zoo.each("tree", "real", "free")
def test_log_amplitude_has_the_phase(model):
    x = zoo.states(model)
    expected = oracle.amplitude(model.circuit, model.layer_weights(), x)
    zoo.assert_close(model, np.exp(model.log_amplitude(x)), expected)


@zoo.each("tree", "u4")
def test_log_norm_shows_drift_and_project_removes_it(model):
    generator, layers = np.random.default_rng(0), model.circuit.layers
    weights = model.layer_weights()
    for layer, weight in weights.items():
        if isinstance(layers[layer], Sum) or sq.check(model.circuit).structured:
            weights[layer] = weight + 0.1 * generator.standard_normal(weight.shape)
        else:  # input layers that stay orthogonal to each other
            weights[layer] = weight * generator.uniform(1, 2, (len(weight), 1))
    drifted = sq.Model.from_layer_weights(model.circuit, weights)
    expected = np.log(oracle.joint(drifted).sum())
    assert abs(expected) > 0.01
    zoo.assert_close(model, drifted.log_norm(), expected)
    zoo.assert_close(model, drifted.project().log_norm(), 0.0)
    zoo.assert_close(model, oracle.joint(drifted.project()).sum(), 1.0)


@zoo.each("u4")
def test_check_finds_the_drift_that_log_norm_leaves_out(model):
    weights = model.layer_weights()
    for first, second in model.circuit.input_layers:
        weights[second] = weights[first]
    overlapping = sq.Model.from_layer_weights(model.circuit, weights)
    assert abs(oracle.joint(overlapping).sum() - 1) > 0.01
    assert not sq.check(overlapping).u1


@zoo.each("free")
def test_free_weights_have_their_norm_and_no_scale_overflows_it(model):
    psi = oracle.dense(model.circuit, model.layer_weights())
    zoo.assert_close(model, model.log_norm(), 2 * np.log(np.linalg.norm(psi)))
    for scale in (1e-100, 1e100):
        scaled = jax.tree.map(lambda weight, scale=scale: weight * scale, model)
        zoo.assert_close(
            model, scaled.log_prob(zoo.states(model)), np.log(oracle.joint(model).ravel())
        )


def test_free_weights_refuse_a_sum_with_several_inputs():
    circuit = structured.odd_circuit(3, seed=1, terms=2)
    with pytest.raises(ValueError, match="several inputs"):
        sq.compile(circuit, unitary=False)


def test_a_circuit_that_fails_a_property_is_refused_with_the_report():
    layers = [Input(0, 1), Input(0, 1), Hadamard((0, 1))]
    with pytest.raises(sq.circuit.CircuitError, match="decomposability") as caught:
        sq.compile(Circuit(layers, [sq.Categorical(2)]))
    assert not caught.value.report.decomposable
