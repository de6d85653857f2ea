"""Every query, directly and under `jit`, of models that combine the library's features.

A family fixes the circuits, so that it compiles once. Each seed then draws new weights, a drift,
and new rows with their masks. The oracle is the table of all probabilities, divided by its sum.
"""

from collections.abc import Callable
from typing import NamedTuple

import dense
import jax
import numpy as np
import oracle
import pytest
from statistics_of_draws import PASSES, chi_square

import squnitary as sq
from squnitary.layers import LowRank, Monarch

VARIABLES = 4
ROWS = 8
DRAWS = 512
DRIFTS = (0, 1e-4, 1e-2, 0.5)
OBSERVABLE = [(1.0, {0: np.diag([0.0, 1]), 3: np.diag([1.0, 3])})]


def compiled(graph, seed, **options):
    return sq.compile(graph, sq.Categorical(2), key=jax.random.key(seed), **options)


def charged(seed):
    return compiled(sq.regions.balanced_tree(VARIABLES), seed, width=4, total=2)


def with_kind(seed, kind):
    return compiled(sq.regions.balanced_tree(VARIABLES), seed, width=4, sums=kind)


def generated(model):
    return sq.GeneratedModel(model, features=1)


class Family(NamedTuple):
    make: Callable  # from a seed to what a user would train
    as_model: Callable  # from that to a model or a mixture, perhaps under `jit`
    with_operators: bool = False  # which compile as long as all other queries together


FAMILIES = {
    "charges, Monarch and generated, mixed": Family(
        lambda seed: (charged(seed), generated(with_kind(seed, Monarch(2))), charged(seed + 1)),
        lambda parts: sq.Mixture([parts[0], parts[1].model(), parts[2]], [2, 3, 1]),
    ),
    "generated charges": Family(lambda seed: generated(charged(seed)), sq.GeneratedModel.model),
    "low rank and its amplitudes": Family(
        lambda seed: sq.Mixture([with_kind(seed + n, LowRank(2)) for n in range(2)]),
        lambda mixture: mixture,
        with_operators=True,
    ),
    "charges and generated, mixed": Family(
        lambda seed: (generated(charged(seed)), charged(seed + 1)),
        lambda parts: sq.Mixture([parts[0].model(), parts[1]], [3, 1]),
    ),
}


def answers(model, with_operators, key, x, observed, weights, lower):
    """The complete rows `x` are possible ones. `weights` is the likelihood of variable 0."""
    holes = jax.numpy.where(observed, x, np.nan)
    evidence = {"likelihoods": {0: weights}}
    found = {
        "log_prob": model.log_prob(x),
        "log_marginal": model.log_marginal(holes, **evidence),
        "posterior": model.posterior(holes).probs,
        "leave_one_out": model.leave_one_out(holes),
        "sample": model.sample(key, DRAWS),
        "complete": model.complete(key, holes[np.zeros(DRAWS, int)]),
        "mode": model.mode(holes, starts=1),
        "log_conditional": model.log_conditional(x, ~observed, observed),
        "log_box": model.log_box(lower, 1),
        "log_norm": model.log_norm(),
    }
    if isinstance(model, sq.Model):
        found["amplitude"] = abs(model.amplitude(x)) ** 2
        found["log_amplitude"] = 2 * model.log_amplitude(x).real
    if with_operators:
        found["expectation"] = model.expectation(sq.Operator(OBSERVABLE))
        found["reduced_density"] = model.reduced_density(1)
    return found


def true_state(model):
    """The density matrix with trace 1, and log Z."""
    parts = model.components if isinstance(model, sq.Mixture) else [model]
    shares = abs(np.asarray(getattr(model, "amplitudes", [[1]]), complex)[0]) ** 2
    states = [oracle.dense(part.circuit, part.layer_weights()).ravel() for part in parts]
    norms = np.array([np.vdot(psi, psi).real for psi in states])
    weights = shares / shares.sum() / norms
    return np.einsum("c,ci,cj->ij", weights, states, np.conj(states)), np.log(shares @ norms)


