"""Models: what users hold. They check input, mix components, and call the jitted queries."""

from squnitary.models.compiler import compile
from squnitary.models.generated import GeneratedModel
from squnitary.models.mixture import Mixture
from squnitary.models.model import Model
from squnitary.models.protocol import Trainable
from squnitary.models.sequence import SequenceModel
from squnitary.operators.operator import Operator

__all__ = [
    "GeneratedModel",
    "Mixture",
    "Model",
    "Operator",
    "SequenceModel",
    "Trainable",
    "compile",
]
