"""The choice of a compiler, of a library and of a wheel's tag, on machines unlike this one."""

import os
import platform
import re
import shutil
import subprocess
import sys

import pytest

from squnitary._compiler.native import build, library


@pytest.fixture
def system_compiler():
    build.system_compiler.cache_clear()
    yield build.system_compiler
    build.system_compiler.cache_clear()


def test_a_compiler_that_does_not_work_counts_as_none(system_compiler, tmp_path, monkeypatch):
    stub = tmp_path / "c++"
    stub.write_text("#!/bin/sh\necho 'No developer tools were found.' >&2\nexit 1\n")
    stub.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert system_compiler() is None


@pytest.mark.parametrize(
    ("target", "tag"), [("", "11_0"), ("14.5", "14_0"), ("13", "13_0"), ("10.15", "10_15")]
)
def test_a_macs_tag_is_one_that_pip_accepts(monkeypatch, target, tag):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", target)
    assert build.platform_tag() == f"macosx_{tag}_arm64"


def test_a_missing_library_gives_way_to_a_narrower_one(tmp_path, monkeypatch):
    monkeypatch.delenv("SQUNITARY_KERNELS", raising=False)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    for present, widest, chosen in ((16, 32), 64, 32), ((16, 64), 32, 16), ((16, 32, 64), 64, 64):
        folder = tmp_path / str(chosen)
        folder.mkdir()
        for size in present:
            (folder / build.library_name(size)).touch()
        monkeypatch.setattr(library, "widest_vectors", lambda _, widest=widest: widest)
        assert library.library_path(folder).name == build.library_name(chosen)


def test_kernels_for_a_newer_jaxlib_give_way_to_the_portable_program(tmp_path):
    if build.system_compiler() is None:
        pytest.skip("There is no system compiler to build such a library with.")
    headers = shutil.copytree(build.header_folder() / "xla/ffi", tmp_path / "xla/ffi")
    api = headers / "api/c_api.h"
    api.write_text(re.sub(r"(define XLA_FFI_API_MINOR) \d+", r"\1 999", api.read_text()))
    handlers = "".join(
        f"XLA_FFI_DEFINE_HANDLER_SYMBOL({name}, xla::ffi::Error::Success, xla::ffi::Ffi::Bind());"
        for name in library._TARGETS
    )
    source = tmp_path / "newer.cc"
    self_test = 'extern "C" const char* squnitary_self_test() { return nullptr; }'
    source.write_text(f'#include "xla/ffi/api/ffi.h"\n{self_test}\n{handlers}')
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", "-I", tmp_path, "-o", tmp_path / "newer.so"]
    subprocess.run([*build.system_compiler(), *flags, source], check=True)
    script = (
        "import squnitary as sq; m = sq.compile(sq.regions.chain(1), sq.Categorical(2), width=1)"
    )
    done = subprocess.run(
        [sys.executable, "-c", f"{script}; print(m.plan.backend, m.log_prob([0]) < 0)"],
        env=os.environ | {"SQUNITARY_KERNELS": str(tmp_path / "newer.so")},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "portable True\n" and "cannot be loaded" in done.stderr
