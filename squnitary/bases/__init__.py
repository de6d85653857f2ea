"""Orthonormal bases of functions of one variable. Importing them does not import JAX."""

from squnitary.bases.base import Basis, Continuous, Discrete, check_orthonormal
from squnitary.bases.categorical import Categorical
from squnitary.bases.cosine import Cosine
from squnitary.bases.fourier import Fourier
from squnitary.bases.polynomials import Hermite, Legendre
from squnitary.bases.warped import Warped, from_data

# By the names that configurations give them. A class's dataclass fields are its arguments.
BUILT_IN = {
    basis.__name__.lower(): basis
    for basis in (Categorical, Cosine, Fourier, Legendre, Hermite, Warped)
}

__all__ = [
    "Basis",
    "Categorical",
    "Continuous",
    "Cosine",
    "Discrete",
    "Fourier",
    "Hermite",
    "Legendre",
    "Warped",
    "check_orthonormal",
    "from_data",
]
