"""One class gives a basis every query."""

from dataclasses import dataclass

import jax
import numpy as np
import oracle
import pytest
import scipy.stats
import zoo

import squnitary as sq
from squnitary.bases import Continuous, check_orthonormal


@dataclass(frozen=True)
class Waves(Continuous):
    size: int
    height: float = 1.0
    low: float = 0.0
    high: float = 1.0

    def functions(self, x):
        turns = x[..., None] * np.arange(self.size)
        return self.height * x.__array_namespace__().exp(2j * np.pi * turns)


@dataclass(frozen=True)
class Short(Waves):
    def functions(self, x):
        return super().functions(x)[..., 1:]


def test_a_complex_basis_answers_queries_beside_a_cosine(x64):
    model = zoo.built(sq.regions.chain(2), [Waves(3), sq.Cosine(6, 3)])
    x = np.array([[0.3, 4], [np.nan, 1], [0.9, np.nan]])
    posterior = model.posterior(x, upper=np.array([0.6, 3]))
    rules = [oracle.rules(model, row, upper=[0.6, 3]) for row in x]
    masses = np.array([oracle.integral(model, each) for each in rules])
    zoo.assert_close(model, posterior.log_evidence, np.log(masses))
    zoo.assert_close(model, posterior[1].probs[2], oracle.integral(model, rules[2], 1) / masses[2])
    mean = oracle.integral(model, rules[1], 0) @ rules[1][0][0] / masses[1]
    zoo.assert_close(model, posterior[0].mean()[1], mean)

    samples = np.asarray(model.sample(jax.random.key(0), 2000))
    grid = np.linspace(0, 1, 60)
    below = [oracle.integral(model, oracle.rules(model, upper=[t, 9])) for t in grid]
    assert scipy.stats.kstest(samples[:, 0], lambda t: np.interp(t, grid, below)).pvalue > 1e-4
    expected = 2000 * oracle.integral(model, oracle.rules(model), 1)
    assert scipy.stats.chisquare(np.bincount(samples[:, 1].astype(int)), expected).pvalue > 1e-4


@pytest.mark.parametrize(
    ("basis", "message"),
    [
        (Waves(3, height=1.1), r"functions (\d) and \1 have inner product 1.21"),
        (Waves(2, height=2**0.5, high=0.5), r"functions . and . have inner product .*, not 0"),
        (Waves(3, height=np.nan), "not orthonormal"),
        (Waves(3, high=np.inf), r"must override edges\(\)"),
        (Short(3), "returned shape"),
    ],
)
def test_a_wrong_basis_is_caught_by_the_helper_and_by_compile(basis, message):
    with pytest.raises(ValueError, match=message):
        check_orthonormal(basis)
    with pytest.raises(ValueError, match=message):
        sq.compile(sq.regions.chain(2), basis, width=2)


def test_a_complex_basis_refuses_real_weights():
    with pytest.raises(ValueError, match="needs a complex dtype"):
        sq.compile(sq.regions.chain(2), Waves(3), width=2, dtype="float32")
