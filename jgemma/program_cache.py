"""Compiled programs, found again by what they were made from and so without tracing them.

JAX's own cache knows a program by its lowered form, which takes seconds to make. Here the key is
the function that builds it, that function's arguments, the inputs' types, and this installation.
A program that holds a user's code has no key, and is always traced.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import io
import os
import pickle
import platform
import sys
import tempfile
import types
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from jgemma import backend
from jgemma.folders import cache_folder, prune, source_digest

LIMIT = 2 * 2**30
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "numpy", "ml_dtypes", "triton", "jax_triton")


def compiled(build: Callable[..., Any], recipe: tuple[Any, ...], *inputs: Any) -> Any:
    """`build(*recipe)`, a jitted function that depends on nothing else, compiled for `inputs`."""
    path = _path(build, recipe, inputs)
    if path:
        with contextlib.suppress(Exception):  # Absent, or damaged in any way.
            program, results = pickle.loads(path.read_bytes())
            path.touch()
            return serialize_executable.deserialize_and_load(
                program, jax.tree.structure((inputs, {})), results, execution_devices=jax.devices()
            )
    made = build(*recipe).lower(*inputs).compile()
    if path:
        with contextlib.suppress(OSError, ValueError, pickle.PicklingError):
            program, _, results = serialize_executable.serialize(made)
            _store(path, pickle.dumps((program, results)))
    return made


def call(build: Callable[..., Any], recipe: tuple[Any, ...], *inputs: Any) -> Any:
    """`build(*recipe)(*inputs)`, compiled once for each kind of input."""
    if not (held := _held(build, recipe, signature(*jax.tree.flatten(inputs)))):
        held.append(compiled(build, recipe, *inputs))
    return held[0](*inputs)


def signature(leaves: list[Any], structure: Any) -> Hashable:
    """Inputs with one signature can run the same compiled program."""
    return structure, *((jax.typeof(x), getattr(x, "sharding", None)) for x in leaves)


@functools.lru_cache(maxsize=256)
def _held(*key: Hashable) -> list[Any]:
    return []


class _KeyWriter(pickle.Pickler):
    """Code is written by name, so it must be code whose version is in the key."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            package = value.__module__.partition(".")[0]
            if package not in {"jgemma", *_LIBRARIES, *sys.stdlib_module_names}:
                raise pickle.PicklingError(package)
        return NotImplemented


def _is_on() -> bool:
    """On a CPU, a program that came from JAX's cache is stored without its code."""
    alone = backend.gpu() is not None and jax.device_count() == 1
    return alone and jax.config.values["jax_enable_compilation_cache"]


def _path(build: Any, recipe: Any, inputs: Any) -> Path | None:
    if not _is_on():
        return None
    leaves, structure = jax.tree.flatten(inputs)
    kinds = [str(x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)) for x in leaves]
    settings = repr(sorted(jax.config.values.items())), os.environ.get("XLA_FLAGS")
    writer = _KeyWriter(key := io.BytesIO())
    writer.fast = True  # Equal values give equal bytes, whether or not they are one object.
    try:
        writer.dump((build, recipe, structure, kinds, settings, _installation()))
    except (pickle.PicklingError, TypeError, AttributeError, ValueError):
        return None
    return cache_folder("programs") / hashlib.sha256(key.getvalue()).hexdigest()


@functools.cache
def _installation() -> tuple[Any, ...]:
    versions = []
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(importlib.metadata.version(name))
    device = jax.devices()[0].client.platform_version, backend.describe(), platform.node()
    return versions, source_digest(), device


def _store(path: Path, contents: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(contents)
    Path(file.name).replace(path)
    prune(path.parent, LIMIT)
