from squnitary._orthonormal import orthonormalize, project, semi_unitary  # noqa: F401  # FORWARD
from squnitary._planar import as_wide  # noqa: F401
