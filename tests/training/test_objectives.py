"""`fit` with a loss, weights, a callback, a module or a source, beside loops written by hand."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest

import squnitary as sq
from squnitary.training import feeds
from squnitary.training import rows as row_selections

RATE = 0.05
GENERATOR = np.random.default_rng(0)
X = GENERATOR.integers(0, 3, (48, 2))
WEIGHTS = GENERATOR.random(48) * (np.arange(48) > 2)
MODEL = sq.compile(sq.regions.chain(2), sq.Categorical(3), width=2)
PLAIN = {
    "validation": False,
    "initialize": False,
    "progress": False,
    "learning_rate": lambda step: RATE + 0 * step,
}


def by_hand(model, loss, batches, optimizer=None):
    optimizer = optimizer or sq.landing_pc(RATE)

    @jax.jit
    def step(model, state, batch):
        updates, state = optimizer.update(jax.grad(loss)(model, batch), state, model)
        return optax.apply_updates(model, updates), state

    state = optimizer.init(model)
    for batch in batches:
        model, state = step(model, state, batch)
    return model


def likelihood_loss(model, x):
    return -model.log_prob(x, clip=4).mean()


def assert_same(a, b, tolerance=2e-5):
    for left, right in zip(
        *(jax.tree.leaves(eqx.filter(m, eqx.is_array)) for m in (a, b)), strict=True
    ):
        np.testing.assert_allclose(left, right, rtol=0, atol=tolerance)


def stop_after(epochs):
    return lambda model, history: len(history.epochs) > epochs


def assert_resumes(path, model, data, **options):
    """`data` makes the training data anew, as another process would."""
    expected = sq.fit(model, data(), epochs=4, **options)
    _, part = sq.fit(model, data(), epochs=4, checkpoint=path, callback=stop_after(2), **options)
    resumed = sq.fit(model, data(), epochs=4, checkpoint=path, **options)
    assert len(part.epochs) == 3 and resumed[1] == expected[1]
    assert_same(resumed[0], expected[0], 0)
    return expected


def test_weights_count_each_row_in_the_steps_and_the_scores(tmp_path):
    model, history = assert_resumes(tmp_path / "a.npz", MODEL, lambda: X, weights=WEIGHTS, **PLAIN)

    def loss(m, x):
        return -(m.log_prob(x, clip=4) * WEIGHTS).sum() / WEIGHTS.sum()

    assert_same(model, by_hand(MODEL, loss, [X] * 4).project())
    logs = np.log(oracle.joint(model)[tuple(X.T)])
    assert history.train[-1] == pytest.approx(-np.average(logs, weights=WEIGHTS), rel=1e-5)
    with pytest.raises(ValueError, match="its training data is 45 weighted rows"):
        sq.fit(MODEL, X, epochs=4, checkpoint=tmp_path / "a.npz", **PLAIN)


class Conditional(eqx.Module):
    """A circuit of its own, a network that moves its weights, and a scalar."""

    base: sq.Model
    network: eqx.nn.MLP
    scale: jax.Array

    def log_density(self, y, context):
        shift = self.scale * self.network(context)
        moved = jax.tree.map(lambda w: w + shift[: w.shape[-1]], self.base)
        return jax.tree.map(sq.optim.semi_unitary, moved).log_prob(y, clip=1e9)


def conditional_loss(module, batch):
    return -jax.vmap(module.log_density)(batch["y"], batch["context"])


@pytest.mark.slow
def test_a_module_gets_landing_on_its_circuit_and_adam_on_the_rest(tmp_path):
    module = Conditional(
        MODEL, eqx.nn.MLP(1, 4, 3, 1, jnp.tanh, key=jax.random.key(0)), jnp.array(0.5)
    )
    data = {"y": X, "context": X[:, :1] - 1.0}
    trained, history = assert_resumes(
        tmp_path / "a.npz", module, lambda: data, loss=conditional_loss, **PLAIN
    )
    arrays, rest = eqx.partition(module, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    kinds = ["circuit" if leaf.ndim == 3 else "other" for leaf in leaves]
    optimizer = optax.partition(
        {"circuit": sq.landing_pc(RATE), "other": optax.adam(RATE / 10)}, kinds
    )

    def loss(leaves, batch):
        return conditional_loss(eqx.combine(structure.unflatten(leaves), rest), batch).mean()

    expected = structure.unflatten(by_hand(leaves, loss, [data] * 4, optimizer))
    assert_same(trained.base, expected.base.project())
    assert_same((trained.network, trained.scale), (expected.network, expected.scale))
    assert history.train[-1] < history.train[0] and "loss" in repr(history)


class Tied(eqx.Module):
    """A chain whose three inputs are one matrix."""

    shared: jax.Array

    def model(self):
        circuit = sq.circuit.build(sq.regions.chain(3), sq.Categorical(2), width=1)
        inputs = {layer: sq.optim.semi_unitary(self.shared) for [layer] in circuit.input_layers}
        sums = {layer: jnp.ones((1, 1)) for layer in circuit.weight_shapes if layer not in inputs}
        return sq.Model.from_layer_weights(circuit, inputs | sums)

    def log_prob(self, x):
        return self.model().log_prob(x)


def test_tied_weights_learn_from_all_their_variables():
    bits = np.random.default_rng(0).random((64, 3)) < [0.1, 0.2, 0.6]
    tied, _ = sq.fit(Tied(jnp.ones((1, 2))), bits * 1, epochs=100, validation=False, progress=False)
    np.testing.assert_allclose(oracle.joint(tied.model())[1].sum(), bits.mean(), atol=0.01)


class Lazy:
    """As strict as HDF5, and it cannot be read whole."""

    def __init__(self, array):
        self._array = array
        self.shape = array.shape
        self.dtype = array.dtype
        self.most_rows = 0

    def __getitem__(self, index):
        assert isinstance(index, slice) or (np.diff(index) > 0).all()
        self.most_rows = max(self.most_rows, len(self._array[index]))
        return self._array[index]


def test_a_lazy_array_is_read_in_pieces_with_the_same_result(monkeypatch):
    monkeypatch.setattr(row_selections, "BLOCK_VALUES", 16)
    lazy = Lazy(X)
    expected = sq.fit(MODEL, X, epochs=2, progress=False)
    actual = sq.fit(MODEL, lazy, epochs=2, progress=False)
    assert actual[1] == expected[1] and lazy.most_rows <= 16


BATCHES = [X[:16], X[16:32], X[32:45]]


class Loader:
    """As PyTorch's: it has a length, and gives lists."""

    def __len__(self):
        return len(BATCHES)

    def __iter__(self):
        return ([batch] for batch in BATCHES)


