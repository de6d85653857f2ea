"""A fitted table: its columns, the circuit over them, and every query in the table's own terms."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import msgspec
import numpy as np
import pandas as pd
from scipy.special import softmax

from squnitary.bases import Categorical
from squnitary.models import Mixture, files
from squnitary.tables.columns.cells import filled
from squnitary.tables.columns.kinds import Categories, Column, Numbers
from squnitary.tables.files.reading import with_text_names
from squnitary.tables.fitting import padding
from squnitary.tables.model import inquiry, marginals
from squnitary.tables.model.calibration import model_level
from squnitary.tables.model.evidence import (
    MAX_CELLS,
    Evidence,
    blocks,
    is_range,
    modelled,
    parse_range,
    range_levels,
    variables,
)

_VERSION = 1

Reader = Callable[[Categories | Numbers, np.ndarray], np.ndarray]


class _Metadata(msgspec.Struct):
    version: int
    columns: tuple[Column, ...]
    missing: tuple[str, ...] | None = None
    calibration: tuple[float, ...] | None = None


@dataclass(frozen=True, eq=False, repr=False)
class TableModel:
    """The joint distribution of a table's columns. Data frames are matched to it by column name.

    `given` maps a column to a value, or to a (low, high) range that includes its ends; None leaves
    an end open. `missing` holds the spellings of a hole that the command line was told about.
    `calibration` corrects the levels of `intervals`.
    """

    columns: tuple[Column, ...]
    mixture: Mixture
    missing: tuple[str, ...] | None = None
    calibration: tuple[float, ...] | None = None

    def log_prob(self, frame: pd.DataFrame) -> np.ndarray:
        """The log probability or density of each row's observed cells, in the columns' units."""
        evidence = Evidence.of_rows(self.columns, with_text_names(frame))
        return inquiry.log_probabilities(self._padded, evidence)

    def impute(
        self, frame: pd.DataFrame, method: Literal["mean", "median", "draw"] = "mean", seed: int = 0
    ) -> pd.DataFrame:
        """A copy with its holes filled. "mean" and "median" give a category its likeliest label."""
        if method not in ("mean", "median", "draw"):
            raise ValueError(f"method must be 'mean', 'median' or 'draw', not {method!r}.")
        result = with_text_names(frame).copy()
        holes = result.isna()
        if method == "draw":
            evidence, rows = self._incomplete(result)
            rng = np.random.default_rng(seed)
            drawn = self._decode(inquiry.complete(self._padded, evidence[rows], rng), {}, rng)
            names = [column.name for column in self.variables]
            values = {name: drawn.loc[holes[name].to_numpy()[rows], name] for name in names}
        else:
            guesses = self._per_hole(result, lambda c, p: marginals.best_guess(c, p, method))
            values = {c.name: c.decode(found) for c, found in guesses}
        for column in self.columns:
            if isinstance(column, Categories) and column.kind == "constant":
                count = np.count_nonzero(holes[column.name]) if column.name in holes else 0
                values[column.name] = column.decode(np.zeros(count, int))
        for name, found in values.items():
            if len(found):
                result[name] = filled(result.loc[:, name], holes[name].to_numpy(), found)
        return result.set_axis(frame.columns, axis=1)

    def intervals(self, frame: pd.DataFrame, level: float = 0.9) -> pd.DataFrame:
        """How sure each imputation is. Observed cells, and columns without holes, are left out.

        An ordered column gives NAME_low and NAME_high, a central interval whose probability is
        `level`, or as near to it as whole numbers and spikes allow.
        Any other gives NAME_probability, that of its likeliest label.
        """
        if not 0 < level < 1:
            raise ValueError(f"The level of an interval lies between 0 and 1, not {level!r}.")
        taken = model_level(self.calibration, level)

        def read(column: Categories | Numbers, probs: np.ndarray) -> np.ndarray:
            if isinstance(column, Categories):
                return marginals.label_probabilities(column, probs).max(axis=1)
            return np.stack(marginals.Histogram(column, probs).interval(taken), axis=1)

        frame, parts = with_text_names(frame), {}
        for column, found in self._per_hole(frame, read):
            rows = np.flatnonzero(frame[column.name].isna())
            if isinstance(column, Categories):
                parts[f"{column.name}_probability"] = pd.Series(found.round(6), rows)
            else:
                for end, values in zip(("low", "high"), found.T, strict=True):
                    cells = column.decode(values).set_axis(rows)
                    whole = column.kind == "integer"
                    parts[f"{column.name}_{end}"] = cells.astype("Int64") if whole else cells
        return pd.DataFrame(parts, index=pd.RangeIndex(len(frame))).set_axis(frame.index)

    def sample(self, n: int, given: Mapping[str, Any] | None = None, seed: int = 0) -> pd.DataFrame:
        """`n` independent rows from the exact conditional distribution."""
        most, given = MAX_CELLS // len(self.columns), given or {}
        if not 0 <= n <= most:
            raise ValueError(f"The number of rows must be from 0 to {most:,}, not {n!r}.")
        boxes, rng = Evidence.of_conditions(self.columns, given), np.random.default_rng(seed)
        drawn = self._decode(inquiry.sample(self._padded, boxes, n, rng), given, rng)
        for name, value in given.items():
            drawn[name] = _held_to(modelled(self.columns, name), drawn[name], value)
        return drawn

    def query(self, name: str, given: Mapping[str, Any] | None = None) -> pd.Series:
        """One column's distribution: each label's probability, or its mean, sd and quantiles."""
        column, given = modelled(self.columns, name), given or {}
        if name in given and not is_range(given[name]):
            raise ValueError(f"Column {name!r} is both asked for and given.")
        evidence = Evidence.of_conditions(self.columns, given)
        if isinstance(column, Categories) and column.kind == "constant":
            return pd.Series(1.0, pd.Index(column.labels, name=name), name="probability")
        levels = _levels(column, given)
        if levels[0] == levels[1]:
            raise ValueError(f"The range given for {name!r} is too narrow to ask about.")
        posterior = self._padded.posterior(evidence.states, **evidence.bounds)
        shares = softmax(np.asarray(posterior.log_evidence) + evidence.log_factor)
        probs = shares[None] @ inquiry.probabilities(
            posterior, self.variables.index(column), column.states
        )
        if isinstance(column, Categories):
            return marginals.describe_labels(column, probs)
        return marginals.describe_numbers(marginals.Histogram(column, probs, levels))

    def save(self, path: str | os.PathLike[str]) -> None:
        metadata = msgspec.json.encode(
            _Metadata(_VERSION, self.columns, self.missing, self.calibration)
        )
        files.save(self.mixture, path, metadata={"table": msgspec.json.decode(metadata)})

    @property
    def variables(self) -> list[Categories | Numbers]:
        """The column of each of the circuit's variables."""
        return variables(self.columns)

    def __repr__(self) -> str:
        components = self.mixture.components
        return (
            f"TableModel({len(self.columns)} columns, {len(components)} components, "
            f"{sum(component.num_parameters for component in components):,} parameters)"
        )

    @cached_property
    def _padded(self) -> Mixture:
        return padding.pad_mixture(self.mixture)

    def _incomplete(self, frame: pd.DataFrame) -> tuple[Evidence, np.ndarray]:
        evidence = Evidence.of_rows(self.columns, frame)
        return evidence, np.flatnonzero(frame[[c.name for c in self.variables]].isna().any(axis=1))

    def _per_hole(self, frame: pd.DataFrame, read: Reader) -> list[tuple[Any, np.ndarray]]:
        """For each column with holes, what `read` makes of the posterior of each hole."""
        evidence, incomplete = self._incomplete(frame)
        columns = self.variables
        holes = frame[[column.name for column in columns]].isna().to_numpy()
        found: dict[int, list[np.ndarray]] = {}
        for rows, batch in blocks(incomplete):
            posterior = self._padded.posterior(evidence.states[batch])
            for v in np.flatnonzero(holes[rows].any(axis=0)).tolist():
                probs = inquiry.probabilities(posterior, v, columns[v].states)[: len(rows)]
                found.setdefault(v, []).append(read(columns[v], probs[holes[rows, v]]))
        return [(columns[v], np.concatenate(found[v])) for v in sorted(found)]

    def _decode(
        self, states: np.ndarray, given: Mapping[str, Any], rng: np.random.Generator
    ) -> pd.DataFrame:
        """A value drawn from within each state."""
        by_name = dict(zip((column.name for column in self.variables), states.T, strict=True))
        drawn = {}
        for column in self.columns:
            found = by_name.get(column.name, np.zeros(len(states)))
            if isinstance(column, Numbers):
                drawn[column.name] = column.draw(found, rng, _levels(column, given))
            elif isinstance(column, Categories):
                drawn[column.name] = column.draw(found, rng)
        return pd.DataFrame(drawn)


