"""The Pallas kernels have never run on a TPU of ours, so each proves itself on the user's first."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jgemma import backend
from jgemma.console import say

TOLERANCE = 2e-2


def trusted(trial: Callable[..., tuple[Any, Any]], *shape: Any) -> bool:
    """Whether to use a kernel. `trial(*shape)` gives its results and XLA's on one small input."""
    return backend.on_tpu() and _passes(trial, *shape)


@functools.cache
def _passes(trial: Callable[..., tuple[Any, Any]], *shape: Any) -> bool:
    def error() -> float:
        pairs = zip(*map(jax.tree.leaves, jax.jit(lambda: trial(*shape))()), strict=True)
        gaps = [np.linalg.norm(np.float32(x) - y) / np.linalg.norm(np.float32(y)) for x, y in pairs]
        return float(np.max(gaps))

    # The caller is being traced, and another thread is not.
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(error)
    if result.exception() is None and result.result() < TOLERANCE:
        return True
    cause = str(result.exception() or f"it is off by {result.result():.1%}").partition("\n")[0]
    say(f"A Pallas attention kernel failed its check here ({cause[:200]}), so XLA runs instead.")
    return False


def noise(dtype: Any, *shapes: tuple[int, ...]) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return [jax.random.normal(key, shape, dtype) for key, shape in zip(keys, shapes, strict=True)]
