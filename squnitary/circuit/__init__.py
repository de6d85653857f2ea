"""The circuit IR, its builder and its checks. Nothing here imports JAX."""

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
