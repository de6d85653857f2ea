"""How strange each cell is, given the rest of its row, on one scale for all columns.

A density depends on its column's unit, and a probability on how finely the column is cut. So a
cell counts by the probability of its bin or label, less what is usual for its column.
"""

import jax
import numpy as np

from squnitary.models import Mixture
from squnitary.tables.columns.column import Values, looked_up
from squnitary.tables.model import inquiry
from squnitary.tables.rules.rule import BREACH
from squnitary.tables.rules.schema import Schema

_USUAL_ROWS = 512


def usual_surprises(mixture: Mixture) -> np.ndarray:
    """(variables,) the mean of −log p(state | the other states), over the model's own draws."""
    states = np.array(mixture.sample(jax.random.key(0), _USUAL_ROWS), np.float32)
    return -inquiry.log_without_each(mixture, states).mean(axis=0)


def surprises(schema: Schema, mixture: Mixture, usual: np.ndarray, observed: Values) -> Values:
    """For each written column, (rows,) nats above the usual. NaN at holes."""
    known = schema.known(observed)
    logs = inquiry.log_without_each(mixture, schema.states(known))
    # An unseen label has no state, and all its surprise is in its own factor.
    of_states = dict(zip(schema.places, (-np.nan_to_num(logs) - usual).T, strict=True))
    results = {}
    for name, column in schema.modelled.items():
        # A rare label's share of its state. For a value far out in its bin, that of the tails.
        mass = looked_up(column.masses, column.encode(known[name]).states, 1)
        log_share = column.log_tail(known[name]) - np.log(mass)
        total = of_states.get(name, 0) - np.minimum(log_share, 0)
        results[name] = np.where(np.isnan(known[name]), np.nan, total)
    for rule in schema.rules:
        for target, kept in rule.verdicts(schema.modelled, known).items():
            for name in (target, *rule.inputs):
                results[name] = results[name] - np.log(rule.rate(target) or BREACH) * (kept == 0)
    # Any of its columns may have made a gap, a flag or a one-hot group strange.
    for rule in schema.rules:
        for hidden in (name for name in rule.members if not schema.modelled[name].is_written):
            for name in rule.members if hidden not in rule.targets else ():
                results[name] = np.fmax(results[name], results[hidden])
    written = [name for name, column in schema.modelled.items() if column.is_written]
    return {name: np.where(np.isnan(observed[name]), np.nan, results[name]) for name in written}
