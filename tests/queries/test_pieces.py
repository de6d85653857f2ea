"""A query's rows are divided into pieces, whose answers are those of one program."""

import jax
import numpy as np
import oracle
import pytest
import zoo
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import squnitary as sq
from squnitary._compiler import rows
from squnitary._compiler.queries import likelihood
from squnitary.models import arguments, distribution, evidence


@pytest.fixture
def calls(monkeypatch):
    """Pieces of at most 96 rows. Lists each program's rows."""
    found, query = [], likelihood.log_marginal

    def recording(model, part, **options):
        found.append(len(part.x))
        return query(model, part, **options)

    monkeypatch.setattr(likelihood, "log_marginal", recording)
    monkeypatch.setattr(rows, "MAX_PIECE_ROWS", 96)
    return found


def some_marginals(model, count):
    x, expected = zoo.every_marginal(model)
    order = np.random.default_rng(0).integers(len(x), size=count)
    return x[order], np.log(expected[order])


@zoo.each("tree", "real", "free")
def test_uneven_runs_of_rows_keep_their_order_masks_and_precision(model, calls):
    x, expected = some_marginals(model, 200)
    zoo.assert_close(model, model.log_marginal(np.nan_to_num(x), ~np.isnan(x)), expected)
    assert calls == [96] * 3


@zoo.each("real")
def test_bounds_for_each_row_and_for_all_rows_go_with_them(model, calls):
    upper, joint = np.random.default_rng(0).integers(3, size=(200, 4)), oracle.joint(model)
    expected = [joint[tuple(slice(top + 1) for top in row)].sum() for row in upper]
    zoo.assert_close(model, model.log_box(0, upper), np.log(expected))
    assert len(calls) == 3


@zoo.each("real")
def test_few_traced_or_sharded_rows_are_one_program(model, calls):
    x, expected = some_marginals(model, 200)
    by_rows = NamedSharding(Mesh(jax.devices()[:2], "rows"), PartitionSpec("rows"))
    assert jax.eval_shape(model.log_marginal, x[:63]).shape == (63,)
    assert jax.eval_shape(model.log_marginal, x).shape == (200,)
    assert jax.eval_shape(lambda m: m.log_marginal(x), model).shape == (200,)
    zoo.assert_close(model, model.log_marginal(x[:63]), expected[:63])
    zoo.assert_close(model, model.log_marginal(jax.device_put(x, by_rows)), expected)
    assert calls == [63, 200, 200, 64, 200]


@zoo.each("real")
def test_the_answer_lies_on_the_callers_default_device(model, calls):
    with jax.default_device(jax.devices()[1]):
        found = model.log_marginal(some_marginals(model, 200)[0])
    assert found.devices() == {jax.devices()[1]} and len(calls) == 3


@zoo.each("real")
def test_concrete_arguments_inside_a_trace_are_one_program(model, calls):
    x, expected = some_marginals(model, 200)
    zoo.assert_close(model, jax.jit(lambda: model.log_marginal(x))(), expected)
    assert calls == [200]


@zoo.each("real")
def test_draws_do_not_depend_on_the_pieces(model, calls):
    key = jax.random.key(0)
    np.testing.assert_array_equal(model.sample(key, 120), model.sample(key, 250)[:120])


def test_a_thousand_batch_sizes_take_few_standard_sizes_and_little_padding():
    sizes = {count: rows.standard_size(count) for count in range(1, 1001)}
    assert len(set(sizes.values())) <= 15
    assert all(count <= size <= max(8 + count, 1.5 * count) for count, size in sizes.items())


def test_a_piece_is_small_only_where_its_rows_are_expensive(monkeypatch):
    """Ctrl-C is noticed between pieces, so none may take long. 100 GFLOP take under a second."""
    model = sq.compile(sq.regions.balanced_tree(64), sq.Categorical(32), width=32)
    rng = np.random.default_rng(0)
    pieces = []

    def recording(_, part):
        pieces.append(part.observed)
        return np.zeros(len(part.x))

    monkeypatch.setattr(likelihood, "log_marginal", recording)
    model.log_marginal(np.zeros((3000, 64)), rng.random((3000, 64)) < 0.5)
    assert 20e9 < model.explain("log_marginal", pieces[0]).flops < 100e9
    pieces.clear()
    model.log_marginal(np.zeros((1024, 64)), np.arange(64) < 32)
    assert len(pieces) == 1


class _NumPyWithoutTransfers:
    """NumPy, except that it refuses to read a JAX array of rows or of weights."""

    def __getattr__(self, name):
        return getattr(np, name)

    def asarray(self, array, *arguments, **options):
        assert not isinstance(array, jax.Array), f"{array.shape} came to the host"
        return np.asarray(array, *arguments, **options)


@zoo.each("real")
def test_rows_on_an_accelerator_stay_there_unless_one_is_bad(model, calls, monkeypatch):
    x, expected = some_marginals(model, 200)
    x = jax.numpy.asarray(x, np.float32)
    new = jax.tree.map(jax.numpy.copy, model)
    with monkeypatch.context() as patch:
        for module in (rows, arguments, evidence, distribution):  # the CPU poses as an accelerator
            patch.setattr(module, "is_on_host", lambda array: not isinstance(array, jax.Array))
        with pytest.raises(ValueError, match="Column 2 holds 7.0 in row 150"):
            new.log_marginal(x.at[150, 2].set(7))
        for module in (rows, arguments, evidence, distribution):
            patch.setattr(module, "np", _NumPyWithoutTransfers())
        found = new.log_marginal(x)
        drawn = new.complete(jax.random.key(0), x)
    assert calls == [96] * 3
    zoo.assert_close(model, found, expected)
    np.testing.assert_array_equal(drawn, model.complete(jax.random.key(0), x))


def test_one_variables_probabilities_take_memory_linear_in_its_states():
    states = 20_000
    model = sq.compile(sq.regions.chain(2), sq.Categorical(states), width=2)
    conditional = model.posterior([np.nan, 1])[0]
    compiled = jax.jit(lambda conditional: conditional.probs).lower(conditional).compile()
    memory = compiled.memory_analysis()
    assert memory is not None and memory.temp_size_in_bytes < 500 * states
    x = np.array([[0, 1], [7, 1], [states - 1, 1]])
    p = abs(oracle.amplitude(model.circuit, model.layer_weights(), x)) ** 2
    expected = p / np.exp(model.log_marginal([np.nan, 1]))
    np.testing.assert_allclose(compiled(conditional)[0, x[:, 0]], expected, rtol=1e-3)
