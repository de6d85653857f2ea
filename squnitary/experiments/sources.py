"""The data sets that have names. Each gives its "train" and "test" arrays."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from squnitary.experiments.arrays import read_splits
from squnitary.experiments.cache import cache_folder

STATES = {"digits": 17, "mnist": 256, "fashion_mnist": 256}
SYNTHETIC_ROWS = 20_000
SYNTHETIC_TEST_ROWS = 5000

# The address of each set, and the MD5 sums that are published for its training and test images.
DOWNLOADS = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        ("f68b3c2dcbeaaa9fbdd348bbdeb94873", "9fb629c4189551a2d022fa330f9573f3"),
    ),
    "fashion_mnist": (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        ("8d4fb7e6c68d591d4c3dfef9ec88bf0d", "bef4ecab320f06d8554ea6380940ec79"),
    ),
}
FILES = ("train-images-idx3-ubyte.gz", "t10k-images-idx3-ubyte.gz")


def named(name: str, rows: int | None) -> dict[str, np.ndarray]:
    """The arrays of a named set. A synthetic one draws `rows` training rows."""
    if name == "digits":
        return _digits()
    if name in DOWNLOADS:
        return read_splits(_download(name))
    draw = _SYNTHETIC[name]
    return {
        "train": draw(rows or SYNTHETIC_ROWS, np.random.default_rng(0)),
        "test": draw(SYNTHETIC_TEST_ROWS, np.random.default_rng(1)),
    }


def _digits() -> dict[str, np.ndarray]:
    """scikit-learn's 1,797 images of 8×8 pixels. Every fifth is for testing."""
    from sklearn.datasets import load_digits

    images = np.asarray(load_digits(return_X_y=True)[0], np.uint8).reshape(-1, 8, 8)
    return {"train": np.delete(images, np.s_[::5], axis=0), "test": images[::5]}


def _download(name: str) -> Path:
    import pooch

    address, sums = DOWNLOADS[name]
    folder = cache_folder() / name
    for file, md5 in zip(FILES, sums, strict=True):
        try:
            pooch.retrieve(address + file, f"md5:{md5}", fname=file, path=folder)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise OSError(
                f"Cannot download {address}{file} ({cause}). "
                "Set data.path to a folder that holds the IDX files."
            ) from error
    return folder


def _rings(rows: int, rng: np.random.Generator) -> np.ndarray:
    """Circles of radius 1, 2 and 3, evenly dense along their length, 0.1 thick."""
    radius = rng.choice([1, 2, 3], rows, p=[1 / 6, 2 / 6, 3 / 6]) + 0.1 * rng.normal(size=rows)
    return _cartesian(radius, rng.uniform(0, 2 * np.pi, rows))


def _spiral(rows: int, rng: np.random.Generator) -> np.ndarray:
    """Two and a half turns out to radius 3, about evenly dense along their length, 0.1 thick."""
    # The length grows as the square of the angle, so a square root spreads the points evenly.
    along = np.sqrt(rng.uniform(size=rows))
    return _cartesian(3 * along, 5 * np.pi * along) + 0.1 * rng.normal(size=(rows, 2))


def _cartesian(radius: np.ndarray, angle: np.ndarray) -> np.ndarray:
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)


_SYNTHETIC: dict[str, Callable[[int, np.random.Generator], np.ndarray]] = {
    "rings": _rings,
    "spiral": _spiral,
}
