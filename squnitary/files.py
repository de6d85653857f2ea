"""Writing a file so that readers see either the old one or the whole new one."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

__all__ = ["replacing"]


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` on success and is removed on failure.

    The temporary path ends as `path` does, for writers that choose a format by the suffix. A
    symbolic link is written through, and a file that is replaced keeps its permissions.
    """
    given = Path(path)
    if given.is_dir():
        raise IsADirectoryError(f"Cannot write {given}: it is a folder. Name a file.")
    if given.exists() and not given.is_file():  # a pipe or a device cannot be renamed over
        yield given
        return
    target = given.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {given}: the folder {target.parent} does not exist.")
    temporary = target.with_name(f".{uuid.uuid4().hex[:12]}.{target.name[-48:]}")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
