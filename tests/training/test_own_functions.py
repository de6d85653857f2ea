"""The user's losses and optimisers: never stale, never kept for good, and always descending."""

import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest

import squnitary as sq
from squnitary.training import Diverged, run, tracing

QUIET = {"progress": False}
QUBIT = sq.compile(sq.regions.chain(1), sq.Categorical(2), width=1)
TARGET = np.complex64([1 + 2j, -1j, 0.5])
X, Z = np.array([[0, 1], [1, 0]]), np.diag([1, -1])


@pytest.mark.slow
def test_a_sweep_follows_the_closure_and_compiles_once(compilations):
    def energy(model):
        return model.expectation(hamiltonian).real + shift

    for field in 0.5, 2.0, 3.0:
        hamiltonian = sq.Operator([(-1.0, {0: Z}), (-field, {0: X})])
        shift = field / 10
        compilations.clear()
        _, history = sq.minimize(QUBIT, energy, steps=30, **QUIET)
        assert history.best.train.nats == pytest.approx(shift - np.hypot(1, field), rel=1e-5)
    assert not compilations


def test_fit_follows_the_closure_also_inside_a_loop():
    def loss(w, batch):
        return batch[:, 0] * jax.lax.map(lambda own: (own - goal) ** 2, w).sum()

    for goal in 0.2, -0.3:
        w, _ = sq.fit(jnp.zeros(2), np.ones((8, 1)), loss=loss, learning_rate=0.05, **QUIET)
        np.testing.assert_allclose(w, goal, atol=0.01)


def test_losses_that_differ_only_in_their_derivative_are_told_apart():
    def with_slope(slope):
        flat = jax.custom_jvp(lambda w: w.sum())
        flat.defjvp(lambda primals, tangents: (primals[0].sum(), slope * tangents[0].sum()))
        return flat

    for slope in 1.0, -1.0:
        _, history = sq.minimize(jnp.zeros(2), with_slope(slope), steps=2, **QUIET)
        assert history.train[-1] * slope < 0


def test_a_run_keeps_neither_its_closure_nor_an_evicted_program():
    target = np.ones(2, np.float32)
    sq.minimize(jnp.zeros(2), lambda w, own=target: ((w - own) ** 2).sum(), steps=1, **QUIET)
    program = tracing.compiled(jnp.negative)
    program(1.0)
    references = [weakref.ref(target), weakref.ref(program)]
    del target, program
    for number in range(tracing.KEPT_PROGRAMS):
        tracing.compiled(jnp.add, number)
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize(
    ("cell", "place"), [(np.nan, "validation"), (2, "validation"), (2, "train")]
)
def test_a_row_that_the_loss_fails_on_is_named(cell, place, monkeypatch):
    data = {name: np.zeros((16, 1)) for name in ("train", "validation")}
    data[place][11] = cell
    options = {"loss": lambda m, x: -m.log_prob(x), "epochs": 1, **data, **QUIET}
    with pytest.raises(ValueError, match=f"nan in row 11 of {place}"):
        sq.fit(QUBIT, **options)
    if place == "train":  # a row that is not in the scored sample is met in a step
        monkeypatch.setattr(run, "SCORED_ROWS", 1)
        with pytest.raises(Diverged, match=r"at step 1\. The loss is nan in row 11 of train"):
            sq.fit(QUBIT, **options)


def test_integers_that_a_loss_would_get_wrapped_are_refused():
    with pytest.raises(ValueError, match="Row 1 of train holds 4294967296"):
        sq.fit(QUBIT, [[0], [2**32]], loss=lambda m, x: -m.log_prob(x), **QUIET)


def distance(arrays):
    return sum(jnp.square(jnp.abs(own - TARGET)).sum() for own in arrays)


CONJUGATED = optax.chain(sq.optim.conjugate(), optax.sgd(0.1))
OPTIMIZERS = {
    "adam": optax.adamw(optax.warmup_cosine_decay_schedule(0, 0.2, 5, 200)),
    "one of each": optax.partition({0: CONJUGATED, 1: optax.sgd(0.1)}, [0, 1]),
    "accumulating": optax.MultiSteps(optax.sgd(0.3), 5, accumulator_dtype="complex64"),
    "line search": optax.lbfgs(),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimiser_descends_on_complex_arrays(name):
    start = [jnp.zeros(3, "complex64")] * 2
    found, _ = sq.minimize(start, distance, optimizer=OPTIMIZERS[name], steps=200, **QUIET)
    np.testing.assert_allclose(found, [TARGET] * 2, atol=0.01)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (optax.MultiSteps(sq.landing(0.1), 2), 'accumulator_dtype="complex64"'),
        (optax.scale_by_adam(), "moves up the gradient"),
    ],
)
def test_an_optimiser_that_cannot_descend_is_refused(optimizer, message):
    with pytest.raises(ValueError, match=message):
        sq.minimize(QUBIT, lambda m: m.log_norm(), optimizer=optimizer, **QUIET)


def test_plain_adam_learns_a_distribution_with_unitary_weights():
    x = np.repeat([[0, 0], [1, 1], [0, 1]], [8, 6, 2], axis=0)
    model = sq.compile(sq.regions.chain(2), sq.Categorical(2), width=2)
    adam = optax.adam(optax.linear_schedule(0.1, 0, 100))
    model, _ = sq.fit(model, x, optimizer=adam, validation=False, initialize=False, **QUIET)
    np.testing.assert_allclose(oracle.joint(model), [[8 / 16, 2 / 16], [0, 6 / 16]], atol=0.01)


def test_a_loss_with_constants_gives_the_same_run_on_a_mesh():
    network = eqx.nn.Linear(1, 1, key=jax.random.key(0))
    x = np.linspace(0, 1, 32)[:, None].astype(">f4")
    offset = np.float32([0.5])

    def loss(network, x):
        return jnp.square(jax.vmap(network)(x) - 2 * x - offset)[:, 0]

    options = {"loss": loss, "epochs": 5, "learning_rate": jnp.float32(0.1), **QUIET}
    histories = [
        sq.fit(network, x, mesh=mesh, **options)[1]
        for mesh in (None, jax.make_mesh((2,), ("rows",)))
    ]
    np.testing.assert_allclose(histories[0].train, histories[1].train, rtol=1e-5)
    assert histories[0].train[-1] < histories[0].train[0]
