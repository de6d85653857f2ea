"""The circuit IR, its builder and its checks. Nothing here imports JAX.

ir.py, products.py   the layers and the circuit
build.py             from a region graph to a circuit
properties.py        `check`, whose result is in report.py
charges.py           gives a circuit conserved charges
square.py            from a circuit for ψ to one for |ψ|²
"""

from squnitary.circuit.build import build
from squnitary.circuit.ir import Circuit, Input, Sum
from squnitary.circuit.products import Hadamard, Kronecker
from squnitary.circuit.properties import check
from squnitary.circuit.report import CircuitError, Report

__all__ = [
    "Circuit",
    "CircuitError",
    "Hadamard",
    "Input",
    "Kronecker",
    "Report",
    "Sum",
    "build",
    "check",
]
