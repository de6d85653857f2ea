# FORWARD
from squnitary._compiler.emit.evidence import Grid, grid  # noqa: F401
from squnitary._compiler.emit.inverse import cumulative, quantile  # noqa: F401
