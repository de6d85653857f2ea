"""A fitted table: its columns, the circuit over them, and every query in the table's own terms."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from msgspec.structs import replace
from narwhals.typing import IntoDataFrame, IntoDataFrameT

from squnitary.models import Mixture
from squnitary.tables.columns import lookups, rules
from squnitary.tables.columns.cells import SECONDS
from squnitary.tables.columns.clocks import fit_clock
from squnitary.tables.columns.filling import filled
from squnitary.tables.columns.kinds import (
    ANY_VALUE,
    Categories,
    Column,
    Ignored,
    Modelled,
    Numbers,
    Values,
    modelled_columns,
)
from squnitary.tables.columns.names import with_names
from squnitary.tables.columns.styles import Style
from squnitary.tables.columns.times import compact_digits
from squnitary.tables.files.parquet import as_pandas, filled_frame
from squnitary.tables.model import inquiry, marginals, ordering, settling, storage, surprise
from squnitary.tables.model.conditions import Conditions, is_point, is_several, modelled
from squnitary.tables.model.evidence import MAX_CELLS, Evidence, variables
from squnitary.tables.model.fits import Fits
from squnitary.tables.model.tallies import Tallies
from squnitary.tables.notes import require_count

_QUERY_DRAWS = 10_000  # for a question that a gap or a formula takes part in
_LEAST_REDRAWN = 1024  # rows, to replace those that could not keep a formula
_LEAST_KEPT = 0.2  # of those. Below it they are mended, which crowds the ends of a range
_MOST_TRIES = 30

# From a column and (holes, states) probabilities to an array with a row for each hole.
Statistic = Callable[[Modelled, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False, repr=False)
class TableModel:
    """The joint distribution of a table's columns.

    A data frame of pandas, polars or pyarrow is matched to it by column name, in any letter case,
    and may have further columns. A method that takes one raises a ValueError if it lacks a
    modelled column, or if a cell is of the wrong kind.

    Attributes:
        columns: A description of each column of the training table, then those that rules add.
        mixture: The distribution of the states of `variables`.
        missing: The spellings of a hole that the command line was told about.
        calibration: In files of earlier releases, the model's level for evenly spaced true ones.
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

    def log_prob(self, frame: IntoDataFrame) -> np.ndarray:
        """(rows,) the log probability or density of each row's observed cells, in their units."""
        evidence = Evidence.of_rows(self.columns, self._matched(frame), scoring=True)
        return inquiry.log_probabilities(self.mixture, evidence)

    def explain(self, frame: IntoDataFrame) -> pd.DataFrame:
        """How strange each cell is, given the rest of its row.

        Returns:
            A frame of the same shape, with NaN at holes and in columns that are not modelled. A
            cell's surprise is −log p(its bin or label | the rest), less the mean of that for its
            column. So it is near 0 as a rule, and 7 for a cell about 1,000 times less likely.
        """
        frame = as_pandas(frame)
        matched = self._matched(frame)
        found = surprise.surprises(self.columns, self.mixture, self._usual_surprises, matched)
        result = pd.DataFrame(found, frame.index).reindex(columns=matched.columns)
        return result.set_axis(frame.columns, axis=1)

    def impute(
        self,
        frame: IntoDataFrameT,
        method: Literal["mean", "median", "draw"] = "mean",
        seed: int = 0,
    ) -> IntoDataFrameT:
        """A copy of `frame` with the holes of its modelled columns filled, wherever they apply.

        Args:
            frame: The rows. Each column keeps its type if that can hold the new values.
            method: "mean" and "median" give each hole that statistic, or its likeliest label,
                given the rest of its row. "draw" draws the holes of a row jointly.
            seed: Fixes the draws.
        """
        if method not in ("mean", "median", "draw"):
            raise ValueError(f"method must be 'mean' or 'median' or 'draw', not {method!r}.")
        return filled_frame(frame, partial(self._filled, method=method, seed=seed))

    def intervals(self, frame: IntoDataFrame, level: float = 0.9) -> pd.DataFrame:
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
        levels = self.calibration or (0, 1)
        coverage = float(np.interp(level, np.linspace(0, 1, len(levels)), levels))

        def certainty(column: Modelled, probs: np.ndarray) -> np.ndarray:
            if isinstance(column, Categories):
                return marginals.label_probabilities(column, probs).max(axis=1)
            return np.stack(marginals.Histogram(column, probs).interval(coverage), axis=1)

        frame = self._matched(frame)
        known = rules.read_values(self.columns, frame)
        certainties = self._per_hole(known, certainty)
        lows, highs = (
            {name: ends[:, side] for name, ends in certainties.items() if ends.ndim == 2}
            for side in (0, 1)
        )
        ends = settling.interval_ends(self.columns, known, lows, highs)
        flags = rules.flags(self.columns)
        result = {}
        for column in self._written_columns(frame):
            cells = frame.loc[:, column.name]
            holes = cells.isna().to_numpy()
            if column.name in flags:
                holes = holes & (known[flags[column.name].name] != 1)
            if not holes.any() or column.kind == "constant":
                continue
            if isinstance(column, Categories):
                chances = np.where(np.isnan(known[column.name]), certainties.get(column.name, 1), 1)
                result[f"{column.name}_probability"] = np.where(holes, chances.round(6), np.nan)
                continue
            for side, values in zip(("low", "high"), ends, strict=True):
                end = _decoded(_like(column, cells), np.where(holes, values[column.name], np.nan))
                result[f"{column.name}_{side}"] = end.astype("Int64") if end.dtype == int else end
        return pd.DataFrame(result, index=pd.RangeIndex(len(frame))).set_axis(frame.index)

    def sample(self, n: int, given: Mapping[str, Any] | None = None, seed: int = 0) -> pd.DataFrame:
        """Independent rows, with made-up keys, and with holes where a column does not apply.

        Args:
            n: How many.
            given: Maps a column to a value, to None for a hole, to a set of labels, or to a
                (low, high) range that includes its ends, in which None leaves an end open.
            seed: Fixes the draws.

        Raises:
            ValueError: `n` is too large, or a column cannot meet its condition.
        """
        require_count("The number of rows", n, 0, MAX_CELLS // len(self.columns))
        conditions = Conditions(self.columns, given or {})
        values = self._draw_rows(n, conditions, np.random.default_rng(seed))
        cells = {}
        for column in self.columns:
            if isinstance(column, Ignored) and column.made_up is not None:
                cells[column.name] = column.draw(n)
            elif not isinstance(column, Ignored) and column.is_written:
                cells[column.name] = _decoded(column, values[column.name])
        return pd.DataFrame(cells)

    def query(self, name: str, given: Mapping[str, Any] | None = None) -> pd.Series:
        """One column's distribution: each label's probability, or its mean, sd and quantiles.

        A column that may not apply also has the entry "P(empty)".

        Args:
            name: The column.
            given: Conditions, as in `sample`. The column itself may be given a range.

        Raises:
            ValueError: The column is not modelled, or a column cannot meet its condition.
        """
        column = modelled(self.columns, name)
        given = given or {}
        if name in given and not is_several(given[name]):
            raise ValueError(f"Column {name!r} is both asked for and given.")
        conditions = Conditions(self.columns, given)
        within = conditions.ranges.get(name, ANY_VALUE)
        if isinstance(column, Numbers) and name in given and is_point(column, within):
            raise ValueError(f"The range given for {name!r} is too narrow to ask about.")
        flag = rules.flags(self.columns).get(name)
        if flag is None or name in given:
            return self._describe(column, conditions)
        applies, is_empty = self._posterior(flag, conditions)[0]
        if not applies:
            return pd.Series({"P(empty)": 1.0}, name=name).rename_axis("statistic")
        answer = self._describe(column, Conditions(self.columns, {**given, flag.name: False}))
        answer = answer * applies if isinstance(column, Categories) else answer
        last = pd.Series({"P(empty)": is_empty}, name=answer.name).rename_axis(answer.index.name)
        return pd.concat([answer, last])  # pyright: ignore[reportReturnType]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file that `tables.load` opens, whole or not at all."""
        fields = {name: getattr(self, name) for name in storage.MODEL_FIELDS}
        fields["styles"] = dict(self.styles)
        storage.write(path, self.mixture, storage.Metadata(storage.VERSION, **fields))

    @property
    def variables(self) -> list[Modelled]:
        """The column of each of the circuit's variables."""
        return variables(self.columns)

    def __repr__(self) -> str:
        components = self.mixture.components
        return (
            f"TableModel({len(self.columns)} columns, {len(components)} components, "
            f"{len(components) * components[0].num_parameters:,} parameters)"
        )

    @cached_property
    def _usual_surprises(self) -> np.ndarray:
        return surprise.usual_surprises(self.mixture)

    def _written_columns(self, frame: pd.DataFrame) -> list[Modelled]:
        modelled = modelled_columns(self.columns).values()
        return [column for column in modelled if column.is_written and column.name in frame.columns]

    def _matched(self, frame: IntoDataFrame) -> pd.DataFrame:
        return with_names(as_pandas(frame), [column.name for column in self.columns])

    def _source_of(self, column: Modelled, follows: bool = False) -> Modelled:
        """The column whose variable gives this one's values."""
        sources = lookups.sources(self.columns) if column.is_derived or follows else []
        full = (s for s in sources if not np.isnan(s.lookups.get(column.name, np.nan)).any())
        return next(full, column)

    def _filled(self, frame: pd.DataFrame, method: str, seed: int) -> pd.DataFrame:
        result = self._matched(frame).copy()
        known = rules.read_values(self.columns, result)
        anything = Conditions(self.columns, {})
        rng = np.random.default_rng(seed) if method == "draw" else None
        if rng is None:
            proposed = self._per_hole(known, partial(marginals.best_guess, method=method), False)
        else:
            proposed = self._draw_holes(known, anything, rng)
        values, _ = settling.settled(self.columns, known, proposed, anything, rng)
        for column in self._written_columns(result):
            cells = result.loc[:, column.name]
            holes = cells.isna().to_numpy() & ~np.isnan(values[column.name])
            if holes.any():
                new = _like(column, cells).decode(values[column.name][holes])
                result[column.name] = filled(cells, holes, new, isinstance(column, Numbers))
        return result.set_axis(frame.columns, axis=1)

    def _incomplete(self, known: Values) -> tuple[np.ndarray, Evidence]:
        """The numbers of the rows that leave a variable open, and their evidence."""
        evidence = Evidence.of_values(self.columns, known)
        rows = np.flatnonzero(np.isnan(evidence.states).any(axis=1))
        return rows, evidence[rows]

    def _per_hole(self, known: Values, statistic: Statistic, derived: bool = True) -> Values:
        """For each column with holes, a statistic of each hole's posterior. NaN in other rows."""
        places = {column.name: place for place, column in enumerate(self.variables)}
        asked = [c for c in modelled_columns(self.columns).values() if derived or not c.is_derived]
        incomplete, evidence = self._incomplete(known)
        results: Values = {}
        for numbers, all_probs in inquiry.posteriors(self.mixture, evidence):
            rows = incomplete[numbers]
            for column in asked:
                source = self._source_of(column)
                holes = ~np.isfinite(known[column.name][rows])
                if not holes.any() or source.name not in places:
                    continue
                probs = all_probs[holes, places[source.name], : source.states]
                values = statistic(column, marginals.carried_over(source, column, probs))
                if column.name not in results:
                    shape = len(known[column.name]), *values.shape[1:]
                    results[column.name] = np.full(shape, np.nan)
                results[column.name][rows[holes]] = values
        return results

    def _posterior(self, column: Modelled, conditions: Conditions) -> np.ndarray:
        """(1, states)."""
        source = self._source_of(column, column.name in conditions.followers)
        evidence = conditions.evidence()
        variable = self.variables.index(source)
        posterior = self.mixture.posterior(evidence.states, likelihoods=evidence.likelihoods)
        probs = np.asarray(posterior[variable].probs, float)
        probs /= probs.sum()
        return marginals.carried_over(source, column, probs, conditions.labels.get(source.name))

    def _describe(self, column: Modelled, conditions: Conditions) -> pd.Series:
        if isinstance(column, Categories):
            is_constant = column.kind == "constant"
            probs = np.ones((1, 1)) if is_constant else self._posterior(column, conditions)
            allowed = conditions.labels.get(column.name, True)
            [probs] = marginals.label_probabilities(column, probs, allowed)
            return marginals.describe_labels(column, probs)
        values = conditions.known()[column.name]
        given = set(conditions.ranges)
        # A posterior has only the parts of a column that is made from several variables.
        is_made = column.is_derived or given & ordering.partners(self.columns, column.name)
        if np.isnan(values[0]) and (is_made or (column.gap_of and given >= set(column.gap_of))):
            drawn = self._draw_rows(_QUERY_DRAWS, conditions, np.random.default_rng(0))
            values = drawn[column.name]
        if not np.isnan(values).all():
            return marginals.describe_numbers(marginals.Draws(column, values[~np.isnan(values)]))
        probs = self._posterior(column, conditions)
        within = conditions.ranges.get(column.name, ANY_VALUE)
        return marginals.describe_numbers(marginals.Histogram(column, probs, within))

    def _draw_holes(self, known: Values, anything: Conditions, rng: np.random.Generator) -> Values:
        """For each variable, a draw in the rows that have a hole, and NaN in the others."""
        rows, evidence = self._incomplete(known)
        mixture = self.mixture if self.fits is None else self.fits.draw(self.mixture, rng)
        states = inquiry.complete(mixture, evidence, rng)
        results = {}
        for name, values in self._draw_within(states, anything, rng).items():
            results[name] = np.full(len(known[name]), np.nan)
            results[name][rows] = values
        return results

    def _draw_rows(self, n: int, conditions: Conditions, rng: np.random.Generator) -> Values:
        """(n,) values for `decode` in each modelled column, which meet the conditions exactly."""
        parts = []
        kept = 0
        size = n
        mend = False
        for _ in range(_MOST_TRIES):
            states = inquiry.sample(self.mixture, conditions.evidence(), size, rng)
            proposed = self._draw_within(states, conditions, rng)
            known = conditions.known(size)
            values, fits = settling.settled(self.columns, known, proposed, conditions, rng, mend)
            parts.append({name: cells[fits] for name, cells in values.items()})
            kept += int(fits.sum())
            if kept >= n:
                return {name: np.concatenate([part[name] for part in parts])[:n] for name in values}
            if mend and not fits.any():
                break
            mend |= size >= _LEAST_REDRAWN and fits.mean() < _LEAST_KEPT
            size = max(min(n, round((n - kept) / _LEAST_KEPT)), _LEAST_REDRAWN)
        raise ValueError("Hardly any row meets both the conditions and the formulas. Widen them.")

    def _draw_within(
        self, states: np.ndarray, conditions: Conditions, rng: np.random.Generator
    ) -> Values:
        """A value for `decode` from within each of (rows, variables) states."""
        values = {}
        for column, own in zip(self.variables, states.T, strict=True):
            name = column.name
            if isinstance(column, Numbers):
                values[name] = column.draw(own, rng, conditions.ranges.get(name, ANY_VALUE))
            else:
                allowed = (
                    True if name in conditions.followers else conditions.labels.get(name, True)
                )
                values[name] = column.draw(own, rng, allowed)
        return values


def _like(column: Modelled, cells: pd.Series) -> Modelled:
    """The column, to write dates and durations as observed `cells` do, whatever training had."""
    if not isinstance(column, Numbers) or not cells.count():
        return column
    if column.kind in SECONDS:
        return replace(column, compact=compact_digits(cells))
    return replace(column, clock=fit_clock(cells)) if column.kind == "duration" else column


def _decoded(column: Modelled, values: np.ndarray) -> pd.Series:
    """Cells, with a hole for NaN."""
    rows = np.flatnonzero(~np.isnan(values))
    cells = column.decode(values[rows])
    if len(rows) == len(values):
        return cells
    # The holes would turn plain integers into floats.
    cells = cells.convert_dtypes() if cells.dtype.kind in "ib" else cells
    return cells.set_axis(rows).reindex(range(len(values)))


def load(path: str | os.PathLike[str]) -> TableModel:
    """Open a file that `squnitary fit` or `TableModel.save` wrote.

    Raises:
        ValueError: The file is not a table's model, is damaged, or is from a later release.
    """
    mixture, metadata = storage.read(path)
    fields = {name: getattr(metadata, name) for name in storage.MODEL_FIELDS}
    return TableModel(mixture=mixture, **fields)
