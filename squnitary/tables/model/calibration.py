"""How wide an interval must be to hold its share of the validation values.

Smoothing makes a model's intervals too wide. Each validation row hides one ordered cell, and the
narrowest central interval that holds it has some level. The quantiles of those levels map the level
that is asked for to the one to take from the model.
"""

from collections.abc import Sequence

import numpy as np

from squnitary.models import Mixture
from squnitary.tables.columns.kinds import Categories, Numbers
from squnitary.tables.model import inquiry
from squnitary.tables.model.evidence import blocks

LEAST_ROWS, MOST_ROWS = 500, 1024  # fewer would add more noise than they remove
_KNOTS = np.linspace(0, 1, 21)


def calibrate(
    padded: Mixture, columns: Sequence[Categories | Numbers], held_out: np.ndarray, seed: int
) -> tuple[float, ...] | None:
    """The model's levels for the levels 0, 0.05, …, 1, from states that it was not trained on."""
    rng = np.random.default_rng(seed)
    known = ~np.isnan(held_out) & [isinstance(column, Numbers) for column in columns]
    usable = np.flatnonzero(known.any(axis=1))[:MOST_ROWS]
    if len(usable) < LEAST_ROWS:
        return None
    hidden = (known * (1 + rng.random(known.shape))).argmax(axis=1)
    holed = np.where(np.arange(len(columns)) == hidden[:, None], np.nan, held_out)
    shares = []
    for rows, batch in blocks(usable):
        posterior = padded.posterior(holed[batch])
        for v in np.unique(hidden[rows]).tolist():
            mine = np.flatnonzero(hidden[rows] == v)
            probs = inquiry.probabilities(posterior, v, columns[v].states)[mine]
            own = np.arange(len(mine)), held_out[rows[mine], v].astype(int)
            shares.append(probs.cumsum(axis=1)[own] - rng.random(len(mine)) * probs[own])
    levels = np.quantile(np.abs(2 * np.concatenate(shares) - 1), _KNOTS[1:-1])
    return (0.0, *levels.clip(0, 1).tolist(), 1.0)


def model_level(calibration: tuple[float, ...] | None, level: float) -> float:
    if calibration is None:
        return level
    return float(np.interp(level, np.linspace(0, 1, len(calibration)), calibration))
