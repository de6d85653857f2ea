"""The model protocol: all that `fit`, `score`, `initialize`, checkpoints and files ask of a model.

`Trainable` states the protocol and holds its defaults. The functions below it apply the protocol to
any pytree, such as a user's module, in which models lie among other arrays.
"""

import dataclasses
import math
from collections.abc import Sequence
from itertools import compress
from typing import Any, ClassVar, NamedTuple, Self, TypeGuard, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import Array

from squnitary import _orthonormal
from squnitary._compiler.rows import runs
from squnitary.circuit.charges import require_rows_in_sectors
from squnitary.circuit.ir import Circuit
from squnitary.models.arguments import require_precision
from squnitary.models.start import looks_random, require_covered

PyTree = Any  # a model, a module that holds models, or any other pytree of arrays
Tree = TypeVar("Tree")

FAR = 0.01  # an entry of WW† − I beyond which a projection would be another model


class CircuitWeights(NamedTuple):
    """The record of a built-in model. It does not depend on how the weights are stacked.

    Attributes:
        circuits: one for each component. A tied chain has the circuit of one symbol.
        vectors: for each component its weights, as `as_vector` gives them. A tied chain has its
            start and then its matrices.
        unitary: whether the weights are meant to be semi-unitary.
        amplitudes, exponents: those of a mixture, each with one entry for each component.
        sequence_width: the width of a tied chain.
    """

    circuits: Sequence[Circuit]
    vectors: Sequence[np.ndarray]
    unitary: bool
    amplitudes: np.ndarray | None = None
    exponents: tuple[int, ...] | None = None
    sequence_width: int | None = None


class Trainable(eqx.Module):
    """The base class of every model type, built in or your own.

    A subclass is an Equinox module with a `log_prob` method. `sq.fit`, `sq.initialize`, `score`,
    checkpoints, `sq.save` and `sq.load` then take it. Its fields may hold arrays and other models.
    Every other member has a default, which goes through those fields.

    Attributes:
        unitary_fields: the names of the fields whose arrays must keep orthonormal rows. They get
            Landing, and all other floating-point arrays get Adam.
        takes_sequences: whether the rows may differ in length. `log_prob` then gets a table in
            which NaN follows the end of each row.

    Example:
        >>> class Die(Trainable):
        ...     amplitudes: jax.Array  # (1, faces)
        ...     unitary_fields = ("amplitudes",)
        ...
        ...     def log_prob(self, x):
        ...         return jnp.log(self.amplitudes[0, x[:, 0].astype(int)] ** 2)
        >>> die, history = sq.fit(Die(jnp.full((1, 4), 0.5)), np.array([[0], [0], [3]]))
    """

    unitary_fields: ClassVar[tuple[str, ...]] = ()
    takes_sequences: ClassVar[bool] = False
    _fixed_fields: ClassVar[tuple[str, ...]] = ()  # floating-point arrays that are not trained

    def log_prob(self, x: Any) -> Array:
        """The normalised log probability of each row, (rows,). It must work under `jit` and `grad`.

        Training passes floats, (rows, variables), and passes on any NaN in the data.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a log_prob method.")

    def validate(self, x: Any) -> None:
        """Raise a ValueError if the concrete rows hold a bad value. By default none is bad."""

    def unitary_leaves(self) -> list[bool]:
        """For each of `jax.tree.leaves(self)`, whether its matrices have orthonormal rows."""
        flags = []
        for name, value in _fields(self).items():
            flags += [flag or name in self.unitary_fields for flag in unitary_leaves(value)]
        return flags

    def project(self) -> Self:
        """The nearest model whose unitary leaves have exactly orthonormal rows."""
        values = [
            jax.tree.map(_orthonormal.project, value)
            if name in self.unitary_fields
            else project(value)
            for name, value in _fields(self).items()
        ]
        return eqx.tree_flatten_one_level(self)[1].unflatten(values)

    def start_from(self, rows: np.ndarray, weights: np.ndarray, rng: np.random.Generator) -> Self:
        """A model with initial weights that are fitted to the data. By default it is `self`.

        Args:
            rows: (rows, variables), which `validate` has passed.
            weights: how much each row counts, (rows,). Their mean is 1.
            rng: the only source of randomness, so that a key decides the result.

        Returns:
            A model that differs from this one only in the values of its floating-point arrays.
        """
        return self

    def record(self) -> dict[str, Any] | CircuitWeights:
        """What `sq.save` stores. By default that is a dictionary of all the fields.

        Its values may be arrays, other models, circuits, bases, real numbers, strings, None, and
        tuples of these.
        """
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @classmethod
    def from_record(cls, record: Any) -> Self:
        """Undo `record`. By default this sets the fields, and does not call `__init__`.

        Raises:
            ValueError: if the record does not fit the class.
        """
        names = [field.name for field in dataclasses.fields(cls)]
        if sorted(record) != sorted(names):
            raise ValueError(f"{cls.__name__} has the fields {names}, not {list(record)}")
        model = object.__new__(cls)
        for name in names:
            object.__setattr__(model, name, record[name])
        return model

    # The members below let built-in models be quicker, or check more. No other type needs them.

    def _log_likelihood(
        self, rows: Array, *, complete: bool, clip: float | None, on_manifold: bool
    ) -> Array:
        """The log probability of each row's known values, with what the trainer knows.

        Args:
            rows: (rows, variables).
            complete: that no value is missing, which allows a quicker pass.
            clip: the bound on a row's gradient, as in `Model.log_prob`.
            on_manifold: that the optimiser keeps the unitary leaves so, and Z may be taken as 1.
        """
        return self.log_prob(rows)

    @property
    def _circuits(self) -> list[Circuit]:
        """The distinct circuits whose variables are the columns of the rows."""
        return []

    def _groups(self) -> list[tuple[Circuit, Sequence[int]]]:
        """The circuits whose stacks are the first leaves, each with its components' numbers."""
        return []

    def _stored_circuits(self) -> list[tuple[Circuit, int]]:
        """For each component, the circuit in its record and its number of weights."""
        circuits = {number: circuit for circuit, numbers in self._groups() for number in numbers}
        return [(circuit, circuit.num_parameters) for _, circuit in sorted(circuits.items())]

    def _require_possible(self, rows: np.ndarray, numbers: np.ndarray, name: str) -> None:
        """Refuse a valid row that no weights allow. Errors call them rows `numbers` of `name`."""
        if self._circuits:
            require_rows_in_sectors(self._circuits, rows, numbers, name)

    def _require_learnable(self, rows: np.ndarray) -> None:
        """Refuse valid training rows from which only a useless model could come."""
        if self._circuits:
            require_covered(self._circuits[0].bases, rows)

    def _learning_rate(self, optimizer: str) -> float | None:
        """The default for a named optimiser, where the usual one does not suit."""
        return None

    def _split(self) -> tuple[Self, Self]:
        """`split`, for one model."""
        if self._circuits:
            require_precision(jax.tree.leaves(self)[0].dtype)
        pairs = [
            eqx.partition(value, False) if name in self._fixed_fields else split(value)
            for name, value in _fields(self).items()
        ]
        structure = eqx.tree_flatten_one_level(self)[1]
        trained = structure.unflatten([pair[0] for pair in pairs])
        return trained, structure.unflatten([pair[1] for pair in pairs])


