from squnitary._compiler.emit.factors import Factors  # noqa: F401  # FORWARD
