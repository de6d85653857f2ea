"""The partition function of an orthogonal circuit."""

import numpy as np

from squnitary.units.conditions import orthogonality, regular_orthogonality, require_tractable
from squnitary.units.ir import Input, Product, UnitCircuit


def log_norm(circuit: UnitCircuit, *, verify: bool = True) -> float:
    """log Z = log ∫|ψ|² in one pass: ∫|f|² at an input, Π Zᵢ at a product, Σ |wᵢ|² Zᵢ at a sum.

    That is right only for an orthogonal circuit, so others raise ValueError. Verifying may take an
    integration; `verify=False` skips it, for circuits that are orthogonal by construction.
    """
    require_tractable(circuit)
    if verify and not (verdict := regular_orthogonality(circuit) or orthogonality(circuit)):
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
