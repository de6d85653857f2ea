"""The container of model files and checkpoints: an `.npz` whose first entry is a JSON header."""

import json
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from squnitary.files import replacing

MAX_HEADER_BYTES = 2**28
_NPY_HEADER_BYTES = 128
_ZIP = b"PK\x03\x04"
_FIRST_NAME = 30  # where a zip file has the name of its first entry

# What zipfile and NumPy raise for an entry whose bytes have changed.
UNREADABLE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    NotImplementedError,
    OSError,
    RuntimeError,
    SyntaxError,
    ValueError,
)


class FileError(ValueError):
    """A file is empty, truncated, foreign, newer than this release, damaged or too large."""


class NewerFormatError(FileError):
    pass


class Format(NamedTuple):
    header_entry: str  # its name tells the kinds of file apart
    version: int  # the one that is written, and the newest that is read


def write(
    path: str | os.PathLike[str], header: dict[str, Any], arrays: Mapping[str, Any], kind: Format
) -> None:
    text = json.dumps({"version": kind.version, **header}, separators=(",", ":")).encode()
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"The circuit and metadata take {len(text):,} bytes of JSON, "
            f"and the limit is {MAX_HEADER_BYTES:,}."
        )
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez(file, **{kind.header_entry: np.frombuffer(text, np.uint8), **arrays})


class Archive:
    """An open file. Nothing is unpickled, and no array is read before its size is checked."""

    def __init__(self, path: Path, entries: zipfile.ZipFile, kind: Format) -> None:
        self.path = path
        self._entries = entries
        self._names = frozenset(entries.namelist())
        self._kind = kind

    def damaged(self, why: object) -> FileError:
        return _damaged(self.path, why)

    def header(self) -> dict[str, Any]:
        size = self._entries.getinfo(f"{self._kind.header_entry}.npy").file_size
        if size > MAX_HEADER_BYTES + _NPY_HEADER_BYTES:
            raise FileError(
                f"{self.path} is too large: its header has {size:,} bytes, "
                f"and the limit is {MAX_HEADER_BYTES:,}."
            )
        text = self.array(self._kind.header_entry, "uint8").tobytes()
        try:
            header = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.damaged(f"its header is not JSON ({error})") from error
        version = header.get("version") if isinstance(header, dict) else None
        if type(version) is not int or version < 1:
            raise self.damaged("its header has no format version")
        if version > self._kind.version:
            raise NewerFormatError(
                f"{self.path} is from a newer squnitary: it has format version {version}, and "
                f"this release reads up to {self._kind.version}. Upgrade squnitary."
            )
        return header

    def array(self, name: str, dtype: str, size: int | None = None) -> np.ndarray:
        """A vector that must have this dtype and size. Reading it verifies its checksum."""
        if f"{name}.npy" not in self._names:
            raise self.damaged(f"it has no entry {name!r}")
        try:
            with self._entries.open(f"{name}.npy") as entry:
                np.lib.format.read_magic(entry)
                shape, _, actual = np.lib.format.read_array_header_1_0(entry)
                stored = self._entries.getinfo(entry.name).file_size - entry.tell()
                size = stored // actual.itemsize if size is None else size
                if (shape, actual.name, stored) != ((size,), dtype, size * actual.itemsize):
                    raise ValueError(f"expected {size:,} {dtype} values, found {actual} {shape}")
                entry.seek(0)
                return np.lib.format.read_array(entry, allow_pickle=False).astype(dtype, copy=False)
        except UNREADABLE as error:
            raise self.damaged(f"entry {name!r} cannot be read ({error})") from error


@contextmanager
def opened(path: str | os.PathLike[str], kind: Format) -> Iterator[Archive]:
    path = Path(path)
    with path.open("rb") as file:
        start = file.read(_FIRST_NAME + len(kind.header_entry))
        file.seek(max(0, file.seek(0, os.SEEK_END) - 64))
        has_end = b"PK\x05\x06" in file.read()[:-18]  # the record that closes a zip file
        first_name = start[_FIRST_NAME:]  # a truncated file may have only part of it
        is_ours = start.startswith(_ZIP) and kind.header_entry.encode().startswith(first_name)
        try:
            entries = zipfile.ZipFile(file)
        except UNREADABLE as error:
            if is_ours and has_end:
                raise _damaged(path, f"its list of entries cannot be read ({error})") from error
            raise _unopened(path, start, is_ours) from error
        with entries:
            names = entries.namelist()
            if f"{kind.header_entry}.npy" not in names:
                if is_ours:
                    raise _damaged(path, "it does not list its header")
                raise _foreign(path, f"it is an archive of {names[:4]}")
            yield Archive(path, entries, kind)


def _unopened(path: Path, start: bytes, is_ours: bool) -> FileError:
    if not start:
        return FileError(f"{path} is empty. Copy or save it again.")
    if is_ours or _ZIP.startswith(start):
        return FileError(
            f"{path} is truncated: it stops after {path.stat().st_size:,} bytes, before the end "
            "of the archive. Copy or download it again."
        )
    return _foreign(path, f"it starts with {start[:32]!r}")


def _foreign(path: Path, why: str) -> FileError:
    return FileError(f"{path} is not a squnitary model: {why}. Models are written by sq.save.")


def _damaged(path: Path, why: object) -> FileError:
    return FileError(f"{path} is damaged: {why}. Restore it from a copy, or save the model again.")
