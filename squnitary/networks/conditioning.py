"""Moved to _compiler/host/algebra.py."""

import numpy as np

from squnitary._compiler.host import algebra  # FORWARD
from squnitary.models import Model


def conditioned(model: Model, values: np.ndarray) -> Model:
    dense = model.to_dense()
    circuit, weights, unitary = algebra.conditioned(
        dense.circuit, dense.layer_weights(), values, dense.dtype
    )
    return Model.from_layer_weights(circuit, weights, unitary=unitary, dtype=dense.dtype)
