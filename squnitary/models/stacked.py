# FORWARD
from squnitary.models.mixture import StackedModels  # noqa: F401
