"""The bases against SciPy, and their stability at size 256."""

import jax
import numpy as np
import pytest
import scipy.fft
import scipy.special

import squnitary as sq
from squnitary.bases import check_orthonormal

K = np.arange(256)


def legendre(x):
    return scipy.special.eval_legendre(K, (x[:, None] - 3) / 2) * np.sqrt((2 * K + 1) / 4)


def fourier(x):
    angles = 2 * np.pi * (x[:, None] + 1) / 3 * ((K + 1) // 2)
    return np.where(K == 0, 0.5**0.5, np.where(K % 2, np.cos(angles), np.sin(angles))) * 1.5**-0.5


def hermite(x):
    t = (x[:, None] - 1) / 2
    logs = (K * np.log(2) + scipy.special.gammaln(K + 1) + np.log(np.pi) / 2) / 2
    series = np.polynomial.hermite.hermvander(t[:, 0].astype(np.longdouble), 255)
    return (series * np.exp((-(t**2) / 2 - logs).astype(np.longdouble))).astype(float) / 2**0.5


def cosine(x):
    return np.asarray(scipy.fft.dct(np.eye(256), norm="ortho"))[x.astype(int)]


LARGE = [
    (sq.Legendre(256, 1, 5), legendre, np.linspace(1, 5, 129)),
    (sq.Fourier(256, -1, 2), fourier, np.linspace(-1, 2, 97)),
    (sq.Hermite(256, 1, 2), hermite, np.linspace(-15, 17, 129)),
    (sq.Cosine(256, 256), cosine, K * 1.0),
    (sq.Categorical(256), lambda x: np.eye(256), K * 1.0),
]
each_large = pytest.mark.parametrize(
    ("basis", "reference", "x"), LARGE, ids=[type(case[0]).__name__ for case in LARGE]
)


@each_large
def test_size_256_is_accurate_and_orthonormal(basis, reference, x):
    np.testing.assert_allclose(basis.functions(x), reference(x), atol=1e-10)
    assert check_orthonormal(basis) < 1e-10


@each_large
def test_size_256_is_stable_in_single_precision(basis, reference, x):
    values = np.asarray(jax.jit(basis.functions)(x.astype(np.float32)))
    expected = reference(x)
    assert values.dtype == np.float32
    errors = np.linalg.norm(values - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 5e-4


@pytest.mark.parametrize("size", [1, 2, 3, 8, 33])
def test_small_sizes_are_orthonormal(size):
    masses = tuple(np.random.default_rng(size).random(40) ** 12 + 1e-9)
    for basis in (
        sq.Fourier(size, -3, 1e3),
        sq.Legendre(size, 1e-3, 2e-3),
        sq.Hermite(size, -40, 0.01),
        sq.Cosine(40, size, masses),
    ):
        assert check_orthonormal(basis) < 1e-10


def test_the_first_cosine_is_the_root_of_the_masses():
    first = sq.Cosine(3, 2, (1, 2, 5)).functions(np.arange(3.0))[:, 0]
    np.testing.assert_allclose(first**2, [1 / 8, 2 / 8, 5 / 8])


def test_a_hermite_tail_does_not_underflow():
    circuit = sq.circuit.Circuit([sq.circuit.Input(0, 1)], [sq.Hermite(2)])
    model = sq.Model.from_layer_weights(circuit, {0: np.array([[0, 1]])}, dtype="float32")
    x = np.array([0.5, -20, 300])
    expected = np.log(2 * x**2 / np.sqrt(np.pi)) - x**2
    np.testing.assert_allclose(model.log_prob(x[:, None]), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (sq.Categorical, (0,), "Categorical's states must be an integer of at least 1, not 0"),
        (sq.Categorical, (2.5,), "Categorical's states must be an integer of at least 1, not 2.5"),
        (sq.Fourier, (True,), "Fourier's size must be an integer of at least 1, not True"),
        (sq.Fourier, (3, 1, 1), "low < high"),
        (sq.Legendre, (3, 0, np.inf), "finite low < high"),
        (sq.Hermite, (3, 0, 0), "positive scale"),
        (sq.Hermite, (3, np.nan), "finite center"),
        (sq.Cosine, (4, 5), "only 4 states"),
        (sq.Cosine, (3, 2, (1, 0, 1)), "3 positive masses"),
    ],
)
def test_bad_arguments_are_named(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        kind(*arguments)
