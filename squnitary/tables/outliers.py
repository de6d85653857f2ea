"""Finding the strange rows of a table."""

from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import OutlierMixin
from sklearn.utils.validation import check_is_fitted

from squnitary.tables.columns.column import Values
from squnitary.tables.columns.numbers import Numbers
from squnitary.tables.estimators import _seed, _TableEstimator
from squnitary.tables.fitting.learning import learn_core
from squnitary.tables.model.inquiry import log_probabilities

_MIDDLE_SPREADS = 2.56  # standard deviations that hold the middle 80% of a normal distribution
_LEAST_SPREAD = 0.5  # nats, for a table in which most rows are the same
_HOLE_ROWS = 64
_HOLE_COLUMNS = 16  # that are blanked for one call


@dataclass(kw_only=True, repr=False, eq=False)
class OutlierDetector(OutlierMixin, _TableEstimator):
    """Calls the least likely rows outliers. `model_.explain` says which of their cells is strange.

    A fine density would spend clusters on the outliers that it is fitted with, so `components` is
    8 by default. A row has three log probabilities: under `model_`, under one cluster of the
    likeliest rows, and of its cells alone, by their distances from their columns' medians. Each is
    counted in interquartile ranges from its median in training, and the lowest is the row's score.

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
        observed = self._observed(self._as_frame(X))
        known = schema.known(observed)
        self._core = learn_core(schema, known, self.width, _seed(self.random_state))
        ordered = [c.name for c in schema.variables if isinstance(c, Numbers) and c.is_written]
        self._scales = {name: _centre_and_scale(observed[name]) for name in ordered}
        self._hole_scores = self._usual_scores()
        scores = self._scores(observed)
        low, self._middles, high = np.quantile(scores, [0.25, 0.5, 0.75], axis=0)
        self._spreads = np.maximum(high - low, _LEAST_SPREAD)
        self.offset_ = float(np.quantile(self._strangest(scores), self.contamination))
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """(rows,) lower for a stranger row. A hole counts as a usual cell of its column would."""
        check_is_fitted(self)
        return self._strangest(self._scores(self._observed(self._as_frame(X))))

    def decision_function(self, X: Any) -> np.ndarray:
        """(rows,) `score_samples` less `offset_`: negative for an outlier."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> np.ndarray:
        """(rows,) −1 for an outlier, and 1 for any other row."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def _strangest(self, scores: np.ndarray) -> np.ndarray:
        return np.min((scores - self._middles) / self._spreads, axis=1)

    def _observed(self, frame: pd.DataFrame) -> Values:
        return self.model_._schema.read(self.model_._parsed(frame).values)

    def _scores(self, observed: Values) -> np.ndarray:
        """(rows, 3) in nats."""
        scores = self._of_observed(observed)
        for name, usual in self._hole_scores.items():
            scores[np.isnan(observed[name])] += usual
        return scores

    def _of_observed(self, observed: Values) -> np.ndarray:
        schema = self.model_._schema
        evidence = schema.evidence(schema.known(observed, solve=False))
        views = [log_probabilities(m, evidence) for m in (self.model_.mixture, self._core)]
        # The models go by how often a value occurs. So a stuck sensor's would be normal to them,
        # however far it lies. Distances count as in Student's t with three degrees of freedom.
        of_cells = np.zeros(len(evidence))
        for column in (column for column in schema.variables if column.is_written):
            values = observed[column.name]
            if column.name in self._scales:
                centre, scale = self._scales[column.name]
                of_cells -= 4 * np.nan_to_num(
                    np.log(np.hypot((values - centre) / scale / 3**0.5, 1))
                )
            else:
                of_cells += column.log_tail(values)
        return np.column_stack([*views, of_cells])

    def _usual_scores(self) -> dict[str, np.ndarray]:
        """For each column, what a cell adds on average to the scores of the rest of a drawn row."""
        drawn = self._observed(self.model_.sample(_HOLE_ROWS))
        names = [column.name for column in self.model_.variables if column.is_written]
        whole = self._of_observed(drawn).mean(axis=0)
        results = {}
        for start in range(0, len(names), _HOLE_COLUMNS):
            some = names[start : start + _HOLE_COLUMNS]
            blanked = np.repeat(some, _HOLE_ROWS)
            rows = {
                n: np.where(blanked == n, np.nan, np.tile(v, len(some))) for n, v in drawn.items()
            }
            means = self._of_observed(rows).reshape(len(some), _HOLE_ROWS, -1).mean(axis=1)
            results.update(zip(some, whole - means, strict=True))
        return results


def _centre_and_scale(values: np.ndarray) -> tuple[float, float]:
    """The median, and the standard deviation that the middle 80% suggest, or else the plain one."""
    low, middle, high = np.nanquantile(values, [0.1, 0.5, 0.9])
    return middle, (high - low) / _MIDDLE_SPREADS or float(np.nanstd(values)) or 1.0
