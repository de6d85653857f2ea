"""The memory of one training step at the paper's largest size, about 357 million parameters.

python benchmarks/largest.py          # XLA's estimate; allocates nothing
python benchmarks/largest.py --run    # take the step, on a GPU if JAX sees one
"""

import argparse
import time

import jax
import numpy as np

import squnitary as sq
from squnitary._compiler.lower.layout import layout_of
from squnitary.training import Batch, Stepper
from squnitary.training.steps import run_steps

WIDTH = 76


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", action="store_true")
    run = parser.parse_args().run
    circuit = sq.circuit.build(sq.regions.quad_tree(28, 28), sq.Categorical(256), width=WIDTH)
    stacks = layout_of(circuit).stacks
    shapes = [jax.ShapeDtypeStruct(stack.shape, np.complex64) for stack in stacks]
    stepper, device = Stepper("landing_pc"), jax.devices()[0]
    state = jax.eval_shape(stepper.begin, sq.Model(tuple(shapes), circuit, True))
    x = np.random.default_rng(0).integers(256, size=(1, 256, 784)).astype(np.float32)
    arguments = Batch(x, np.ones((1, 256), bool)), None, np.full(1, 0.01, np.float32), 1
    step = run_steps.lower(stepper, state, *arguments).compile()
    memory = step.memory_analysis()
    held, scratch = memory.argument_size_in_bytes / 2**30, memory.temp_size_in_bytes / 2**30
    print(f"{circuit.num_parameters:,} parameters, compiled for {device.device_kind}")
    print(f"estimate: {held:.2f} GiB of weights and momentum + {scratch:.2f} GiB of scratch")
    if not run:
        return
    state = stepper.begin(sq.compile(circuit, memory_limit=np.inf))
    for _ in range(2):
        start = time.perf_counter()
        state, losses, _ = jax.block_until_ready(step(state, *arguments))
        print(f"loss {losses[0]:.2f} in {time.perf_counter() - start:.2f} s")
    if statistics := device.memory_stats():
        print(f"peak on the device: {statistics['peak_bytes_in_use'] / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
