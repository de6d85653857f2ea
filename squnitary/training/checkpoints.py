"""One file from which training goes on exactly as it would have, on any devices.

It is an archive like a model file, and docs/files.md describes it. The texts that identify a run
are part of the format: a later release must write the same ones.
"""

import hashlib
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import optax

from squnitary._compiler.devices import Devices, fetch
from squnitary.circuit import Circuit
from squnitary.circuit.charges import Charges
from squnitary.models import Model, archive, records
from squnitary.models.protocol import CircuitWeights, PyTree, is_model
from squnitary.training import stored_state
from squnitary.training.history import Position
from squnitary.training.settings import CHECKPOINT_FRACTION, CHECKPOINT_SECONDS

FORMAT = archive.Format(header_entry="checkpoint", version=2)
_FINGERPRINT_MATRICES = 64
_REMEDY = "Choose another path, or delete the file to start again."


class _Header(msgspec.Struct):
    identity: dict[str, str]
    start: list[float]  # a fingerprint of the model that the run was given
    position: Position
    loss: float | None = None  # that model's, if the loss is the user's own


class AnotherRunError(ValueError):
    """The file is a checkpoint, but of a run with another model, other data or other options."""


@dataclass
class Checkpoint:
    """The file of one run: when to write it, and whether it is this run's.

    Attributes:
        path: the file.
        identity: texts that describe the run's settings and data.
        model: the trained arrays of the model that the run was given.
        loss: their value under a loss that is known only by its values.
        devices: of the run. Only the leading process writes.
    """

    path: Path
    identity: dict[str, str]
    model: PyTree
    loss: float | None
    devices: Devices

    def __post_init__(self) -> None:
        self._identity = {"model": _describe(self.model), **self.identity}
        self._start = _fingerprint(self.model)
        self._due = time.monotonic() + CHECKPOINT_SECONDS
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def exists(self) -> bool:
        exists = self.path.exists()
        if self.devices.agree(exists) != exists:
            raise ValueError(f"Only some processes see {self.path}. Put it in a shared folder.")
        return exists

    def is_due(self) -> bool:
        return self.devices.agree(time.monotonic() >= self._due)

    def save(self, position: Position, state: PyTree) -> None:
        """Every process must make the call."""
        began = time.monotonic()
        arrays = self._arrays(position, state)
        if self.devices.leads:
            header = msgspec.to_builtins(_Header(self._identity, self._start, position, self.loss))
            archive.write(self.path, header, arrays, FORMAT)
        took = time.monotonic() - began
        self._due = began + max(CHECKPOINT_SECONDS, took / CHECKPOINT_FRACTION)

    @contextmanager
    def opened(self) -> Iterator[tuple[Position, archive.Archive]]:
        """The saved position, and the file to read the state from, if it is this run's."""
        with self._naming_damage(), archive.opened(self.path, FORMAT) as file:
            yield self._checked(file.header(), self._identity, self._start), file

    def _arrays(self, position: Position, state: PyTree) -> dict[str, np.ndarray]:
        """The entries of the file. What is no array goes into `position.feed`."""
        raise NotImplementedError

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (archive.NewerFormatError, AnotherRunError):
            raise
        except (*archive.UNREADABLE, KeyError, msgspec.ValidationError) as error:
            message = f"{self.path} is damaged, or is not a squnitary checkpoint. {_REMEDY}"
            raise ValueError(message) from error

    def _checked(self, content: dict, identity: dict[str, str], start: list[float]) -> Position:
        header = msgspec.convert(content, _Header)
        differences = [
            f"its {name} is {header.identity.get(name, 'absent')}, not {value}"
            for name, value in (dict.fromkeys(header.identity, "absent") | identity).items()
            if header.identity.get(name, "absent") != value
        ]
        if not differences and not np.allclose(header.start, start, atol=1e-3):
            differences.append("it started from other weights")
        losses = header.loss or 0, self.loss or 0
        if not math.isclose(*losses, rel_tol=1e-4, abs_tol=1e-6):
            differences.append(f"its loss began at {losses[0]:.6g}, not {losses[1]:.6g}")
        for difference in differences[:1]:
            finding = f"{self.path} is the checkpoint of another run: {difference}."
            raise AnotherRunError(f"{finding} {_REMEDY}")
        return header.position


