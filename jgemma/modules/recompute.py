"""Trading time for memory in the backward pass."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array


@dataclasses.dataclass(frozen=True)
class Recompute:
    """What a training step does not keep. No setting here changes its result."""

    layers: int = 0
    """This many blocks keep only their input, and run again in the backward pass."""
    keep_attention: bool = False
    """Those blocks also keep attention's output, the dearest thing to make again on long rows."""
    offload: bool = False
    """What those blocks keep waits in host memory."""
    offload_tables: bool = False
    """The embedding and the head wait in host memory, and visit the device for each use."""
    mlp_tile: int | None = None
    """The recomputed MLPs take this many tokens at a time."""
    logit_rows: int | None = None
    """The loss makes this many rows of logits at a time."""

    def rerun(self, block: Callable[..., Any]) -> Callable[..., Any]:
        """`block(x, *rest)`, keeping only what these settings say."""
        kept = ["attention"] if self.keep_attention else []
        rerun = jax.checkpoint(block, policy=jax.checkpoint_policies.save_only_these_names(*kept))
        return functools.partial(_offloading, rerun) if self.offload else rerun


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _offloading(block: Callable[..., Array], x: Array, *rest: Any) -> Array:
    """`block(x, *rest)`, with what it saves for each token in host memory.

    JAX has a policy for this, but XLA then puts off each copy to the host until the copy back.
    """
    return block(x, *rest)


def _send(block: Callable[..., Array], x: Array, *rest: Any) -> tuple[Array, Any]:
    y, pullback = jax.vjp(block, x, *rest)
    saved, structure = jax.tree.flatten(pullback)
    given = set(map(id, jax.tree.leaves(rest)))
    sent = {
        index: jax.device_put(array, jax.memory.Space.Host)
        for index, array in enumerate(saved)
        if id(array) not in given and jnp.shape(array)[:2] == x.shape[:2] and array.ndim > 2
    }
    y, sent = jax.lax.optimization_barrier((y, sent))
    left = [None if index in sent else array for index, array in enumerate(saved)]
    rebuild = jax.tree_util.Partial(functools.partial(jax.tree.unflatten, structure))
    return y, (rebuild, left, sent)


def _fetch(_: Any, saved: Any, dy: Array) -> Any:
    rebuild, left, sent = saved
    dy, sent = jax.lax.optimization_barrier((dy, sent))
    fetched = jax.device_put(sent, jax.memory.Space.Device)
    return rebuild([fetched.get(index, array) for index, array in enumerate(left)])(dy)


_offloading.defvjp(_send, _fetch)
