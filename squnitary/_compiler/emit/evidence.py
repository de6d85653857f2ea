from squnitary._compiler.evidence import *  # noqa: F403  # FORWARD
from squnitary._compiler.quadrature import Grid, grid  # noqa: F401
