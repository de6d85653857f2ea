"""One `.npz` file from which training goes on exactly as it would have, on any devices.

It holds a JSON header and the arrays of the training state: the unprojected weights, the
optimiser's state and the best model so far, all in the folded layout and without spare matrices.
The texts that identify a run are part of the format: a later release must write the same ones.
"""

import dataclasses
import hashlib
import time
import zipfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from squnitary.files import replacing
from squnitary.models import Mixture, Model
from squnitary.training import defaults
from squnitary.training.devices import Devices, fetch
from squnitary.training.history import History

FORMAT = "squnitary checkpoint"
VERSION = 1


class Position(msgspec.Struct):
    """How far a run has come. `skipped` is the count of the epoch under way."""

    history: History
    step: int = 0
    skipped: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0


class _Stamp(msgspec.Struct):
    format: str
    version: int


class _Header(_Stamp):
    identity: dict[str, str]
    start: list[float]
    position: Position


class Checkpoint:
    """The file of one run. `identity` describes its settings and data, `model` is the one given,
    and `shapes` is the training state of that model on one device.
    """

    def __init__(
        self, path: Path, identity: dict[str, str], model: Any, shapes: Any, devices: Devices
    ) -> None:
        self.path, self._devices = path, devices
        self._shapes = jax.tree.leaves(jax.eval_shape(_without_keys, shapes))
        layout = _hash([(leaf.shape, str(leaf.dtype)) for leaf in self._shapes])
        self._identity = {
            "model": _describe(model),
            **identity,
            "layout of the optimiser's state": layout,
        }
        self._start = _glimpse(model)
        self._due = time.monotonic() + defaults.CHECKPOINT_SECONDS
        path.parent.mkdir(parents=True, exist_ok=True)

    def is_due(self) -> bool:
        return self._devices.agree(time.monotonic() >= self._due)

    def save(self, position: Position, state: Any) -> None:
        began = time.monotonic()
        leaves = zip(jax.tree.leaves(_without_keys(state)), self._shapes, strict=True)
        arrays: dict[str, Any] = {
            f"state_{i}": fetch(leaf, like.shape) for i, (leaf, like) in enumerate(leaves)
        }
        if self._devices.leads:
            header = _Header(FORMAT, VERSION, self._identity, self._start, position)
            arrays["header"] = np.frombuffer(msgspec.json.encode(header), np.uint8)
            with replacing(self.path) as temporary, open(temporary, "wb") as file:
                np.savez(file, allow_pickle=False, **arrays)
        took = time.monotonic() - began
        self._due = began + max(defaults.CHECKPOINT_SECONDS, took / defaults.CHECKPOINT_SHARE)

    def exists(self) -> bool:
        found = self.path.exists()
        if self._devices.agree(found) != found:
            raise ValueError(f"Only some processes see {self.path}. Put it in a shared folder.")
        return found

    def load(self, fresh: Any) -> tuple[Position, Any]:
        """The saved position and state. `fresh` is a new state, placed on this run's devices."""
        self._refuse_another_run(header := self._header())
        leaves, structure = jax.tree.flatten(fresh)
        restored = [self._restore(i, leaf) for i, leaf in enumerate(leaves)]
        return header.position, structure.unflatten(restored)

    def _restore(self, index: int, fresh: jax.Array) -> jax.Array:
        # NumPy stores types that it does not know, such as bfloat16, as plain bytes.
        values = self._read(f"state_{index}").view(self._shapes[index].dtype)
        array = self._devices.refill(_without_keys(fresh), values)
        if _is_key(fresh):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(fresh))
        return array

    def _read(self, name: str) -> np.ndarray:
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open(f"{name}.npy") as entry:
                return np.lib.format.read_array(entry, allow_pickle=False)
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError):
            raise self._unreadable() from None

    def _header(self) -> _Header:
        text = self._read("header").tobytes()
        try:
            stamp = msgspec.json.decode(text, type=_Stamp)
            if stamp.format != FORMAT:
                raise self._unreadable()
            if stamp.version == VERSION:
                return msgspec.json.decode(text, type=_Header)
        except msgspec.DecodeError:
            raise self._unreadable() from None
        raise ValueError(
            f"{self.path} has checkpoint format {stamp.version}, and this squnitary reads format "
            f"{VERSION}. Resume it with the release that wrote it."
        )

    def _unreadable(self) -> ValueError:
        return ValueError(
            f"{self.path} is damaged, or is not a squnitary checkpoint. "
            "Choose another path, or delete the file to start again."
        )

    def _refuse_another_run(self, header: _Header) -> None:
        differences = [
            f"its {name} is {header.identity.get(name)}, not {value}"
            for name, value in self._identity.items()
            if header.identity.get(name) != value
        ]
        if not differences and not np.allclose(header.start, self._start, atol=1e-3):
            differences.append("it started from other weights")
        if differences:
            raise ValueError(
                f"{self.path} is the checkpoint of another run: {differences[0]}. "
                "Choose another path, or delete the file to start again."
            )


def _is_key(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _without_keys(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, tree)


def _describe(model: Model | Mixture) -> str:
    if isinstance(model, Mixture):
        return " + ".join(map(_describe, model.components))
    bases = {one: _hash([type(one).__name__, dataclasses.astuple(one)]) for one in set(model.bases)}  # type: ignore
    digest = _hash([model.circuit.layers, [bases[one] for one in model.bases], model.unitary])
    return f"{model.num_parameters} parameters in {np.dtype(model.dtype)} with hash {digest}"


def _glimpse(model: Any) -> list[float]:
    """A few weights. Unlike a hash, they still match after another machine's rounding."""
    flat: list[Any] = [np.ravel(np.asarray(weight)) for weight in jax.tree.leaves(model)]
    return [float(value) for row in flat for value in row[:: len(row) // 16 + 1].real]


def _hash(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
