"""Saving and loading models, through their `record` and `from_record`.

A built-in model's record is `CircuitWeights`, which is a file of version 1 or 2. Any other record
is a dictionary of fields, in which such models may lie. docs/files.md describes the format.
"""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, get_args

import jax
import msgspec
import numpy as np
from jax.typing import DTypeLike

from squnitary._checks import require_choice
from squnitary.bases import Basis
from squnitary.circuit.ir import Circuit
from squnitary.layers import SumKind
from squnitary.models import Mixture, Model, SequenceModel, archive, records
from squnitary.models.archive import Archive, FileError
from squnitary.models.protocol import FAR, CircuitWeights, Trainable, is_model, largest_drift
from squnitary.models.records import Json

__all__ = ["FileError", "load", "read", "save"]

FORMAT = archive.Format(header_entry="squnitary", version=3)

_ROUNDING = 32  # entries of WW† − I up to this many machine epsilons are rounding, and are kept


def save(model: Trainable, path: str | os.PathLike[str], *, metadata: Json = None) -> None:
    """Write a model to one `.npz` file at exactly `path`, which is replaced only when it is whole.

    Unitary weights that have drifted a little are projected first. All others load back bit for
    bit.

    Args:
        model: a `Model`, a `Mixture`, a `SequenceModel`, or a `Trainable` of your own.
        path: the file.
        metadata: any JSON data. `read` returns it.

    Raises:
        ValueError: for weights with NaN or infinity, or with a layer of zeros.
        TypeError: for metadata or a class of yours that JSON cannot hold.

    Example:
        >>> sq.save(model, "model.npz", metadata={"columns": ["height", "weight"]})
    """
    if not is_model(model):
        raise TypeError(
            "save takes a Model or a Mixture first, or another subclass of sq.models.Trainable, "
            f"not a {type(model).__name__}."
        )
    writer = _Writer()
    try:
        header = writer.model(_without_slight_drift(model), "")
    except ValueError as error:
        raise ValueError(f"{path} was not written: {error}.") from None
    content = msgspec.to_builtins(header) | {"metadata": _as_json(metadata)}
    archive.write(path, content, writer.arrays, FORMAT._replace(version=writer.version))


def load(
    path: str | os.PathLike[str],
    *,
    bases: Iterable[type[Basis]] = (),
    sums: Iterable[type[SumKind]] = (),
    models: Iterable[type[Trainable]] = (),
    dtype: DTypeLike | None = None,
) -> Any:
    """Read the model that `save` wrote, in this or an earlier release. No code in it is ever run.

    Args:
        path: the file.
        bases, sums, models: your own classes of basis, of sum and of model, if it uses any.
        dtype: converts the circuits' weights. By default they keep their dtype, and 64-bit weights
            are refused unless JAX has 64-bit types enabled.

    Raises:
        FileError: if the file is truncated, foreign, newer or damaged, or needs another class.

    Example:
        >>> model = sq.load("model.npz")
    """
    return read(path, bases=bases, sums=sums, models=models, dtype=dtype)[0]


def read(
    path: str | os.PathLike[str],
    *,
    bases: Iterable[type[Basis]] = (),
    sums: Iterable[type[SumKind]] = (),
    models: Iterable[type[Trainable]] = (),
    dtype: DTypeLike | None = None,
) -> tuple[Any, Json]:
    """As `load`, with its arguments and errors, and also return the file's metadata.

    Example:
        >>> model, metadata = read("model.npz")
    """
    classes = records.by_name(bases=bases, sums=sums, models=models)
    if dtype is not None:
        require_choice("dtype", np.dtype(dtype).name, get_args(records.Dtype))
    with archive.opened(path, FORMAT) as file:
        header = file.header()
        try:
            model = _Reader(file, classes, dtype).model(header, "")
        except records.UnknownClassError as error:
            raise FileError(f"{file.path} {error}") from error
        except (FileError, _DtypeError):
            raise
        except (ValueError, TypeError, RecursionError) as error:
            raise file.damaged(f"it describes no circuit or model ({error})") from error
    return model if dtype is None else _without_slight_drift(model), header.get("metadata")


