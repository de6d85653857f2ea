"""Hard constraints on a row, for `model.constrain`. They combine with `&` and `|`."""

from squnitary.constraints.automata import automaton, regex
from squnitary.constraints.base import Constraint
from squnitary.constraints.formulas import clauses, linear

__all__ = ["Constraint", "automaton", "clauses", "linear", "regex"]
