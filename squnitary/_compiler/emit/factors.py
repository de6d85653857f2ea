from squnitary._compiler.factors import Factors  # noqa: F401  # FORWARD
