"""A constrained model is the enumerated model times the constraint, normalised."""

import itertools
import re

import jax
import numpy as np
import oracle
import pytest
import zoo

import squnitary as sq
from squnitary.constraints import automaton, clauses, linear, regex

KEY = jax.random.key(0)
PATTERNS = [".*ab.*", "a+b*c?.*", "(ab|c)*.?", "[^a]*a[^a]*", ".{2}(?:b|cc).*", "^[a-b]*c.*$"]


def generated(rng, states, depth=2):
    """A constraint, and its definition as a function of one row."""
    kind = rng.integers(6 if depth else 4)
    if kind == 0:
        weights = rng.integers(-3, 4, len(states))
        low, high = np.sort(rng.integers(-4, 7, 2))
        return linear(weights, low, high), lambda row: low <= weights @ row <= high
    if kind == 1:
        listed = [
            [
                (v, rng.integers(states[v]))
                for v in rng.integers(len(states), size=rng.integers(1, 4))
            ]
            for _ in range(rng.integers(1, 6))
        ]
        return clauses(listed), lambda row: all(any(row[v] == s for v, s in c) for c in listed)
    if kind == 2:
        table = rng.choice([-1, 0, 1, 2, 3], (4, 3), p=[0.08, 0.23, 0.23, 0.23, 0.23])

        def accepts(row):
            path = list(itertools.accumulate(row, lambda s, symbol: table[s, symbol], initial=1))
            return -1 not in path and path[-1] in (0, 2)

        return automaton(table, [0, 2], start=1), accepts
    if kind == 3:
        pattern = rng.choice(PATTERNS).item()
        return regex(pattern, "abc"), lambda row: re.fullmatch(pattern, text(row)) is not None
    (a, of_a), (b, of_b) = (generated(rng, states, depth - 1) for _ in range(2))
    if kind == 4:
        return a & b, lambda row: of_a(row) and of_b(row)
    return a | b, lambda row: of_a(row) or of_b(row)


def text(row):
    return "".join("abc"[symbol] for symbol in row)


def allowed_by(definition, shape):
    return np.reshape([definition(np.array(row)) for row in np.ndindex(shape)], shape)


def generated_model(seed):
    bases = [sq.Categorical(3), sq.Categorical(2), sq.Cosine(3, 2), *[sq.Categorical(3)] * 3]
    tree = sq.regions.random_tree(6, seed)
    match seed % 5:
        case 0:
            return zoo.built(tree, bases, seed=seed)
        case 1:
            return zoo.built(
                sq.regions.chain(6), bases, product="hadamard", unitary=False, seed=seed
            )
        case 2:
            return zoo.built(tree, sq.Categorical(3), "float64", width=6, total=6, seed=seed)
        case 3:
            graphs = tree, sq.regions.balanced_tree(6)
            return sq.Mixture([zoo.built(g, bases, seed=seed) for g in graphs], [0.3, 0.7])
    return zoo.built(tree, sq.Categorical(3), width=4, sums=sq.layers.Monarch(2), seed=seed)


@pytest.mark.parametrize("seed", range(60))
def test_generated_constraints_on_generated_models(x64, seed):
    model = generated_model(seed)
    p = oracle.joint(model)
    constraint, definition = generated(np.random.default_rng(seed), p.shape)
    kept = p * allowed_by(definition, p.shape)
    if not kept.any():
        with pytest.raises(ValueError, match="No row|probability zero"):
            model.constrain(constraint)
        return
    constrained, log_p = model.constrain(constraint)
    assert constrained.unitary
    assert np.exp(np.asarray(log_p)) == pytest.approx(kept.sum(), rel=1e-9)
    found = oracle.joint(constrained)
    np.testing.assert_allclose(found, kept / kept.sum(), atol=1e-12)
    assert not found[kept == 0].any()  # exactly


@zoo.on_both_back_ends
def test_a_constrained_model_answers_under_jit(_backend):
    model = zoo.get("real")
    constrained, _ = model.constrain(linear([1, 1, -1, -1], 1, 2))
    x = zoo.states(model)
    sums = x @ [1, 1, -1, -1]
    kept = oracle.joint(model).ravel() * ((sums >= 1) & (sums <= 2))
    logs = jax.jit(constrained.log_prob)(x)
    zoo.assert_close(model, np.exp(logs), kept / kept.sum())
    assert np.isneginf(logs[kept == 0]).all()


def test_continuous_variables_that_it_does_not_read_stay(x64):
    model = zoo.get("curves")
    constrained, log_p = model.constrain(clauses([[(1, 0), (1, 2)]]))
    x = np.array([[0.3, 0, 1.5, 0.7], [0.3, 2, 4.0, 1.2]])
    assert log_p == pytest.approx(model.log_box(sets={1: [0, 2]}))
    np.testing.assert_allclose(constrained.log_prob(x), model.log_prob(x) - log_p)


def test_an_event_beyond_the_floats_on_a_long_chain():
    model = sq.compile(sq.regions.chain(1500), sq.Categorical(2), width=2)
    constrained, log_p = model.constrain(linear(np.ones(1500), at_most=1))
    logs = np.asarray(model.log_prob(np.eye(1501, 1500)), float)
    assert log_p < -750 and log_p == pytest.approx(np.logaddexp.reduce(logs), rel=1e-5)
    assert (np.asarray(constrained.sample(KEY, 20)).sum(1) <= 1).all()


