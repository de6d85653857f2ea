"""Models as tensor networks: import, export, canonical form, compression and entanglement.

Whatever changes a model's shapes runs on the host, in NumPy and double precision.
"""

from squnitary.networks.algebra import canonicalize, compress, from_circuit, multiply
from squnitary.networks.exchange import from_mps, from_quimb, from_ttn, to_mps, to_quimb, to_ttn
from squnitary.networks.gates import to_gates, to_qiskit
from squnitary.networks.growth import grow
from squnitary.networks.materialised import materialised_log_norm
from squnitary.networks.measures import (
    Cut,
    cuts,
    entanglement,
    entropy,
    log_overlap,
    mutual_information,
    overlap,
)

__all__ = [
    "Cut",
    "canonicalize",
    "compress",
    "cuts",
    "entanglement",
    "entropy",
    "from_circuit",
    "from_mps",
    "from_quimb",
    "from_ttn",
    "grow",
    "log_overlap",
    "materialised_log_norm",
    "multiply",
    "mutual_information",
    "overlap",
    "to_gates",
    "to_mps",
    "to_qiskit",
    "to_quimb",
    "to_ttn",
]
