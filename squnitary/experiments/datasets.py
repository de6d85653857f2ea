"""The `data` section as training, validation and test rows.

They come from a named set, or from `.npy`, `.npz`, IDX and CIFAR-10 files. Uncompressed `.npy` and
IDX files are memory-mapped.
"""

import gzip
import math
import re
import tarfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from squnitary import images
from squnitary.experiments.cache import cache_folder
from squnitary.experiments.config import Data
from squnitary.training.rows import Rows
from squnitary.training.settings import validation_rows

STATES = {"digits": 17, "mnist": 256, "fashion_mnist": 256, "cifar10": 256}
SYNTHETIC_ROWS = 20_000
SYNTHETIC_TEST_ROWS = 5000

# The address of each set, and its files with their published MD5 sums.
FILES = ("train-images-idx3-ubyte.gz", "t10k-images-idx3-ubyte.gz")
CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
DOWNLOADS = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            FILES[0]: "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            FILES[1]: "9fb629c4189551a2d022fa330f9573f3",
        },
    ),
    "fashion_mnist": (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        {
            FILES[0]: "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            FILES[1]: "bef4ecab320f06d8554ea6380940ec79",
        },
    ),
    "cifar10": (
        "https://www.cs.toronto.edu/~kriz/",
        {CIFAR_ARCHIVE: "c32a1d4ab5d03f1284b67883e8d87530"},
    ),
}

# The split that an array of an .npz file holds, by its name in lower case and without "x_".
SPLITS = {
    "train": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "test": "test",
}
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MAX_UNPACKED_BYTES = 2**34

_DAMAGED = (
    EOFError,
    zlib.error,
    gzip.BadGzipFile,
    zipfile.BadZipFile,
    tarfile.TarError,
    tokenize.TokenError,
)
_CIFAR_SHAPE = 3, 32, 32  # of the bytes that follow each image's label
_CIFAR_FILE = re.compile(r"(data_batch_\d+|test_batch)(\.bin)?")


@dataclass(frozen=True)
class Dataset:
    """Training, validation and test rows, each shaped (rows, variables).

    `fit` and `score` take the parts as they are, and `part.read()` gives one as an array. `shape`
    is the height and width of images, and `states` a named set's number of grey levels.
    `color` is that of the configuration. With augmentation, `batches(batch_size)` gives the source
    to train on in place of `train`.
    """

    train: Rows
    validation: Rows | None
    test: Rows | None
    shape: tuple[int, int] | None
    states: int | None
    color: str = "rgb"
    batches: Callable[[int], images.Batches] | None = None

    @property
    def num_variables(self) -> int:
        return self.train.source.shape[1]


def load_dataset(data: Data) -> Dataset:
    """Read, download or draw the rows that `data` describes, and split them.

    Args:
        data: The `data` section of a configuration.

    Raises:
        ValueError: A file cannot be read as rows, or has too few for the subset or the split.
        OSError: A file is missing, or a download fails.

    Example:
        >>> data = load_dataset(Data(name="digits"))
        >>> model, history = sq.fit(model, data.train, validation=data.validation)
    """
    arrays = _read(data)
    parts = {split: _flatten(array, split, arrays["train"]) for split, array in arrays.items()}
    rng = np.random.default_rng(data.seed)
    train = parts["train"]
    validation = parts.get("validation")
    if data.rows is not None:
        if data.rows > len(train):
            raise ValueError(f"data.rows is {data.rows}, but there are only {len(train)} rows.")
        train = train.sample(data.rows, rng)
    if validation is None or data.validation is not None:
        validation, train = train.split(_validation_rows(data.validation, len(train)), rng)
    shape = _image_shape(data.shape, arrays["train"].shape[1:])
    splits: list[Any] = [train, validation or None, parts.get("test")]
    is_augmented = data.flip or data.shift
    if shape is None and (is_augmented or data.patch or data.color != "rgb"):
        raise ValueError("color, patch, flip and shift are for images. Give data.shape.")

    def as_images(rows: Rows) -> np.ndarray:
        return rows.read().reshape(len(rows), *shape or (), -1)

    def changed(rows: Rows | None, change: Callable[[np.ndarray], np.ndarray]) -> Rows | None:
        return rows and Rows.of(images.flattened(rows.name, change(as_images(rows))), rows.name)

    if data.color == "ycocg":
        splits = [changed(rows, images.to_ycocg) for rows in splits]
    if data.missing:
        splits[:2] = [rows and _remove_values(rows, data.missing, rng) for rows in splits[:2]]
    batches = None
    if is_augmented:
        options = {"patch": data.patch, "flip": data.flip, "shift": data.shift, "seed": data.seed}
        batches = partial(images.Batches, as_images(splits[0]), **options)
    if data.patch:
        splits = [changed(rows, partial(images.to_patches, size=data.patch)) for rows in splits]
        shape = data.patch, data.patch
    train, validation, test = splits
    return Dataset(train, validation, test, shape, STATES.get(data.name or ""), data.color, batches)