def _fields(model: Trainable) -> dict[str, PyTree]:
    """The fields that are not static, in the order of the model's leaves."""
    names = [field.name for field in dataclasses.fields(model) if not field.metadata.get("static")]
    return {name: getattr(model, name) for name in names}


def is_model(node: object) -> TypeGuard[Trainable]:
    """Whether it follows the protocol."""
    return isinstance(node, Trainable)


def unitary_leaves(tree: PyTree) -> list[bool]:
    """For each leaf, whether a model in the tree calls it unitary."""
    flags = []
    for part in jax.tree.leaves(tree, is_leaf=is_model):
        flags += part.unitary_leaves() if is_model(part) else [False]
    return flags


def project(tree: Tree) -> Tree:
    """The tree with each model in it projected."""
    return jax.tree.map(lambda p: p.project() if is_model(p) else p, tree, is_leaf=is_model)


def split(tree: Tree) -> tuple[Tree, Tree]:
    """The arrays that are trained, and all the rest. `eqx.combine` joins them again."""
    parts, structure = jax.tree.flatten(tree, is_leaf=is_model)
    pairs = [p._split() if is_model(p) else eqx.partition(p, eqx.is_inexact_array) for p in parts]
    trained = structure.unflatten([pair[0] for pair in pairs])
    return trained, structure.unflatten([pair[1] for pair in pairs])


def largest_drift(tree: PyTree) -> float:
    """The largest entry of any WW† − I among the concrete unitary leaves, in double precision."""
    entries = [0.0]
    for leaf in compress(jax.tree.leaves(tree), unitary_leaves(tree)):
        stack = np.atleast_2d(np.asarray(leaf))
        stack = stack.reshape(-1, *stack.shape[-2:])
        for _, run in runs(stack, 1 + 2**20 // stack[0].size):  # which bounds the copies
            wide = run.mT if run.shape[1] > run.shape[2] else run
            wide = wide.astype(np.result_type(run, float))
            with np.errstate(over="ignore", invalid="ignore"):
                entries.append(np.abs(wide @ wide.conj().mT - np.eye(wide.shape[1])).max())
    return float(np.max(entries))


def is_fitted(tree: PyTree) -> bool:
    """Whether the circuits in it have other weights than the random ones that they began with."""
    parts = jax.tree.leaves(tree, is_leaf=lambda node: is_model(node) and bool(node._circuits))
    return not looks_random(jax.tree.leaves(list(filter(is_model, parts))))


def as_vector(weights: dict[int, Any], *leading: int) -> np.ndarray:
    """Weights by layer as one vector: row-major, in layer order. Their `leading` axes are kept."""
    return np.concatenate([array.reshape(*leading, -1) for array in jax.tree.leaves(weights)], -1)


def by_layer(circuit: Circuit, vectors: np.ndarray) -> dict[int, Any]:
    """Undo `as_vector`, with views."""
    weights = {}
    start = 0
    for layer in circuit.weight_shapes:
        arrays = []
        for shape in circuit.stored_shapes(layer):
            stop = start + math.prod(shape)
            arrays.append(vectors[..., start:stop].reshape(*vectors.shape[:-1], *shape))
            start = stop
        weights[layer] = tuple(arrays) if layer in circuit.blocks else arrays[0]
    return weights
