"""`fit`, the start and an experiment take a sequence model and its ragged rows."""

import jax
import numpy as np
import pytest

import squnitary as sq
from squnitary import experiments
from squnitary.training import score

STAYS = 0.9
MODEL = sq.SequenceModel(sq.Categorical(2), width=3)
OPTIONS = {"epochs": 12, "batch_size": 32, "progress": False}


def markov_rows(count, longest=16):
    """They begin with 0, and then keep their symbol with the probability STAYS."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, longest + 1, count)
    return [np.cumsum(np.r_[0, rng.random(length - 1) > STAYS]) % 2 for length in lengths]


def true_nats(rows):
    return -sum(np.log(np.where(np.diff(row), 1 - STAYS, STAYS)).sum() for row in rows) / len(rows)


ROWS = markov_rows(320)


def test_the_start_is_near_the_markov_chain_of_the_data():
    found = score(sq.initialize(MODEL, ROWS), ROWS)
    assert found.values == sum(map(len, ROWS))
    assert found.nats == pytest.approx(true_nats(ROWS), abs=0.2)


def test_the_start_of_a_continuous_basis_has_the_marginal():
    rows = np.random.default_rng(0).normal(0.5, 0.2, (40, 16)).clip(-1, 1)
    started = sq.initialize(sq.SequenceModel(sq.Legendre(10), width=2, dtype="float32"), rows)
    entropy = np.log(0.2 * np.sqrt(2 * np.pi * np.e))
    assert -np.mean(started.log_prob(rows)) / 16 == pytest.approx(entropy, abs=0.1)


@pytest.mark.slow
def test_fit_learns_from_a_random_start_and_resumes(tmp_path):
    options = OPTIONS | {"initialize": False}
    model, history = sq.fit(MODEL, ROWS, **options)
    assert -np.mean(model.log_prob(ROWS)) == pytest.approx(true_nats(ROWS), abs=0.1)
    options["checkpoint"] = tmp_path / "run.npz"
    sq.fit(MODEL, ROWS, callback=lambda _, history: len(history.epochs) > 3, **options)
    resumed = sq.fit(MODEL, ROWS, **options)
    assert resumed[1] == history
    jax.tree.map(np.testing.assert_array_equal, resumed[0], model)


def test_a_source_may_give_batches_of_any_lengths():
    batches = [ROWS[:32], np.zeros((32, 3)), markov_rows(32, longest=20)]
    options = {"steps_per_epoch": 3, "epochs": 4, "initialize": False, "progress": False}
    _, history = sq.fit(MODEL, iter(batches * 4), **options)
    assert history.best.train.values == 4 * sum(len(row) for own in batches for row in own)
    assert history.train[-1] < history.train[0]


def test_an_experiment_trains_and_saves_it(tmp_path):
    table = np.array([np.r_[row, np.full(16 - len(row), np.nan)] for row in ROWS])
    np.savez(tmp_path / "rows.npz", train=table, test=table[:64])
    (tmp_path / "run.yaml").write_text(
        "model: {graph: {kind: sequence}, width: 3}\nfit: {epochs: 2, batch_size: 32}"
    )
    overrides = [f"data.path={tmp_path / 'rows.npz'}", f"output={tmp_path / 'run'}"]
    metrics = experiments.run(experiments.load(tmp_path / "run.yaml", overrides))
    model = sq.load(tmp_path / "run" / "model.npz")
    assert metrics["test"]["nats"] == pytest.approx(
        -float(model.log_prob(ROWS[:64]).mean()), rel=1e-5
    )
    with pytest.raises(ValueError, match="one width"):
        experiments.load(tmp_path / "run.yaml", [*overrides, "model.width=[2, 3]"])


@pytest.mark.parametrize("series", [np.zeros((50, 1)), [[0], [1], [1]]])
def test_a_series_with_one_symbol_in_each_row_is_refused(series):
    for call in sq.fit, sq.initialize:
        with pytest.raises(ValueError, match=r"has one symbol.*\(T, 1\)"):
            call(MODEL, series)
