from squnitary._compiler.quadrature import *  # noqa: F403  # FORWARD
