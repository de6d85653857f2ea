import os
import subprocess
import sys
import zlib

import numpy as np
import pyarrow
import pytest

from squnitary.experiments import cache

PROGRAM = np.random.default_rng(0).bytes(1000)


def entries(folder):
    return sorted(path.name for path in folder.glob("*-cache"))


@pytest.mark.parametrize(
    "content",
    [zlib.compress(PROGRAM), pyarrow.compress(PROGRAM, "zstd", asbytes=True)],
    ids=["zlib", "zstd"],
)
def test_only_whole_entries_are_kept(tmp_path, content):
    for name, size in {"whole": None, "cut-later": None, "cut": -1, "empty": 0}.items():
        (tmp_path / f"{name}-cache").write_bytes(content[:size])
    cache.prune(tmp_path, 10**6)
    assert entries(tmp_path) == ["cut-later-cache", "whole-cache"]
    os.truncate(tmp_path / "cut-later-cache", 500)
    cache.prune(tmp_path, 10**6)
    assert entries(tmp_path) == ["whole-cache"]


def test_the_least_recently_used_entries_go_when_the_cache_is_full(tmp_path):
    for name, used, written in [("a", 40, 10), ("b", 20, 20), ("c", 30, 30)]:
        (tmp_path / f"{name}-cache").write_bytes(zlib.compress(PROGRAM))
        os.utime(tmp_path / f"{name}-cache", (used, written))
    cache.prune(tmp_path, 2500)
    assert entries(tmp_path) == ["a-cache", "c-cache"]


RECOVERY = """
import os, jax
from squnitary.experiments import cache

def compile_again():
    cache.use_compilation_cache()
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.clear_caches()
    jax.jit(jax.lax.sin)(1.0)
    (entry,) = cache.cache_folder().glob("compiled/*-cache")
    return entry

os.truncate(compile_again(), 20)
assert compile_again().stat().st_size > 20
"""


def test_jax_writes_a_truncated_entry_anew_without_a_warning(tmp_path):
    environment = os.environ | {"SQUNITARY_CACHE": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-W", "error::UserWarning", "-c", RECOVERY]
    assert subprocess.run(command, env=environment).returncode == 0
