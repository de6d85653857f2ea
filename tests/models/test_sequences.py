"""A sequence model equals the enumeration of its matrix products."""

import itertools
from pathlib import Path

import jax
import numpy as np
import optax
import oracle
import pytest
from scipy import stats

import squnitary as sq
from squnitary.models import sequence_steps

nan = np.nan
KEY = jax.random.key(0)
BASES = {"categorical": sq.Categorical(3), "cosine": sq.Cosine(3, 2)}


def chain(name="categorical", seed=0, width=3):
    dtype = "complex64" if name == "categorical" else "float32"
    return sq.SequenceModel(BASES[name], width=width, dtype=dtype, key=jax.random.key(seed))


def probability(model, row):
    vector = np.asarray(model.start, complex)[0]
    matrices = np.asarray(model.transition, complex).reshape(model.width, -1, model.width)
    for symbol in row:
        vector = np.einsum("k,m,kmj->j", vector, model.basis.functions(float(symbol)), matrices)
    return np.square(np.abs(vector)).sum()


def every(length):
    return list(itertools.product(range(3), repeat=length))


def joint(model, length):
    return np.reshape([probability(model, row) for row in every(length)], (3,) * length)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", BASES)
def test_ragged_likelihoods_and_next_symbols_equal_enumeration(name, seed):
    model = chain(name, seed)
    rows = [*every(2), *every(0), *every(3), *every(1)]
    expected = np.array([probability(model, row) for row in rows])
    assert expected.sum() == pytest.approx(4, rel=1e-5)
    np.testing.assert_allclose(np.exp(model.log_prob(rows)), expected, rtol=1e-4, atol=1e-7)
    following = np.array([[probability(model, (*row, x)) for x in range(3)] for row in rows])
    found = np.exp(model.log_next(rows))
    np.testing.assert_allclose(found, following / expected[:, None], atol=1e-4)


def test_a_new_length_compiles_nothing():
    model = chain()
    rng = np.random.default_rng(0)
    model.extend(KEY, [0, 1], 1)
    programs = [sequence_steps.advance, sequence_steps.draw]
    before = [program._cache_size() for program in programs]
    for length in 128, 129, 500:
        row = rng.integers(3, size=length)
        assert model.log_prob(row) == pytest.approx(np.log(probability(model, row)), rel=1e-5)
        assert model.extend(KEY, row, length).shape == (length,)
    assert [program._cache_size() for program in programs] == before


def test_a_trace_takes_rows_that_end_in_nan_and_has_the_right_gradient():
    model = chain()
    x = np.array([[0, 2, 1], [1, nan, nan], [nan, nan, nan], [0, nan, 1], [0, 3, 0]])

    def total(model):
        logs = model.log_prob(jax.numpy.asarray(x) + 0 * model.start.real.sum())
        return logs[:3].sum(), logs

    gradient, logs = jax.jit(jax.grad(total, has_aux=True))(model)
    expected = np.log([probability(model, row) for row in ([0, 2, 1], [1], [])])
    with_gap = np.log(joint(model, 3)[0, :, 1].sum())
    np.testing.assert_allclose(logs, [*expected, with_gap, nan], atol=1e-5)

    # Along the manifold: W ↦ exp(iεH) W for a diagonal H.
    turn = 1j * np.arange(3)[:, None]

    def moved(step):
        transition = np.exp(step * turn) * np.asarray(model.transition, complex)
        other = jax.tree.structure(model).unflatten([model.start, transition])
        return np.log(probability(other, [0, 2, 1]) * probability(other, [1]))

    slope = (gradient.transition * turn * model.transition).real.sum()
    assert slope == pytest.approx((moved(1e-5) - moved(-1e-5)) / 2e-5, rel=1e-3)


def test_drifted_weights_stay_normalised():
    drifted = jax.tree.map(lambda w: w * np.linspace(0.5, 2, w.shape[1], dtype="f"), chain())
    assert np.exp(drifted.log_prob(every(3))).sum() == pytest.approx(1, rel=1e-5)


