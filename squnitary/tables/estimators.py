"""The scikit-learn interface."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from sklearn import get_config
from sklearn.base import BaseEstimator, DensityMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from squnitary.tables.columns.filling import filled
from squnitary.tables.columns.names import with_names, with_text_names
from squnitary.tables.files.parquet import as_library, as_pandas, filled_frame, in_columns, is_frame
from squnitary.tables.model.learning import TableOptions, fit_table
from squnitary.tables.model.table import TableModel

_EMPTY = -9999.0  # stands in for the cells of a column that was empty in training


class _TableEstimator(TableOptions, BaseEstimator):
    """The options and the fitting that all the estimators have."""

    _default_components: ClassVar[int | None] = None  # which leaves them to the search

    def fit(self, X: Any, y: Any = None, *, validation: Any = None) -> Self:
        """Learn the table.

        Args:
            X: A data frame or a (rows, columns) array, with NaN or None for a hole.
            y: Ignored.
            validation: Rows like X on which to choose the settings. None holds out some of X.

        Raises:
            ValueError: An option is out of range, a cell does not fit its column, or no column
                varies.
        """
        frame = self._as_frame(X, fitting=True)
        self._names = list(frame.columns)
        options = {field.name: getattr(self, field.name) for field in fields(TableOptions)}
        options["random_state"] = _seed(self.random_state)
        if self.components is None:
            options["components"] = self._default_components
        held_out = None if validation is None else self._as_frame(validation)
        self.model_: TableModel = fit_table(frame, held_out, **options)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    def _as_frame(self, X: Any, fitting: bool = False) -> pd.DataFrame:
        """X with the model's column names. A frame with names may have its columns in any order."""
        if is_frame(X):
            frame = as_pandas(X)
            if not fitting and hasattr(self, "feature_names_in_"):
                return with_names(frame, self._names)
        else:
            # NumPy would turn the numbers and holes of a list that holds text into text.
            as_objects = isinstance(X, list) and np.asarray(X).dtype.kind == "U"
            dtype: Any = object if as_objects else None
            frame = pd.DataFrame(check_array(X, dtype=dtype, ensure_all_finite="allow-nan"))  # pyright: ignore[reportArgumentType]
        validate_data(self, frame, reset=fitting, skip_check_array=True)  # pyright: ignore[reportArgumentType]
        if fitting:
            return with_text_names(frame)
        return frame.set_axis(self._names, axis=1)


