"""Compiled programs are kept on disk, so that a second command starts sooner than the first."""

import os

import jax
from jax.experimental.compilation_cache import compilation_cache

from jgemma.folders import cache_folder

LIMIT = 4 * 2**30
_WORTHWHILE_SECONDS = 0.2


def enable() -> None:
    """Turn on JAX's cache, unless the user has given it a folder or turned it off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    folder = cache_folder("xla")
    if os.access(folder.parent, os.W_OK):  # With a read-only home, every command compiles.
        jax.config.update("jax_compilation_cache_max_size", LIMIT)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _WORTHWHILE_SECONDS)
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()  # An earlier compilation may have found it off.