def test_a_class_that_trails_by_far_comes_back():
    """Two kinds of coin. After 200 tails the second has 1e-399 of the mass."""
    matrices = np.sqrt([np.diag([0.99, 0.01]), np.diag([0.01, 0.99])])
    model = sq.SequenceModel.from_weights(sq.Categorical(2), np.sqrt([0.5, 0.5]), matrices)
    expected = 200 * np.log(0.01) + 300 * np.log(0.99) + np.log(0.5)
    assert model.log_prob([0] * 200 + [1] * 300) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(np.exp(model.log_next([0] * 200 + [1] * 200)), 0.5, rtol=1e-3)


def test_an_impossible_sequence_has_no_continuation():
    matrices = [np.diag([1, 0]), np.diag([0, 1])]
    model = sq.SequenceModel.from_weights(sq.Categorical(2), [0.6, 0.8], matrices)
    np.testing.assert_allclose(model.log_prob([[0, 1, 1], [1, 1]]), [-np.inf, np.log(0.64)], 1e-5)
    with pytest.raises(ValueError, match="row 0 has probability zero"):
        model.extend(KEY, [0, 1], 2)


def assert_follows(draws, p):
    counts = np.bincount(np.ravel_multi_index(np.asarray(draws).T, p.shape), minlength=p.size)
    expected = len(draws) * p.ravel() / p.sum()
    assert (np.abs(counts - expected) < 4.5 * np.sqrt(expected) + 1).all()


@pytest.mark.parametrize("name", BASES)
def test_samples_and_continuations_follow_the_model(name):
    model = chain(name)
    assert_follows(model.sample(KEY, 2048, 2), joint(model, 2))
    longer = model.extend(KEY, [[2]] * 2048, 34)
    assert_follows(longer[:, :2], joint(model, 3)[2])
    np.testing.assert_array_equal(model.extend(KEY, [[2]] * 2048, 3), longer[:, :3])


def test_a_continuous_basis_has_densities_and_draws():
    model = sq.SequenceModel(sq.Legendre(3), width=2, dtype="float32")
    expected = [np.log(probability(model, [0.3, -0.8])), -np.inf]
    np.testing.assert_allclose(model.log_prob([[0.3, -0.8], [1.5]]), expected, rtol=1e-5)
    grid = np.linspace(-1, 1, 401)
    masses = np.cumsum([probability(model, [0.3, x]) for x in grid])
    draws = jax.jit(lambda x: model.extend(KEY, x, 1))(np.full((1000, 1), 0.3))[:, 0]
    assert stats.kstest(np.interp(draws, grid, masses / masses[-1]), "uniform").pvalue > 1e-3


@pytest.mark.parametrize("name", BASES)
def test_the_unrolled_model_is_the_chain_with_an_open_bond(name):
    model = chain(name)
    for length in 1, 3:
        unrolled = model.unroll(length)
        assert sq.check(unrolled).unitary
        np.testing.assert_allclose(oracle.joint(unrolled).sum(-1), joint(model, length), atol=1e-6)


def test_a_file_gives_it_back(tmp_path):
    sq.save(chain(), tmp_path / "chain.npz")
    loaded = sq.load(tmp_path / "chain.npz")
    assert jax.tree.structure(loaded) == jax.tree.structure(chain())
    jax.tree.map(np.testing.assert_array_equal, loaded, chain())