def _read(data: Data) -> dict[str, np.ndarray]:
    if data.path is not None:
        arrays = read_splits(Path(data.path).expanduser())
    else:
        arrays = _named(str(data.name), data.rows)
    if data.test_path is not None:
        other = read_splits(Path(data.test_path).expanduser())
        arrays["test"] = other.get("test", other["train"])
    return arrays


def _flatten(array: np.ndarray, split: str, train: np.ndarray) -> Rows:
    name = "the training data" if split == "train" else f"the {split} data"
    if not array.size or not array.ndim:
        raise ValueError(f"There are no rows in {name}, whose shape is {array.shape}.")
    if math.prod(array.shape[1:]) != math.prod(train.shape[1:]):
        raise ValueError(f"Rows of {name} have shape {array.shape[1:]}, not {train.shape[1:]}.")
    return Rows.of(array.reshape(len(array), -1), name)


def _validation_rows(amount: float | None, rows: int) -> int:
    if amount is None:
        return validation_rows(rows)
    count = amount if isinstance(amount, int) else math.ceil(amount * rows)
    if count >= rows:
        raise ValueError(f"data.validation, {amount}, leaves none of the {rows} rows to train on.")
    return count


def _remove_values(rows: Rows, fraction: float, rng: np.random.Generator) -> Rows:
    values = rows.read().astype(np.promote_types(rows.source.dtype, np.float32))
    values[rng.random(values.shape, np.float32) < fraction] = np.nan
    return Rows.of(values, rows.name)


def _image_shape(given: tuple[int, ...] | None, row: tuple[int, ...]) -> tuple[int, int] | None:
    if given is not None and math.prod(given) != math.prod(row):
        raise ValueError(f"data.shape is {list(given)}, but a row has {math.prod(row)} values.")
    sides = given or [side for side in row if side > 1]  # without the axis of a single channel
    has_channels = len(sides) == 3 and sides[2] <= images.MOST_CHANNELS
    return (sides[0], sides[1]) if given or len(sides) == 2 or has_channels else None


