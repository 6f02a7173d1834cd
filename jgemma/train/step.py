"""One update, for any loss and any optax optimiser."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jgemma import backend, lora
from jgemma.errors import JGemmaError

_GPU_OPTIONS = {
    "xla_gpu_enable_dynamic_slice_fusion": False,
    # The planner decides what is recomputed. XLA's own pass counts host memory as the device's.
    "xla_disable_hlo_passes": "rematerialization",
}
_OVERLAP_OPTIONS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL",
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
    "xla_gpu_graph_min_graph_size": 2,
}


class Metrics(NamedTuple):
    loss: Array
    terms: Array
    """What the loss is a mean over: for fine-tuning, scored tokens."""
    grad_norm: Array
    """Before any clipping."""


def make_step(
    loss: Callable[[Any, Any], Any],
    optimizer: optax.GradientTransformation,
    *,
    micro_batches: int = 1,
    overlap: bool = False,
    **jit_options: Any,
) -> Any:
    """A jitted `step(trainable, optimizer_state, frozen, batch)`.

    It returns `(trainable, optimizer_state, metrics)` and donates the first two arguments;
    `trainable` and `frozen` come from `jgemma.lora.split`.

    `loss(model, batch)` returns a sum and the count of its terms, or else a mean. The batch's
    rows are run in `micro_batches` equal parts, and the sums are divided once, by the whole
    count, so the parts change the memory that is needed and not the result.

    With `overlap`, a GPU runs the step as one CUDA graph, with thin products beside their
    neighbours. That is about 1% faster, but undoes much of what recomputation saves.
    """

    def summed(trainable: Any, frozen: lora.Frozen, batch: Any) -> tuple[Array, Array]:
        result = loss(lora.merge(trainable, frozen), batch)
        total, count = result if isinstance(result, tuple) else (result, 1)
        return total, jnp.asarray(count, jnp.float32)

    gradient = jax.value_and_grad(summed, has_aux=True)

    def accumulated(trainable: Any, frozen: lora.Frozen, batch: Any) -> Any:
        def add(sums: Any, part: Any) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, sums, gradient(trainable, frozen, part)), None

        zeros = (jnp.zeros(()), jnp.zeros(())), optax.tree.zeros_like(trainable, jnp.float32)
        return jax.lax.scan(add, zeros, jax.tree.map(in_parts, batch))[0]

    def in_parts(rows: Array) -> Array:
        if len(rows) % micro_batches:
            raise JGemmaError(f"{len(rows)} rows do not split into {micro_batches} equal parts.")
        return rows.reshape(micro_batches, -1, *rows.shape[1:])

    def step(trainable: Any, state: Any, frozen: lora.Frozen, batch: Any) -> Any:
        whole = gradient if micro_batches == 1 else accumulated
        (total, count), grads = whole(trainable, frozen, batch)
        share = 1 / jnp.maximum(count, 1)
        grads = optax.tree.scale(share, grads)
        updates, state = optimizer.update(grads, state, trainable)
        metrics = Metrics(total * share, count, optax.tree.norm(grads))
        return optax.apply_updates(trainable, updates), state, metrics

    options = dict(backend.COMPILER_OPTIONS)
    if backend.gpu():
        options |= _GPU_OPTIONS | (_OVERLAP_OPTIONS if overlap else {})
    return jax.jit(step, donate_argnums=(0, 1), compiler_options=options, **jit_options)
