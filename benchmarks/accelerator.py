"""Check every query and a training step on an accelerator against the CPU's kernels, and time both.

    python benchmarks/accelerator.py            # on a GPU or TPU
    python benchmarks/accelerator.py --small    # a tiny model; with no accelerator, on the CPU

It runs from a checkout that is not installed, and needs only JAX, Equinox, optax, SciPy, tqdm,
lazy-loader and a C++ compiler. It builds the kernels if the checkout has none. Last, it takes a
step of the 358-million-parameter model, for which the paper needs 12 GiB, and reports the peak
memory. It exits with an error if any answer differs.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import jax
import numpy as np

import squnitary as sq
from squnitary._compiler.native import build, library
from squnitary.training import Batch, Stepper

LARGEST_WIDTH = 76
TOLERANCE = 1e-3
STANDARD_ERRORS = 5  # rounding may change a draw, so only the mean log p is compared
PAPER_GIB = 12

Check = Callable[[sq.Model], Any]


def checks(x: np.ndarray) -> dict[str, Check]:
    key = np.asarray(jax.random.key_data(jax.random.key(0)))  # on no device
    observed = np.random.default_rng(1).random(x.shape) > 0.05
    observed[:, 0] = False
    holed = np.where(observed, x, np.nan)

    def matrix(model: sq.Model) -> np.ndarray:
        return 1 + np.eye(model.bases[0].size)[None]

    def losses(model: sq.Model, complete: np.ndarray | None, incomplete: np.ndarray | None) -> Any:
        """The second loss is that of the first step's weights."""
        counted = np.ones((2, len(x)), bool)
        batches = [
            None if rows is None else Batch(np.stack([rows, rows]), counted)
            for rows in (complete, incomplete)
        ]
        stepper = Stepper("landing_pc")
        return stepper.run(stepper.begin(model), *batches, np.float32([0.01, 0.01]), 2)[1]

    return {
        "log_prob": lambda model: model.log_prob(x),
        "log_amplitude": lambda model: np.exp(1j * np.asarray(model.log_amplitude(x)).imag),
        "log_norm": lambda model: model.log_norm(),
        "log_marginal": lambda model: model.log_marginal(x, observed),
        "log_box": lambda model: model.log_box(0, 1, x=holed),
        "posterior": lambda model: model.posterior(x, observed)[0].probs,
        "leave_one_out": lambda model: np.exp(model.leave_one_out(x)),
        "soft evidence": lambda model: model.log_marginal(holed, likelihoods={0: matrix(model)}),
        "expectation": lambda model: model.expectation(sq.Operator([(1, {0: matrix(model)[0]})])),
        "project": lambda model: jax.tree.map(lambda w: 2 * w, model).project().log_prob(x),
        "draws of sample": lambda model: model.log_prob(model.sample(key, len(x))),
        "draws of complete": lambda model: model.log_prob(model.complete(key, x, observed)),
        "draws of mode": lambda model: model.log_prob(
            model.mode(x[:8], observed[:8], key=key, starts=1)
        ),
        "two steps": lambda model: losses(model, x, None),
        "two steps, 5% missing": lambda model: losses(model, None, holed),
    }


def run(
    check: Check, model: sq.Model, device: jax.Device, back_end: str
) -> tuple[np.ndarray, float]:
    """The answer, and the seconds of a second call."""
    with jax.default_device(device), library.chosen(back_end):
        if model.plan.backend != back_end:
            sys.exit(f"The {back_end} back end does not run on {device}.")
        placed = jax.tree.map(lambda stack: jax.numpy.asarray(np.asarray(stack)), model)
        np.asarray(check(placed))
        start = time.perf_counter()
        return np.asarray(check(placed)), time.perf_counter() - start


def compare(name: str, answer: np.ndarray, expected: np.ndarray) -> tuple[float, bool]:
    """The error, and whether it is small enough. NaN never is."""
    if name.startswith("draws"):
        differences = answer - expected
        error = float(abs(differences.mean()))
        return error, error <= STANDARD_ERRORS * float(differences.std()) / len(answer) ** 0.5
    is_same = answer == expected  # also where both are −inf
    difference = np.abs(np.where(is_same, 0, answer) - np.where(is_same, 0, expected))
    scale = np.maximum(np.abs(np.nan_to_num(expected, neginf=0)), 1)
    error = float((difference / scale).max())
    return error, error <= TOLERANCE * (10 if name == "log_amplitude" else 1)


def peak_of_a_step(model: sq.Model, x: np.ndarray) -> int | None:
    """Take two of `fit`'s steps. Gives the device's peak in bytes, which a CPU does not count."""
    stepper = Stepper("landing_pc")
    parameters = model.num_parameters
    state = stepper.begin(model)
    jax.tree.map(lambda stack: stack.delete(), model)  # the state has a copy
    batch = Batch(x[None], np.ones((1, len(x)), bool))
    for _ in range(2):
        start = time.perf_counter()
        state, losses, _ = jax.block_until_ready(
            stepper.run(state, batch, None, np.float32([0.01]), 1)
        )
        seconds = time.perf_counter() - start
        print(f"{parameters:,} parameters: loss {losses[0]:.2f} in {seconds:.2f} s")
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--only", nargs="+", help="the names of the checks to run; by default all")
    options = parser.parse_args()
    device = jax.devices()[0]
    cpu = jax.devices("cpu")[0]
    if device == cpu and not options.small:
        sys.exit("JAX sees no accelerator. Install its CUDA or TPU build, or pass --small.")
    if not any(build.FOLDER.glob("kernels_*.so")):
        print("Building the kernels for the CPU.", flush=True)
        build.build(build.FOLDER)
    side, states, width, rows = (2, 3, 2, 8) if options.small else (28, 256, 16, 256)
    graph = sq.regions.quad_tree(side, side)
    model = sq.compile(graph, sq.Categorical(states), width=width)
    x = np.random.default_rng(0).integers(states, size=(rows, side**2)).astype(np.float32)

    failures = []
    print(f"| work | error | portable on {device.device_kind}, s | native, s |\n|---|--:|--:|--:|")
    for name in options.only or checks(x):
        answer, seconds = run(checks(x)[name], model, device, "portable")
        expected, cpu_seconds = run(checks(x)[name], model, cpu, "native")
        error, passes = compare(name, answer, expected)
        failures += [] if passes else [name]
        print(f"| {name} | {error:.1e} | {seconds:.3g} | {cpu_seconds:.3g} |", flush=True)
    if not options.only:
        width = width if options.small else LARGEST_WIDTH
        largest = sq.compile(graph, sq.Categorical(states), width=width, memory_limit=np.inf)
        if peak := peak_of_a_step(largest, x):
            print(f"\nPeak memory: {peak / 2**30:.2f} GiB. The paper's is {PAPER_GIB} GiB.")
    if failures:
        sys.exit(f"These differ from the kernels' answers: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
