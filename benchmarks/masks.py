"""Which pixels of 28 × 28 images are observed."""

import numpy as np

SIDE = 28
PIXELS = SIDE**2
SQUARE = 10


def observed(kind: str, rows: int) -> np.ndarray:
    """(rows, pixels), or one mask for all rows. `kind` names what is missing."""
    rng = np.random.default_rng(1)
    if kind == "half":
        return np.arange(PIXELS) < PIXELS // 2
    if kind == "one pixel":
        return np.arange(PIXELS) != rng.integers(PIXELS, size=(rows, 1))
    if kind == "a square":
        offsets = np.arange(SIDE) - rng.integers(SIDE - SQUARE + 1, size=(2, rows, 1))
        down, across = (offsets >= 0) & (offsets < SQUARE)
        return ~(down[:, :, None] & across[:, None]).reshape(rows, PIXELS)
    return rng.random((rows, PIXELS)) >= float(kind.removesuffix("%")) / 100
