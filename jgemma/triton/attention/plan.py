"""Which blocks of queries meet which blocks of keys.

A plan gives each block four positions on the other axis: it visits `[first, stop)`, and needs no
mask inside `[inner_first, inner_stop)`. Plans depend on the spans alone, so XLA computes one for
all the layers that share them.
"""

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import lax
from jaxtyping import Array, Int

BLOCK = tl.constexpr(128)


def for_queries(start: Int[Array, "B T"], end: Int[Array, "B T"]) -> Int[Array, "B blocks 4"]:
    """The keys of each block of queries.

    Ranges are widened until they never step back, which causal spans never do anyway. The blocks
    that visit any one block of keys are then consecutive.
    """
    size = BLOCK.value
    start, end = (x.reshape(len(x), -1, size) for x in (start, end))
    lowest = jnp.where(start < end, start, jnp.iinfo(jnp.int32).max).min(-1)
    first = lax.cummin(lowest // size, axis=1, reverse=True)
    stop = lax.cummax(-(-end.max(-1) // size), axis=1)
    inner_first = -(-start.max(-1) // size)
    inner_stop = jnp.maximum(end.min(-1) // size, inner_first)
    return size * jnp.stack([jnp.minimum(first, stop), stop, inner_first, inner_stop], -1)


def for_keys(query_plan: Int[Array, "B blocks 4"], keys: int) -> Int[Array, "B key_blocks 4"]:
    """The queries of each block of keys: exactly those whose own plan visits it."""
    size, blocks = BLOCK.value, query_plan.shape[1]
    first, stop, inner_first, inner_stop = jnp.unstack(query_plan[:, None], axis=-1)
    key, block = jnp.arange(0, keys, size)[:, None], jnp.arange(blocks)
    inner = (inner_first <= key) & (key < inner_stop)
    opens = jnp.where(inner, block, blocks).min(-1)
    closes = jnp.where(~inner & (block >= opens[..., None]), block, blocks).min(-1)
    ends = [(stop <= key).sum(-1), (first <= key).sum(-1), opens, closes]
    return (size * jnp.stack(ends, -1)).astype(jnp.int32)


@triton.jit
def read(plan: tl.tensor, row: tl.tensor) -> tl.tuple:
    """The plan of the block that holds `row`, counted through the whole batch."""
    entry = plan + row // BLOCK * 4
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def length(ends: tl.tuple, MASKED: tl.constexpr) -> tl.tensor:
    """Kernels loop over the inner positions, then over those on both sides that need the mask."""
    first, stop, inner_first, inner_stop = ends
    inner = inner_stop - inner_first
    return stop - first - inner if MASKED else inner


@triton.jit
def position(ends: tl.tuple, offset: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    """Where `offset`, which is below `length`, falls."""
    first, _, inner_first, inner_stop = ends
    if MASKED:
        at = first + offset
        at += tl.where(at < inner_first, 0, inner_stop - inner_first)
    else:
        at = inner_first + offset
    return at