class _DtypeError(ValueError):
    """The file is sound, but its weights cannot have the dtype that is asked for."""


@dataclass
class _Writer:
    """Turns models into JSON data, and collects their arrays and classes.

    `version` is the earliest that has all that was written. Earlier releases would ignore the rest.
    """

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    classes: records.Classes = field(default_factory=dict)
    version: int = 1

    def model(self, model: Trainable, prefix: str) -> Json:
        """The names of its arrays begin with `prefix`, which is the path of fields down to it."""
        record = model.record()
        if isinstance(record, CircuitWeights):
            return self._circuit_weights(record, prefix)
        self.version = 3
        fields = {name: self._value(value, f"{prefix}{name}") for name, value in record.items()}
        return {"type": records.record_class(type(model), fields, self.classes)}

    def _value(self, value: object, place: str) -> Json:
        if is_model(value):
            return {"model": self.model(value, f"{place}.")}
        if isinstance(value, Circuit):
            return {"circuit": records.record_circuit(value, self.classes)}
        if isinstance(value, tuple):
            return [self._value(item, f"{place}.{number}") for number, item in enumerate(value)]
        if isinstance(value, jax.Array | np.ndarray) and value.dtype.kind in "biufc":
            self.arrays[f"field.{place}"] = _finite(np.ravel(np.asarray(value)), place)
            return {"array": value.dtype.name, "shape": value.shape}
        return records.record_value(value, f"the field {place}", self.classes)

    def _circuit_weights(self, record: CircuitWeights, prefix: str) -> records.Header:
        _require_sound(record)
        places: dict[Circuit, int] = {}
        models = []
        for circuit, vector in zip(record.circuits, record.vectors, strict=True):
            self.arrays[f"{prefix}weights_{len(models)}"] = vector
            place = places.setdefault(circuit, len(places))
            models.append(records.ModelRecord(place, record.unitary, _dtype_name(vector)))
        mixture = None
        if record.amplitudes is not None:
            self.arrays[f"{prefix}amplitudes"] = record.amplitudes
            mixture = _dtype_name(record.amplitudes)
        if record.exponents or record.sequence_width or any(c.charges or c.blocks for c in places):
            self.version = max(self.version, 2)
        circuits = [records.record_circuit(circuit, self.classes) for circuit in places]
        return records.Header(circuits, models, mixture, record.exponents, record.sequence_width)


