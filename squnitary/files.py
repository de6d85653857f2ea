"""Writing a file so that readers see either the old one or the whole new one."""

import hashlib
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

__all__ = ["replacing"]

_LOCK_FILE = "lock"


class _WriteError(OSError):
    """A failed write without an error number. An enclosing write names its own file instead."""


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` on success and is removed on failure.

    The temporary path ends as `path` does, for writers that choose a format by the suffix. A
    symbolic link is written through, and a file that is replaced keeps its permissions. What a
    killed process leaves behind is removed by the next write to the same path.

    Args:
        path: The file to write. Its folder must exist.

    Raises:
        OSError: The file cannot be written. The error names `path`, never the temporary one.
    """
    given = Path(path)
    if given.is_dir():
        raise IsADirectoryError(f"Cannot write {given}: it is a folder. Name a file.")
    if given.exists() and not given.is_file():  # a pipe or a device cannot be renamed over
        with _errors_naming(given, given):
            yield given
        return
    target = given.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {given}: the folder {target.parent} does not exist.")
    # A digest in place of the name keeps the prefix short, and free of glob characters.
    prefix = f".squnitary-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}-"
    for folder in target.parent.glob(f"{prefix}*"):
        _remove_if_abandoned(folder)
    scratch = target.with_name(prefix + uuid.uuid4().hex[:12])
    with _errors_naming(given, scratch), _locked_folder(scratch):
        temporary = scratch / f"new.{target.name[-48:]}"
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)


@contextmanager
def _errors_naming(given: Path, scratch: Path) -> Iterator[None]:
    """Report an OSError about `scratch`, or about no file at all, as one about `given`."""
    try:
        yield
    except OSError as error:
        if error.filename is not None and not str(error.filename).startswith(str(scratch)):
            raise
        if error.errno is None:
            cause = error.__cause__ if isinstance(error, _WriteError) else error
            raise _WriteError(f"Cannot write {given}: {cause}") from cause
        raise OSError(error.errno, os.strerror(error.errno), str(given)) from error


@contextmanager
def _locked_folder(folder: Path) -> Iterator[None]:
    """Make a folder, and hold its lock until it is removed.

    The system releases the lock of a killed process, which tells its folder from a live writer's.
    """
    folder.mkdir()
    try:
        with (folder / _LOCK_FILE).open("wb", buffering=0) as lock:
            if _acquire(lock, wait=True):
                lock.write(b"locked")
            yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError):  # another user's folder, or one that another process removed first
        with (folder / _LOCK_FILE).open("rb+") as lock:
            # An empty file's writer has yet to lock it, or is on a file system without locks.
            abandoned = _acquire(lock, wait=False) and lock.read(1)
        if abandoned:
            (folder / _LOCK_FILE).unlink()
            shutil.rmtree(folder)


def _acquire(lock: BinaryIO, wait: bool) -> bool:
    """Lock a file until it is closed. False if it is locked already, or cannot be locked."""
    if sys.platform == "win32":
        return True  # an open file cannot be unlinked there, which protects a live writer
    import fcntl

    try:
        fcntl.flock(lock, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
