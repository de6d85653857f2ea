"""Small models of every kind. Tests share them, and their rows, so as to share compilations."""

import functools

import graphs
import jax
import numpy as np
import oracle
import pytest
import structured

import squnitary as sq
from squnitary.circuit import Circuit, Hadamard, Input, Kronecker, Sum

regions = sq.regions
SIZES = [sq.Categorical(size) for size in (3, 3, 2, 3)]
CURVES = [sq.Fourier(4, -1, 2), sq.Categorical(3), sq.Legendre(3, 0, 5), sq.Hermite(3, 1, 0.5)]


def weighted(circuit, dtype="complex128", unitary=True, seed=0):
    weights = oracle.random_weights(circuit, seed, unitary, real=np.dtype(dtype).kind == "f")
    return sq.Model.from_layer_weights(circuit, weights, unitary=unitary, dtype=dtype)


def built(graph, inputs, dtype="complex128", width=3, seed=0, **options):
    return sq.compile(graph, inputs, width=width, dtype=dtype, key=jax.random.key(seed), **options)


def _two_ways():
    return regions.from_partitions(
        {"root": [["left", 2], [0, "right"]], "left": [[0, 1]], "right": [[1, 2]]}
    )


def _mixture():
    binary = sq.Categorical(2)
    parts = [(regions.chain(3), 0), (_two_ways(), 1), (regions.chain(3), 2)]
    return sq.Mixture([built(g, binary, width=2, seed=seed) for g, seed in parts], [0.5, 0.3, 0.2])


def _by_hand():
    """A three-way product, a product of a product, a lone product, and a sum of two sums."""
    layers = [
        *(Input(0, 2), Input(1, 2), Input(2, 2), Hadamard((2, 0, 1)), Sum((3,), 2)),
        *(Input(0, 1), Input(1, 1), Input(2, 2), Kronecker((7, 5)), Kronecker((6, 8))),
        *(Hadamard((9,)), Sum((10,), 2), Sum((4, 11), 2), Input(3, 2), Hadamard((13, 12))),
        Sum((14,), 1),
    ]
    return weighted(Circuit(layers, [sq.Categorical(size) for size in (3, 3, 4, 2)]))


_MAKERS = {
    "tree": lambda: built(regions.random_tree(4, seed=1), SIZES),
    "hadamard": lambda: built(regions.chain(4), sq.Categorical(3), "complex64", product="hadamard"),
    "real": lambda: built(regions.balanced_tree(4), sq.Categorical(3), "float32"),
    "free": lambda: weighted(
        sq.circuit.build(regions.chain(4), sq.Categorical(2), width=3, unitary=False), unitary=False
    ),
    "u4": lambda: built(regions.multi_split(2, 2), sq.Categorical(4), width=2),
    "u2": lambda: built(regions.multi_split(2, 2), sq.Categorical(4), width=2, witnesses="one"),
    "mixture": _mixture,
    "by hand": _by_hand,
    "odd": lambda: weighted(structured.odd_circuit(4, seed=3), unitary=False),
    "forked": lambda: weighted(graphs.random_circuit(4, 5, forks=2, width=2, product="hadamard")),
    "curves": lambda: built(regions.balanced_tree(4), CURVES),
    "curved u4": lambda: built(_two_ways(), sq.Legendre(4, 0, 2), "complex64", width=2),
}


@functools.cache
def get(name):
    with jax.enable_x64(True):
        return _MAKERS[name]()


def each(*names, portable=()):
    """Run a test once for each of these models, which it takes as `model`.

    Those in `portable` run on that back end too, which is dear to compile.
    """
    again = [pytest.param(n, marks=pytest.mark.portable, id=f"{n}-portable") for n in portable]
    return pytest.mark.parametrize("model", [*names, *again], indirect=True)


def on_both_back_ends(test):
    """For a test that takes `_backend`, and need not read it."""
    cases = ["native", pytest.param("portable", marks=pytest.mark.portable)]
    return pytest.mark.parametrize("_backend", cases)(test)


def is_double(model):
    return np.finfo(model.dtype).bits == 64


def assert_close(model, found, expected):
    """Within 1e-10 in double precision and 1e-4 in single, as an absolute or a relative error."""
    tolerance = 1e-10 if is_double(model) else 1e-4
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_gradient(model, gradient, function, tangent=False):
    found, expected = oracle.slopes(model, gradient, function, tangent)
    tolerance = np.abs(expected).max() * (1e-6 if is_double(model) else 1e-3)
    assert tolerance > 0
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, equal_nan=False)


def states(model):
    """Every complete row of a discrete model, as floats."""
    return oracle.states(model).astype(float)


def every_marginal(model):
    return oracle.every_marginal(oracle.joint(model))
