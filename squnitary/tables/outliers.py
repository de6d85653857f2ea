"""Finding the strange rows of a table."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import OutlierMixin
from sklearn.utils.validation import check_is_fitted

from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.estimators import _seed, _TableEstimator
from squnitary.tables.fitting.learning import learn_core
from squnitary.tables.model.table import TableModel
from squnitary.tables.rules.schema import Evidence

_LEAST_TAIL = 1e-16  # a level cannot come nearer to 1
_LEAST_SPREAD = 0.5  # nats, for a table in which most rows are the same
_HOLE_ROWS = 64
_HOLE_COLUMNS = 16  # that are blanked for one call


@dataclass(kw_only=True, repr=False, eq=False)
class OutlierDetector(OutlierMixin, _TableEstimator):
    """Calls the least likely rows outliers. `model_.explain` says which of their cells is strange.

    A fine density would spend clusters on the outliers that it is fitted with, so `components` is
    8 by default. A row has three log probabilities: under `model_`, under one cluster of the
    likeliest rows, and of its cells' tails. Each is counted in interquartile ranges from its median
    in training, and the lowest is the row's score.

    Args:
        contamination: The share of the training rows to call outliers, above 0 and at most 0.5.

    The other arguments and `model_` are those of `DensityEstimator`.

    Attributes:
        offset_: The score below which a row is an outlier.
    """

    contamination: float = 0.05
    _default_components: ClassVar[int | None] = 8

    def fit(self, X: Any, y: Any = None, *, validation: Any = None) -> Self:
        """Learn the table as `DensityEstimator.fit` does, and set `offset_`."""
        if not (isinstance(self.contamination, Real) and 0 < float(self.contamination) <= 0.5):
            raise ValueError(
                f"contamination must be above 0 and at most 0.5, not {self.contamination!r}."
            )
        super().fit(X, y, validation=validation)
        schema = self.model_._schema
        known = schema.known(schema.read(self.model_._parsed(self._as_frame(X)).values))
        rows = Evidence(schema.states(known), schema.evidence(known).log_factor)
        core = learn_core(self.model_.variables, rows, self.width, _seed(self.random_state))
        self._core = replace(self.model_, mixture=core)
        self._hole_scores = self._usual_scores()
        scores = self._scores(X)
        low, self._middles, high = np.quantile(scores, [0.25, 0.5, 0.75], axis=0)
        self._spreads = np.maximum(high - low, _LEAST_SPREAD)
        self.offset_ = float(np.quantile(self._strangest(scores), self.contamination))
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """(rows,) lower for a stranger row. A hole counts as a usual cell of its column would."""
        check_is_fitted(self)
        return self._strangest(self._scores(X))

    def decision_function(self, X: Any) -> np.ndarray:
        """(rows,) `score_samples` less `offset_`: negative for an outlier."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """(rows,) −1 for an outlier, and 1 for any other row."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def _strangest(self, scores: np.ndarray) -> np.ndarray:
        return np.min((scores - self._middles) / self._spreads, axis=1)

    def _scores(self, X: Any) -> np.ndarray:
        """(rows, 3) in nats."""
        frame = self._as_frame(X)
        scores = self._of_observed(frame)
        for name, usual in self._hole_scores.items():
            scores[frame.loc[:, name].isna()] += usual
        return scores

    def _of_observed(self, frame: pd.DataFrame) -> np.ndarray:
        likelihoods = self.model_.log_prob(frame), self._core.log_prob(frame)
        return np.column_stack([*likelihoods, _log_tails(self.model_, frame)])

    def _usual_scores(self) -> dict[str, np.ndarray]:
        """For each column, what a cell adds on average to the scores of the rest of a drawn row."""
        drawn = self.model_.sample(_HOLE_ROWS)
        names = [column.name for column in self.model_.variables if column.name in drawn.columns]
        whole = self._of_observed(drawn).mean(axis=0)
        results = {}
        for start in range(0, len(names), _HOLE_COLUMNS):
            some = names[start : start + _HOLE_COLUMNS]
            blanked = pd.concat([drawn.drop(columns=name) for name in some], ignore_index=True)
            blanked = blanked.reindex(columns=drawn.columns)
            means = self._of_observed(blanked).reshape(len(some), len(drawn), -1).mean(axis=1)
            results.update(zip(some, whole - means, strict=True))
        return results


def _log_tails(model: TableModel, frame: pd.DataFrame) -> np.ndarray:
    """(rows,) the sum over cells of the log probability of that label, or of lying so far out."""
    total = np.zeros(len(frame))
    for column in model.variables:
        if column.name not in frame.columns:
            continue
        values = column.read(frame.loc[:, column.name])
        if isinstance(column, Numbers):
            levels = column.cdf.level(values)
            shares = np.maximum(2 * np.minimum(levels, 1 - levels), _LEAST_TAIL)
        else:
            states = np.nan_to_num(column.encode(values).states, nan=-1).astype(int)
            shares = np.append(column.masses, 1)[states]
        total += np.where(np.isnan(values), 0, np.log(shares))
    return total
