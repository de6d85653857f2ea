"""A fitted table: its columns, the circuit over them, and every query in the table's own terms."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from narwhals.typing import IntoDataFrame, IntoDataFrameT

from squnitary.models import Mixture
from squnitary.tables.columns.column import Column, Ignored, Values, is_several
from squnitary.tables.columns.filling import filled
from squnitary.tables.columns.names import with_names
from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.columns.parsing import Options, Parsed, parse
from squnitary.tables.columns.styles import Style
from squnitary.tables.files.parquet import as_pandas, filled_frame
from squnitary.tables.files.writing import suits
from squnitary.tables.model import answers, drawing, inquiry, storage, surprise
from squnitary.tables.model.conditions import Given, read_given
from squnitary.tables.model.fits import Fits
from squnitary.tables.model.tallies import Tallies
from squnitary.tables.notes import MAX_CELLS, note, require_count
from squnitary.tables.rules.rule import PROVEN, Rule
from squnitary.tables.rules.schema import Schema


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
        styles: How the training table wrote its numbers and dates.
        fits: Lets each drawn imputation come from a fit of its own.
        tallies: Coarse counts of the training rows, which `sample --report` shows.
        rules: The relations between columns that were declared or found.
    """

    columns: tuple[Column | Ignored, ...]
    mixture: Mixture
    missing: tuple[str, ...] | None = None
    calibration: tuple[float, ...] | None = None
    styles: Mapping[str, Style] = field(default_factory=dict)
    fits: Fits | None = None
    tallies: Tallies | None = None
    rules: tuple[Rule, ...] = ()

    def log_prob(self, frame: IntoDataFrame) -> np.ndarray:
        """(rows,) the log probability or density of each row's observed cells, in their units."""
        schema = self._schema
        known = schema.known(schema.read(self._parsed(frame).values), solve=False)
        return inquiry.log_probabilities(self.mixture, schema.evidence(known))

    def explain(self, frame: IntoDataFrame) -> pd.DataFrame:
        """How strange each cell is, given the rest of its row.

        Returns:
            A frame of the same shape, with NaN at holes and in columns that are not modelled. A
            cell's surprise is −log p(its bin or label | the rest), less the mean of that for its
            column. So it is near 0 as a rule, and 7 for a cell about 1,000 times less likely.
        """
        frame = as_pandas(frame)
        matched = self._parsed(frame).values
        observed = self._schema.read(matched)
        found = surprise.surprises(self._schema, self.mixture, self._usual_surprises, observed)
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
            seed: Fixes the draws. A row's also depend on its cells and, in a frame of pandas, on
                its index, but not on the other rows.
        """
        index = frame.index if isinstance(frame, pd.DataFrame) else None
        return filled_frame(frame, lambda values: self._filled(values, method, seed, index))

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
        frame = self._parsed(frame).values
        schema = self._schema
        given = drawing.as_given(schema, schema.read(frame))
        certainties = self._answers.certainties(given, coverage)
        result = {}
        for column in self._written_columns(frame):
            name = column.name
            cells = frame.loc[:, name]
            holes = cells.isna().to_numpy()
            if name in schema.blanks:
                holes = holes & (given.known[schema.blanks[name].flag] != 1)
            if not holes.any() or column.kind == "constant":
                continue
            found = np.where(holes, certainties[name].T, np.nan)
            if len(found) == 1:
                result[f"{name}_probability"] = found[0].round(6)
                continue
            for side, values in zip(("low", "high"), found, strict=True):
                end = _decoded(column, values, cells)
                result[f"{name}_{side}"] = end.astype("Int64") if end.dtype == int else end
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
        schema = self._schema
        row = read_given(schema, given or {})
        values, _ = self._answers.sample(row, n, seed, schema.modelled)
        cells = {}
        for column in self.columns:
            if isinstance(column, Ignored) and column.made_up is not None:
                cells[column.name] = column.draw(n)
            elif isinstance(column, Column) and column.is_written:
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
        schema = self._schema
        column = schema.column(name)
        given = given or {}
        if name in given and not is_several(given[name]):
            raise ValueError(f"Column {name!r} is both asked for and given.")
        row = read_given(schema, given)
        if isinstance(column, Numbers) and name in given and column.is_point(row.conditions[name]):
            raise ValueError(f"The range given for {name!r} is too narrow to ask about.")
        if name not in schema.blanks or name in given:
            return self._answers.marginal_given(row, column).describe()
        flag = schema.blanks[name].flag
        is_empty = self.query(flag, given).to_dict()[True]
        if is_empty > 1 - PROVEN:
            return pd.Series({"P(empty)": 1.0}, name=name).rename_axis("statistic")
        row = read_given(schema, {**given, flag: False})
        answer = self._answers.marginal_given(row, column).describe()
        answer = answer if isinstance(column, Numbers) else answer * (1 - is_empty)
        last = pd.Series({"P(empty)": is_empty}, name=answer.name).rename_axis(answer.index.name)
        return pd.concat([answer, last])  # pyright: ignore[reportReturnType]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a model file that `tables.load` opens, whole or not at all."""
        fields = {name: getattr(self, name) for name in storage.MODEL_FIELDS}
        fields["styles"] = dict(self.styles)
        storage.write(path, self.mixture, storage.Metadata(storage.VERSION, **fields))

    @property
    def variables(self) -> list[Column]:
        """The column of each of the circuit's variables."""
        return self._schema.variables

    def __repr__(self) -> str:
        components = self.mixture.components
        return (
            f"TableModel({len(self.columns)} columns, {len(components)} components, "
            f"{len(components) * components[0].num_parameters:,} parameters)"
        )

    @cached_property
    def _usual_surprises(self) -> np.ndarray:
        return surprise.usual_surprises(self.mixture)

    @cached_property
    def _schema(self) -> Schema:
        return Schema(self.columns, self.rules)

    @cached_property
    def _answers(self) -> answers.Answers:
        return answers.Answers(self._schema, self.mixture)

    def _written_columns(self, frame: pd.DataFrame) -> list[Column]:
        modelled = self._schema.modelled.values()
        return [column for column in modelled if column.is_written and column.name in frame.columns]

    def _matched(self, frame: IntoDataFrame) -> pd.DataFrame:
        return with_names(as_pandas(frame), [column.name for column in self.columns])

    def _parsed(self, frame: IntoDataFrame) -> Parsed:
        options = Options(missing=self.missing)
        return parse(self._matched(frame), options, columns=self.columns, styles=self.styles)

    def _filled(
        self,
        frame: pd.DataFrame,
        method: str,
        seed: int,
        index: pd.Index | None,
        labels: Mapping[str, pd.Series] | None = None,
    ) -> pd.DataFrame:
        """`impute` for pandas. `labels` has the real ones of some columns with pseudonyms."""
        if method not in ("mean", "median", "draw"):
            raise ValueError(f"method must be 'mean' or 'median' or 'draw', not {method!r}.")
        schema = self._schema
        result = self._matched(frame).copy()
        plain, styles, _ = self._parsed(result)
        given = drawing.as_given(schema, schema.read(plain))
        if method == "draw":
            values = self._drawn(given, seed, index)
        else:
            values = self._answers.best_guesses(given, method)
        for column in self._written_columns(result):
            name = column.name
            cells = plain.loc[:, name]
            holes = cells.isna().to_numpy() & ~np.isnan(values[name])
            if not holes.any():
                continue
            like = (labels or {}).get(name, cells)
            new = column.decode(values[name][holes], like)
            if getattr(column, "salt", None) and not new.isin(like).all():
                note(f"Column {name!r} gets pseudonyms for labels that this table lacks.")
            style = styles.get(name) if suits(styles.get(name), column) else None
            result[name] = filled(result.loc[:, name], holes, new, style)
        return result.set_axis(frame.columns, axis=1)

    def _drawn(self, given: Given, seed: int, index: pd.Index | None) -> Values:
        """The known values, with one draw of each row that has a hole."""
        written = [name for name, column in self._schema.modelled.items() if column.is_written]
        rows = np.flatnonzero(np.isnan([given.observed[name] for name in written]).any(axis=0))
        values = {name: cells.copy() for name, cells in given.known.items()}
        if not len(rows):
            return values
        seeds = drawing.row_seeds(given.observed, seed, index)
        # Rows that are alike in everything still get draws of their own.
        seeds += pd.Series(seeds).groupby(seeds).cumcount().to_numpy(np.uint64)
        rng = np.random.default_rng(seed)
        mixture = self.mixture if self.fits is None else self.fits.draw(self.mixture, rng)
        drawer = drawing.Drawer(self._schema, mixture)
        drawn = drawer.completions(drawing.some_rows(given, rows), seeds[rows])
        for name in values:
            values[name][rows] = drawn[name]
        return values


def _decoded(column: Column, values: np.ndarray, like: pd.Series | None = None) -> pd.Series:
    """Cells, with a hole for NaN."""
    rows = np.flatnonzero(~np.isnan(values))
    cells = column.decode(values[rows], like)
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
