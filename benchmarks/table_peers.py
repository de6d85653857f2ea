"""The methods that tables.py runs beside ours."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import norm, rankdata, skew
from sklearn.ensemble import IsolationForest, RandomForestClassifier, RandomForestRegressor
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import scale

FOREST_ROUNDS = 10


def miss_forest(holes: pd.DataFrame) -> pd.DataFrame:
    """MissForest (Stekhoven and Bühlmann, 2012), with 100 of scikit-learn's trees to a forest.

    It stops, and returns the round before, once a round changes both the numbers and the labels by
    more than the last did.
    """
    labels = {
        name: cells.astype("category")
        for name, cells in holes.select_dtypes(exclude="number").items()
    }
    coded = holes.assign(
        **{name: cells.cat.codes.replace(-1, np.nan) for name, cells in labels.items()}
    )
    is_label = holes.columns.isin(list(labels))
    is_hole = holes.isna().to_numpy()
    start = coded.mean().mask(is_label, coded.mode().iloc[0])
    filled = coded.fillna(start).to_numpy(float)
    last_change = np.full(2, np.inf)
    for _ in range(FOREST_ROUNDS):
        before = filled
        filled = _forest_round(before, is_hole, is_label)
        change = np.array(
            [((filled - before)[:, ~is_label] ** 2).sum(), (filled != before)[:, is_label].sum()]
        )
        if (change >= last_change).all():
            filled = before
            break
        last_change = change
    result = pd.DataFrame(filled, holes.index, holes.columns)
    return result.assign(
        **{name: cells.cat.categories[result[name].astype(int)] for name, cells in labels.items()}
    )


def _forest_round(before: np.ndarray, is_hole: np.ndarray, is_label: np.ndarray) -> np.ndarray:
    filled = before.copy()
    for column in np.argsort(is_hole.sum(axis=0), kind="stable"):
        missing = is_hole[:, column]
        if missing.any():
            kind = RandomForestClassifier if is_label[column] else RandomForestRegressor
            others = np.delete(filled, column, axis=1)
            forest = kind(100, max_features="sqrt", random_state=0)
            forest.fit(others[~missing], filled[~missing, column])
            filled[missing, column] = forest.predict(others[missing])
    return filled


def gaussian_copula(train: pd.DataFrame, count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Rows with each column's own values, joined by the correlations of their normal scores."""
    shuffled = train.sample(frac=1, random_state=rng)  # which breaks ties at random
    ranks = shuffled.rank(method="first", na_option="bottom")
    correlations = np.corrcoef(norm.ppf(ranks / (len(train) + 1)), rowvar=False)
    levels = norm.cdf(rng.multivariate_normal(np.zeros(train.shape[1]), correlations, count))
    places = pd.DataFrame((levels * len(train)).astype(int), columns=train.columns)
    return pd.DataFrame(
        {name: train[name].sort_values().to_numpy()[places[name]] for name in train}
    )


def gaussian_mixture(train: np.ndarray, test: np.ndarray) -> dict[str, Any]:
    """Size and ridge are chosen on a fifth of the training rows, and then all of them are used."""
    mean = train.mean(axis=0)
    sd = train.std(axis=0)
    train = (train - mean) / sd
    test = (test - mean) / sd
    inner, valid = np.split(train, [int(0.8 * len(train))])
    sizes = [size for size in (1, 2, 3, 4, 6, 8, 16, 32, 64) if 20 * size <= len(inner)]
    grid = itertools.product(sizes, (1e-6, 1e-4, 1e-2))
    models = [GaussianMixture(size, reg_covar=ridge, random_state=0) for size, ridge in grid]
    best = max(models, key=lambda model: model.fit(inner).score(valid)).fit(train)
    return {"test_nll": np.log(sd).sum() - best.score(test), "gaussians": best.n_components}


def anomaly_scores(x: np.ndarray) -> dict[str, np.ndarray]:
    """Three detectors' scores for the rows that they are fitted to. Higher is stranger."""
    # ECOD (Li et al., 2022): each column's empirical tails, to the left, the right or the skew.
    left, right = (-np.log(rankdata(side, "max", axis=0) / len(x)) for side in (x, -x))
    skewed = np.where(skew(x) < 0, left, right)
    return {
        "IsolationForest": -IsolationForest(random_state=0).fit(x).score_samples(x),
        "5th neighbour": NearestNeighbors(n_neighbors=5).fit(scale(x)).kneighbors()[0][:, -1],
        "ECOD": np.max([tails.sum(axis=1) for tails in (left, right, skewed)], axis=0),
    }


class Design:
    """A table as scikit-learn's imputers need it: standardised numbers and one-hot categories.

    The commonest label has no column. A regression would otherwise explain each
    label's column by its siblings, which are missing whenever it is.
    """

    def __init__(self, table: pd.DataFrame) -> None:
        numbers = table.select_dtypes("number")
        self.mean = numbers.mean()
        self.sd = numbers.std()
        self.one_hot = {}
        for name, cells in table.select_dtypes(exclude="number").items():
            commonest_first = pd.get_dummies(cells, dtype=float)[cells.value_counts().index]
            self.one_hot[name] = commonest_first.mask(cells.isna(), axis=0)
        labels = (hot.iloc[:, 1:] for hot in self.one_hot.values())
        self.matrix = np.hstack([(numbers - self.mean) / self.sd, *labels])

    def table(self, matrix: np.ndarray) -> pd.DataFrame:
        """A filled matrix as a table, with the label that scores highest in each cell."""
        start = len(self.mean)
        table = pd.DataFrame(matrix[:, :start], columns=self.mean.index) * self.sd + self.mean
        for name, hot in self.one_hot.items():
            scores = matrix[:, start : start + hot.shape[1] - 1]
            start += scores.shape[1]
            scores = np.c_[1 - scores.sum(axis=1), scores]
            table[name] = hot.columns[scores.argmax(axis=1)]
        return table

    def bounds(self, imputer: IterativeImputer, filled: np.ndarray, level: float) -> dict[str, Any]:
        """Normal intervals from the last Bayesian ridge regression of each column."""
        last = {step.feat_idx: step for step in imputer.imputation_sequence_}
        bounds = {}
        for index, name in enumerate(self.mean.index):
            step = last[index]
            centre, sd = step.estimator.predict(filled[:, step.neighbor_feat_idx], return_std=True)
            ends = norm.interval(level, centre, sd)
            bounds[name] = tuple(pd.Series(end * self.sd[name] + self.mean[name]) for end in ends)
        return bounds
