"""The partition function of an orthogonal circuit."""

import numpy as np

from squnitary.units.conditions import orthogonality, regular_orthogonality, require_tractable
from squnitary.units.ir import Input, Product, UnitCircuit


def log_norm(circuit: UnitCircuit, *, verify: bool = True) -> float:
    """log Z = log ∫|ψ|² in one pass: ∫|f|² at an input, Π Zᵢ at a product, Σ |wᵢ|² Zᵢ at a sum.

    Args:
        circuit: A smooth, decomposable and orthogonal circuit. The pass is wrong for any other.
        verify: Check orthogonality first, which may take an integration. Pass False for circuits
            that are orthogonal by construction.

    Raises:
        ValueError: The circuit lacks one of those properties. The message has a counter-example.
    """
    require_tractable(circuit)
    if verify:
        verdict = regular_orthogonality(circuit) or orthogonality(circuit)  # the cheaper first
        if not verdict:
            raise ValueError(f"{verdict} One pass gives Z only for an orthogonal circuit.")
    logs = np.empty(len(circuit.units))
    with np.errstate(divide="ignore"):
        for index, unit in enumerate(circuit.units):
            if isinstance(unit, Input):
                logs[index] = np.logaddexp.reduce(2 * np.log(np.abs(unit.coefficients)))
            elif isinstance(unit, Product):
                logs[index] = logs[list(unit.inputs)].sum()
            else:
                terms = 2 * np.log(np.abs(unit.weights)) + logs[list(unit.inputs)]
                logs[index] = np.logaddexp.reduce(terms)
    return float(logs[-1])
