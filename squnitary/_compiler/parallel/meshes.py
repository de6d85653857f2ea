# FORWARD
from squnitary._compiler.devices import off_its_mesh, outside_any_mesh  # noqa: F401