class DensityEstimator(DensityMixin, _TableEstimator):
    """The joint distribution of a table with mixed columns and missing values.

    Args:
        width: The circuit's width. None chooses it.
        components: The number of circuits in the mixture, roughly. None chooses it.
        epochs: The passes over the rows in training. None chooses it.
        types: Overrides the inferred kind of some columns, by name or, in an array, by position:
            "categorical", "boolean", "integer", "continuous", "date" or "duration".
        drop: Columns to leave out of the model.
        bounds: Maps a column to the (low, high) that its new values stay within. An end that is
            None, like each end of any other column, is the most extreme value in training.
        at_most: Pairs (a, b) of columns, where a never exceeds b.
        rules: What every row keeps, such as "city -> region", "total = price * quantity",
            "one_hot(a, b, c)", or "optional(a)" for holes that mean "does not apply".
        find_rules: Whether to look for such rules and pairs too.
        random_state: Seeds the split, the start and the order of the rows.
        verbose: Print the columns and the progress to standard error.

    Attributes:
        model_: The fitted `TableModel`, which answers queries and can be saved.
    """

    def score_samples(self, X: Any) -> np.ndarray:
        """(rows,) the log-likelihood of the observed cells of each row of X."""
        check_is_fitted(self)
        frame = self._as_frame(X)
        return self.model_.log_prob(frame)

    def score(self, X: Any, y: Any = None) -> float:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The mean of `score_samples`. `y` is ignored."""
        return float(self.score_samples(X).mean())

    def sample(
        self, n_samples: int = 1, given: Mapping[Any, Any] | None = None, random_state: Any = None
    ) -> Any:
        """New rows.

        Args:
            n_samples: How many.
            given: Maps a column to a condition, as in `TableModel.sample`.
            random_state: Fixes the draws.

        Returns:
            A data frame if the columns had names. Otherwise an (n_samples, columns) array, in which
            a dropped column is NaN.

        Raises:
            ValueError: `n_samples` is too large, or a column cannot meet its condition.
        """
        check_is_fitted(self)
        given = {str(name): value for name, value in (given or {}).items()}
        frame = self.model_.sample(n_samples, given, _seed(random_state))
        if hasattr(self, "feature_names_in_"):
            return frame
        return frame.reindex(columns=self._names).apply(_without_nullable_type).to_numpy()


@dataclass(kw_only=True, repr=False, eq=False)
class Imputer(OneToOneFeatureMixin, TransformerMixin, _TableEstimator):
    """Fills each hole from its exact distribution given the rest of its row.

    A data frame comes back as one of its library, and an array as an array. So that a pipeline can
    go on, numbers get no holes even where the model has no value. Where a column does not apply
    it gets −1, or nines far below its range if it has negative numbers, and the model reads that as
    the hole it was. A column that was empty in training gets −9999.

    A row's result does not depend on the other rows of X. To that end the estimator, unlike its
    `model_`, remembers the real labels of the columns that have pseudonyms.

    Args:
        method: "mean" or "median", which give a category its likeliest label, or "draw".
            Draws depend on `random_state`, and on the row's cells and its index in pandas.

    The other arguments and `model_` are those of `DensityEstimator`.
    """

    method: Literal["mean", "median", "draw"] = "mean"

    def fit(self, X: Any, y: Any = None, *, validation: Any = None) -> Self:
        """Learn the table, as `DensityEstimator.fit` does."""
        super().fit(X, y, validation=validation)
        frame = self._as_frame(X)
        hidden = [column.name for column in self.model_.columns if getattr(column, "salt", None)]
        self._labels = {name: frame.loc[:, name].dropna().drop_duplicates() for name in hidden}
        return self

    def transform(self, X: Any) -> Any:
        """X with its holes filled, and its columns in the order of training.

        A column that is not modelled and that X lacks comes back empty.

        Raises:
            ValueError: X lacks a modelled column, or a cell is of the wrong kind.
        """
        check_is_fitted(self)
        if not is_frame(X):
            return self._filled(X, None).to_numpy()
        if hasattr(self, "feature_names_in_"):
            # Later steps of a pipeline go by position.
            needed = [c.name for c in self.model_._schema.modelled.values() if c.kind != "constant"]
            X = in_columns(X, self._names, [*needed, *self.model_._schema.blanks])
        index = X.index if isinstance(X, pd.DataFrame) else None
        result = filled_frame(X, lambda values: self._filled(values, index))
        # scikit-learn would convert another library's frame by way of one array of objects.
        output = getattr(self, "_sklearn_output_config", {}).get("transform")
        output = output or get_config()["transform_output"]
        return result if output == "default" else as_library(result, output)

    def intervals(self, X: Any, level: float = 0.9) -> pd.DataFrame:
        """Central intervals of probability `level` for the holes: see `TableModel.intervals`."""
        check_is_fitted(self)
        frame = self._as_frame(X)
        return self.model_.intervals(frame, level)

    def _filled(self, X: Any, index: pd.Index | None) -> pd.DataFrame:
        frame = self._as_frame(X)
        model = self.model_
        result = model._filled(frame, self.method, _seed(self.random_state), index, self._labels)
        stand_ins = {column.name: _EMPTY for column in model.columns if column.kind == "empty"}
        stand_ins |= {name: model._schema.modelled[name].stand_in for name in model._schema.blanks}
        for name in stand_ins.keys() & set(result.columns):
            result[name] = _with_stand_in(result.loc[:, name], stand_ins[name])
        return result.set_axis(X.columns, axis=1) if is_frame(X) else result


def _seed(random_state: Any) -> int:
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))


def _with_stand_in(cells: pd.Series, stand_in: float | None) -> pd.Series:
    """The cells, with a number in the holes for which the model has no value."""
    holes = cells.isna().to_numpy()
    if stand_in is None or cells.dtype.kind in "Mm":
        return cells
    if cells.dtype.kind in "bu":  # which cannot be negative
        cells = cells.astype("Int64") if holes.any() else cells
    return filled(cells, holes, pd.Series(np.full(holes.sum(), stand_in)))


def _without_nullable_type(cells: pd.Series) -> pd.Series:
    """pandas' NA would turn a whole array into objects."""
    return cells.astype(float) if cells.dtype.kind in "ib" and cells.hasnans else cells
