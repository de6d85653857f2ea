# FORWARD
from squnitary._compiler.emit.arithmetic import Given, nothing_given  # noqa: F401
from squnitary._compiler.emit.evidence import (  # noqa: F401
    Evidence,
    features,
    is_state,
    square_roots,
    transformed,
)
