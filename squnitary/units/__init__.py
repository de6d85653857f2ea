"""Circuits of scalar units, and the conditions on them. Nothing here imports JAX."""

from squnitary.units.conditions import (
    Verdict,
    basis_decomposability,
    determinism,
    log_norm,
    orthogonality,
    regular_orthogonality,
)
from squnitary.units.ir import Input, Product, Sum, UnitCircuit, expand

__all__ = [
    "Input",
    "Product",
    "Sum",
    "UnitCircuit",
    "Verdict",
    "basis_decomposability",
    "determinism",
    "expand",
    "log_norm",
    "orthogonality",
    "regular_orthogonality",
]
