"""Trading time for memory in the backward pass."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float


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
        kept = ["block_input", *(["attention"] if self.keep_attention else [])]
        policy = jax.checkpoint_policies.save_and_offload_only_these_names(
            names_which_can_be_saved=[] if self.offload else kept,
            names_which_can_be_offloaded=kept if self.offload else [],
            offload_src="device",
            offload_dst="pinned_host",
        )
        return jax.checkpoint(
            lambda x, *rest: block(checkpoint_name(x, "block_input"), *rest), policy=policy
        )


def on_device(table: Array, needed_by: Array) -> Array:
    """A table that may be in host memory, fetched no sooner than `needed_by` is ready."""
    if jax.typeof(table).memory_space != jax.memory.Space.Host:
        return table
    table, _ = jax.lax.optimization_barrier((table, jax.lax.stop_gradient(needed_by)))
    return jax.device_put(table, jax.memory.Space.Device)


def tiled(function: Callable[[Array], Array], x: Float[Array, "N D"], tile: int | None) -> Array:
    """`function(x)` for a function of each row, with the inner arrays of one tile at a time."""
    if tile is None or len(x) <= tile:
        return function(x)
    count = -(-len(x) // tile)
    tiles = jnp.pad(x, [(0, -len(x) % count), (0, 0)]).reshape(count, -1, x.shape[-1])
    return jax.lax.map(jax.checkpoint(function), tiles).reshape(-1, x.shape[-1])[: len(x)]
