"""Compiling the kernels: one library for each size of vector register that CPUs of this kind have.

The package's build calls this. After a change to the C++, run it as a script, or run `make`.
It imports nothing of squnitary, which is not installed yet when it first runs.
"""

import argparse
import contextlib
import ctypes
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCES = FOLDER / "kernels"

# By the bytes of a register. 16 is SSE2 or NEON, which every 64-bit CPU has.
_INSTRUCTIONS = {
    16: [],
    32: ["-mavx2", "-mfma"],
    64: ["-mavx2", "-mfma", "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw"],
}
_FLAGS = [
    "-std=c++17",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fwrapv",  # exponents from traced data may be anything
    "-Wno-psabi",
    "-g0",
]
_SANITISERS = {"address": "address,undefined,float-cast-overflow", "thread": "thread"}
_SANITISED = ["-fno-sanitize-recover=all", "-DSQUNITARY_SANITISED", "-g1"]
# zig would compile for this very CPU, and keep megabytes of its own libraries' symbols.
_ZIG = [sys.executable, "-m", "ziglang", "c++", "-mcpu=baseline", "-s"]
_OLDEST_MACOS = "11.0"  # as for jaxlib
_CPU_LIBRARY = "cpu.so"
_PRECISIONS = {"Float": 32, "Double": 64, "Wide": 0}
_PARTS = {"Complex": 2, "Real": 1}


def library_name(vector_bytes: int) -> str:
    return f"kernels_{vector_bytes}.so"


def vector_sizes() -> list[int]:
    """Those for which this kind of machine gets a library."""
    return [16, 32, 64] if platform.machine().lower() in ("x86_64", "amd64") else [16]


def widest_vectors(folder: Path) -> int:
    """The bytes of this CPU's registers, as a small library in the folder finds them."""
    return ctypes.CDLL(str(folder / _CPU_LIBRARY)).squnitary_vector_bytes()


@cache
def system_compiler() -> list[str] | None:
    """The command of $CXX or of a compiler on the path: the first that really builds a library.

    A Mac without the developer tools has a `c++` that only offers to install them.
    """
    commands = [shlex.split(os.environ.get("CXX", "")), ["c++"], ["g++"], ["clang++"]]
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "trial.cc"
        source.write_text("#include <optional>\nstd::optional<int> trial;\n", encoding="utf-8")
        for command in filter(None, commands):
            with contextlib.suppress(RuntimeError):
                _run([*command, *_FLAGS, "-shared", "-o", source.with_suffix(".so"), source])
                return command
    return None


def macos_target() -> str:
    """The oldest macOS that the libraries run on. From 11 on, wheels name only major versions."""
    version = os.environ.get("MACOSX_DEPLOYMENT_TARGET") or _OLDEST_MACOS
    major, minor, *_ = f"{version}.0".split(".")
    return f"{major}.{minor if major == '10' else 0}"


def platform_tag() -> str:
    """Of a wheel that is built here. On Linux, auditwheel then finds its manylinux tag."""
    system = sysconfig.get_platform()
    if sys.platform == "darwin":  # Python's own may name a minor version, or two architectures
        system = f"macosx-{macos_target()}-{platform.machine()}"
    return system.replace("-", "_").replace(".", "_")


def header_folder() -> Path:
    """That of XLA's foreign function interface, which jaxlib ships."""
    spec = importlib.util.find_spec("jaxlib")
    if spec is None or spec.origin is None:
        raise RuntimeError("Building the kernels needs the headers of jaxlib. Install it first.")
    return Path(spec.origin).parent / "include"


