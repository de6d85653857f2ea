# FORWARD
from squnitary.models.arguments import as_numpy, in_native_order  # noqa: F401
