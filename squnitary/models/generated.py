"""Weights that small shared networks produce, as in probabilistic integral circuits."""

import math
from typing import NoReturn, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from squnitary import _planar
from squnitary._checks import require_integer
from squnitary._compiler.lower.layout import layout_of, within_sectors
from squnitary._orthonormal import semi_unitary
from squnitary.circuit.ir import Circuit
from squnitary.models.compiler import generator_of
from squnitary.models.model import Model
from squnitary.models.protocol import Trainable

MAX_FEATURES = 4096
# Adam's steps have one size, so these say how soon a pattern is forgotten and how far a code moves
# the weights. They were chosen on validation images.
_PATTERN_SIZE = 0.1
_GAIN = 9.0


class StackNetwork(eqx.Module):
    """A linear network from each matrix's code to its change, for all matrices of one shape."""

    codes: Array  # (matrices, features)
    patterns: Array  # (features, rows × columns), real
    bias: Array  # (rows, columns)

    @classmethod
    def new(
        cls, shape: tuple[int, int, int], features: int, dtype: np.dtype, rng: np.random.Generator
    ) -> Self:
        count, rows, columns = shape
        codes = np.zeros((count, features), dtype)
        patterns = _PATTERN_SIZE * rng.standard_normal((features, rows * columns))
        patterns = patterns.astype(np.finfo(dtype).dtype)
        bias = np.zeros((rows, columns), dtype)
        return cls(jnp.asarray(codes), jnp.asarray(patterns), jnp.asarray(bias))

    def __call__(self) -> Array:
        """(matrices, rows, columns)."""
        codes = self.codes * (_GAIN / math.sqrt(len(self.patterns)))
        blends = _planar.matmul(codes.real, self.patterns)
        if jnp.iscomplexobj(codes):  # two real products are half of a complex one
            blends = jax.lax.complex(blends, _planar.matmul(codes.imag, self.patterns))
        return blends.reshape(-1, *self.bias.shape) + self.bias[None]


class GeneratedModel(Trainable):
    """A model whose weights are a fixed start plus the outputs of small shared networks.

    `sq.fit` trains the networks with Adam, and `model()` gives an ordinary `Model`. There is one
    network for each shape of matrix, which reads a code of `features` numbers for each matrix.
    Matrices too few to gain from that keep weights of their own. Unitary ones are orthonormalised.

    Args:
        model: the circuit and the start, such as `sq.initialize` gives.
        features: the length of each matrix's code.
        key: seeds the networks; by default `jax.random.key(0)`.

    Raises:
        TypeError: if `model` is not a `Model`.

    Example:
        >>> generated, history = sq.fit(sq.GeneratedModel(sq.initialize(model, rows)), rows)
        >>> sq.save(generated.model(), "model.npz")
    """

    networks: tuple[StackNetwork | Array, ...]  # for each stack, a network or else its change
    start: tuple[Array, ...]  # the stacks, which get no gradient
    circuit: Circuit = eqx.field(static=True)
    unitary: bool = eqx.field(static=True)
    dtype: np.dtype = eqx.field(static=True)

    _fixed_fields = ("start",)

    def __init__(self, model: Model, *, features: int = 32, key: Array | None = None) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"GeneratedModel takes a Model, not a {type(model).__name__}.")
        features = require_integer("features", features, most=MAX_FEATURES)
        rng = generator_of(key)
        self.circuit = model.circuit
        self.unitary = model.unitary
        self.dtype = np.dtype(model.dtype)
        self.start = tuple(jax.device_put(np.array(stack)) for stack in model.weights)
        networks = []
        for stack in layout_of(model.circuit).stacks:
            count, rows, columns = stack.shape
            if features * (count + rows * columns) + rows * columns < count * rows * columns:
                networks.append(StackNetwork.new(stack.shape, features, self.dtype, rng))
            else:
                networks.append(jnp.zeros(stack.shape, self.dtype))
        self.networks = tuple(networks)

    @property
    def num_parameters(self) -> int:
        """The numbers that are trained. A complex one counts once."""
        return sum(array.size for array in jax.tree.leaves(self.networks))

    def model(self) -> Model:
        """The model that the networks give now. This works under `jit`, `vmap` and `grad`."""
        return _generate(self)

    def log_prob(self, x: ArrayLike) -> Array:
        """log p of each row's values that are not NaN, which is what `fit` maximises."""
        return self.model().log_marginal(x)

    def validate(self, x: ArrayLike) -> None:
        """Raise as a query would for these rows, without running one."""
        Model(self.start, self.circuit, self.unitary).validate(x)

    def record(self) -> NoReturn:
        """It has none, and raises a TypeError."""
        raise TypeError("A file holds a model's weights, not their networks. Save its .model().")

    def _log_likelihood(
        self, rows: Array, *, complete: bool, clip: float | None, on_manifold: bool
    ) -> Array:
        # Generated weights are unitary whatever the optimiser does.
        return self.model()._log_likelihood(rows, complete=complete, clip=clip, on_manifold=True)

    @property
    def _circuits(self) -> list[Circuit]:
        return [self.circuit]


@jax.jit
def _generate(generated: GeneratedModel) -> Model:
    circuit = generated.circuit
    moved = [
        jax.lax.stop_gradient(start) + (network() if isinstance(network, StackNetwork) else network)
        for start, network in zip(generated.start, generated.networks, strict=True)
    ]
    # The charges come first. Rows of different sectors then share no column, so Gram-Schmidt does
    # not mix them, and the zeros stay.
    pairs = zip(layout_of(circuit).stacks, within_sectors(circuit, moved), strict=True)
    weights = [
        semi_unitary(w) if generated.unitary and stack.is_unitary else w for stack, w in pairs
    ]
    return Model(tuple(weights), circuit, generated.unitary)