@dataclass
class _Reader:
    """Undoes `_Writer`. It raises a ValueError or a TypeError where the contents make no sense."""

    file: Archive
    classes: records.Classes
    dtype: DTypeLike | None

    def model(self, content: Json, prefix: str) -> Trainable:
        if "type" not in content:
            return self._built_in(msgspec.convert(content, records.Header), prefix)
        record = msgspec.convert(content["type"], records.ClassRecord)
        kind = records.restore_class(record, self.classes, "models")
        fields = record.fields.items()
        return kind.from_record({key: self._value(value, prefix + key) for key, value in fields})

    def _value(self, content: Json, place: str) -> object:
        match content:
            case {"model": model}:
                return self.model(model, f"{place}.")
            case {"circuit": circuit}:
                circuit = msgspec.convert(circuit, records.CircuitRecord)
                return records.restore_circuit(circuit, self.classes)
            case [*items]:
                return tuple(self._value(item, f"{place}.{n}") for n, item in enumerate(items))
            case {"array": dtype, "shape": shape}:
                vector = self.file.array(f"field.{place}", dtype, math.prod(shape))
                array = _finite(vector, place).reshape(shape)
                # JAX would round 64-bit numbers unless it has them, so those stay in NumPy.
                fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
                return jax.device_put(array) if fits else array
        return records.restore_value(content, self.classes)

    def _built_in(self, header: records.Header, prefix: str) -> Trainable:
        distinct = [records.restore_circuit(record, self.classes) for record in header.circuits]
        count = len(header.models)
        if not all(0 <= record.circuit < len(distinct) for record in header.models):
            raise ValueError("its header lists a model without a circuit")
        if len({(record.unitary, record.dtype) for record in header.models}) != 1:
            raise ValueError("its header must list models that are alike in unitary and dtype")
        is_mixture = header.mixture is not None and header.sequence_width is None
        if (count > 1 and not is_mixture) or len(header.exponents or header.models) != count:
            raise ValueError(f"its header lists {count} models, which the rest of it contradicts")
        first = header.models[0]
        wanted = self._wanted_dtype(np.dtype(first.dtype))
        circuits = [distinct[record.circuit] for record in header.models]
        sizes = {circuit: sum(_layer_sizes(circuit, header.sequence_width)) for circuit in distinct}
        vectors = [
            self.file.array(f"{prefix}weights_{n}", first.dtype, sizes[circuit]).astype(
                wanted, copy=False
            )
            for n, circuit in enumerate(circuits)
        ]
        amplitudes = None
        if is_mixture:
            amplitudes = self.file.array(f"{prefix}amplitudes", str(header.mixture), count)
        extras = amplitudes, header.exponents, header.sequence_width
        record = CircuitWeights(circuits, vectors, first.unitary, *extras)
        _require_sound(record)
        kind = SequenceModel if header.sequence_width else Mixture if is_mixture else Model
        model = kind.from_record(record)
        # A model drops the weights that its charges forbid, and `save` never writes any.
        has_charges = any(circuit.charges for circuit in distinct)
        if has_charges and not all(map(np.array_equal, model.record().vectors, vectors)):
            raise ValueError("its weights join units of different charges")
        return model

    def _wanted_dtype(self, stored: np.dtype) -> np.dtype:
        path = self.file.path
        wanted = stored if self.dtype is None else np.dtype(self.dtype)
        if jax.dtypes.canonicalize_dtype(wanted) != wanted:
            raise _DtypeError(
                f"{path} cannot be loaded as {wanted} while JAX is limited to 32 bits. Call "
                'jax.config.update("jax_enable_x64", True) first, or accept the rounding with '
                f'sq.load(path, dtype="{jax.dtypes.canonicalize_dtype(wanted)}").'
            )
        if stored.kind == "c" and wanted.kind != "c":
            raise _DtypeError(f"{path} has complex weights, so dtype cannot be {wanted}.")
        return wanted


def _layer_sizes(circuit: Circuit, sequence_width: int | None) -> list[int]:
    """The lengths of the consecutive arrays in a component's vector."""
    if sequence_width is not None:
        return [sequence_width, circuit.bases[0].size * sequence_width**2]
    layers = circuit.weight_shapes
    return [math.prod(shape) for layer in layers for shape in circuit.stored_shapes(layer)]


def _require_sound(record: CircuitWeights) -> None:
    """Raise a ValueError for weights with which every answer would be NaN."""
    starts = {
        circuit: np.cumsum([0, *_layer_sizes(circuit, record.sequence_width)[:-1]])
        for circuit in set(record.circuits)
    }
    vectors = [(vector, starts[circuit]) for circuit, vector in zip(*record[:2], strict=True)]
    if record.amplitudes is not None:
        vectors.append((record.amplitudes, np.zeros(1, int)))
    for vector, firsts in vectors:
        if not np.logical_or.reduceat(_finite(vector, "the weights") != 0, firsts).all():
            raise ValueError("one of the weights is zero throughout, so no row has a probability")


def _dtype_name(array: np.ndarray) -> Json:
    return array.dtype.name


def _finite(array: np.ndarray, place: str) -> np.ndarray:
    if not np.isfinite(array).all():
        raise ValueError(f"there is NaN or infinity in {place}")
    return array


def _without_slight_drift(model: Trainable) -> Trainable:
    """Projected, unless its drift is only rounding, or so far that this would be another model."""
    if not any(model.unitary_leaves()):
        return model
    dtype = jax.tree.leaves(model)[model.unitary_leaves().index(True)].dtype
    has_drifted = _ROUNDING * np.finfo(dtype).eps < largest_drift(model) <= FAR
    return model.project() if has_drifted else model


def _as_json(metadata: object) -> Json:
    def plain(value: object) -> Json:
        if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
            return value.tolist()
        raise TypeError(f"it holds a {type(value).__name__}")

    try:
        return json.loads(json.dumps(metadata, default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"metadata must be JSON data, but {error}.") from error
