"""The kinds of column, and how each maps to a variable of a circuit. Nothing here imports JAX."""
