"""A fitted table: its columns, the circuit over them, and every query in the table's own terms."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from msgspec.structs import replace
from scipy.special import softmax

from squnitary._checks import require_choice, require_integer
from squnitary.models import Mixture
from squnitary.tables.columns.filling import filled
from squnitary.tables.columns.kinds import ANY_VALUE, Categories, Column, Numbers, Range, as_cell
from squnitary.tables.columns.names import with_names
from squnitary.tables.columns.pairs import with_gaps
from squnitary.tables.columns.styles import Style
from squnitary.tables.columns.times import compact_digits
from squnitary.tables.fitting import padding
from squnitary.tables.model import inquiry, marginals, ordering, storage, surprise
from squnitary.tables.model.calibration import model_coverage
from squnitary.tables.model.evidence import (
    MAX_CELLS,
    Evidence,
    is_range,
    modelled,
    parse_range,
    range_levels,
    variables,
)
from squnitary.tables.model.fits import Fits
from squnitary.tables.model.tallies import Tallies

_QUERY_DRAWS = 10_000  # for a question that the gap of a pair takes part in

# From a column and (holes, states) probabilities to an array with a row for each hole.
Statistic = Callable[[Categories | Numbers, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class TableModel:
    """The joint distribution of a table's columns.

    A data frame is matched to it by column name, in any letter case, and may have further columns.
    A method that takes one raises a ValueError if it lacks a modelled column, or if a cell is of
    the wrong kind.

    Attributes:
        columns: A description of each column of the training table, and then of each gap.
        mixture: The distribution of the states of `variables`.
        missing: The spellings of a hole that the command line was told about.
        calibration: Corrects the levels of `intervals`.
        styles: How the command line's training file wrote its numbers and dates.
        fits: Lets each drawn imputation come from a fit of its own.
        tallies: Coarse counts of the training rows, which `sample --report` shows.
    """

    columns: tuple[Column, ...]
    mixture: Mixture
    missing: tuple[str, ...] | None = None
    calibration: tuple[float, ...] | None = None
    styles: Mapping[str, Style] = field(default_factory=dict)
    fits: Fits | None = None
    tallies: Tallies | None = None

    def log_prob(self, frame: pd.DataFrame) -> np.ndarray:
        """(rows,) the log probability or density of each row's observed cells, in their units."""
        evidence = Evidence.of_rows(self.columns, self._matched(frame), scoring=True)
        return inquiry.log_probabilities(self._padded, evidence)

    def explain(self, frame: pd.DataFrame) -> pd.DataFrame:
        """How strange each cell is, given the rest of its row.

        Returns:
            A frame of the same shape, with NaN at holes and in columns that are not modelled. A
            cell's surprise is −log p(its bin or label | the rest), less the mean of that for its
            column. So it is near 0 as a rule, and 7 for a cell about 1,000 times less likely.
        """
        matched = self._matched(frame)
        found = surprise.surprises(self.columns, self._padded, self._usual_surprises, matched)
        result = pd.DataFrame(found, frame.index).reindex(columns=matched.columns)
        return result.set_axis(frame.columns, axis=1)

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
        result = self._matched(frame).copy()
        if method == "draw":
            proposed = self._draw_holes(result, np.random.default_rng(seed))
        else:
            proposed = self._per_hole(result, partial(marginals.best_guess, method=method))
        values = ordering.in_order(self.columns, self._paired_values(result), proposed)
        for column in self._written_columns:
            if column.name not in result.columns:
                continue
            cells = result.loc[:, column.name]
            holes = cells.isna().to_numpy()
            if not holes.any():
                continue
            if column.kind == "constant":  # it has one label, and no variable
                new = column.decode(np.zeros(holes.sum()))
            else:
                new = _decode_like(column, cells, values[column.name][holes])
            result[column.name] = filled(cells, holes, new, isinstance(column, Numbers))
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

        frame = self._matched(frame)
        certainties = self._per_hole(frame, certainty)
        # A label has one number, which serves as both ends here and is not looked at.
        lows = {name: ends.reshape(len(frame), -1)[:, 0] for name, ends in certainties.items()}
        highs = {name: ends.reshape(len(frame), -1)[:, -1] for name, ends in certainties.items()}
        known = self._paired_values(frame)
        ends = {
            "low": ordering.in_order(self.columns, known, lows, opposite=highs),
            "high": ordering.in_order(self.columns, known, highs, opposite=lows),
        }
        result = {}
        for column in self._written_columns:
            if column.name not in certainties:
                continue
            rows = np.flatnonzero(frame[column.name].isna())
            if isinstance(column, Categories):
                probabilities = certainties[column.name][rows].round(6)
                result[f"{column.name}_probability"] = pd.Series(probabilities, rows)
                continue
            for end, values in ends.items():
                cells = _decode_like(column, frame.loc[:, column.name], values[column.name][rows])
                if cells.dtype.kind == "i":  # the empty cells would turn plain integers into floats
                    cells = cells.astype("Int64")
                result[f"{column.name}_{end}"] = cells.set_axis(rows)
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
        values = self._draw_rows(n, given or {}, np.random.default_rng(seed))
        return pd.DataFrame({c.name: c.decode(values[c.name]) for c in self._written_columns})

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
        if isinstance(column, Numbers) and name in given:
            lower, upper = range_levels(column, given[name])
            if lower == upper:
                raise ValueError(f"The range given for {name!r} is too narrow to ask about.")
        ranges = self._ranges(given)
        if isinstance(column, Numbers) and ordering.partners(self.columns, name) & set(given):
            # The column is then a sum of two variables, of which a posterior has only the parts.
            drawn = self._draw_rows(_QUERY_DRAWS, given, np.random.default_rng(0))
            return marginals.describe_numbers(marginals.Draws(column, drawn[name]))
        box_weights = softmax(inquiry.log_probabilities(self._padded, boxes))
        variable = self.variables.index(column)
        probs = np.zeros((1, column.states))
        for rows, box_probs in inquiry.posteriors(self._padded, boxes):
            probs += box_weights[rows] @ box_probs[:, variable, : column.states]
        if isinstance(column, Categories):
            return marginals.describe_labels(column, probs)
        histogram = marginals.Histogram(column, probs, ranges.get(name, ANY_VALUE))
        return marginals.describe_numbers(histogram)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file that `tables.load` opens, whole or not at all."""
        fields = {name: getattr(self, name) for name in storage.MODEL_FIELDS}
        fields["styles"] = dict(self.styles)
        storage.write(path, self.mixture, storage.Metadata(storage.VERSION, **fields))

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
    def _padded(self) -> inquiry.Padded:
        return padding.pad_mixture(self.mixture)

    @cached_property
    def _usual_surprises(self) -> np.ndarray:
        return surprise.usual_surprises(self._padded)

    @property
    def _written_columns(self) -> list[Categories | Numbers]:
        """The modelled columns of the table itself, which leaves out the gaps."""
        return [
            column
            for column in self.columns
            if isinstance(column, Categories) or (isinstance(column, Numbers) and not column.gap_of)
        ]

    def _matched(self, frame: pd.DataFrame) -> pd.DataFrame:
        return with_names(frame, [column.name for column in self.columns])

    def _paired_values(self, frame: pd.DataFrame) -> dict[str, np.ndarray]:
        return {c.name: c.parse(frame.loc[:, c.name]) for c in ordering.paired(self.columns)}

    def _holes(self, frame: pd.DataFrame) -> np.ndarray:
        """(rows, variables) booleans."""
        names = [column.name for column in self.variables]
        return with_gaps(self.columns, frame)[names].isna().to_numpy()

    def _per_hole(self, frame: pd.DataFrame, statistic: Statistic) -> dict[str, np.ndarray]:
        """For each variable with holes, a statistic of each hole's posterior. NaN in other rows."""
        evidence = Evidence.of_rows(self.columns, frame)
        holes = self._holes(frame)
        columns = self.variables
        results: dict[str, np.ndarray] = {}
        incomplete = np.flatnonzero(holes.any(axis=1))
        for numbers, probs in inquiry.posteriors(self._padded, evidence[incomplete]):
            rows = incomplete[numbers]
            for variable in np.flatnonzero(holes[rows].any(axis=0)).tolist():
                column = columns[variable]
                own_holes = holes[rows, variable]
                values = statistic(column, probs[own_holes, variable, : column.states])
                if column.name not in results:
                    results[column.name] = np.full((len(frame), *values.shape[1:]), np.nan)
                results[column.name][rows[own_holes]] = values
        return results

    def _draw_holes(self, frame: pd.DataFrame, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """For each modelled column, a draw in the rows that have a hole, and NaN in the others."""
        evidence = Evidence.of_rows(self.columns, frame)
        rows = np.flatnonzero(self._holes(frame).any(axis=1))
        mixture = self._padded if self.fits is None else self.fits.draw(self._padded, rng)
        states = inquiry.complete(mixture, evidence[rows], rng)
        results = {}
        for name, values in self._draw_within(states, {}, rng).items():
            results[name] = np.full(len(frame), np.nan)
            results[name][rows] = values
        return results

    def _draw_rows(
        self, n: int, given: Mapping[str, Any], rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """(n,) values for `decode` in each modelled column, which meet the conditions exactly."""
        boxes = Evidence.of_conditions(self.columns, given)
        ranges = self._ranges(given)
        values = self._draw_within(inquiry.sample(self._padded, boxes, n, rng), ranges, rng)
        known = {column.name: np.full(n, np.nan) for column in ordering.paired(self.columns)}
        for name, condition in given.items():
            if not is_range(condition):
                values[name] = (
                    modelled(self.columns, name).parse(as_cell(name, condition)).repeat(n)
                )
                if name in known:
                    known[name] = values[name]
        return ordering.in_order(self.columns, known, values, ranges)

    def _draw_within(
        self, states: np.ndarray, ranges: Mapping[str, Range], rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """A value for `decode` from within each of (rows, variables) states."""
        states_of = dict(zip((column.name for column in self.variables), states.T, strict=True))
        only_state = np.zeros(len(states))  # of a constant column, which has no variable
        values = {}
        for column in self.columns:
            own = states_of.get(column.name, only_state)
            if isinstance(column, Numbers):
                values[column.name] = column.draw(own, rng, ranges.get(column.name, ANY_VALUE))
            elif isinstance(column, Categories):
                values[column.name] = column.draw(own, rng)
        return values

    def _ranges(self, given: Mapping[str, Any]) -> dict[str, Range]:
        """The conditions on ordered columns as ranges. Raises a ValueError if they break a pair."""
        ranges = {}
        for name, condition in given.items():
            column = modelled(self.columns, name)
            if isinstance(column, Numbers) and is_range(condition):
                ranges[name] = parse_range(column, condition)
            elif isinstance(column, Numbers):
                [value] = column.parse(as_cell(name, condition))
                ranges[name] = (value, value)
        # A sentinel is exempt from the order.
        binding = dict(ranges)
        for column in ordering.paired(self.columns):
            if column.cdf.is_sentinel(np.array(ranges.get(column.name, ANY_VALUE))).all():
                del binding[column.name]
        ordering.require_possible_order(self.columns, binding)
        return binding


def _decode_like(column: Categories | Numbers, cells: pd.Series, values: np.ndarray) -> pd.Series:
    """Decoded values. Dates are compact if the observed `cells` are, whatever training had."""
    if isinstance(column, Numbers) and column.kind in ("date", "time") and cells.count():
        column = replace(column, compact=compact_digits(cells))
    return column.decode(values)


def load(path: str | os.PathLike[str]) -> TableModel:
    """Open a file that `squnitary fit` or `TableModel.save` wrote.

    Raises:
        ValueError: The file is not a table's model, is damaged, or is from a later release.
    """
    mixture, metadata = storage.read(path)
    fields = {name: getattr(metadata, name) for name in storage.MODEL_FIELDS}
    return TableModel(mixture=mixture, **fields)
