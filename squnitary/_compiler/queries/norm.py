# FORWARD
from squnitary._compiler.queries.likelihood import log_norm_of  # noqa: F401