def test_bad_input_is_named():
    model = chain()
    for call, message in [
        (lambda: model.log_prob([[0], [], [1, 3]]), "Position 1 holds 3 in row 2"),
        (lambda: model.log_next([[0, nan], [1, nan, 1]]), "Row 1 of x has a gap"),
        (lambda: model.log_prob(["abc"]), "number its characters"),
        (lambda: model.log_prob(np.zeros((2, 2, 2))), "one axis"),
        (lambda: model.unroll(10**8), "Unroll fewer"),
        (lambda: model.from_weights(model.basis, [1], np.ones((3, 1, 1))), "Σ AA† = I"),
        (lambda: sq.fit(model, [np.zeros(20_000)]), "Cut a longer one"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_no_sequences_give_no_answers():
    assert chain().sample(KEY, 0, 3).shape == (0, 3)
    assert chain().log_prob(np.zeros((0, 5))).shape == (0,)


def test_a_kept_file_opens():
    """Never rewrite it. v is (0.6, 0.8), A₀ is [[0, 0.6i], [0, 0]] and A₁ is diag(0.8, 1)."""
    model = sq.load(Path(__file__).with_name("version_2_sequence.npz"))
    expected = [0.36**2, (0.48 * 0.6) ** 2, 0.48**2 + 0.8**2]
    np.testing.assert_allclose(np.exp(model.log_prob([[0], [1, 0], [1]])), expected, rtol=1e-5)


def test_a_jitted_loop_with_plain_adam_reports_what_the_model_gives(tmp_path):
    x = np.array([[0, 1, 2], [0, 1, 1], [2, 2, 0]], np.float32)
    optimizer = optax.chain(sq.optim.conjugate(), optax.adam(0.05))

    @jax.jit
    def step(model, state):
        loss, grads = jax.value_and_grad(lambda m: -m.log_prob(x).mean())(model)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(model, updates), state, loss

    model, state = chain(), optimizer.init(chain())
    for _ in range(100):
        model, state, _ = step(model, state)
    loss = float(step(model, state)[2])
    assert np.log(3) - 1e-5 < loss < 1.5  # between the rows' entropy and far below the uniform 3.3
    assert np.exp(model.log_prob(every(3))).sum() == pytest.approx(1, rel=1e-5)
    assert sq.training.score(model, x).nats == pytest.approx(loss, rel=1e-5)
    sq.save(model, tmp_path / "chain.npz")
    jax.tree.map(np.testing.assert_array_equal, sq.load(tmp_path / "chain.npz"), model)
    with pytest.raises(ValueError, match="no unitary model has this distribution"):
        model.unroll(2)


@pytest.mark.parametrize("name", BASES)
def test_weights_and_units_of_any_size_are_kept(name):
    """Classes that never mix. Each symbol may be far less likely in one class than in another."""
    rng = np.random.default_rng(0)
    rows = every(3)
    for _ in range(20):
        start = 2.0 ** -rng.permutation([0, *rng.integers(20, 120, 2)])
        diagonals = 2.0 ** -rng.choice([0, 40, 100, 120, np.inf], (BASES[name].size, 3))
        diagonals[rng.integers(len(diagonals), size=3), np.arange(3)] = 1
        matrices = (diagonals / np.linalg.norm(diagonals, axis=0))[..., None] * np.eye(3)
        model = sq.SequenceModel.from_weights(BASES[name], start, matrices, dtype=chain(name).dtype)
        with np.errstate(divide="ignore"):
            functions = model.basis.functions(np.arange(3, dtype="f")).astype(float)
            logs = 2 * np.log(np.abs(functions @ np.diagonal(model.matrices, 0, 1, 2)))
            by_class = logs[np.array(rows)].sum(1) + 2 * np.log(start)
        expected = np.logaddexp.reduce(by_class, axis=1)
        np.testing.assert_allclose(model.log_prob(rows), expected, rtol=1e-5, atol=1e-4)


def test_clip_bounds_the_gradient_of_a_sequence_that_nearly_cancels():
    """Symbol 0 keeps the vector, and symbol 1 reads only its small second unit."""
    matrices = np.sqrt([np.diag([1, 0.5]), np.diag([0, 0.5])])
    model = sq.SequenceModel.from_weights(sq.Categorical(2), [1, 1e-3], matrices)

    def slope(clip):
        return jax.jit(jax.grad(lambda m: m.log_prob([0, 1], clip=clip)))(model).start[0, 1]

    assert slope(None) == pytest.approx(2e3, rel=1e-3)  # of log v₂²
    assert slope(4) == pytest.approx(2 * np.sqrt(15) * np.sqrt(0.5), rel=1e-3)
