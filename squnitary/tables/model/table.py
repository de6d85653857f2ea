"""A fitted table: its columns, the circuit over them, and every query in the table's own terms."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import softmax

from squnitary._checks import require_choice, require_integer
from squnitary.models import Mixture
from squnitary.tables.columns.filling import filled
from squnitary.tables.columns.kinds import Categories, Column, Numbers
from squnitary.tables.columns.names import with_text_names
from squnitary.tables.fitting import padding
from squnitary.tables.model import inquiry, marginals, storage
from squnitary.tables.model.calibration import model_coverage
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

# From a column and (holes, states) probabilities to an array with a row for each hole.
Statistic = Callable[[Categories | Numbers, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class TableModel:
    """The joint distribution of a table's columns.

    A data frame is matched to it by column name, and may have further columns. A method that takes
    one raises a ValueError if it lacks a modelled column, or if a cell is of the wrong kind.

    Attributes:
        columns: A description of each column of the training table.
        mixture: The distribution of the states of `variables`.
        missing: The spellings of a hole that the command line was told about.
        calibration: Corrects the levels of `intervals`.
    """

    columns: tuple[Column, ...]
    mixture: Mixture
    missing: tuple[str, ...] | None = None
    calibration: tuple[float, ...] | None = None

    def log_prob(self, frame: pd.DataFrame) -> np.ndarray:
        """(rows,) the log probability or density of each row's observed cells, in their units."""
        evidence = Evidence.of_rows(self.columns, with_text_names(frame))
        return inquiry.log_probabilities(self._padded, evidence)

    def impute(
        self, frame: pd.DataFrame, method: Literal["mean", "median", "draw"] = "mean", seed: int = 0
    ) -> pd.DataFrame:
        """A copy of `frame` with the holes of its modelled columns filled.

        Args:
            frame: The rows. Each column keeps its type if that can hold the new values.
            method: "mean" and "median" give each hole that statistic, or its likeliest label,
                given the rest of its row. "draw" draws the holes of a row jointly.
            seed: Fixes the draws.
        """
        require_choice("method", method, ("mean", "median", "draw"))
        result = with_text_names(frame).copy()
        holes = result.isna()
        if method == "draw":
            fillings = self._draw_holes(result, np.random.default_rng(seed))
        else:
            fillings = self._guess_holes(result, method)
        for column in self.columns:
            if column.kind == "constant" and column.name in holes:
                count = np.count_nonzero(holes[column.name])
                fillings[column.name] = column.decode(np.zeros(count, int))
        for name, values in fillings.items():
            if len(values):
                result[name] = filled(result.loc[:, name], holes[name].to_numpy(), values)
        return result.set_axis(frame.columns, axis=1)

    def intervals(self, frame: pd.DataFrame, level: float = 0.9) -> pd.DataFrame:
        """How sure each imputation is.

        Args:
            frame: The rows.
            level: The probability of each interval, or as near to it as integers and spikes allow.

        Returns:
            A frame with the same index, empty at observed cells. An ordered column with holes gives
            NAME_low and NAME_high, a central interval. Any other gives NAME_probability, that of
            its likeliest label.

        Raises:
            ValueError: `level` is not between 0 and 1.
        """
        if not 0 < level < 1:
            raise ValueError(f"The level of an interval lies between 0 and 1, not {level!r}.")
        coverage = model_coverage(self.calibration, level)

        def certainty(column: Categories | Numbers, probs: np.ndarray) -> np.ndarray:
            if isinstance(column, Categories):
                return marginals.label_probabilities(column, probs).max(axis=1)
            return np.stack(marginals.Histogram(column, probs).interval(coverage), axis=1)

        frame = with_text_names(frame)
        result = {}
        for column, certainties in self._per_hole(frame, certainty):
            rows = np.flatnonzero(frame[column.name].isna())
            if isinstance(column, Categories):
                result[f"{column.name}_probability"] = pd.Series(certainties.round(6), rows)
                continue
            for end, values in zip(("low", "high"), certainties.T, strict=True):
                cells = column.decode(values).set_axis(rows)
                if cells.dtype.kind == "i":  # the empty cells would turn plain integers into floats
                    cells = cells.astype("Int64")
                result[f"{column.name}_{end}"] = cells
        return pd.DataFrame(result, index=pd.RangeIndex(len(frame))).set_axis(frame.index)

    def sample(self, n: int, given: Mapping[str, Any] | None = None, seed: int = 0) -> pd.DataFrame:
        """Independent rows, without the columns that are not modelled.

        Args:
            n: How many.
            given: Maps a column to a value, or to a (low, high) range that includes its ends.
                None leaves an end open.
            seed: Fixes the draws.

        Raises:
            ValueError: `n` is too large, or a column cannot meet its condition.
        """
        n = require_integer("The number of rows", n, 0, MAX_CELLS // len(self.columns))
        given = given or {}
        boxes = Evidence.of_conditions(self.columns, given)
        rng = np.random.default_rng(seed)
        drawn = self._draw_cells(inquiry.sample(self._padded, boxes, n, rng), given, rng)
        for name, condition in given.items():
            drawn[name] = _meeting_condition(modelled(self.columns, name), drawn[name], condition)
        return drawn

    def query(self, name: str, given: Mapping[str, Any] | None = None) -> pd.Series:
        """One column's distribution: each label's probability, or its mean, sd and quantiles.

        Args:
            name: The column.
            given: Conditions, as in `sample`. The column itself may be given a range.

        Raises:
            ValueError: The column is not modelled, or a column cannot meet its condition.
        """
        column = modelled(self.columns, name)
        given = given or {}
        if name in given and not is_range(given[name]):
            raise ValueError(f"Column {name!r} is both asked for and given.")
        boxes = Evidence.of_conditions(self.columns, given)
        if isinstance(column, Categories) and column.kind == "constant":
            return pd.Series(1.0, pd.Index(column.labels, name=name), name="probability")
        levels = _allowed_levels(column, given)
        if levels[0] == levels[1]:
            raise ValueError(f"The range given for {name!r} is too narrow to ask about.")
        posterior = self._padded.posterior(boxes.states, **boxes.bounds)
        box_weights = softmax(np.asarray(posterior.log_evidence) + boxes.log_factor)
        box_probs = inquiry.probabilities(posterior, self.variables.index(column), column.states)
        probs = box_weights[None] @ box_probs
        if isinstance(column, Categories):
            return marginals.describe_labels(column, probs)
        return marginals.describe_numbers(marginals.Histogram(column, probs, levels))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file that `tables.load` opens, whole or not at all."""
        metadata = storage.Metadata(storage.VERSION, self.columns, self.missing, self.calibration)
        storage.write(path, self.mixture, metadata)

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

    def _holes(self, frame: pd.DataFrame) -> np.ndarray:
        """(rows, variables) booleans."""
        return frame[[column.name for column in self.variables]].isna().to_numpy()

    def _draw_holes(self, frame: pd.DataFrame, rng: np.random.Generator) -> dict[str, pd.Series]:
        evidence = Evidence.of_rows(self.columns, frame)
        holes = self._holes(frame)
        rows = np.flatnonzero(holes.any(axis=1))
        drawn = self._draw_cells(inquiry.complete(self._padded, evidence[rows], rng), {}, rng)
        return {
            column.name: drawn.loc[holes[rows, variable], column.name]
            for variable, column in enumerate(self.variables)
        }

    def _guess_holes(self, frame: pd.DataFrame, method: str) -> dict[str, pd.Series]:
        def guess(column: Categories | Numbers, probs: np.ndarray) -> np.ndarray:
            return marginals.best_guess(column, probs, method)

        guesses = self._per_hole(frame, guess)
        return {column.name: column.decode(values) for column, values in guesses}

    def _per_hole(self, frame: pd.DataFrame, statistic: Statistic) -> list[tuple[Any, np.ndarray]]:
        """Each column with holes, and the statistic of the posterior of each of its holes."""
        evidence = Evidence.of_rows(self.columns, frame)
        holes = self._holes(frame)
        columns = self.variables
        parts: dict[int, list[np.ndarray]] = {}
        for rows, batch in blocks(np.flatnonzero(holes.any(axis=1))):
            posterior = self._padded.posterior(evidence.states[batch])
            for variable in np.flatnonzero(holes[rows].any(axis=0)).tolist():
                column = columns[variable]
                probs = inquiry.probabilities(posterior, variable, column.states)[: len(rows)]
                of_holes = statistic(column, probs[holes[rows, variable]])
                parts.setdefault(variable, []).append(of_holes)
        return [(columns[variable], np.concatenate(parts[variable])) for variable in sorted(parts)]

    def _draw_cells(
        self, states: np.ndarray, given: Mapping[str, Any], rng: np.random.Generator
    ) -> pd.DataFrame:
        """A value from within each of (rows, variables) states."""
        states_of = dict(zip((column.name for column in self.variables), states.T, strict=True))
        only_state = np.zeros(len(states))  # of a constant column, which has no variable
        drawn = {}
        for column in self.columns:
            own = states_of.get(column.name, only_state)
            if isinstance(column, Numbers):
                drawn[column.name] = column.draw(own, rng, _allowed_levels(column, given))
            elif isinstance(column, Categories):
                drawn[column.name] = column.draw(own, rng)
        return pd.DataFrame(drawn)


def _allowed_levels(column: Categories | Numbers, given: Mapping[str, Any]) -> tuple[float, float]:
    condition = given.get(column.name)
    if isinstance(column, Numbers) and is_range(condition):
        return range_levels(column, condition)
    return (0, 1)


def _meeting_condition(column: Categories | Numbers, cells: Any, condition: Any) -> pd.Series:
    """Drawn cells that meet their condition exactly, whatever rounding has done to them."""
    if isinstance(column, Numbers) and is_range(condition):
        ends = parse_range(column, condition)
        inside = column.decode(np.clip(column.parse(cells), *ends))
        return inside.clip(*ends) if column.kind == "continuous" else inside
    values = column.parse(pd.Series([condition], dtype=object)).repeat(len(cells))
    if column.kind == "continuous":
        return pd.Series(values)
    return column.decode(values.astype(int) if isinstance(column, Categories) else values)


def load(path: str | os.PathLike[str]) -> TableModel:
    """Open a file that `squnitary fit` or `TableModel.save` wrote.

    Raises:
        ValueError: The file is not a table's model, is damaged, or is from a later release.
    """
    mixture, metadata = storage.read(path)
    return TableModel(metadata.columns, mixture, metadata.missing, metadata.calibration)
