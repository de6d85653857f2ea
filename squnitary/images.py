"""Preparing images for a circuit: a lossless colour transform, patches, and augmentation.

Images are arrays (images, height, width) or (images, height, width, channels). Models and `fit`
take them as they are, as rows in the order of `np.ravel`. This file imports no JAX.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from squnitary._checks import require_integer

__all__ = ["YCOCG_STATES", "Batches", "from_patches", "from_ycocg", "to_patches", "to_ycocg"]

YCOCG_STATES = 256, 511, 511
MOST_CHANNELS = 4  # a longer last axis is more likely the columns of channels that come first

_LARGEST = 255


def to_ycocg(images: ArrayLike) -> np.ndarray:
    """YCoCg-R: the brightness and two colour differences, which depend on each other far less.

    It is lossless, so a likelihood of the result is one of the images too.

    Args:
        images: (…, 3), the integers 0 to 255 for red, green and blue.

    Returns:
        Integers of the same shape. The differences are raised by 255, so that the three channels
        have `YCOCG_STATES` values from 0 on.

    Raises:
        ValueError: for another number of channels, or other values.

    Example:
        >>> sq.images.to_ycocg([[255, 0, 0], [90, 90, 90]]).tolist()
        [[63, 510, 128], [90, 255, 255]]
    """
    red, green, blue = _channels(images, (_LARGEST + 1,) * 3)
    # Each step adds a function of one value to another, so subtracting it again undoes the step.
    orange = red - blue
    middle = blue + (orange >> 1)
    greenness = green - middle
    return np.stack([middle + (greenness >> 1), orange + _LARGEST, greenness + _LARGEST], -1)


def from_ycocg(images: ArrayLike) -> np.ndarray:
    """Undo `to_ycocg`, as uint8. A sampled triple that is no colour is clipped to one.

    Raises:
        ValueError: for values that `to_ycocg`'s channels do not have.

    Example:
        >>> sq.images.from_ycocg([63, 510, 128]).tolist()
        [255, 0, 0]
    """
    brightness, orange, greenness = _channels(images, YCOCG_STATES)
    middle = brightness - ((greenness - _LARGEST) >> 1)
    blue = middle - ((orange - _LARGEST) >> 1)
    colours = np.stack([blue + orange - _LARGEST, middle + greenness - _LARGEST, blue], -1)
    return colours.clip(0, _LARGEST).astype(np.uint8)


def _channels(images: ArrayLike, states: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(images)
    if array.shape[-1:] != (3,):
        raise ValueError(f"The last axis must hold three channels, but the shape is {array.shape}.")
    is_whole = array.dtype.kind in "iu" or (array.dtype.kind == "f" and (array == array // 1).all())
    if not is_whole or (array < 0).any() or (array >= np.array(states, np.int16)).any():
        raise ValueError(
            f"The channels must hold integers from 0 to {[count - 1 for count in states]}, with "
            "none missing. Multiply values from 0 to 1 by 255, and round them."
        )
    return np.moveaxis(array.astype(np.int16), -1, 0)


def to_patches(images: ArrayLike, size: int) -> np.ndarray:
    """Square patches as images of their own: image by image, and in each row by row.

    A model of patches shares its weights between all places. An image's log probability is the sum
    over its patches, so both have the same bits per dimension.

    Args:
        images: (images, height, width[, channels]).
        size: the side of a patch, which must divide the height and the width.

    Returns:
        (images × patches, size, size[, channels]).

    Example:
        >>> sq.images.to_patches(np.zeros((10, 32, 32, 3)), 8).shape
        (160, 8, 8, 3)
    """
    array = _as_images(np.asarray(images))
    down, across = _grid(array.shape[1:3], size)
    grid = array.reshape(len(array), down, size, across, size, *array.shape[3:])
    return grid.swapaxes(2, 3).reshape(-1, size, size, *array.shape[3:])


def from_patches(patches: ArrayLike, height: int, width: int) -> np.ndarray:
    """Undo `to_patches`, for images of this height and width.

    Example:
        >>> sq.images.from_patches(np.zeros((160, 8, 8, 3)), 32, 32).shape
        (10, 32, 32, 3)
    """
    array = _as_images(np.asarray(patches))
    down, across = _grid((height, width), array.shape[1])
    if len(array) % (down * across):
        raise ValueError(f"{len(array)} patches make no whole images of {down * across} patches.")
    grid = array.reshape(-1, down, across, *array.shape[1:])
    return grid.swapaxes(2, 3).reshape(-1, height, width, *array.shape[3:])


class Batches:
    """Shuffled and augmented batches of images or of their patches, as a source for `sq.fit`.

    One pass gives each image, or each patch, once. Every pass has another order and other changes.
    A run can be resumed from it. Give `fit` validation images of your own, which it leaves
    unchanged.

    Args:
        images: (images, height, width[, channels]), which may be memory-mapped.
        batch_size: the rows of a batch.
        patch: the side of the patches, or None for whole images.
        flip: whether to mirror half of them from left to right.
        shift: the most pixels by which to move each, along both axes. A patch stays within its
            image. A whole image repeats the pixels of its edge.
        seed: decides all of this.

    Example:
        >>> images = np.random.default_rng(0).integers(4, size=(100, 4, 4))
        >>> batches = sq.images.Batches(images, 20, patch=2, flip=True, shift=1)
        >>> len(batches), next(iter(batches)).shape
        (20, (20, 2, 2))
    """

    def __init__(
        self,
        images: ArrayLike,
        batch_size: int = 256,
        *,
        patch: int | None = None,
        flip: bool = False,
        shift: int = 0,
        seed: int = 0,
    ) -> None:
        self._images = _as_images(np.asarray(images))
        self._batch_size = require_integer("batch_size", batch_size)
        self._sides = np.array(self._images.shape[1:3])
        self._grid = (1, 1) if patch is None else _grid(self._images.shape[1:3], patch)
        self._flip = flip
        self._shift = require_integer("shift", shift, 0, int(self._sides.max()))
        self._seed = require_integer("seed", seed, 0)
        self._rows = len(self._images) * math.prod(self._grid)
        self._passes = 0

    def __len__(self) -> int:
        return math.ceil(self._rows / self._batch_size)

    def __iter__(self) -> Iterator[np.ndarray]:
        return _Pass(self)

    def _cut(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The patches with these numbers, or the whole images, augmented."""
        image, *place = np.unravel_index(rows, (len(self._images), *self._grid))
        sides = self._sides // self._grid
        first = np.transpose(place) * sides + rng.integers(
            -self._shift, self._shift + 1, (len(rows), 2)
        )
        first = np.where(sides < self._sides, first.clip(0, self._sides - sides), first)
        down, across = (
            (first[:, axis, None] + np.arange(sides[axis])).clip(0, self._sides[axis] - 1)
            for axis in (0, 1)
        )
        is_mirrored = self._flip & (rng.random((len(rows), 1)) < 0.5)
        across = np.where(is_mirrored, across[:, ::-1], across)
        return self._images[image[:, None, None], down[:, :, None], across[:, None]]


