"""The steps, compiled for one decoder."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Mesh

from jgemma import backend, lora, sharding
from jgemma.console import console, say
from jgemma.decode import steps
from jgemma.modules import Decoder, layout


def for_decoding(models: steps.Models) -> steps.Models:
    """Weights in the type that they are used in, and split so that no step has to gather them."""
    mesh = models.target.mesh
    if sharding.ways(mesh, "fsdp", "sequence") > 1:
        mesh = Mesh(mesh.devices.reshape(1, 1, 1, -1), sharding.AXES)

    def ready(decoder: Decoder) -> Decoder:
        if decoder.mesh != mesh:
            decoder = layout.shard(decoder, mesh)
        return lora.freeze(decoder) if decoder.has_unfrozen else decoder

    draft = models.draft and ready(models.draft)
    return dataclasses.replace(models, target=ready(models.target), draft=draft)


class Programs:
    """Runs the functions of `steps` on models, which are flattened once and not in each call."""

    def __init__(self, models: steps.Models):
        self._weights, structure = jax.tree.flatten(models)
        self._jitted, self._compiled = _shared(structure)
        self._announced = False
        self._compiling: dict[Callable[..., Any], Future[Any]] = {}

    def __call__(self, step: Callable[..., Any], *args: Any, **static: Any) -> Any:
        if step in self._compiling:
            self._compiling.pop(step).result()
        return self._jitted[step](self._weights, *args, **static)

    def prepare(self, step: Callable[..., Any], *args: Any) -> None:
        """Compile a step in the background, while the steps before it compile and run."""
        pool = ThreadPoolExecutor(1)
        self._compiling[step] = pool.submit(self._jitted[step].lower(self._weights, *args).compile)
        pool.shutdown(wait=False)

    def announce(self, shape: Hashable) -> bool:
        """Explain the wait, once, if this shape is new to the process; and return whether it is."""
        if shape in self._compiled:
            return False
        self._compiled.add(shape)
        if not self._announced and (console.is_terminal or console.is_jupyter):
            say("Compiling for this size of job; the next one like it starts at once.")
        self._announced = True
        return True


@functools.lru_cache(maxsize=32)
def _shared(structure: Any) -> tuple[dict[Callable[..., Any], Any], set[Hashable]]:
    """Decoders that differ only in their weights share their programs."""

    def jit(step: Callable[..., Any], **options: Any) -> Any:
        def flat(weights: list[jax.Array], *args: Any, **static: Any) -> Any:
            return step(structure.unflatten(weights), *args, **static)

        flat.__name__ = step.__name__
        return jax.jit(flat, compiler_options=backend.COMPILER_OPTIONS, **options)

    updates = steps.prefill, steps.fork, steps.start, steps.advance
    jitted: dict[Callable[..., Any], Any] = {step: jit(step, donate_argnums=1) for step in updates}
    # Keeping the unused weights puts the state where they are.
    jitted[steps.empty] = jit(steps.empty, static_argnames="length", keep_unused=True)
    return jitted, set()
