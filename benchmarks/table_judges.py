"""How tables.py judges draws: whether they pass for real, are copies, and give sound intervals."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import NearestNeighbors


def detection(real: pd.DataFrame, drawn: pd.DataFrame) -> float:
    """2 (1 − AUC) of XGBoost with default settings, over three folds. 1 is indistinguishable."""
    from xgboost import XGBClassifier

    is_drawn = np.r_[np.zeros(len(real)), np.ones(len(drawn))]
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    both = _as_numbers(pd.concat([real, drawn]))
    areas = cross_val_score(XGBClassifier(), both, is_drawn, cv=folds, scoring="roc_auc")
    return float(2 * (1 - np.maximum(areas, 0.5).mean()))


def nearer_to_training(seen: pd.DataFrame, unseen: pd.DataFrame, drawn: pd.DataFrame) -> float:
    """The share of draws whose nearest row is a `seen` one. With as many `unseen`, ½ is no copying.

    The distance is L1, over numbers divided by their range and one-hot labels. A tie counts half.
    """
    points = _as_numbers(pd.concat([seen, unseen, drawn]))
    points /= np.maximum(np.ptp(points, axis=0), 1e-300)
    *groups, draws = np.split(points, [len(seen), len(seen) + len(unseen)])
    to_seen, to_unseen = (
        NearestNeighbors(n_neighbors=1, metric="manhattan").fit(group).kneighbors(draws)[0]
        for group in groups
    )
    return float(np.mean(np.sign(to_unseen - to_seen) + 1) / 2)


def pooled_slope(completions: list[Any]) -> tuple[float, float]:
    """For columns x, z, y: the slope of y on x, and half its 95% interval by Rubin's rules."""
    slopes = []
    variances = []
    for table in map(np.asarray, completions):
        design = np.c_[table[:, :2], np.ones(len(table))]
        coefficients, [squares], _, _ = np.linalg.lstsq(design, table[:, 2])
        slopes.append(coefficients[0])
        variances.append(squares / (len(table) - 3) * np.linalg.inv(design.T @ design)[0, 0])
    between = (1 + 1 / len(slopes)) * np.var(slopes, ddof=1)
    total = np.mean(variances) + between
    freedom = (len(slopes) - 1) * (total / between) ** 2
    return float(np.mean(slopes)), float(stats.t.ppf(0.975, freedom) * np.sqrt(total))


def _as_numbers(table: pd.DataFrame) -> np.ndarray:
    return pd.get_dummies(table).to_numpy(float, copy=True)
