"""Saving and loading models. docs/files.md describes the format."""

import json
import os
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from squnitary._compiler.lower.layout import layout_of
from squnitary.bases import Basis
from squnitary.circuit.ir import Circuit
from squnitary.models import Mixture, Model, archive, drift, records
from squnitary.models.archive import Archive, FileError

__all__ = ["FileError", "load", "read", "save"]

FORMAT = archive.Format(header_entry="squnitary", version=1)

_DRIFT = 32  # entries of WW† − I up to this many machine epsilons are rounding, and are kept


def save(model: Model | Mixture, path: str | os.PathLike[str], *, metadata: Any = None) -> None:
    """Write a model to one `.npz` file at exactly `path`, which is replaced only when it is whole.

    Unitary weights that have drifted are projected first, with a warning if that is far. Others
    load back bit for bit.

    Args:
        model: a `Model` or a `Mixture`.
        path: the file.
        metadata: any JSON data. `read` returns it.

    Raises:
        ValueError: for weights with NaN or infinity.
        TypeError: for metadata or a basis that JSON cannot hold.
    """
    if not isinstance(model, Model | Mixture):
        raise TypeError(f"save takes a Model or a Mixture first, not a {type(model).__name__}.")
    if not all(np.isfinite(stack).all() for stack in _stacks(model)):
        raise ValueError(f"The weights hold NaN or infinity, so {path} was not written.")
    drift.warn_if_far(model, "The weights", f"{path} gets their projection, another model.")
    model = _project_if_drifted(model)
    models = model.components if isinstance(model, Mixture) else (model,)
    places: dict[Circuit, int] = {}
    classes: dict[str, type[Basis]] = {}
    header = records.Header(
        models=[
            records.ModelRecord(
                places.setdefault(m.circuit, len(places)), m.unitary, _dtype_name(m)
            )
            for m in models
        ],
        circuits=[records.record_circuit(circuit, classes) for circuit in places],
        mixture=_dtype_name(model.amplitudes) if isinstance(model, Mixture) else None,
        metadata=None,
    )
    arrays = {f"weights_{i}": _flatten(each) for i, each in enumerate(models)}
    if isinstance(model, Mixture):
        arrays["amplitudes"] = np.asarray(model.amplitudes).ravel()
    content = msgspec.to_builtins(header) | {"metadata": _as_json(metadata)}
    archive.write(path, content, arrays, FORMAT)


def load(
    path: str | os.PathLike[str], *, bases: Iterable[type[Basis]] = (), dtype: Any = None
) -> Model | Mixture:
    """Read a file that `save` wrote, in this or an earlier release. No code in it is ever run.

    Args:
        path: the file. `FileError` says if it is truncated, foreign, newer or damaged.
        bases: your own basis classes, if the model uses any.
        dtype: converts the weights. By default they keep their dtype, and 64-bit weights are
            refused unless JAX has 64-bit types enabled.
    """
    return read(path, bases=bases, dtype=dtype)[0]


def read(
    path: str | os.PathLike[str], *, bases: Iterable[type[Basis]] = (), dtype: Any = None
) -> tuple[Model | Mixture, Any]:
    """As `load`, and also return the file's metadata."""
    classes = records.by_name(bases)
    with archive.opened(path, FORMAT) as file:
        header, circuits = _read_header(file, classes)
        models = [
            _read_model(file, f"weights_{i}", record, circuits[record.circuit], dtype)
            for i, record in enumerate(header.models)
        ]
        model = models[0] if header.mixture is None else _read_mixture(file, models, header.mixture)
    drift.warn_if_far(model, f"The weights in {path}", "Its probabilities will not sum to 1.")
    return model if dtype is None else _project_if_drifted(model), header.metadata


def _read_header(file: Archive, classes: records.Classes) -> tuple[records.Header, list[Circuit]]:
    content = file.header()
    try:
        header = msgspec.convert(content, records.Header)
        circuits = [records.restore_circuit(record, classes) for record in header.circuits]
    except records.UnknownBasisError as error:
        raise FileError(f"{file.path} {error}") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise file.damaged(f"its header describes no circuit ({error})") from error
    if not header.models or (header.mixture is None and len(header.models) > 1):
        raise file.damaged(f"its header lists {len(header.models)} models")
    if not all(0 <= record.circuit < len(circuits) for record in header.models):
        raise file.damaged("its header lists a model without a circuit")
    return header, circuits


def _read_model(
    file: Archive, name: str, record: records.ModelRecord, circuit: Circuit, dtype: Any
) -> Model:
    stored = np.dtype(record.dtype)
    wanted = stored if dtype is None else np.dtype(dtype)
    if jax.dtypes.canonicalize_dtype(wanted) != wanted:
        raise ValueError(
            f"{file.path} cannot be loaded as {wanted} while JAX is limited to 32 bits. Call "
            'jax.config.update("jax_enable_x64", True) first, or accept the rounding with '
            f'sq.load(path, dtype="{jax.dtypes.canonicalize_dtype(wanted)}").'
        )
    if stored.kind == "c" and wanted.kind != "c":
        raise ValueError(f"{file.path} has complex weights, so dtype cannot be {wanted}.")
    flat = _read_finite(file, name, record.dtype, circuit.num_parameters)
    weights = {}
    start = 0
    for index, (rows, columns) in circuit.weight_shapes.items():
        weights[index] = flat[start : start + rows * columns].reshape(rows, columns)
        start += rows * columns
    return Model.from_layer_weights(circuit, weights, unitary=record.unitary, dtype=wanted)


def _read_mixture(file: Archive, models: list[Model], dtype: str) -> Mixture:
    amplitudes = _read_finite(file, "amplitudes", dtype, len(models))[None]
    mixture = Mixture(models)
    amplitudes = jnp.asarray(amplitudes.astype(mixture.amplitudes.dtype))
    return eqx.tree_at(lambda m: m.amplitudes, mixture, amplitudes)


def _read_finite(file: Archive, name: str, dtype: str, size: int) -> np.ndarray:
    values = file.array(name, dtype, size)
    if not np.isfinite(values).all():
        raise file.damaged(f"entry {name!r} holds NaN or infinity")
    return values


def _flatten(model: Model) -> np.ndarray:
    weights = model.layer_weights()
    return np.concatenate([weights[index].ravel() for index in model.circuit.weight_shapes])


def _project_if_drifted(model: Model | Mixture) -> Model | Mixture:
    """The model itself, unless it is unitary and has drifted from the manifold."""
    drifted = model.unitary and any(map(_has_drifted, _stacks(model)))
    return model.project() if drifted else model


def _stacks(model: Model | Mixture) -> list[np.ndarray]:
    """The stacks of matrices, without the spare ones that sharding appends."""
    if isinstance(model, Mixture):
        below = (stack for component in model.components for stack in _stacks(component))
        return [np.asarray(model.amplitudes)[None], *below]
    return layout_of(model.circuit).without_spares([np.asarray(stack) for stack in model.weights])


def _has_drifted(stack: np.ndarray) -> bool:
    precise = np.result_type(stack.dtype, np.float64)
    return drift.measure(stack, precise) > _DRIFT * np.finfo(stack.dtype).eps


def _dtype_name(typed: Any) -> Any:
    return np.dtype(typed.dtype).name


def _as_json(metadata: Any) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biufU":
            return value.tolist()
        raise TypeError(f"it holds a {type(value).__name__}")

    try:
        return json.loads(json.dumps(metadata, default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"metadata must be JSON data, but {error}.") from error
