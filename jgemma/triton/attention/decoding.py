"""Attention for a few queries over a cache, which is read in place and only where it is filled.

The kernel takes the fused projection, turns its heads and stores the new keys. Each slot's keys are
split among programs, so that even one slot fills the card.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jgemma.triton.attention.outputs import EMPTY
from jgemma.triton.attention.tiles import capped, seen
from jgemma.triton.heads import gain_pair, turned
from jgemma.triton.launch import card, launch
from jgemma.triton.norm import normalise

TILE_VALUES = 8192
PROGRAMS = 2  # For each core.
MOST_SPLITS = 64
WARPS, STAGES = 4, 3
JOINED_VALUES = 32  # Of a head, in each program.


def attend(
    heads: Any,
    keys: Array,
    values: Array,
    first: Array | None,
    start: Array,
    end: Array,
    scale: float,
    cap: float | None,
) -> tuple[Array, Array, Array]:
    """The output and the new cache, in which position `p` is at `[slot, head, p % capacity]`."""
    (slots, queries, kv_heads, group, size), capacity = heads.fused.shape, keys.shape[2]
    style, dtype = heads.style, heads.fused.dtype
    group -= style.key_slots
    block = min(max(TILE_VALUES // size, 32), 128)
    wanted = PROGRAMS * card().cores // (slots * kv_heads)
    splits = max(min(wanted, capacity // block, MOST_SPLITS), 1)
    result = jax.ShapeDtypeStruct((slots, queries, kv_heads * group, size), dtype)
    cache = [jax.new_ref(x) if style.key_slots else x for x in (keys, values)]
    out, lse = launch(
        attention_decode,
        heads.fused,
        *heads.rotation,
        *gain_pair(heads.gains),
        *cache,
        None if first is None else first[None],
        start,
        end,
        outputs=(
            jax.ShapeDtypeStruct((splits, *result.shape), dtype if splits == 1 else jnp.float32),
            jax.ShapeDtypeStruct((splits, *result.shape[:3]), jnp.float32),
        ),
        grid=(slots, kv_heads, splits),
        warps=WARPS,
        stages=STAGES if size <= 256 and card().is_roomy else 2,
        OFFSET=style.norm.offset,
        EPSILON=style.norm.epsilon,
        KEY_SLOTS=style.key_slots,
        VALUE_NORM=style.value_norm,
        LARGEST=float(jnp.finfo(keys.dtype).max),
        T=queries,
        GROUP=group,
        D=size,
        CAPACITY=capacity,
        M=max(triton.next_power_of_2(queries * group), 16),
        N=block,
        NEW=max(triton.next_power_of_2(queries), 16),
        SCALE=scale,
        CAP=cap,
    )
    if style.key_slots:
        keys, values = map(jax.freeze, cache)  # type: ignore[arg-type]
    if splits == 1:
        return out[0], keys, values
    share = min(JOINED_VALUES, size)
    sizes: dict[str, Any] = {"SPLITS": splits, "D": size, "SHARE": share}
    grid = lse.size // splits, size // share
    return (
        launch(attention_join, out, lse, outputs=result, grid=grid, warps=1, **sizes),
        keys,
        values,
    )


@triton.jit
def _take_in(
    state: tl.tuple,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    mask: tl.tensor,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
) -> tl.tuple:
    top, total, out = state
    scores, factor, _ = capped(tl.dot(q, k.to(q.dtype).T), SCALE, CAP)
    scores = tl.where(mask, scores * factor, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    p, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    out = tl.dot(p.to(q.dtype), v.to(q.dtype), out * fade[:, None])
    return new_top, total * fade + tl.sum(p, 1), out


@triton.jit
def _stored(Places: tl.tensor, x: tl.tensor, live: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    x = tl.clamp(x.to(tl.float32), -LARGEST, LARGEST).to(Places.dtype.element_ty)
    tl.store(Places, x, live)
    return x


@triton.jit
def attention_decode(
    Fused: tl.tensor,
    Cos: tl.tensor,
    Sin: tl.tensor,
    QGain: tl.tensor,
    KGain: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    First: tl.tensor,
    Start: tl.tensor,
    End: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    OFFSET: tl.constexpr,
    EPSILON: tl.constexpr,
    KEY_SLOTS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    LARGEST: tl.constexpr,
    T: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    CAPACITY: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    NEW: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    """A tile's rows are the queries of one key head, by token and then by head."""
    slot, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    slots, kv_heads, splits = tl.num_programs(0), tl.num_programs(1), tl.num_programs(2)
    SLOTS: tl.constexpr = GROUP + KEY_SLOTS
    index, columns = tl.arange(0, M), tl.arange(0, D)
    token, live = slot * T + index // GROUP, index < T * GROUP
    group = token * kv_heads + kv_head
    start, end = tl.load(Start + token, live, 0), tl.load(End + token, live, 0)
    q = tl.load(Fused + (group * SLOTS + index % GROUP)[:, None] * D + columns, live[:, None], 0.0)
    q = turned(q, QGain, Cos, Sin, token[:, None], live[:, None], OFFSET, EPSILON)

    # No program reads the new keys from the cache, so none waits for the one that stores them.
    stop = tl.max(end)
    if KEY_SLOTS:
        stop = tl.min(tl.where(end > 0, end - 1, stop))
    first = tl.min(tl.where(start < end, start, stop)) // N * N
    share = tl.cdiv(stop - first, N * splits) * N
    first += split * share
    home = slot if First is None else slot + tl.load(First)
    corner = (home * kv_heads + kv_head).to(tl.int64) * (CAPACITY * D)
    tile = tl.arange(0, N)[:, None] * D + columns
    state = tl.full([M], EMPTY, tl.float32), tl.zeros([M], tl.float32), tl.zeros([M, D], tl.float32)
    for key in range(first, tl.minimum(first + share, stop), N):
        at, keys = corner + key % CAPACITY * D, key + tl.arange(0, N)[None, :]
        mask = seen(keys, start[:, None], end[:, None]) & (keys < stop)
        state = _take_in(state, q, tl.load(K + at + tile), tl.load(V + at + tile), mask, SCALE, CAP)

    if KEY_SLOTS and split == splits - 1:
        new, given = slot * T + tl.arange(0, NEW), tl.arange(0, NEW) < T
        positions = tl.load(End + new, given, 0) - 1
        Head = Fused + ((new * kv_heads + kv_head) * SLOTS + GROUP)[:, None] * D + columns
        k = tl.load(Head, given[:, None], 0.0)
        v = tl.load(Head + (KEY_SLOTS - 1) * D, given[:, None], 0.0)
        k = turned(k, KGain, Cos, Sin, new[:, None], given[:, None], OFFSET, EPSILON)
        if VALUE_NORM:
            v = normalise(v.to(tl.float32), 1.0, D, EPSILON)
        places = corner + (positions % CAPACITY)[:, None] * D + columns
        k = _stored(K + places, k, positions[:, None] >= 0, LARGEST)
        v = _stored(V + places, v, positions[:, None] >= 0, LARGEST)
        among = seen(positions[None, :], start[:, None], end[:, None])
        state = _take_in(state, q, k, v, among, SCALE, CAP)

    top, total, out = state
    rows = (split * slots * T * kv_heads + group) * GROUP + index % GROUP
    tl.store(Lse + rows, tl.where(total == 0, EMPTY, top + tl.log2(total)), live)
    out *= tl.where(total == 0, 0.0, 1 / total)[:, None]
    tl.store(Out + rows[:, None] * D + columns, out, live[:, None])


@triton.jit
def attention_join(
    Parts: tl.tensor,
    Lse: tl.tensor,
    Out: tl.tensor,
    SPLITS: tl.constexpr,
    D: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * SHARE + tl.arange(0, SHARE)
    splits = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None]
    rows = splits * tl.num_programs(0) + row
    parts = tl.load(Parts + rows * D + columns, splits < SPLITS, 0.0)
    lse = tl.load(Lse + rows, splits < SPLITS, EMPTY)
    shares = tl.exp2(lse - tl.max(lse))
    tl.store(Out + row * D + columns, tl.sum(parts * shares, 0) / tl.sum(shares))
