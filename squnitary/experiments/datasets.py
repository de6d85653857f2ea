"""The `data` section as training, validation and test rows."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from squnitary.experiments import sources
from squnitary.experiments.arrays import read_splits
from squnitary.experiments.config import Data
from squnitary.training import defaults
from squnitary.training.rows import Rows

_MOST_CHANNELS = 4  # a longer last axis is more likely the columns of channels that come first


@dataclass(frozen=True)
class Dataset:
    """Training, validation and test rows, each shaped (rows, variables).

    `fit` and `score` take the parts as they are, and `part.read()` gives one as an array. `shape`
    is the height and width of images, and `states` a named set's number of grey levels.
    """

    train: Rows
    validation: Rows | None
    test: Rows | None
    shape: tuple[int, int] | None
    states: int | None

    @property
    def num_variables(self) -> int:
        return self.train.source.shape[1]


def load_dataset(data: Data) -> Dataset:
    """Read, download or draw the rows that `data` describes, and split them.

    Raises:
        ValueError: A file cannot be read as rows, or has too few for the subset or the split.
        OSError: A file is missing, or a download fails.
    """
    arrays = _read(data)
    parts = {split: _flatten(array, split, arrays["train"]) for split, array in arrays.items()}
    rng = np.random.default_rng(data.seed)
    train = parts["train"]
    validation = parts.get("validation")
    if data.rows is not None:
        if data.rows > len(train):
            raise ValueError(f"data.rows is {data.rows}, but there are only {len(train)} rows.")
        train = train.sample(data.rows, rng)
    if validation is None or data.validation is not None:
        validation, train = train.split(_validation_rows(data.validation, len(train)), rng)
    if data.missing:
        train = _remove_values(train, data.missing, rng)
        validation = validation and _remove_values(validation, data.missing, rng)
    shape = _image_shape(data.shape, arrays["train"].shape[1:])
    states = sources.STATES.get(data.name or "")
    return Dataset(train, validation or None, parts.get("test"), shape, states)


def _read(data: Data) -> dict[str, np.ndarray]:
    if data.path is not None:
        arrays = read_splits(Path(data.path).expanduser())
    else:
        arrays = sources.named(str(data.name), data.rows)
    if data.test_path is not None:
        other = read_splits(Path(data.test_path).expanduser())
        arrays["test"] = other.get("test", other["train"])
    return arrays


def _flatten(array: np.ndarray, split: str, train: np.ndarray) -> Rows:
    name = "the training data" if split == "train" else f"the {split} data"
    if not array.size or not array.ndim:
        raise ValueError(f"There are no rows in {name}, whose shape is {array.shape}.")
    if math.prod(array.shape[1:]) != math.prod(train.shape[1:]):
        raise ValueError(f"Rows of {name} have shape {array.shape[1:]}, not {train.shape[1:]}.")
    return Rows.of(array.reshape(len(array), -1), name)


def _validation_rows(amount: float | None, rows: int) -> int:
    if amount is None:
        return defaults.validation_rows(rows)
    count = amount if isinstance(amount, int) else math.ceil(amount * rows)
    if count >= rows:
        raise ValueError(f"data.validation, {amount}, leaves none of the {rows} rows to train on.")
    return count


def _remove_values(rows: Rows, fraction: float, rng: np.random.Generator) -> Rows:
    values = rows.read().astype(np.promote_types(rows.source.dtype, np.float32))
    values[rng.random(values.shape, np.float32) < fraction] = np.nan
    return Rows.of(values, rows.name)


def _image_shape(given: tuple[int, ...] | None, row: tuple[int, ...]) -> tuple[int, int] | None:
    if given is not None and math.prod(given) != math.prod(row):
        raise ValueError(f"data.shape is {list(given)}, but a row has {math.prod(row)} values.")
    sides = given or [side for side in row if side > 1]  # without the axis of a single channel
    has_channels = len(sides) == 3 and sides[2] <= _MOST_CHANNELS
    return (sides[0], sides[1]) if given or len(sides) == 2 or has_channels else None
