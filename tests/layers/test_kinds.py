"""Sums that have a kind, beside the dense tensor that the kind's definition gives."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import dense
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import kinds
import numpy as np
import oracle
import pytest
import zoo
from kinds import Circulant, Separable

import squnitary as sq
from squnitary.circuit import Circuit, Hadamard, Input, Sum
from squnitary.layers import Blocks, LowRank, Monarch

regions = sq.regions
KEPT = Path(__file__).parents[1] / "models" / "version_2_kinds.npz"  # never rewrite it
CASES = {
    "Monarch": (Monarch(2), {}),
    "free Monarch": (Monarch(2), {"unitary": False, "product": "hadamard"}),
    "circulant": (Circulant(), {"product": "hadamard"}),
    "separable": (Separable(2), {"unitary": False}),
}


def built(name, **options):
    kind, own = CASES[name]
    options = {"width": 4, "dtype": "complex64", "sums": kind} | own | options
    model = zoo.built(regions.chain(4), sq.Categorical(4), **options)
    assert len(model.circuit.blocks) == 2
    return model


def some_rows(model, count=24):
    rng = np.random.default_rng(0)
    x = rng.integers([basis.states for basis in model.bases], size=(count, model.num_variables))
    return x, np.where(rng.random(x.shape) < 0.4, np.nan, x)


def log_marginals(model, x):
    return np.log(oracle.marginals(oracle.joint(model), x, ~np.isnan(x)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["circulant", "separable"])
def test_the_marginals_of_a_class_of_your_own(name):
    """One follows from `apply`, and the other has a `sandwich`."""
    model = built(name)
    x, holes = some_rows(model)
    holes[:4] = x[:4]
    zoo.assert_close(model, model.log_marginal(holes), log_marginals(model, holes))


@pytest.mark.slow
def test_the_gradient_of_a_class_of_your_own():
    model = built("circulant")
    x, _ = some_rows(model)
    gradient = jax.jit(jax.grad(lambda model: model.log_prob(x).sum()))(model)
    zoo.assert_gradient(model, gradient, lambda model: log_marginals(model, x).sum())


@dataclass(frozen=True)
class OwnMonarch(Monarch):
    """Compiling a subclass compares the `sandwich` that it inherits with its `apply`."""


def test_monarchs_portable_kernels_agree_with_its_definition():
    model = zoo.built(regions.chain(3), sq.Categorical(6), "complex64", 12, sums=OwnMonarch(3))
    assert model.plan.backend == "portable"
    [layer] = model.circuit.blocks
    expected = kinds.matrix(model.circuit.layers[layer], model.layer_weights()[layer])
    np.testing.assert_allclose(model.to_dense().layer_weights()[layer], expected, atol=1e-6)


@hypothesis.settings(max_examples=8)
@hypothesis.given(
    kind=st.sampled_from([Monarch(2), Monarch(3), Monarch(5), LowRank(1), LowRank(3)]),
    states=st.sampled_from([4, 6, 9]),
    width=st.sampled_from([6, 9, 12]),
    product=st.sampled_from(["kronecker", "hadamard"]),
    unitary=st.booleans(),
    seed=st.integers(0, 99),
)
def test_generated_models_equal_enumeration(kind, states, width, product, unitary, seed):
    options = {"sums": kind, "product": product, "unitary": unitary}
    graph = regions.random_tree(4, seed=seed)
    model = zoo.built(graph, sq.Categorical(states), "complex64", width, seed, **options)
    assert model.plan.backend == "native"
    assert oracle.joint(model).sum() == pytest.approx(1, abs=1e-4)
    x, holes = some_rows(model)
    holes[:4] = x[:4]
    zoo.assert_close(model, model.log_marginal(holes), log_marginals(model, holes))


def test_the_plan_the_check_and_the_samples_of_a_class_of_your_own():
    model = built("circulant")
    assert model.plan.backend == "portable"
    assert "Circulant" in str(model.plan)
    assert "Circulant()" in str(model.circuit)
    assert sq.check(model).unitary
    p = oracle.joint(model)
    drawn = np.asarray(model.sample(jax.random.key(0), 4000), int)
    counts = np.bincount(drawn[:, 0] * 4 + drawn[:, 1], minlength=16)
    np.testing.assert_allclose(counts / 4000, p.sum((2, 3)).ravel(), atol=0.025)


@pytest.mark.parametrize("name", ["Monarch", "free Monarch"])
def test_the_algebra_takes_the_dense_form(name):
    model = built(name)
    p = oracle.joint(model)
    assert not model.to_dense().circuit.blocks
    for same in (model.to_dense(), sq.canonicalize(model), sq.grow(model, 6)):
        np.testing.assert_allclose(oracle.joint(same), p, atol=1e-6)
    given = model.condition(np.array([np.nan, 2, np.nan, np.nan]))
    np.testing.assert_allclose(oracle.joint(given), p[:, 2] / p[:, 2].sum(), atol=1e-6)


def test_expectations_and_overlaps():
    model = built("Monarch")
    terms = [(0.7, {0: np.eye(4)[::-1], 3: np.diag(np.arange(4.0))})]
    found = model.expectation(sq.Operator(terms))
    assert found == pytest.approx(dense.expectation(model, terms), abs=1e-5)
    other = built("Monarch", sums=Monarch(4), seed=1)
    expected = np.vdot(dense.state(model), dense.state(other))
    assert sq.networks.overlap(model, other) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Monarch", "free Monarch", "circulant"])
def test_fit_approaches_a_model_of_the_same_kind(name, tmp_path):
    truth = oracle.joint(built(name, seed=1))
    cells = np.random.default_rng(0).choice(truth.size, 4000, p=truth.ravel() / truth.sum())
    x = np.transpose(np.unravel_index(cells, truth.shape))
    model = built(name)
    options = {"epochs": 30, "progress": False, "checkpoint": tmp_path / "run.npz"}
    fitted, _ = sq.fit(model, x, **options)
    assert fitted.circuit == model.circuit
    p = oracle.joint(fitted)
    assert p.sum() == pytest.approx(1, abs=1e-4)
    singles = [truth.sum(tuple({0, 1, 2, 3} - {axis}), keepdims=True) for axis in range(4)]
    independent = singles[0] * singles[1] * singles[2] * singles[3]
    assert np.sum(truth * np.log(truth / p)) < 0.7 * np.sum(truth * np.log(truth / independent))
    resumed, _ = sq.fit(model, x, **options)
    assert all(map(np.array_equal, resumed.weights, fitted.weights))
    if name == "circulant":  # free phases are not scaled to a row of length 1
        [phases] = next(w for w in fitted.layer_weights().values() if isinstance(w, tuple))
        assert abs(np.linalg.norm(phases) - 1) > 0.1


def test_a_mixture_of_them(tmp_path):
    mixture = sq.Mixture([built("Monarch", seed=seed) for seed in (0, 1)], [0.3, 0.7])
    _, holes = some_rows(mixture)
    zoo.assert_close(mixture, mixture.log_marginal(holes), log_marginals(mixture, holes))
    circuit = mixture.components[0].circuit
    again = sq.Mixture.from_layer_weights(circuit, mixture.layer_weights(), [0.3, 0.7])
    sq.save(again, tmp_path / "model.npz")
    np.testing.assert_array_equal(
        oracle.joint(sq.load(tmp_path / "model.npz")), oracle.joint(mixture)
    )


@pytest.mark.parametrize("name", CASES)
def test_files_keep_the_kind_and_its_weights(name, tmp_path):
    model = built(name)
    sq.save(model, tmp_path / "model.npz")
    loaded = sq.load(tmp_path / "model.npz", sums=[Circulant, Separable])
    assert loaded.circuit == model.circuit
    assert all(map(np.array_equal, loaded.weights, model.weights))
    if "Monarch" not in name:
        with pytest.raises(ValueError, match=r"sq.load\(path, sums=\["):
            sq.load(tmp_path / "model.npz")


def test_a_kept_file_gives_the_probabilities_it_gave_then():
    model, metadata = sq.models.files.read(KEPT)
    assert {model.circuit.layers[layer].kind for layer in model.circuit.blocks} == {
        Monarch(2),
        LowRank(2),
    }
    np.testing.assert_allclose(oracle.joint(model)[0, 1].ravel(), metadata, rtol=1e-5)


def test_sizes_follow_the_kind():
    def circuit(kind, **options):
        graph = regions.chain(3)
        return sq.circuit.build(graph, sq.Categorical(256), width=256, sums=kind, **options)

    [blocks] = circuit(Monarch(16), product="hadamard").blocks.values()
    assert blocks == (Blocks(16, 16, 16), Blocks(16, 16, 16))
    [blocks] = circuit(LowRank(8), unitary=False).blocks.values()
    assert blocks == (Blocks(1, 8, 256**2), Blocks(1, 256, 8))
    narrowed = circuit(LowRank(8))
    assert [layer.width for layer in narrowed.layers if isinstance(layer, Sum)] == [8, 1]


@dataclass(frozen=True)
class Faulty(Separable):
    fault: str

    def apply(self, weights, x):
        result = super().apply(weights, x)
        changes = {"U3": 2 * result, "linear": jnp.tanh(result), "must give": result[1:]}
        return changes.get(self.fault, result)

    def sandwich(self, weights, a, b):
        return super().sandwich(weights, a, b).T


@pytest.mark.parametrize("fault", ["U3", "linear", "must give", "sandwich"])
def test_a_mistake_in_a_class_is_named(fault):
    with pytest.raises(ValueError, match=f"Faulty.* at layer .*{fault}"):
        sq.compile(regions.chain(3), sq.Categorical(4), width=4, sums=Faulty(2, fault))


def test_what_a_kind_cannot_do_is_refused():
    graph = regions.chain(3)
    with pytest.raises(TypeError, match="such as sq.layers.Monarch"):
        sq.compile(graph, sq.Categorical(4), width=4, sums="monarch")
    with pytest.raises(ValueError, match="blocks must be an integer"):
        Monarch(0)
    with pytest.raises(ValueError, match="Charges need dense sums"):
        sq.compile(graph, sq.Categorical(4), width=4, sums=Monarch(2), total=3)
    model = built("Monarch")
    with pytest.raises(ValueError, match="needs a tuple of arrays"):
        sq.Model.from_layer_weights(model.circuit, model.to_dense().layer_weights())
    tall = Sum((2,), 4, LowRank(2))
    layers = [Input(0, 4), Input(1, 4), Hadamard((0, 1)), tall, Sum((3,), 1)]
    with pytest.raises(sq.circuit.CircuitError, match="U3"):
        sq.compile(Circuit(layers, [sq.Categorical(4)] * 2))
    layers[3] = dataclasses.replace(tall, inputs=(2, 2))
    with pytest.raises(ValueError, match="several inputs"):
        Circuit(layers, [sq.Categorical(4)] * 2)
