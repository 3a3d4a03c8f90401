"""JAX's own cache of compiled programs, which spares later runs most of the wait."""

import os
from pathlib import Path

import jax


def enable() -> None:
    """Keeps programs in the user's cache folder, unless JAX has been given another already.

    Programs for a CPU are not kept: they are tied to its model, and a home folder may be shared.
    """
    if jax.default_backend() == "cpu" or getattr(jax.config, "jax_compilation_cache_dir", None):
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jax_ext")
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
