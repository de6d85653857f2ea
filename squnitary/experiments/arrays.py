"""Arrays from `.npy`, `.npz` and IDX files. Uncompressed `.npy` and IDX files are memory-mapped."""

import gzip
import math
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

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

_DAMAGED_FILE_ERRORS = (
    EOFError,
    zlib.error,
    gzip.BadGzipFile,
    zipfile.BadZipFile,
    tokenize.TokenError,
)


def read_splits(path: Path) -> dict[str, np.ndarray]:
    """The "train" array of a file or a folder, and any "validation" and "test" arrays.

    Raises:
        ValueError: The file is damaged, too large when unpacked, or in another format.
    """
    if path.is_dir():
        return _read_folder(path)
    try:
        match path.suffix.lower():
            case ".npy":
                return {"train": np.lib.format.open_memmap(path, mode="r")}
            case ".npz":
                return _read_npz(path)
            case _:
                return {"train": _read_idx(path)}
    except _DAMAGED_FILE_ERRORS as error:
        raise ValueError(f"{path} is damaged, or not what its name says: {error}.") from None
    except ValueError as error:
        if "mmap length is greater" in str(error):
            raise ValueError(f"{path} is cut short. Copy or save it again.") from None
        raise ValueError(f"Cannot read {path}: {str(error).rstrip('.')}.") from None


def _read_folder(folder: Path) -> dict[str, np.ndarray]:
    splits = {}
    for split, stem in [("train", "train"), ("test", "t10k")]:
        files = [path for path in folder.glob(f"{stem}-images?idx3-ubyte*") if path.is_file()]
        if files:
            splits[split] = read_splits(min(files))["train"]
    if "train" not in splits:
        raise ValueError(f"{folder} holds no train-images-idx3-ubyte, with or without .gz.")
    return splits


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
