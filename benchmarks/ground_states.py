"""Ground states of the transverse-field Ising model, beside block2's DMRG on the same cores.

    python -m venv PEERS && PEERS/bin/pip install block2
    python benchmarks/ground_states.py PEERS/bin/python [ring] [lattice]

The energy is −Σ ZZ − h Σ X with periodic boundaries. Each row is the error after one more sweep,
and times run from the start of building the Hamiltonian. block2's leave out measuring its energies.
The exact energies and those of the neural states are VarBench's.
"""

import argparse
import json
import os
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import squnitary as sq
import squnitary.training  # now and not lazily, since neither side's imports are timed
from squnitary.operators import pauli

SIDE = 6

Result = tuple[str, float, float]  # the method, its energy, and the seconds from its start


class System(NamedTuple):
    graph: sq.regions.RegionGraph
    bonds: list[tuple[int, int]]
    field: float
    exact: float
    neural: float
    widths: list[int]  # ours, each grown from the last
    bond_sizes: list[int]  # DMRG's
    order: list[int]  # of the spins along DMRG's chain


def folded(count: int) -> list[int]:
    """0, n − 1, 1, n − 2, …: on a ring, neighbours are then at most two places apart."""
    return [i // 2 if i % 2 == 0 else count - 1 - i // 2 for i in range(count)]


def ring() -> System:
    bonds = [(i, (i + 1) % 32) for i in range(32)]
    graph = sq.regions.balanced_tree(32)
    return System(graph, bonds, 1, -40.7600324942, -40.75763, [16, 32], [16, 32, 48], folded(32))


def lattice() -> System:
    sites = np.arange(SIDE**2).reshape(SIDE, SIDE)
    bonds = [
        (int(a), int(b))
        for axis in (0, 1)
        for a, b in zip(sites.ravel(), np.roll(sites, 1, axis).ravel(), strict=True)
    ]

    def halves(patch: np.ndarray) -> Any:
        if patch.size == 1:
            return patch.item()
        axis = int(patch.shape[1] > patch.shape[0])
        return [halves(part) for part in np.split(patch, [patch.shape[axis] // 2], axis)]

    graph = sq.regions.from_nested(halves(sites))
    order = sites[folded(SIDE)].ravel().tolist()
    return System(graph, bonds, 3, -115.2327073, -115.23165, [32, 64], [32, 64, 128], order)


def ours(system: System) -> Iterator[Result]:
    began = time.perf_counter()
    hamiltonian = -1 * sum(pauli(f"Z{a} Z{b}") for a, b in system.bonds)
    hamiltonian -= system.field * sum(pauli(f"X{spin}") for spin in system.order)
    model = sq.compile(system.graph, sq.Categorical(2), width=system.widths[0], dtype="float64")
    for width in system.widths:
        model = sq.grow(model, width)
        times = []  # the history's own leave out setting up and measuring the start
        model, history = sq.minimize(
            model,
            hamiltonian,
            progress=False,
            callback=lambda *_, times=times: times.append(time.perf_counter() - began),
        )
        for energy, seconds in zip(history.train[1:], times, strict=True):
            yield f"`minimize`, width {width}", energy, seconds


def dmrg(python: str, system: System) -> Iterator[Result]:
    place = {spin: position for position, spin in enumerate(system.order)}
    given = {
        "sites": len(place),
        "pairs": [sorted((place[a], place[b])) for a, b in system.bonds],
        "field": system.field,
        "sizes": system.bond_sizes,
        "threshold": 1e-8
        if system.field == 1
        else 1e-4,  # of its eigensolver, well below the error
        "threads": len(os.sched_getaffinity(0)),
    }
    command = [python, Path(__file__).with_name("peer_dmrg.py"), json.dumps(given)]
    for line in subprocess.check_output(command, text=True).splitlines():
        size, energy, seconds = json.loads(line)
        yield f"block2, bond {size}", energy, seconds


SYSTEMS = {"ring": ring, "lattice": lattice}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", help="a Python that has block2")
    parser.add_argument("systems", nargs="*", default=list(SYSTEMS))
    jax.config.update("jax_enable_x64", True)
    print("| system | method | relative error | seconds |\n|---|---|--:|--:|")
    given = parser.parse_args()
    for name in given.systems:
        system = SYSTEMS[name]()
        for method in (ours, partial(dmrg, given.peers)):
            for label, energy, seconds in method(system):
                error = 1 - energy / system.exact
                print(f"| {name} | {label} | {error:.1e} | {seconds:.1f} |", flush=True)
        print(f"| {name} | a published neural state | {1 - system.neural / system.exact:.1e} | |")


if __name__ == "__main__":
    main()
