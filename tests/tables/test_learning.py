import numpy as np
import pandas as pd
import pytest
from scipy import stats
from table_oracles import TOWNS, dense, members

import squnitary as sq
from squnitary.tables import TableWarning
from squnitary.tables.fitting.training import descend
from squnitary.tables.model.learning import fit_table


def true_log_prob(table):
    town = pd.Index(TOWNS).get_indexer(table.town)
    income = np.log(0.7) + stats.lognorm.logpdf(table.income, 0.3, scale=np.exp(table.age / 20))
    age = stats.poisson.logpmf(table.age, 20 + 20 * town)
    return np.where(table.member, income, np.log(0.3)) + age - np.log(3 * 30)


def test_a_table_with_holes_is_learned_nearly_to_its_true_likelihood(capsys):
    train, test = members(700, 1).drop(columns="id"), members(1000, 2)
    train = train.mask(np.random.default_rng(0).random(train.shape) < 0.15)
    train = train.assign(id=range(700), comment=None)
    with pytest.warns(TableWarning) as notes:
        model = fit_table(train, verbose=True)
    assert [str(note.message).split("'")[1] for note in notes] == ["planet", "id", "comment"]
    report = capsys.readouterr().err
    assert all(tried in report for tried in ("1 on the scale 'ranks'", "16 on the scale 'values'"))
    # Independent columns would lose 2.5 nats.
    assert 0 < (true_log_prob(test) - model.log_prob(test)).mean() < 0.6
    assert all(sq.check(component).unitary for component in model.mixture.components)
    assert model.log_prob(test.assign(member=~test.member)).min() > -60


def test_binary_columns_are_learned_nearly_to_their_true_likelihood():
    rng = np.random.default_rng(0)
    flips = rng.random((2000, 6)) < [0.5, *[0.1] * 5]
    table = pd.DataFrame(flips.cumsum(axis=1) % 2 == 1)
    model = fit_table(table[:800])
    truth = np.log(0.5) + np.where(flips[800:, 1:], np.log(0.1), np.log(0.9)).sum(axis=1)
    # Independent columns would lose 1.8 nats.
    assert 0 < (truth - model.log_prob(table[800:].rename(columns=str))).mean() < 0.1


@pytest.mark.parametrize("holes", [0, 0.2])
def test_training_adds_what_no_normal_cluster_holds(holes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=1200)
    table = pd.DataFrame({"x": x, "y": np.abs(x) + rng.normal(0, 0.2, 1200)})
    train = table[:600].mask(rng.random((600, 2)) < holes)
    start, trained = (fit_table(train, components=1, epochs=n) for n in (None, 40))
    assert (trained.log_prob(table[600:]) - start.log_prob(table[600:])).mean() > 0.3


def test_each_component_learns_its_own_rows_even_of_next_to_no_probability():
    circuit = sq.circuit.build(sq.regions.chain(2), sq.Categorical(2), width=2)
    weights = {index: np.tile(np.eye(2), (2, 1, 1)) for index in circuit.weight_shapes}
    weights[circuit.root] = np.tile([[1, 1e-12, 1e-12, 1e-12]], (2, 1, 1))
    start = sq.Mixture.from_layer_weights(circuit, weights)
    states = np.float32([[0, 1], [1, 0]])
    rows_of = [np.array([0]), np.array([1])]
    trained = descend(start, states, rows_of, 16, 200, np.random.default_rng(0))
    first, second = (dense(component) ** 2 for component in trained.components)
    assert first[0, 1] > 0.5 and second[1, 0] > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 17}, "width must be an integer from 1 to 16"),
        ({"components": 0}, "components must be"),
        ({"epochs": 1.5}, "epochs must be"),
        ({"drop": ["a"]}, "nothing to learn"),
        ({"drop": ["z"]}, "no column 'z'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit_table(pd.DataFrame({"a": [1, 2, 3]}), **options)


def test_a_single_column_keeps_its_frequencies():
    model = fit_table(pd.DataFrame({"a": list("xxxy") * 50}))
    np.testing.assert_allclose(model.query("a"), [0.75, 0.25], atol=1e-6)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", range(1, 8))
def test_bins_that_differ_only_by_rounding_get_no_negative_mass(seed):
    rng = np.random.default_rng(seed)
    count = rng.poisson(0.3, 400)
    mostly_zero = np.where(rng.random(400) < 0.9, 0, rng.normal(size=400))
    table = pd.DataFrame({"count": count, "amount": mostly_zero})
    model = fit_table(table.mask(rng.random(table.shape) < [0.5, 0.93]))
    assert model.query("count")["mean"] == pytest.approx(count.mean(), abs=0.15)
