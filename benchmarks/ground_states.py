"""Ground states of the transverse-field Ising model, beside quimb's DMRG on the same cores.

    python benchmarks/ground_states.py [ring] [lattice]

The energy is −Σ ZZ − h Σ X with periodic boundaries. Each row is the error after one more
sweep, and times run from the start of building the Hamiltonian. quimb's include its compiling,
but not measuring its energies. The exact energies and those of the neural states are VarBench's.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import quimb.tensor as qtn

import squnitary as sq
from squnitary.operators import pauli

X = np.array([[0.0, 1], [1, 0]])
Z = np.diag([1.0, -1])
SIDE = 6
DMRG_SWEEPS = 6  # at most, for each bond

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
    return System(graph, bonds, 1, -40.7600324942, -40.75763, [16, 32], [16, 32], folded(32))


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
    return System(graph, bonds, 3, -115.2327073, -115.23165, [32, 64], [32, 64], order)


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


def dmrg(system: System) -> Iterator[Result]:
    began = time.perf_counter()
    hamiltonian = as_mpo(system)
    start = qtn.MPS_rand_state(len(system.order), 8, seed=0)
    solver = qtn.DMRG2(hamiltonian, p0=start)
    for size in system.bond_sizes:
        for sweep in range(DMRG_SWEEPS):
            solver.solve(tol=1e-6, bond_dims=[size], cutoffs=1e-12, max_sweeps=1)
            paused = time.perf_counter()
            # The solver's own figure is from before its last truncation.
            state = solver.state
            energy = (state.H @ hamiltonian.apply(state)) / (state.H @ state)
            yield f"quimb's DMRG, bond {size}", float(np.real(energy)), paused - began
            began += time.perf_counter() - paused
            if sweep and abs(solver.energies[-1] - solver.energies[-2]) < 1e-6:
                break


def as_mpo(system: System) -> Any:
    """Between two sites: nothing yet, a finished term, or the Z of a spin that awaits a partner."""
    place = {spin: position for position, spin in enumerate(system.order)}
    pairs = {tuple(sorted((place[a], place[b]))) for a, b in system.bonds}

    def states(cut: int) -> list[Any]:
        return ["before", "after", *sorted({a for a, b in pairs if a < cut <= b})]

    tensors = []
    for site in range(len(place)):
        left = states(site)
        right = states(site + 1)
        tensor = np.zeros((len(left), len(right), 2, 2))
        tensor[0, 1] = -system.field * X
        for row, state in enumerate(left):
            if state in right:
                tensor[row, right.index(state)] = np.eye(2)
            if (state, site) in pairs:
                tensor[row, 1] = -Z
        if site in right:
            tensor[0, right.index(site)] = Z
        tensors.append(tensor)
    return qtn.MatrixProductOperator([tensors[0][0], *tensors[1:-1], tensors[-1][:, 1]])


SYSTEMS = {"ring": ring, "lattice": lattice}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("systems", nargs="*", default=list(SYSTEMS))
    jax.config.update("jax_enable_x64", True)
    print("| system | method | relative error | seconds |\n|---|---|--:|--:|")
    for name in parser.parse_args().systems:
        system = SYSTEMS[name]()
        for method in (ours, dmrg):
            for label, energy, seconds in method(system):
                error = 1 - energy / system.exact
                print(f"| {name} | {label} | {error:.1e} | {seconds:.1f} |", flush=True)
        print(f"| {name} | a published neural state | {1 - system.neural / system.exact:.1e} | |")


if __name__ == "__main__":
    main()
