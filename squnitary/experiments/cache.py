"""What is kept between runs: downloads and compiled programs."""

import os
from pathlib import Path


def cache_folder() -> Path:
    import pooch

    return Path(os.environ.get("SQUNITARY_CACHE") or pooch.os_cache("squnitary"))


def use_compilation_cache() -> None:
    """Turn on JAX's persistent compilation cache, unless the user has set it up. For scripts."""
    import jax

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
