"""One small circuit and one table, so that the tests share their compiled programs."""

import itertools

import jax
import numpy as np
import pytest

import squnitary as sq
from squnitary.training import checkpoints, run


@pytest.fixture(scope="session")
def model():
    return sq.compile(
        sq.regions.balanced_tree(4), sq.Categorical(3), width=3, key=jax.random.key(0)
    )


@pytest.fixture(scope="session")
def free():
    """Its inputs are taller than they are wide."""
    graph = sq.regions.balanced_tree(4)
    return sq.compile(graph, sq.Categorical(3), width=4, product="hadamard", unitary=False)


@pytest.fixture(scope="session")
def states():
    return np.array(list(itertools.product(range(3), repeat=4)))


@pytest.fixture(scope="session")
def truth(states):
    """A Markov chain that stays where it is 80% of the time."""
    return np.where(np.diff(states) == 0, 0.8, 0.1).prod(axis=1) / 3


@pytest.fixture(scope="session")
def rows(states, truth):
    drawn = states[np.random.default_rng(0).choice(len(states), 700, p=truth)].astype(np.uint8)
    drawn.flags.writeable = False
    return drawn


@pytest.fixture(scope="session")
def holed(rows):
    return np.where(np.random.default_rng(1).random(rows.shape) < 0.3, np.nan, rows)


@pytest.fixture
def fit(model, rows):
    """`sq.fit` on 600 rows, in 19 steps an epoch: one whole dispatch and a ragged one."""

    def fit(model=model, train=rows[:600], **options):
        usual = {"validation": rows[600:], "epochs": 3, "batch_size": 32, "initialize": False}
        return sq.fit(model, train, progress=False, **usual | options)

    return fit


@pytest.fixture
def interrupt(monkeypatch, fit):
    """Run `fit`, saving after every dispatch, and stop it in the middle of a later one."""

    def interrupt(dispatches, **options):
        dispatch, calls = run.Descent._dispatch, itertools.count()

        def dispatch_or_stop(*arguments):
            dispatch(*arguments)
            if next(calls) == dispatches:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(checkpoints, "CHECKPOINT_SECONDS", 0)
            patch.setattr(checkpoints, "CHECKPOINT_FRACTION", np.inf)
            patch.setattr(run.Descent, "_dispatch", dispatch_or_stop)
            fit(**options)

    return interrupt


@pytest.fixture
def compilations():
    events = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