class _Pass(Iterator[np.ndarray]):
    """One pass over `Batches`. Its two methods of state are those that `fit` looks for."""

    def __init__(self, source: Batches) -> None:
        self._source = source
        self.set_state([source._passes, 0])

    def get_state(self) -> list[int]:
        return [self._number, self._done]

    def set_state(self, state: list[int]) -> None:
        self._number, self._done = state
        source = self._source
        source._passes = self._number + 1
        self._order = np.random.default_rng([source._seed, self._number]).permutation(source._rows)

    def __next__(self) -> np.ndarray:
        source = self._source
        if self._done >= len(source):
            raise StopIteration
        rows = self._order[self._done * source._batch_size :][: source._batch_size]
        self._done += 1
        return source._cut(rows, np.random.default_rng([source._seed, self._number, self._done]))


def flattened(name: str, images: Any) -> Any:
    """Images as rows, in NumPy or JAX. Raises a ValueError if their channels seem to come first."""
    shape = images.shape
    if len(shape) == 4 and 1 < shape[1] <= MOST_CHANNELS < shape[3]:
        raise ValueError(
            f"{name} has shape {shape}, which looks as if its channels come first. Move them last "
            "with np.moveaxis(x, 1, -1), or flatten the rows yourself."
        )
    return images.reshape(shape[0], math.prod(shape[1:]))


def _as_images(array: np.ndarray) -> np.ndarray:
    if array.ndim not in (3, 4) or not array.size or array.shape[3:] > (MOST_CHANNELS,):
        raise ValueError(
            f"Images must be (images, height, width) or (images, height, width, channels), with at "
            f"most {MOST_CHANNELS} channels, not {array.shape}."
        )
    return array


def _grid(sides: tuple[int, ...], size: int) -> tuple[int, int]:
    """How many patches fit down and across."""
    height, width = sides
    if height % require_integer("The side of a patch", size) or width % size:
        raise ValueError(f"Patches of side {size} do not divide images of {height} × {width}.")
    return height // size, width // size
