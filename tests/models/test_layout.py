"""One layout takes weights from layers to stacks and back, traced or not."""

import graphs
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import structured
import zoo

import squnitary as sq
from squnitary._compiler.lower import padding
from squnitary._compiler.lower.layout import layout_of
from squnitary._compiler.native import library


def widest(circuit):
    """Padded to one width and one number of states."""
    size = max(
        *(rows for rows, _ in circuit.weight_shapes.values()), *(b.size for b in circuit.bases)
    )
    return padding._widen(circuit, lambda _: size, lambda _: size)


@hypothesis.given(st.integers(2, 6), graphs.seeds, st.integers(0, 2))
def test_packing_and_padding_keep_every_weight_and_amplitude(variables, seed, forks):
    circuit = graphs.random_circuit(variables, seed, forks)
    weights = oracle.random_weights(circuit, seed)
    stacks = layout_of(circuit).pack(weights)
    np.testing.assert_equal(layout_of(circuit).unpack(stacks), weights)

    outer = widest(circuit)
    padded = padding.resize_stacks(circuit, outer, stacks)
    np.testing.assert_equal(padding.resize_stacks(outer, circuit, padded), list(stacks))
    x = oracle.states(circuit)[:50]
    amplitudes = oracle.amplitude(outer, layout_of(outer).unpack(padded), x)
    np.testing.assert_allclose(amplitudes, oracle.amplitude(circuit, weights, x), atol=1e-12)


@pytest.mark.parametrize("seed", range(6))
def test_padding_keeps_the_amplitudes_of_products_with_many_inputs(seed):
    circuit = structured.odd_circuit(5, seed)
    weights = oracle.random_weights(circuit, seed, unitary=False)
    outer = widest(circuit)
    padded = padding.resize_stacks(circuit, outer, layout_of(circuit).pack(weights))
    x = oracle.states(circuit)
    amplitudes = oracle.amplitude(outer, layout_of(outer).unpack(padded), x)
    np.testing.assert_allclose(amplitudes, oracle.amplitude(circuit, weights, x))


def test_variables_with_many_numbers_of_states_share_a_loop(x64):
    bases = [sq.Categorical(states) for states in range(2, 13)]
    model = zoo.built(sq.regions.balanced_tree(11), bases, width=2)
    with library.chosen("portable"):
        [of_inputs] = [loop for loop in model.plan.loops if hasattr(loop.shape, "basis")]
    assert of_inputs.nodes == 11 < len(model.weights)
    x = np.random.default_rng(0).integers(np.arange(2, 13), size=(8, 11)).astype(float)
    x[:, 3] = np.nan
    filled = [np.where(np.isnan(x), state, x) for state in range(5)]
    p = (
        np.abs([oracle.amplitude(model.circuit, model.layer_weights(), each) for each in filled])
        ** 2
    )
    posterior = model.posterior(x)
    zoo.assert_close(model, posterior.log_evidence, np.log(p.sum(0)))
    zoo.assert_close(model, posterior[3].probs, (p / p.sum(0)).T)


@zoo.each("u4")
def test_layer_weights_go_there_and_back_under_jit_vmap_and_grad(model):
    circuit = model.circuit
    weights = model.layer_weights()

    def rebuilt(scale):
        scaled = {layer: scale * weight for layer, weight in weights.items()}
        return sq.Model.from_layer_weights(circuit, scaled).layer_weights()

    batched = jax.jit(jax.vmap(rebuilt))(jnp.array([1.0, 3.0]))
    for layer, weight in weights.items():
        np.testing.assert_allclose(batched[layer], [weight, 3 * weight])
    [layer, _] = circuit.input_layers[2]
    gradient = jax.grad(lambda m: m.layer_weights()[layer].real.sum())(model).layer_weights()
    for other, part in gradient.items():
        np.testing.assert_array_equal(part, other == layer)


@zoo.each("real")
def test_a_model_refuses_stacks_of_other_shapes(model):
    first, *others = model.weights
    for weights in [(first[1:], *others), others, (*model.weights, first), (first[0], *others)]:
        with pytest.raises(ValueError, match="stacks of the shapes"):
            sq.Model(tuple(weights), model.circuit, True)
    with pytest.raises(ValueError, match="no input or sum layer"):
        sq.Model.from_layer_weights(model.circuit, model.layer_weights() | {2: first[0]})


def test_the_repr_of_a_large_model_or_mixture_is_a_few_lines():
    model = sq.compile(sq.regions.quad_tree(28, 28), sq.Categorical(4), width=2)
    assert len(repr(model).splitlines()) <= 5
    assert "784 × Categorical(states=4)" in repr(model)
    assert repr(sq.Mixture([model] * 3)) == f"Mixture(3 × {model.circuit!r})"
