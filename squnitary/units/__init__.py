"""Circuits of scalar units, and the conditions on them. Nothing here imports JAX."""

from squnitary.units.conditions import (
    Verdict,
    basis_decomposability,
    determinism,
    orthogonality,
    regular_orthogonality,
)
from squnitary.units.expand import expand
from squnitary.units.ir import Input, Product, Sum, UnitCircuit
from squnitary.units.norm import log_norm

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
