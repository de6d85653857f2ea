"""Optimisers for pytrees of semi-unitary matrices. They know nothing of circuits.

A leaf is a matrix, a stack of matrices on leading axes, or a unit vector, real or complex. A wide
matrix has orthonormal rows and a tall one orthonormal columns.
"""

from squnitary.optim.chunks import in_chunks
from squnitary.optim.optimizers import landing, landing_pc, retraction
from squnitary.optim.parts import conjugate, distance, land, scale_by_matrix_rms, tangent

__all__ = [
    "conjugate",
    "distance",
    "in_chunks",
    "land",
    "landing",
    "landing_pc",
    "retraction",
    "scale_by_matrix_rms",
    "tangent",
]
