"""The model that an experiment starts from. What a basis leaves out is measured on the data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from msgspec import Struct, structs

import squnitary as sq
from squnitary.experiments import config
from squnitary.experiments.datasets import Dataset
from squnitary.models import Trainable
from squnitary.training.rows import Rows
from squnitary.training.settings import START_VALUES

MARGIN = 0.1  # an interval passes the data's range by this fraction of it at each end
MAX_INFERRED_STATES = 2**16


def new_model(given: config.Model, data: Dataset, key: jax.Array) -> Trainable:
    """Compile the `model` section for the data. A list of graphs gives a mixture."""
    options = structs.asdict(given)
    graph = options.pop("graph")
    inputs = make_bases(options.pop("basis"), data)
    if isinstance(graph, config.TiedChain):
        return sq.SequenceModel(inputs[0], width=options["width"], dtype=given.dtype, key=key)
    if given.sums is not None:
        kind = sq.layers.BUILT_IN[config.kind_of(given.sums)]
        options["sums"] = kind(**structs.asdict(given.sums))
    del options["generated"]
    # The other keys are options of `sq.compile`, where None leaves its default.
    options = {name: value for name, value in options.items() if value is not None}
    graphs = graph if isinstance(graph, list) else [graph]
    components = [
        sq.compile(_graph(section, data), inputs, key=subkey, **options)
        for section, subkey in zip(graphs, jax.random.split(key, len(graphs)), strict=True)
    ]
    return sq.Mixture(components) if isinstance(graph, list) else components[0]


def saved_model(start: config.Start, key: jax.Array) -> Trainable:
    """Load the model of the `start` section, and narrow or widen it if the section says so."""
    model = sq.load(Path(start.path).expanduser())
    if start.compress is not None:
        model, _ = sq.compress(model, start.compress)
    if start.grow is None:
        return model
    return sq.grow(model, start.grow, input_width=start.grow_inputs, key=key)


def start_rows(data: Dataset, seed: int) -> np.ndarray:
    """As many training rows as `fit` would start a model from."""
    count = max(1, START_VALUES // data.num_variables)
    return data.train.sample(count, np.random.default_rng(seed)).read()


def _graph(given: Struct, data: Dataset) -> sq.regions.RegionGraph:
    kind = config.kind_of(given)
    options = structs.asdict(given)
    if kind == "file":
        return sq.regions.load(Path(options["path"]).expanduser())
    if kind == "chow_liu":
        return sq.regions.chow_liu(start_rows(data, options["seed"]), **options)
    make = getattr(sq.regions, kind)
    if kind not in config.IMAGE_GRAPHS:
        return make(data.num_variables, **options)
    if data.shape is None:
        raise ValueError("model.graph is for images. Give data.shape as [height, width].")
    return make(*data.shape, channels=data.num_variables // math.prod(data.shape), **options)


def make_bases(given: Struct | list[Struct], data: Dataset) -> list[sq.bases.Basis]:
    """One basis for each variable, from one for each, one for each channel, or one for all.

    A basis is measured on all its columns together, but for `from_data`. A single one counts for
    each channel of YCoCg, since those have different ranges.
    """
    channels = data.num_variables // math.prod(data.shape or [data.num_variables])
    if not isinstance(given, list):
        is_own = config.kind_of(given) == "from_data"
        given = [given] * (
            data.num_variables if is_own else channels if data.color == "ycocg" else 1
        )
    elif len(given) not in (data.num_variables, channels if channels > 1 else None):
        raise ValueError(
            f"model.basis lists {len(given)} bases for {data.num_variables} variables. "
            "Give one basis, one per variable, or for images one per channel."
        )
    bases = [_Columns(data, slice(v, None, len(given))).basis(one) for v, one in enumerate(given)]
    return bases * (data.num_variables // len(given))


@dataclass(frozen=True)
class _Columns:
    """The values of some columns, pooled.

    Limits cover the validation rows too, which must have a likelihood. Histograms do not.
    """

    data: Dataset
    columns: slice

    def values(self, *parts: Rows | None) -> Iterator[np.ndarray]:
        """The finite values of these columns, a block at a time."""
        for part in filter(None, parts):
            for block in Rows(part.source[:, self.columns], part.index, part.name).blocks():
                values = block.read().astype(float)
                yield values[np.isfinite(values)]

    @cached_property
    def limits(self) -> tuple[float, float]:
        low = math.inf
        high = -math.inf
        for values in self.values(self.data.train, self.data.validation):
            low = values.min(initial=low)
            high = values.max(initial=high)
        if low > high:
            raise ValueError("A basis has no observed value to take its range from. State it.")
        return float(low), float(high)

    def states(self) -> int:
        if self.data.color == "ycocg":
            return sq.images.YCOCG_STATES[self.columns.start % 3]
        states = self.data.states or max(int(self.limits[1]), 0) + 1
        if states > MAX_INFERRED_STATES:
            raise ValueError(
                f"The data's largest value, {self.limits[1]:g}, is not likely to be a category. "
                "Choose a continuous model.basis, or state model.basis.states."
            )
        return states

    def histogram(self, states: int) -> tuple[float, ...]:
        counts = np.ones(states)  # a cosine basis needs a positive mass for each state
        for values in self.values(self.data.train):
            counts += np.bincount(values.clip(0, states - 1).astype(int), minlength=states)
        return tuple(counts.tolist())

    def basis(self, given: Struct) -> sq.bases.Basis:
        """The basis of a section, with what that leaves out measured on these columns."""
        fields = structs.asdict(given)
        if config.kind_of(given) == "from_data":
            values = np.concatenate(list(self.values(self.data.train)))
            try:
                return sq.bases.from_data(values[:, None], **fields)[0]
            except ValueError:
                raise ValueError(
                    f"from_data needs two different values in column {self.columns.start}."
                ) from None
        for name, value in fields.items():
            if name == "masses" and isinstance(value, str):
                fields[name] = self.histogram(fields["states"]) if value == "histogram" else None
            elif value is None:
                fields[name] = self.states() if name == "states" else self.measured(name, fields)
        return sq.bases.BUILT_IN[config.kind_of(given)](**fields)

    def measured(self, name: str, fields: dict[str, Any]) -> float:
        """A field of a continuous basis, given its earlier ones."""
        least, most = self.limits
        if name == "scale":  # the last Hermite function turns at √(2 size − 1), and decays beyond
            radius = max(most - fields["center"], fields["center"] - least) or 1.0
            return radius / math.sqrt(2 * fields["size"] - 1)
        margin = MARGIN * (most - least) or 1.0
        return {"low": least - margin, "high": most + margin, "center": (least + most) / 2}[name]