def _named(name: str, rows: int | None) -> dict[str, np.ndarray]:
    """The arrays of a named set. A synthetic one draws `rows` training rows."""
    if name == "digits":
        return _digits()
    if name in DOWNLOADS:
        return read_splits(_download(name))
    draw = {"rings": _rings, "spiral": _spiral}[name]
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
    for file, md5 in sums.items():
        try:
            pooch.retrieve(address + file, f"md5:{md5}", fname=file, path=folder)
        except (OSError, ValueError) as error:
            cause = "its checksum is wrong" if type(error) is ValueError else type(error).__name__
            raise OSError(
                f"Cannot download {address}{file} ({cause}). "
                "Set data.path to a folder that holds that file."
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


def read_splits(path: Path) -> dict[str, np.ndarray]:
    """The "train" array of a file or a folder, and any "validation" and "test" arrays.

    Raises:
        ValueError: The file is damaged, too large when unpacked, or in another format.
    """
    if path.is_dir():
        return _read_folder(path)
    try:
        match ".tar" if path.name.lower().endswith((".tar.gz", ".tgz")) else path.suffix.lower():
            case ".tar":
                return _read_cifar_archive(path)
            case ".npy":
                return {"train": np.lib.format.open_memmap(path, mode="r")}
            case ".npz":
                return _read_npz(path)
            case _:
                return {"train": _read_idx(path)}
    except _DAMAGED as error:
        raise ValueError(f"{path} is damaged, or not what its name says: {error}.") from None
    except ValueError as error:
        if "mmap length is greater" in str(error):
            raise ValueError(f"{path} is cut short. Copy or save it again.") from None
        raise ValueError(f"Cannot read {path}: {str(error).rstrip('.')}.") from None


def _read_folder(folder: Path) -> dict[str, np.ndarray]:
    if (folder / CIFAR_ARCHIVE).exists():
        return read_splits(folder / CIFAR_ARCHIVE)
    if batches := [path for path in folder.iterdir() if _CIFAR_FILE.fullmatch(path.name)]:
        return _cifar_splits({path.name: path.read_bytes() for path in batches})
    splits = {}
    for split, stem in [("train", "train"), ("test", "t10k")]:
        files = [path for path in folder.glob(f"{stem}-images?idx3-ubyte*") if path.is_file()]
        if files:
            splits[split] = read_splits(min(files))["train"]
    if "train" not in splits:
        raise ValueError(
            f"{folder} holds no train-images-idx3-ubyte, with or without .gz, and no CIFAR-10."
        )
    return splits


def _read_cifar_archive(path: Path) -> dict[str, np.ndarray]:
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = Path(member.name).name
            if member.isfile() and _CIFAR_FILE.fullmatch(name):
                _require_unpackable(member.size + sum(map(len, files.values())))
                files[name] = archive.extractfile(member).read()  # pyright: ignore[reportOptionalMemberAccess]
    return _cifar_splits(files)


def _cifar_splits(files: dict[str, bytes]) -> dict[str, np.ndarray]:
    """Each record is a label, and then the red, the green and the blue plane."""
    if not any(name.startswith("data") and name.endswith(".bin") for name in files):
        raise ValueError(
            f"There is no data_batch_1.bin. Use {CIFAR_ARCHIVE}, CIFAR-10's binary version: its "
            "Python version holds pickles, which are not read"
        )
    record = 1 + math.prod(_CIFAR_SHAPE)
    splits: dict[str, list[np.ndarray]] = {}
    for name in sorted(name for name in files if name.endswith(".bin")):
        if len(files[name]) % record:
            raise ValueError(f"{name} is cut short: it does not hold whole images")
        planes = np.frombuffer(files[name], np.uint8).reshape(-1, record)[:, 1:]
        split = "train" if name.startswith("data") else "test"
        splits.setdefault(split, []).append(np.moveaxis(planes.reshape(-1, *_CIFAR_SHAPE), 1, 3))
    return {split: np.concatenate(parts) for split, parts in splits.items()}


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        entries = {entry.filename.removesuffix(".npy"): entry for entry in archive.infolist()}
        chosen = {}
        for name, entry in entries.items():
            split = SPLITS.get(name.lower().removeprefix("x_"))
            if split in chosen:
                raise ValueError(f"it holds {list(entries)}, with two {split} arrays. Keep one")
            if split is not None:
                chosen[split] = entry
        if len(entries) == 1:
            chosen = {"train": next(iter(entries.values()))}
        if "train" not in chosen:
            raise ValueError(f"it holds {list(entries)}. Name one array train, or save only one")
        _require_unpackable(sum(entry.file_size for entry in chosen.values()))
        return {
            split: np.lib.format.read_array(archive.open(entry), allow_pickle=False)
            for split, entry in chosen.items()
        }


def _read_idx(path: Path) -> np.ndarray:
    """The header is two zero bytes, a type code, the number of axes and each axis's size."""
    packed = path.suffix.lower() == ".gz"
    with gzip.open(path) if packed else path.open("rb") as file:
        magic = file.read(4)
        if magic[:2] == b"\x1f\x8b":
            raise ValueError("it is gzipped, so add .gz to its name")
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in IDX_TYPES or not magic[3]:
            raise ValueError("it is not an IDX file, nor named .npy or .npz")
        sizes = file.read(4 * magic[3])
        if len(sizes) < 4 * magic[3]:
            raise ValueError("it ends inside its header")
        shape = tuple(np.frombuffer(sizes, ">u4").tolist())
        dtype = np.dtype(IDX_TYPES[magic[2]])
        expected = math.prod(shape) * dtype.itemsize
        if packed:
            _require_unpackable(expected)
            # One byte more than expected shows whether the file is too long.
            body = np.frombuffer(file.read(expected + 1), np.uint8)
        else:
            body = np.memmap(path, np.uint8, "r")[file.tell() :]
    if len(body) != expected:
        amount = "fewer" if len(body) < expected else "more"
        raise ValueError(f"it has {amount} values than its header's shape, {shape}")
    return body.view(dtype).reshape(shape)


def _require_unpackable(size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ValueError(
            f"it unpacks to {size / 2**30:,.0f} GiB, over the limit of "
            f"{MAX_UNPACKED_BYTES // 2**30}. Save it as .npy, which is memory-mapped"
        )
