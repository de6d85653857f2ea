import os
import subprocess
import sys

import pytest

# Buffers of awkward sizes, which change so that freed memory cannot simply be used again.
FORWARD_PASSES = """
import os, jax, numpy as np, squnitary as sq
resident = lambda: int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
model = sq.compile(sq.regions.balanced_tree(784), sq.Categorical(9), width=9, product="hadamard")
forward = jax.jit(lambda model, x: jax.vjp(lambda model: model.log_prob(x).sum(), model))
batches = [np.zeros((rows, 784), "float32") for rows in (17, 129, 300)]
jax.block_until_ready([forward(model, x) for x in batches])
before = resident()
most = 0
for x in batches:
    for _ in range(6000 // len(x)):
        jax.block_until_ready(forward(model, x))
        most = max(most, resident() - before)
print(most >> 20)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.skipif("SQUNITARY_KERNELS" in os.environ, reason="a sanitiser takes memory too")
def test_forward_passes_without_gradients_pin_no_more_than_the_manual_says():
    grown = int(subprocess.check_output([sys.executable, "-c", FORWARD_PASSES]))
    assert 256 < grown <= 768  # above 256 MiB, or nothing was saved and nothing is tested