@dataclass
class DescentCheckpoint(Checkpoint):
    """Its state is ((model, optimiser's state), best model). `init` makes the optimiser's."""

    init: optax.TransformInitFn

    def __post_init__(self) -> None:
        super().__post_init__()
        self._shapes = self._shapes_of(self.model)
        sizes = _sizes(stored_state.entries(self._blank(), self.model))
        text = f"{sum(sizes)} bytes in {len(sizes)} arrays"
        self._identity["size of the optimiser's state"] = text

    def load(self, fresh: PyTree) -> tuple[Position, PyTree]:
        """The saved position and state. `fresh` is a new state, placed on this run's devices."""
        state = self._blank()
        entries = list(stored_state.entries(state, self.model))
        if stored_state.is_format_1(self.path):
            position, vectors = self._read_format_1()
            _fill(entries, vectors)
        else:
            with self.opened() as (position, file):
                sizes = enumerate(_sizes(entries))
                _fill(entries, (file.array(f"state_{n}", "uint8", size) for n, size in sizes))
        return position, jax.tree.map(self._place, fresh, state)

    def _read_format_1(self) -> tuple[Position, Iterator[np.ndarray]]:
        """The position, and the vectors that format 2 would hold."""
        model = stored_state.unstacked(self.model)
        stored = stored_state.Format1(self.path, self._shapes_of(model), self.identity["optimizer"])
        with self._naming_damage():
            identity = self.identity | stored.identity(model)
            header = stored_state.format_1_header(self.path)
            position = self._checked(header, identity, stored.fingerprint(model))
            return position, map(np.concatenate, stored_state.entries(stored.state(), model))

    def _arrays(self, position: Position, state: PyTree) -> dict[str, np.ndarray]:
        on_host = jax.tree.map(
            lambda a, like: fetch(a, like.shape), _without_keys(state), self._shapes
        )
        entries = enumerate(stored_state.entries(on_host, self.model))
        return {f"state_{number}": np.concatenate(pieces) for number, pieces in entries}

    def _shapes_of(self, model: PyTree) -> PyTree:
        """Of the state on one device, where no stack has spare matrices."""
        return jax.eval_shape(
            lambda given: _without_keys(((given, self.init(given)), given)), model
        )

    def _blank(self) -> PyTree:
        return jax.tree.map(lambda like: np.empty(like.shape, like.dtype), self._shapes)

    def _place(self, fresh: jax.Array, values: np.ndarray) -> jax.Array:
        array = self.devices.refill(_without_keys(fresh), values)
        if _is_key(fresh):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(fresh))
        return array


class SweepCheckpoint(Checkpoint):
    """Its state is a model, whose widths and charges may differ from those of the given one."""

    def load(self) -> tuple[Position, Model]:
        with self.opened() as (position, file):
            layers = [records.restore_layer(layer, {}) for layer in position.feed["layers"]]
            charges = msgspec.convert(position.feed["charges"], Charges | None)
            circuit = Circuit(layers, self.model.bases, charges)
            vector = file.array("weights", self.model.dtype.name, circuit.num_parameters)
            return position, Model.from_record(CircuitWeights([circuit], [vector], True))

    def _arrays(self, position: Position, state: Model) -> dict[str, np.ndarray]:
        layers = [records.record_layer(layer, {}) for layer in state.circuit.layers]
        position.feed |= {"layers": layers, "charges": state.circuit.charges}
        return {"weights": state.record().vectors[0]}


def identity_of(path: Path) -> dict[str, str]:
    """That of the run that wrote a checkpoint. Empty if there is no such file, or it is damaged."""
    with suppress(*archive.UNREADABLE, KeyError, msgspec.ValidationError):
        if stored_state.is_format_1(path):
            return msgspec.convert(stored_state.format_1_header(path), _Header).identity
        with archive.opened(path, FORMAT) as file:
            return msgspec.convert(file.header(), _Header).identity
    return {}


def _sizes(entries: Iterable[list[np.ndarray]]) -> list[int]:
    return [sum(map(len, pieces)) for pieces in entries]


def _fill(entries: list[list[np.ndarray]], vectors: Iterator[np.ndarray]) -> None:
    """Copy each stored vector into its pieces."""
    for pieces, vector in zip(entries, vectors, strict=True):
        for piece, end in zip(pieces, np.cumsum(list(map(len, pieces))), strict=True):
            piece[:] = vector[end - len(piece) : end]


def _is_key(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _without_keys(tree: PyTree) -> PyTree:
    """An optimiser may hold a random key, which is stored as its integers."""
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)


def _describe(model: PyTree) -> str:
    """The text of a model: of each circuit in it, or else of the shapes of its arrays."""

    def has_circuits(node: object) -> bool:
        return is_model(node) and bool(node._stored_circuits())

    def hashed(text: bytes) -> str:
        return f"with hash {hashlib.sha256(text).hexdigest()[:16]}"

    if not has_circuits(model):
        parts = [
            _describe(part) if has_circuits(part) else f"{part.dtype}{list(part.shape)}"
            for part in jax.tree.leaves(model, is_leaf=has_circuits)
        ]
        count = sum(leaf.size for leaf in jax.tree.leaves(model))
        return f"a module of {count} parameters {hashed(', '.join(parts).encode())}"
    components = model._stored_circuits()
    texts = {}
    for circuit, count in set(components):
        record = msgspec.json.encode([records.identify_circuit(circuit), model.unitary])
        texts[circuit] = f"{count} parameters in {np.dtype(model.dtype)} {hashed(record)}"
    return " + ".join(texts[circuit] for circuit, _ in components)


def _fingerprint(model: PyTree) -> list[float]:
    """A few weights. Unlike a hash, they still match after another machine's rounding."""
    leaves = [np.atleast_1d(leaf) for leaf in jax.tree.leaves(model)]
    matrices = stored_state.matrices_of(model)
    chosen = matrices[:: len(matrices) // _FINGERPRINT_MATRICES + 1]
    entries = [leaves[leaf][member].ravel() for leaf, member, _ in chosen if leaves[leaf].size]
    return [float(row[index].real) for row in entries for index in (0, len(row) // 2)]
