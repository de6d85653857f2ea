from squnitary._jax import factorised as one_matrix_at_a_time  # noqa: F401  # FORWARD
