"""The kernels rely on the CPU's flags for underflow and overflow. They must not do so blindly."""

import math
import os
import subprocess
import sys

import pytest

from squnitary._compiler.native import build

needs_compiler = pytest.mark.skipif(not build.system_compiler(), reason="needs a C++ compiler")

MAIN = """
#include <cstdio>
#include "self_test.h"
int main() {
  const char* failure = squnitary::self_test();
  std::puts(failure != nullptr ? failure : "sound");
}
"""
# Its second unit underflows in float32, and is then the only one left.
LOST_UNIT = """
import numpy as np, squnitary as sq
from squnitary.circuit import Circuit, Hadamard, Input, Sum
layers = [*(Input(v, 2) for v in range(3)), Hadamard((0, 1, 2)), Sum((3,), 1)]
small = np.array([[1, 1], [1e-30, 0]])
weights = {0: small, 1: small, 2: np.eye(2), 4: np.ones((1, 2))}
circuit = Circuit(layers, [sq.Categorical(2)] * 3)
model = sq.Model.from_layer_weights(circuit, weights, unitary=False, dtype="float32")
print(model.plan.backend, float(model.log_prob(np.array([0, 0, 1]))))
"""


def compiled(folder, source, *options):
    (folder / "source.cc").write_text(source)
    command = [*build.system_compiler(), *options, folder / "source.cc", "-o", folder / "compiled"]
    subprocess.run(command, check=True, env=os.environ | {"LD_PRELOAD": ""})
    return folder / "compiled"


@needs_compiler
@pytest.mark.parametrize("level", ["-O2", "-O3"])
def test_an_optimising_compiler_moves_no_underflow_into_harmless_work(tmp_path, level):
    macros = ["-DSQUNITARY_PARTS=1", "-DSQUNITARY_BITS=32", "-DSQUNITARY_VECTOR_BYTES=16"]
    program = compiled(tmp_path, MAIN, *build._FLAGS, level, *macros, f"-I{build.SOURCES}")
    assert subprocess.check_output([program], text=True) == "sound\n"


@needs_compiler
@pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")
def test_a_machine_without_flags_gets_a_warning_and_the_right_answer(tmp_path):
    no_flags = 'extern "C" int fetestexcept(int) { return 0; }'
    preloaded = f"{os.environ.get('LD_PRELOAD', '')} {compiled(tmp_path, no_flags, '-shared')}"
    done = subprocess.run(
        [sys.executable, "-c", LOST_UNIT],
        env=os.environ | {"LD_PRELOAD": preloaded},
        capture_output=True,
        text=True,
    )
    assert "fail their self-test on this machine: an underflow" in done.stderr
    backend, log_prob = done.stdout.split()
    # ψ = 1e-60 at this row, and the four rows that end in 0 have ψ = 1.
    assert backend == "portable"
    assert float(log_prob) == pytest.approx(math.log(1e-120 / 4), rel=1e-5)
