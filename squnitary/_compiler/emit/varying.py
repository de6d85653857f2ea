from squnitary._jax import varying_like  # noqa: F401  # FORWARD
