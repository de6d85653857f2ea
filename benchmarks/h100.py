"""Compile the portable programs for an H100, which need not be here, and count their costs.

    make h100                            # all of them; it fails above a budget
    make h100 PROGRAMS="log_prob step"   # some

It needs `jax[cuda13]`. Nothing is run, so there are no times: memory is XLA's own assignment of
buffers, and compiled_costs.py counts the rest. Unless a program says otherwise, its model is the
28 × 28 quad tree over 256 grey levels with Kronecker products of width 16, at batch 256.
"""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"  # a real GPU is not needed, and is left alone

import jax
import numpy as np
import optax
from compiled_costs import count
from jax import ShapeDtypeStruct
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding

import squnitary as sq
from squnitary._compiler.lower.layout import layout_of
from squnitary._compiler.lower.schedule import schedule
from squnitary._compiler.portable.matrices import rows_of_a_tile
from squnitary.training import Batch, Stepper
from squnitary.training.steps import run_steps

# What XLA needs to know of an H100 SXM with 80 GB, as a GpuTargetConfigProto.
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 65_536,
    "registers_per_core_limit": 65_536,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65_535,
    "block_dim_limit_z": 65_535,
    "l2_cache_size": 50 << 20,
    "memory_bandwidth": 3_352_320_000_000,
    "device_memory_size": 84_942_979_072,
    "cuda_compute_capability": "{ major: 9 }",
}
IMAGE = sq.regions.quad_tree(28, 28)
ROWS = 256
LARGEST_WIDTH = 76  # 358 million parameters, for which the paper needs 12 GiB
KEY = ShapeDtypeStruct((2,), np.uint32)
COLUMNS = "launches", "waits", "GB moved", "peak GiB", "GB exchanged"

Figures = dict[str, float]


class Case(NamedTuple):
    description: str
    measure: Callable[[], Figures]
    budgets: Figures


def devices(number: int = 1) -> list[jax.Device]:
    jax.devices()  # which loads the CUDA plug-in
    fields = " ".join(f"{name}: {value}" for name, value in _H100.items())
    target = (
        f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "H100" '
        "dnn_version_info { major: 9 minor: 10 }"
    )
    found = topologies.get_topology_desc("", "cuda", target_config=target, topology=f"1x1x{number}")
    return found.devices


def figures(function: Callable, *arguments: object, donated: tuple[int, ...] = ()) -> Figures:
    """Of a function of arrays that are only described. Those with no sharding go to one GPU."""
    one = SingleDeviceSharding(devices()[0])
    placed = jax.tree.map(lambda array: array.update(sharding=array.sharding or one), arguments)
    compiled = jax.jit(function, donate_argnums=donated).lower(*placed).compile()
    costs = count(compiled.as_text())
    memory = compiled.memory_analysis()
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    peak = memory.argument_size_in_bytes + new_outputs + memory.temp_size_in_bytes
    moved, exchanged = costs["bytes"] / 1e9, costs["exchanged"] / 1e9
    found = costs["launches"], costs["waits"], moved, peak / 2**30, exchanged
    return dict(zip(COLUMNS, found, strict=True))


def model_of(graph: sq.regions.RegionGraph = IMAGE, width: int = 16) -> sq.Model:
    circuit = sq.circuit.build(graph, sq.Categorical(256), width=width)
    stacks = [ShapeDtypeStruct(stack.shape, np.complex64) for stack in layout_of(circuit).stacks]
    return sq.Model(tuple(stacks), circuit, True)


