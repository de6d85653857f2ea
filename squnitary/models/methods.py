# FORWARD
from squnitary.models.arguments import query  # noqa: F401
