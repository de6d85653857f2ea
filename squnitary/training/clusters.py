"""k-means over the values that are observed, to start the components of a mixture."""

import numpy as np

_ROUNDS = 10


def k_means(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, rows), one where a row belongs. `points` is (rows, coordinates), with NaN for holes.

    A cluster may end up empty.
    """
    is_known = (~np.isnan(points)).astype(np.float32)
    mean = np.nansum(points, axis=0) / np.maximum(is_known.sum(0), 1)
    points = np.nan_to_num(points - mean)
    # Halfway to the mean, so that an outlier does not keep a cluster to itself.
    centres = points[rng.choice(len(points), count, replace=count > len(points))] / 2
    members = np.zeros((count, len(points)), np.float32)
    for _ in range(_ROUNDS):
        closeness = 2 * points @ centres.T - is_known @ np.square(centres).T
        members = np.eye(count, dtype=np.float32)[:, closeness.argmax(1)]
        centres = members @ points / (members @ is_known + 1)
    return members.astype(float)