def images(*leading: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((*leading, 784), np.float32)


def own_step(graph: sq.regions.RegionGraph = IMAGE, width: int = 16) -> Figures:
    """The step that a user writes."""
    optimizer = sq.landing_pc(0.05)

    def step(model: sq.Model, state: optax.OptState, x: jax.Array) -> tuple:
        gradient = jax.grad(lambda model: -model.log_prob(x).mean())(model)
        updates, state = optimizer.update(gradient, state, model)
        return optax.apply_updates(model, updates), state

    model = model_of(graph, width)
    return figures(step, model, jax.eval_shape(optimizer.init, model), images(ROWS), donated=(0, 1))


def step_of_fit(axis: str | None = None) -> Figures:
    """`fit`'s step of the largest model, which also clips. `axis` names a mesh of eight GPUs."""
    mesh = axis and Mesh(np.array(devices(8)), (axis,))
    stepper = Stepper("landing_pc", mesh or None)
    model = model_of(width=LARGEST_WIDTH)
    # As `Stepper.begin` appends spare matrices, so that every stack divides.
    folds = stepper.devices.folds
    model = jax.tree.map(
        lambda w: w.update(shape=(-(-len(w) // folds) * folds, *w.shape[1:])), model
    )
    state = model, jax.eval_shape(stepper.transformation().init, model)
    batch = Batch(images(1, ROWS), ShapeDtypeStruct((1, ROWS), bool))
    if mesh:

        def place(array: ShapeDtypeStruct, spec: PartitionSpec) -> ShapeDtypeStruct:
            return array.update(sharding=NamedSharding(mesh, spec))

        state = jax.tree.map(place, state, stepper.devices.specs(state, model))
        by_rows = PartitionSpec(None, stepper.devices.row_axes or None)
        batch = jax.tree.map(partial(place, spec=by_rows), batch)

    def step(state: tuple, batch: Batch) -> tuple:
        return run_steps(stepper, state, batch, None, np.ones(1, np.float32), 1)

    return figures(step, state, batch, donated=(0,))


def masked(query: Callable, rows: int = ROWS) -> Figures:
    """Of a query with a mask for each row. Waits include the most trips that any masks can need."""
    model = model_of()
    found = figures(query, model, KEY, images(rows))
    folded = model._program.folded
    for stage in schedule(folded).stages:
        steps, nodes = stage.nodes.shape
        size = rows_of_a_tile(folded.folds[stage.fold].shape, nodes, rows)
        found["waits"] += steps * -(-rows // size) if size < rows else 0
    return found


def sample(rows: int = ROWS) -> Figures:
    return figures(lambda model, key: model.sample(key, rows), model_of(), KEY)


def complete(rows: int = ROWS) -> Figures:
    return masked(lambda model, key, x: model.complete(key, x), rows)


CASES = {
    "log_prob": Case(
        "`log_prob`",
        lambda: figures(lambda model, x: model.log_prob(x), model_of(), images(ROWS)),
        {"launches": 70, "GB moved": 1.2},
    ),
    "step": Case("your own training step", own_step, {"launches": 250, "GB moved": 6}),
    "chain": Case(
        "the same on a chain of 784", partial(own_step, sq.regions.chain(784)), {"launches": 500}
    ),
    "largest": Case(
        "the same at 358 million parameters",
        partial(own_step, width=LARGEST_WIDTH),
        {"peak GiB": 9.5},
    ),
    "fit": Case("`fit`'s step at 358 million", step_of_fit, {"peak GiB": 9.5}),
    "rows": Case("the same on 8 GPUs, by rows", partial(step_of_fit, "rows"), {}),
    "folds": Case("the same on 8 GPUs, by folds", partial(step_of_fit, "folds"), {}),
    "marginal": Case(
        "`log_marginal`, a mask for each row",
        partial(masked, lambda model, _, x: model.log_marginal(x)),
        {"waits": 25},
    ),
    "sample": Case("`sample`", sample, {"launches": 16_000}),
    # It is still one walk, but XLA fuses fewer of the steps on arrays of this size.
    "many_samples": Case("`sample`, 4,096 rows", partial(sample, 4096), {"launches": 18_500}),
    "complete": Case("`complete`", complete, {"launches": 25_000, "waits": 25}),
    "many_completions": Case(
        "`complete`, 4,096 rows",
        partial(complete, 4096),
        {"launches": 25_000, "waits": 25, "peak GiB": 59},  # JAX takes three quarters of a card
    ),
}


def over_budget(name: str, found: Figures) -> list[str]:
    budgets = CASES[name].budgets.items()
    return [f"{name}: {found[k]:,.4g} {k} for {most:,}" for k, most in budgets if found[k] > most]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", help=f"of {', '.join(CASES)}; by default all")
    failures = []
    print(f"| program | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    for name in parser.parse_args().programs or CASES:
        found = CASES[name].measure()
        cells = [f"{n:,}" if isinstance(n, int) else f"{n:.2f}" for n in found.values()]
        print(f"| {CASES[name].description} | {' | '.join(cells)} |", flush=True)
        failures += over_budget(name, found)
    if failures:
        sys.exit("Over budget:\n" + "\n".join(failures))


if __name__ == "__main__":
    main()
