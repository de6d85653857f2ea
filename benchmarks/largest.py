"""The memory of one training step at the paper's largest size, about 357 million parameters.

python benchmarks/largest.py          # XLA's estimate; allocates nothing
python benchmarks/largest.py --run    # take the step, on a GPU if JAX sees one
"""

import argparse
import time
from typing import Any

import jax
import numpy as np

import squnitary as sq
from squnitary._compiler.lower.layout import layout_of
from squnitary.circuit import Circuit
from squnitary.training import Batch, Stepper
from squnitary.training.steps import run_steps

WIDTH = 76
BATCH = 256
STEPPER = Stepper("landing_pc")


def estimate() -> None:
    circuit = _largest_circuit()
    shapes = [jax.ShapeDtypeStruct(stack.shape, "complex64") for stack in layout_of(circuit).stacks]
    state = jax.eval_shape(STEPPER.begin, sq.Model(tuple(shapes), circuit, True))
    memory = run_steps.lower(STEPPER, state, *_one_step(circuit)).compile().memory_analysis()
    held = memory.argument_size_in_bytes / 2**30
    scratch = memory.temp_size_in_bytes / 2**30
    print(f"{circuit.num_parameters:,} parameters, compiled for {jax.devices()[0].device_kind}")
    print(f"estimate: {held:.2f} GiB of weights and momentum + {scratch:.2f} GiB of scratch")


def peak_of_a_step(circuit: Circuit | None = None) -> int | None:
    """Take two steps. Gives the device's peak in bytes, or None on a CPU, which keeps no count."""
    circuit = circuit or _largest_circuit()
    state = STEPPER.begin(sq.compile(circuit, memory_limit=np.inf))
    for _ in range(2):
        start = time.perf_counter()
        state, losses, _ = jax.block_until_ready(STEPPER.run(state, *_one_step(circuit)))
        seconds = time.perf_counter() - start
        print(f"{circuit.num_parameters:,} parameters: loss {losses[0]:.2f} in {seconds:.2f} s")
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def _largest_circuit() -> Circuit:
    return sq.circuit.build(sq.regions.quad_tree(28, 28), sq.Categorical(256), width=WIDTH)


def _one_step(circuit: Circuit) -> tuple[Any, ...]:
    shape = 1, BATCH, circuit.num_variables
    x = np.random.default_rng(0).integers(circuit.bases[0].size, size=shape).astype(np.float32)
    return Batch(x, np.ones((1, BATCH), bool)), None, np.full(1, 0.01, np.float32), 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", action="store_true")
    takes_the_step = parser.parse_args().run
    estimate()
    peak = peak_of_a_step() if takes_the_step else None
    if peak is not None:
        print(f"peak on the device: {peak / 2**30:.2f} GiB")
