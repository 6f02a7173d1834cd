"""Compiled programs are kept on disk, so that a second command starts sooner than the first."""

import contextlib
import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

LIMIT = 4 * 2**30
_WORTHWHILE_SECONDS = 0.2


def enable() -> None:
    """Turn on JAX's cache, unless the user has given it a folder or turned it off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "jgemma"
    with contextlib.suppress(OSError):  # With a read-only home, every command compiles.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # What it holds is run.
        jax.config.update("jax_compilation_cache_max_size", LIMIT)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _WORTHWHILE_SECONDS)
        compilation_cache.set_cache_dir(str(folder / "xla"))
        compilation_cache.reset_cache()  # An earlier compilation may have found it off.
