"""A query's rows are divided into pieces, whose answers are those of one program."""

import jax
import numpy as np
import oracle
import pytest
import zoo
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from squnitary._compiler import rows
from squnitary._compiler.queries import likelihood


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