def build(
    output: Path, sizes: Sequence[int] = (), objects: Path | None = None, sanitiser: str = ""
) -> list[Path]:
    """Write a library for each size of vector into `output`, and give their paths.

    Args:
        output: The folder for the libraries. It also gets the small one that examines the CPU.
        sizes: The bytes of a register, from `vector_sizes`. By default only this CPU's.
        objects: A folder that keeps compiled files, so that a later build can skip them.
        sanitiser: "address" adds the address and undefined-behaviour sanitisers, and "thread"
            adds ThreadSanitizer. The two cannot be combined.

    Raises:
        RuntimeError: With the compiler's messages, if it fails or there is none.
    """
    command = [*(system_compiler() or _ZIG), *_FLAGS]
    if sys.platform == "darwin":  # zig takes the version as a part of its target
        arch = platform.machine().replace("arm64", "aarch64")
        by_zig = f"--target={arch}-macos.{macos_target()}"
        command.append(f"-mmacosx-version-min={macos_target()}" if system_compiler() else by_zig)
    output.mkdir(parents=True, exist_ok=True)
    libraries = [_link([*command, "-O2", str(SOURCES / "cpu.cc")], output / _CPU_LIBRARY)]
    if sanitiser:
        command += [f"-fsanitize={_SANITISERS[sanitiser]}", *_SANITISED]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        folder = objects or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for size in sizes or [widest_vectors(output)]:
            # The linker keeps the first copy of an inline function. So the common files go first,
            # since every CPU can run their copies. Later sizes find them compiled already.
            units = [*_common_units(), *_kernel_units(size, bool(sanitiser))]
            files = pool.map(lambda unit: str(_compile([*command, *unit], folder)), units)
            libraries.append(_link([*command, "-pthread", *files], output / library_name(size)))
    return libraries


def tidy(program: str) -> None:
    """Run clang-tidy on the files that all kernels share, and on the kernels of one type."""
    units = [_kernel_units(16, False)[0], *_common_units(), [str(SOURCES / "cpu.cc")]]
    commands = [[program, "--quiet", unit[-1], "--", *_FLAGS, *unit[:-1]] for unit in units]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_run, commands))


def _kernel_units(vector_bytes: int, sanitised: bool) -> list[list[str]]:
    """The compiler's arguments for kernels.cc, once for each type of number."""
    units = []
    for precision, bits in _PRECISIONS.items():
        for kind, parts in _PARTS.items():
            defined = {"KERNELS": f"k{kind}{precision}", "PARTS": parts, "BITS": bits}
            defined["VECTOR_BYTES"] = vector_bytes if bits else 0
            flags = [f"-DSQUNITARY_{name}={value}" for name, value in defined.items()]
            # `Wide` uses no vectors, so all the libraries share it.
            flags += _INSTRUCTIONS[vector_bytes] if bits else []
            flags += ["-O2", "-ftree-vectorize"] if not sanitised else ["-O1"]
            units.append([*flags, str(SOURCES / "kernels.cc")])
    return units


def _common_units() -> list[list[str]]:
    """The compiler's arguments for each file that is the same for all numbers and all CPUs."""
    paths = sorted(set(SOURCES.glob("*.cc")) - {SOURCES / "kernels.cc", SOURCES / "cpu.cc"})
    return [["-O2", "-isystem", str(header_folder()), str(path)] for path in paths]


def _link(command: list[str], library: Path) -> Path:
    """The library is replaced whole, since a running process may have the old one loaded."""
    linked = library.with_name(f"new_{library.name}")
    _run([*command, "-shared", "-o", linked])
    return linked.replace(library)


def _compile(command: list[str], folder: Path) -> Path:
    """The object file, which is named after the command and all that it can read."""
    digest = hashlib.sha256(shlex.join(command).encode())
    for path in [*sorted(SOURCES.glob("*.h")), Path(command[-1])]:
        digest.update(path.read_bytes())
    target = folder / f"{digest.hexdigest()[:24]}.o"
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _run([*command, "-c", "-o", Path(scratch) / target.name])
            (Path(scratch) / target.name).replace(target)
    return target


def _run(command: Sequence[str | Path]) -> None:
    if shutil.which(command[0]) is None:
        raise RuntimeError(f"There is no compiler {command[0]}.")
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(
            f"{shlex.join(map(str, command))} failed:\n{result.stdout}{result.stderr}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compile squnitary's kernels.")
    parser.add_argument("--output", type=Path, default=FOLDER)
    parser.add_argument("--objects", type=Path, help="keeps compiled files for the next build")
    parser.add_argument("--vector-bytes", type=int, nargs="+", default=())
    parser.add_argument("--sanitised", nargs="?", const="address", choices=_SANITISERS)
    parser.add_argument("--tidy", help="run this clang-tidy, and compile nothing")
    options = parser.parse_args()
    if options.tidy:
        tidy(options.tidy)
    else:
        build(options.output, options.vector_bytes, options.objects, options.sanitised)
