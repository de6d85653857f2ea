"""Optimisers for pytrees of semi-unitary matrices. They know nothing of circuits.

A leaf is a matrix, a stack of matrices on leading axes, or a unit vector, real or complex. A wide
matrix has orthonormal rows and a tall one orthonormal columns.
"""

from squnitary._orthonormal import semi_unitary
from squnitary.optim.adam import adam
from squnitary.optim.matrixwise import matrixwise
from squnitary.optim.optimizers import conjugate, landing, landing_pc, retraction
from squnitary.optim.parts import distance, land, scale_by_matrix_rms, tangent

__all__ = [
    "adam",
    "conjugate",
    "distance",
    "land",
    "landing",
    "landing_pc",
    "matrixwise",
    "retraction",
    "scale_by_matrix_rms",
    "semi_unitary",
    "tangent",
]
