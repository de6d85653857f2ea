"""States and operators as dense arrays, for the tests of what physicists ask."""

import functools

import numpy as np
import oracle

from squnitary.bases import Categorical
from squnitary.circuit import Circuit

X = np.array([[0.0, 1], [1, 0]])
Y = np.array([[0, -1j], [1j, 0]])
Z = np.diag([1.0, -1])


def state(model):
    """ψ / √Z in the product of the bases, with an axis for each variable."""
    one_hot = Circuit(model.circuit.layers, [Categorical(basis.size) for basis in model.bases])
    psi = oracle.dense(one_hot, model.layer_weights())
    return psi / np.linalg.norm(psi)


def density(model):
    """Of all the variables."""
    if not hasattr(model, "components"):
        return np.outer(state(model), state(model).conj())
    odds = np.abs(np.asarray(model.amplitudes, complex)[0]) ** 2
    return sum(p * density(each) for p, each in zip(odds, model.components, strict=True)) / sum(
        odds
    )


def matrix(terms, sizes):
    return sum(
        coefficient * functools.reduce(np.kron, [by.get(v, np.eye(n)) for v, n in enumerate(sizes)])
        for coefficient, by in terms
    )


def sizes_of(model):
    return [basis.size for basis in model.bases]


def expectation(model, terms):
    return np.trace(density(model) @ matrix(terms, sizes_of(model)))


def reduced(rho, sizes, variables):
    count = len(sizes)
    bras = [count + v if v in variables else v for v in range(count)]
    kept = [*variables, *(count + v for v in variables)]
    size = np.prod([sizes[v] for v in variables])
    return np.einsum(rho.reshape(*sizes, *sizes), [*range(count), *bras], kept).reshape(size, size)


def random_matrix(generator, size, rows=()):
    return generator.normal(size=(*rows, size, size, 2)) @ [1, 1j]


def ising(spins, field=1.0):
    """The terms of a ring."""
    bonds = [(-1.0, {i: Z, (i + 1) % spins: Z}) for i in range(spins)]
    return bonds + [(-field, {i: X}) for i in range(spins)]