class Endless:
    """As Grain's: the iterator has a state."""

    position = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.position += 1
        return BATCHES[(self.position - 1) % 3]

    def get_state(self):
        return str(self.position).encode()

    def set_state(self, state):
        self.position = int(state)


def test_a_source_gives_its_batches_in_its_own_order(tmp_path):
    expected = by_hand(MODEL, likelihood_loss, BATCHES * 4).project()
    assert_same(sq.fit(MODEL, Loader(), epochs=4, **PLAIN)[0], expected)
    with pytest.warns(RuntimeWarning, match="ended after 12 of 15 steps"):
        model, _ = sq.fit(MODEL, iter(BATCHES * 4), epochs=3, steps_per_epoch=5, **PLAIN)
    assert_same(model, expected)
    assert_resumes(tmp_path / "a.npz", MODEL, Endless, steps_per_epoch=2, **PLAIN)
    assert_same(sq.fit(MODEL, Endless(), epochs=6, steps_per_epoch=2, **PLAIN)[0], expected)


def test_a_source_may_bring_its_first_hole_late(monkeypatch):
    monkeypatch.setattr(feeds, "SOURCE_ROWS", 1)
    batches = [X[:16] * 1.0, np.where(X[16:32] == 0, np.nan, X[16:32])]
    model, _ = sq.fit(MODEL, iter(batches), epochs=2, steps_per_epoch=1, clip=None, **PLAIN)
    expected = by_hand(MODEL, lambda m, x: -m.log_marginal(x).mean(), batches)
    assert_same(model, expected.project())


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Loader(), {"checkpoint": "never.npz"}, "cannot be resumed from this Loader"),
        (Endless(), {}, "Pass steps_per_epoch"),
        (Loader(), {"weights": [1]}, "weights needs rows"),
        (X, {"weights": -WEIGHTS}, "for row 3"),
        (X, {"weights": WEIGHTS[1:]}, "for each of the 48 rows"),
        (X, {"loss": lambda m, x: x.sum()}, "one number for each"),
        ((X, X[1:]), {"loss": lambda m, x: x}, "same number of rows"),
    ],
)
def test_bad_arguments_are_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        sq.fit(MODEL, data, **options, **PLAIN)


@pytest.mark.parametrize("shape", [(3, 2, 5), (4, 4), (6, 2), (3,)])
def test_semi_unitary_is_the_q_of_a_qr_factorisation(shape):
    x = (np.random.default_rng(0).normal(size=(*shape, 2)) @ [1, 1j]).astype("complex64")
    tall = np.atleast_2d(x) if shape == (6, 2) else np.atleast_2d(x).mT
    q, r = np.linalg.qr(tall)
    q = q * np.sign(np.diagonal(r, axis1=-2, axis2=-1))[..., None, :]
    expected = (q if shape == (6, 2) else q.mT).reshape(shape)
    np.testing.assert_allclose(sq.optim.semi_unitary(x), expected, atol=1e-5)
