# FORWARD
from squnitary._compiler.queries.components import Components, Group  # noqa: F401
