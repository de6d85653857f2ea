from squnitary._jax import standard_promotion  # noqa: F401  # FORWARD