def test_many_labels_of_one_parent_need_few_states():
    model = sq.compile(sq.regions.random_tree(60), sq.Categorical(2), width=2)
    constrained, _ = model.constrain(clauses([(child, 0), (0, 1)] for child in range(1, 60)))
    assert max(rows for rows, _ in constrained.circuit.weight_shapes.values()) <= 4


@pytest.mark.parametrize("seed", range(12))
def test_generated_constraints_on_sequences(seed):
    model = sq.SequenceModel(sq.Categorical(3), width=3, key=jax.random.key(seed))
    rows = np.array(list(np.ndindex((3,) * 5)))
    constraint, definition = generated(np.random.default_rng(seed), (3,) * 5)
    p = np.exp(np.asarray(model.log_prob(rows), float)).reshape((3,) * 5)
    kept = p * allowed_by(definition, p.shape)
    if not kept.any():
        with pytest.raises(ValueError, match="No row"):
            model.constrain(constraint, 5)
        return
    constrained, log_p = model.constrain(constraint, length=5)
    assert np.exp(np.asarray(log_p)) == pytest.approx(kept.sum(), rel=1e-4)
    logs = np.asarray(constrained.log_prob(rows))
    np.testing.assert_allclose(np.exp(logs), kept.ravel() / kept.sum(), rtol=1e-3, atol=1e-7)
    assert np.isneginf(logs[kept.ravel() == 0]).all()


@zoo.on_both_back_ends
def test_prefixes_and_samples_of_constrained_sequences_under_jit(_backend):
    model = sq.SequenceModel(sq.Categorical(3), width=3)
    constrained, _ = model.constrain(regex(".*ab.*", "abc") & linear([1] * 4, at_most=4), 4)
    rows = np.array(list(np.ndindex((3,) * 4)))
    p = np.exp(np.asarray(constrained.log_prob(rows), float)).reshape((3,) * 4)
    prefixes = np.array([[np.nan] * 3, [2, np.nan, np.nan], [1, 0, np.nan], [0, 1, 2]])
    following = [p.sum((1, 2, 3)), p[2].sum((1, 2)), p[1, 0].sum(1), p[0, 1, 2]]
    totals = np.sum(following, 1, keepdims=True)
    np.testing.assert_allclose(
        np.exp(jax.jit(constrained.log_next)(prefixes)), following / totals, atol=1e-5
    )
    np.testing.assert_allclose(np.exp(constrained.log_prob(prefixes)), totals[:, 0], atol=1e-5)
    samples = jax.jit(lambda c: c.sample(KEY, 4000))(constrained)
    counts = np.bincount(np.ravel_multi_index(np.asarray(samples).T, p.shape), minlength=p.size)
    assert (
        abs(counts - 4000 * p.ravel()) <= 4.5 * np.sqrt(4000 * p.ravel()) + (p.ravel() > 0)
    ).all()
    with pytest.raises(ValueError, match="Row 0 has 5 symbols"):
        constrained.log_prob([0] * 5)
    with pytest.raises(ValueError, match="probability zero"):
        constrained.log_next([2, 2, 2])


def test_a_token_may_have_several_characters():
    model = sq.SequenceModel(sq.Categorical(3), width=2)
    tokens = ["ki", "ng", "n"]
    constrained, _ = model.constrain(regex("king.*", tokens), 3)
    assert np.isfinite(constrained.log_prob([[0, 1, 2], [0, 2, 1]])).tolist() == [True, False]


def test_what_cannot_be_done_is_refused_with_the_cause(x64):
    model = zoo.get("tree")
    wide = sq.compile(sq.regions.balanced_tree(128), sq.Categorical(8), width=16)
    scattered = sq.compile(sq.regions.random_tree(200), sq.Categorical(2), width=2)
    neighbours = clauses([(v, 0), (v + 1, 0)] for v in range(199))
    for call, message in [
        (lambda: model.constrain(linear([1] * 4, at_least=99)), "No row"),
        (lambda: model.constrain(linear([1] * 3, at_most=1)), "3 weights for 4"),
        (lambda: model.constrain(clauses([[(2, 2)]])), "values are 0 to 1"),
        (lambda: model.constrain(clauses([[(4, 0)]])), "names variable 4"),
        (lambda: model.constrain(regex("a*", "ab")), "3 values"),
        (lambda: zoo.get("curves").constrain(linear([1] * 4, at_most=1)), "continuous"),
        (lambda: wide.constrain(linear([1] * 128, at_most=400)), "too wide"),
        (lambda: scattered.constrain(neighbours), "too wide"),
        (lambda: linear([0.5], at_most=1), "common denominator"),
        (lambda: linear([1]), "at_least, at_most"),
        (lambda: linear([1], 2, 1), "in order"),
        (lambda: clauses([(0, 1)]), "Clause 0"),
        (lambda: automaton([[0, 2]], [0]), "each a state"),
        (lambda: automaton([[0]], [1]), "accept must"),
        (lambda: regex("(a", "ab"), "regular expression"),
        (lambda: regex(r"\ba", "ab"), "word boundary"),
        (lambda: regex(r"(a)\1", "ab"), "references"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="with & and"):
        linear([1], 0) and linear([1], 1)  # noqa: B018
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda m: m.constrain(linear([1] * 4, 0)))(model)
