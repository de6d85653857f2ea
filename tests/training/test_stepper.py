"""`Stepper` takes the steps that a user would write, on one device and on a mesh."""

import jax
import numpy as np
import optax
import oracle
import pytest

import squnitary as sq
from squnitary.training import Batch, Stepper

ROWS, STEPS = 16, 3
RATES = np.float32([0.1, 0.05, 0.02])
COUNTED = np.arange(ROWS) < ROWS - np.arange(STEPS)[:, None]


def batch_of(rows):
    return Batch(rows[: STEPS * ROWS].reshape(STEPS, ROWS, -1).astype("f"), COUNTED)


def assert_close(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=2e-4)


def test_its_steps_are_those_of_a_plain_optax_loop(model, rows):
    batch = batch_of(rows)
    stepper = Stepper("landing_pc", clip=2)
    (trained, _), losses, _ = stepper.run(stepper.begin(model), batch, None, RATES, STEPS)
    first = oracle.joint(model)[tuple(rows[:ROWS].T)]
    assert losses[0] == pytest.approx(-np.log(first).mean(), rel=1e-5)

    optimizer = sq.landing_pc(lambda step: jax.numpy.asarray(RATES)[step])

    @jax.jit
    def step(model, state, x, counted):
        grads = jax.grad(lambda m: -m.log_prob(x, clip=2).mean(where=counted))(model)
        updates, state = optimizer.update(grads, state, model)
        return optax.apply_updates(model, updates), state

    state = optimizer.init(model)
    for x, counted in zip(*batch, strict=True):
        model, state = step(model, state, x, counted)
    assert_close(trained, model)


def test_a_mixture_takes_the_same_steps_on_a_mesh(model, rows):
    """Its amplitudes' state has two parts, as many as a stack has matrices, and stays whole."""
    mixture = sq.Mixture([model, jax.tree.map(lambda w: w[..., ::-1], model)], [0.3, 0.7])
    results = []
    for mesh in None, jax.make_mesh((2, 2), ("rows", "folds")):
        stepper = Stepper("landing_pc", mesh)
        state, losses, _ = stepper.run(stepper.begin(mixture), batch_of(rows), None, RATES, STEPS)
        results.append((stepper.devices.take_model(state[0], mixture), losses))
    assert_close(*results)


@pytest.mark.parametrize("optimizer", [optax.adam, "adam"])
def test_an_optimiser_for_free_weights_is_corrected_as_in_fit(model, rows, optimizer):
    stepper = Stepper(optimizer)
    (trained, _), losses, _ = stepper.run(stepper.begin(model), batch_of(rows), None, RATES, STEPS)
    assert sq.check(trained).u3_error < 1e-5
    nats = -np.log(oracle.joint(trained)[tuple(rows[:ROWS].T)]).mean()
    assert nats < losses[0] - 1
