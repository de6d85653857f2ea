"""block2's DMRG on a transverse-field Ising model, for ground_states.py, which runs this file.

It reads the system as JSON from its argument, and prints a line of JSON after each sweep.
"""

import json
import sys
import tempfile
import time

from pyblock2.driver.core import DMRGDriver, SymmetryTypes  # pyright: ignore[reportMissingImports]

SWEEPS = 4  # at most, for each bond size


def main() -> None:
    system = json.loads(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        driver = DMRGDriver(
            scratch=scratch, symm_type=SymmetryTypes.SGB, n_threads=system["threads"]
        )
        began = time.perf_counter()
        driver.initialize_system(
            n_sites=system["sites"], heis_twos=1, heis_twosz=0, pauli_mode=True
        )
        terms = driver.expr_builder()
        for pair in system["pairs"]:
            terms.add_term("ZZ", pair, -1.0)
        for site in range(system["sites"]):
            terms.add_term("X", [site], -system["field"])
        hamiltonian = driver.get_mpo(terms.finalize(adjust_order=True, fermionic_ops=""), iprint=0)
        state = driver.get_random_mps(tag="state", bond_dim=system["sizes"][0], nroots=1)
        for size in system["sizes"]:
            for _ in range(SWEEPS):
                options = {"bond_dims": [size], "noises": [0], "thrds": [system["threshold"]]}
                driver.dmrg(hamiltonian, state, n_sweeps=1, iprint=0, **options)
                paused = time.perf_counter()
                # The solver's own figure is the lowest of a sweep, from before a truncation.
                copy = driver.copy_mps(state, tag="copy")
                energy = driver.expectation(copy, hamiltonian, copy)
                energy /= driver.expectation(copy, driver.get_identity_mpo(), copy)
                print(json.dumps([size, energy, paused - began]), flush=True)
                began += time.perf_counter() - paused


if __name__ == "__main__":
    main()
