"""Moved to operators/."""

from squnitary.operators.operator import Numbers, Operator, require_fit  # FORWARD

__all__ = ["Numbers", "Operator", "require_fit"]
