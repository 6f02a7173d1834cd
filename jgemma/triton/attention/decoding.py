"""Attention for a few queries over a cache, which is read in place and only where it is filled.

Each slot's keys are split among programs, so that even one slot fills the card.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jgemma.triton.attention.outputs import EMPTY
from jgemma.triton.attention.tiles import capped, seen
from jgemma.triton.launch import card, launch

TILE_VALUES = 8192
PROGRAMS = 2  # For each core.
MOST_SPLITS = 32


def attend(
    q: Array, keys: Array, values: Array, start: Array, end: Array, scale: float, cap: float | None
) -> Array:
    """`q` is `[slots, T, H, D]`, and position `p` is at `[slot, head, p % capacity]`."""
    (slots, queries, heads, size), (_, kv_heads, capacity, _) = q.shape, keys.shape
    block = min(max(TILE_VALUES // size, 32), 128)
    wanted = PROGRAMS * card().cores // (slots * kv_heads)
    splits = max(min(wanted, capacity // block, MOST_SPLITS), 1)
    out, lse = launch(
        attention_decode,
        q,
        keys,
        values,
        start,
        end,
        outputs=(
            jax.ShapeDtypeStruct((splits, *q.shape), q.dtype if splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct((splits, slots, queries, heads, 1), jnp.float32),
        ),
        grid=(slots, kv_heads, splits),
        stages=3 if size <= 256 and card().is_roomy else 2,
        T=queries,
        GROUP=heads // kv_heads,
        D=size,
        CAPACITY=capacity,
        M=max(triton.next_power_of_2(queries * heads // kv_heads), 16),
        N=block,
        SCALE=scale,
        CAP=cap,
    )
    if splits == 1:
        return out[0]
    shares = jnp.exp2(lse - lse.max(0))
    return ((out * shares).sum(0) / shares.sum(0)).astype(q.dtype)


@triton.jit
def attention_decode(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    Start: tl.tensor,
    End: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    T: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    CAPACITY: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    """A tile's rows are the queries of one key head, by token and then by head."""
    slot, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    slots, kv_heads = tl.num_programs(0), tl.num_programs(1)
    token, live = slot * T + tl.arange(0, M) // GROUP, tl.arange(0, M) < T * GROUP
    rows = (token * kv_heads + kv_head) * GROUP + tl.arange(0, M) % GROUP
    start, end = tl.load(Start + token, live, 0), tl.load(End + token, live, 0)
    q = tl.load(Q + rows[:, None] * D + tl.arange(0, D), live[:, None], 0.0)

    stop = tl.max(end)
    first = tl.min(tl.where(start < end, start, stop)) // N * N
    share = tl.cdiv(stop - first, N * tl.num_programs(2)) * N
    first += split * share
    corner = (slot * kv_heads + kv_head).to(tl.int64) * (CAPACITY * D)
    tile = tl.arange(0, N)[:, None] * D + tl.arange(0, D)
    out, total = tl.zeros([M, D], tl.float32), tl.zeros([M], tl.float32)
    top = tl.full([M], EMPTY, tl.float32)
    for key in range(first, tl.minimum(first + share, stop), N):
        at = corner + key % CAPACITY * D
        k, v = tl.load(K + at + tile).to(q.dtype), tl.load(V + at + tile).to(q.dtype)
        scores, factor, _ = capped(tl.dot(q, k.T), SCALE, CAP)
        mask = seen(key + tl.arange(0, N)[None, :], start[:, None], end[:, None])
        scores = tl.where(mask, scores * factor, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(p, 1)
        out = tl.dot(p.to(q.dtype), v, out * fade[:, None])

    rows += split * slots * T * kv_heads * GROUP
    tl.store(Lse + rows, tl.where(total == 0, EMPTY, top + tl.log2(total)), live)
    out *= tl.where(total == 0, 0.0, 1 / total)[:, None]
    tl.store(Out + rows[:, None] * D + tl.arange(0, D), out, live[:, None])
