"""What is kept between runs: downloads and compiled programs."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec

from squnitary.files import replacing

MAX_COMPILED_BYTES = 2**30
_VERIFIED = "verified.json"  # the size at which each entry was found whole
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def cache_folder() -> Path:
    """`$SQUNITARY_CACHE`, or else the user's cache folder."""
    import pooch

    return Path(os.environ.get("SQUNITARY_CACHE") or pooch.os_cache("squnitary"))


def use_compilation_cache() -> None:
    """Turn on JAX's persistent compilation cache, unless `$JAX_COMPILATION_CACHE_DIR` is set.

    Damaged entries are removed first, and so are the least recently used ones beyond 1 GiB. This
    changes JAX's global configuration, so it is for scripts and not for libraries.
    """
    import jax

    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder = cache_folder() / "compiled"
    with suppress(OSError):  # a cache that is absent or read-only must not stop the run
        prune(folder, MAX_COMPILED_BYTES)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def prune(folder: Path, max_bytes: int) -> None:
    """Keep the most recently used whole entries of a compilation cache, up to `max_bytes`.

    JAX writes an entry in place and never replaces it, so one that a killed process cut short
    would cost a warning and a compilation in every later run.
    """
    verified = _verified_sizes(folder)
    entries: dict[Path, os.stat_result] = {}
    for path in folder.glob("*-cache"):
        with suppress(FileNotFoundError):  # another process may be pruning too
            entries[path] = path.stat()

    def last_use(path: Path) -> float:
        return max(entries[path].st_atime, entries[path].st_mtime)

    kept: dict[str, int] = {}
    total = 0
    for path in sorted(entries, key=last_use, reverse=True):
        size = entries[path].st_size
        if total + size <= max_bytes and (verified.get(path.name) == size or _is_whole(path)):
            kept[path.name] = size
            total += size
        else:
            path.unlink(missing_ok=True)
    if kept != verified:
        with replacing(folder / _VERIFIED) as temporary:
            temporary.write_bytes(msgspec.json.encode(kept))


def _verified_sizes(folder: Path) -> dict[str, int]:
    try:
        return msgspec.json.decode((folder / _VERIFIED).read_bytes(), type=dict[str, int])
    except (OSError, ValueError, msgspec.DecodeError):
        return {}


def _is_whole(entry: Path) -> bool:
    """Whether an entry decompresses. JAX uses Zstandard where that is installed, and else zlib."""
    try:
        content = entry.read_bytes()
        if content.startswith(_ZSTD_MAGIC):
            import pyarrow

            pyarrow.input_stream(pyarrow.py_buffer(content), compression="zstd").read()
        else:
            zlib.decompress(content)
    except (OSError, zlib.error):
        return False
    return True