def _levels(column: Categories | Numbers, given: Mapping[str, Any]) -> tuple[float, float]:
    value = given.get(column.name)
    return (
        range_levels(column, value) if isinstance(column, Numbers) and is_range(value) else (0, 1)
    )


def _held_to(column: Categories | Numbers, cells: Any, value: Any) -> pd.Series:
    """Drawn cells that meet their condition exactly, whatever rounding has done to them."""
    if isinstance(column, Numbers) and is_range(value):
        ends = parse_range(column, value)
        held = column.decode(np.clip(column.parse(cells), *ends))
        return held.clip(*ends) if column.kind == "continuous" else held
    parsed = column.parse(pd.Series([value], dtype=object)).repeat(len(cells))
    if column.kind == "continuous":
        return pd.Series(parsed)
    return column.decode(parsed.astype(int) if isinstance(column, Categories) else parsed)


def load(path: str | os.PathLike[str]) -> TableModel:
    """Open a file that `squnitary fit` or `TableModel.save` wrote."""
    mixture, metadata = files.read(path)
    table = metadata.get("table") if isinstance(metadata, dict) else None
    if not isinstance(table, dict) or not isinstance(mixture, Mixture):
        raise ValueError(f"{path} holds a circuit, but no table's columns. Open it with sq.load.")
    if table.get("version") != _VERSION:
        raise ValueError(f"{path} describes its columns in a newer format. Upgrade squnitary.")
    try:
        stored = msgspec.convert(table, _Metadata)
    except msgspec.ValidationError as error:
        raise ValueError(f"The column descriptions in {path} are damaged: {error}.") from error
    bases = tuple(Categorical(column.states) for column in variables(stored.columns))
    circuit, *others = {component.circuit for component in mixture.components}
    if others or circuit.bases != bases or not padding.is_tree(circuit):
        raise ValueError(f"The columns in {path} do not match its circuit. Fit the model again.")
    return TableModel(stored.columns, mixture, stored.missing, stored.calibration)