def expected_answers(rho, log_norm, x, observed, weights, lower):
    p = np.real(np.diag(rho)).reshape([2] * VARIABLES)
    joints = np.array([oracle.restrict(p, *row) for row in zip(x, observed, strict=True)])
    by_variable = [np.moveaxis(joints, 1 + v, 1).sum((2, 3, 4)) for v in range(VARIABLES)]
    log_evidence = np.log(oracle.marginals(p, x, observed))
    rest = [oracle.marginals(p, x, observed & ~one) for one in np.eye(VARIABLES, dtype=bool)]
    log_prob = np.log(p[tuple(x.T)])
    return {
        "log_prob": log_prob,
        "amplitude": np.exp(log_prob),
        "log_amplitude": log_prob,
        "log_marginal": np.log(by_variable[0] @ weights),
        "posterior": np.stack(by_variable, 1) / np.exp(log_evidence)[:, None, None],
        "leave_one_out": np.where(observed, log_evidence[:, None] - np.log(rest).T, np.nan),
        "log_conditional": log_prob - log_evidence,
        "log_box": np.log(p[tuple(slice(low, None) for low in lower)].sum()),
        "expectation": np.trace(rho @ dense.matrix(OBSERVABLE, [2] * VARIABLES)),
        "reduced_density": np.einsum("aibajb->ij", rho.reshape(2, 2, 4, 2, 2, 4)),
        "log_norm": log_norm,
    }


def assert_draws(found, p, x, observed):
    """Samples follow p, and `mode` keeps the evidence and gains from no single change."""
    assert chi_square(found["sample"], p) > PASSES
    assert chi_square(found["complete"], oracle.restrict(p, x[0], observed[0])) > PASSES
    for row, given, known in zip(np.asarray(found["mode"], int), x, observed, strict=True):
        neighbours = row ^ np.eye(VARIABLES, dtype=int)[~known]
        assert (row == given)[known].all() and p[tuple(row)] > 0
        assert (p[tuple(neighbours.T)] <= p[tuple(row)] * 1.001).all()


def shaken(tree, size, rng):
    return jax.tree.map(lambda a: a + size * rng.standard_normal(a.shape, np.float32), tree)


@pytest.mark.parametrize(
    "name",
    [
        "charges, Monarch and generated, mixed",
        "generated charges",
        pytest.param("low rank and its amplitudes", marks=pytest.mark.slow),
        pytest.param(
            "charges and generated, mixed", marks=[pytest.mark.portable, pytest.mark.slow]
        ),
    ],
)
def test_every_query_is_right_directly_and_under_jit(name):
    make, as_model, with_operators = FAMILIES[name]
    traced = jax.jit(lambda trained, *rest: answers(as_model(trained), with_operators, *rest))
    for seed, drift in enumerate(2 * DRIFTS):
        rng = np.random.default_rng(seed)
        trained = shaken(make(seed), drift, rng)
        model = as_model(trained)
        rho, log_norm = true_state(model)
        p = np.real(np.diag(rho)).reshape([2] * VARIABLES)
        x = oracle.states(model)[rng.choice(p.size, ROWS, p=p.ravel())]
        observed = rng.random(x.shape) < 0.5
        evidence = x, observed, rng.random(2), np.eye(VARIABLES, dtype=int)[seed % VARIABLES]
        expected = expected_answers(rho, log_norm, *evidence)
        key = jax.random.key(seed)
        results = [traced(trained, key, *evidence)]
        if drift:  # the other tests ask unitary weights directly, and that would compile again
            results.append(answers(model, with_operators, key, *evidence))
        for found in results:
            assert_draws(found, p, x, observed)
            for query in found.keys() - {"sample", "complete", "mode"}:
                message = f"{query} with the seed {seed}"
                np.testing.assert_allclose(found[query], expected[query], 1e-4, 1e-4, True, message)
