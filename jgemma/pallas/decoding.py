"""Attention for a few queries over a cache, which is read in place and only where it is filled."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from jgemma.pallas import tiles
from jgemma.pallas.attention import attention_forward

_ROWS = 16  # A tile of bfloat16 is a multiple of this high.


def attend(
    q: Array, keys: Array, values: Array, start: Array, end: Array, scale: float, cap: float | None
) -> Array:
    """`q` is `[slots, T, H, D]`, and position `p` is at `[slot, head, p % capacity]`."""
    (slots, queries, heads, size), (_, kv_heads, capacity, _) = q.shape, keys.shape
    group, largest = heads // kv_heads, tiles.block_for(size, capacity)
    width = next(n for n in (512, 256, 128) if n <= largest and capacity % n == 0)
    rows = queries * group
    height, spare = rows + -rows % _ROWS, (0, -rows % _ROWS)
    # A tile's rows are the queries of one key head, by token and then by head.
    grouped = (
        q.reshape(slots, queries, kv_heads, -1).swapaxes(1, 2).reshape(slots, kv_heads, -1, size)
    )
    grouped = jnp.pad(grouped, [(0, 0), (0, 0), spare, (0, 0)])
    start, end = (jnp.pad(x.repeat(group, axis=1), [(0, 0), spare]) for x in (start, end))

    def key_block(slot: Any, head: Any, _: Any, step: Any, first: Any, count: Any) -> Any:
        return (
            slot,
            head,
            jax.lax.rem(tiles.visited(first, count, slot, step), capacity // width),
            0,
        )

    query, entry = (
        pl.BlockSpec((None, None, height, n), lambda slot, head, *_: (slot, head, 0, 0))
        for n in (size, 1)
    )
    key = pl.BlockSpec((None, None, width, size), key_block)
    column = pl.BlockSpec((None, height, 1), lambda slot, *_: (slot, 0, 0))
    out, _ = tiles.launch(
        attention_forward,
        tiles.visits(start, end, height, width),
        (slots, kv_heads, 1),
        [
            (grouped, query),
            (keys, key),
            (values, key),
            *((x[..., None], column) for x in (start, end)),
        ],
        [(grouped, query), (jax.ShapeDtypeStruct((*grouped.shape[:3], 1), jnp.float32), entry)],
        [(height, size), (height, 1), (height, 1)],
        scale=scale,
        softcap=cap,
    )
    return out[:, :, :rows].reshape(slots, kv_heads, queries, -1).swapaxes(1, 2).reshape(q.shape)
