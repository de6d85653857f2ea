"""The circuit IR, its builder and its checks. Nothing here imports JAX."""

from squnitary.circuit.ir import Circuit, Hadamard, Input, Kronecker, Sum

__all__ = ["Circuit", "Hadamard", "Input", "Kronecker", "Sum"]
