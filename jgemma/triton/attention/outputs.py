"""The forward pass: each program takes one block of one head's queries over its keys."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jgemma.triton.attention import plan
from jgemma.triton.attention.tiles import (
    BODY,
    LOG2_E,
    TAIL,
    WITH_TAIL,
    capped,
    constants,
    has_tail,
    load,
    pointers,
    seen,
    tiled,
    tiling,
)
from jgemma.triton.launch import launch

EMPTY = tl.constexpr(-1e30)
# e^-60 to e^60 leaves room in float32 and bfloat16, so softmax needs no maximum under such a cap.
LARGEST_SAFE_CAP = 60


def forward(
    q: Array,
    k: Array,
    v: Array,
    start: Array,
    end: Array,
    *,
    scale: float,
    softcap: float | None,
    ring: int,
) -> tuple[Array, Array]:
    batch, queries, heads, size = q.shape
    width, tile = (BODY, WITH_TAIL) if has_tail(size) else (size, tiling(size).forward)
    matrices = (q, tile.queries), (k, tile.keys), (v, tile.keys)
    return launch(
        attention_forward,
        *(tiled(x, rows, width) for x, rows in matrices),
        *(tiled(x, rows, TAIL.value) if width < size else None for x, rows in matrices),
        start,
        end,
        plan.for_queries(start, end),
        outputs=(q, jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32)),
        grid=(heads, queries // tile.queries, batch),
        WIDTH=width,
        RING=bool(ring),
        BOUNDED=softcap is not None and softcap <= LARGEST_SAFE_CAP,
        **constants(q, k, tile, scale, softcap),
    )


@triton.jit
def attention_forward(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    QTail: tl.tensor,
    KTail: tl.tensor,
    VTail: tl.tensor,
    Start: tl.tensor,
    End: tl.tensor,
    Plan: tl.tensor,
    Out: tl.tensor,
    Lse: tl.tensor,
    T: tl.constexpr,
    S: tl.constexpr,
    H: tl.constexpr,
    KV: tl.constexpr,
    D: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    RING: tl.constexpr,
    BOUNDED: tl.constexpr,
) -> None:
    head, batch = tl.program_id(0), tl.program_id(2)
    query = T - M - tl.program_id(1) * M  # Late queries see the most keys, so they start first.
    row, kv_head = batch * T + query, head // (H // KV)
    start = tl.load(Start + row + tl.arange(0, M))[:, None]
    end = tl.load(End + row + tl.arange(0, M))[:, None]
    ends = plan.read(Plan, row)
    q = load(Q, row, head, M, H, D)
    if WIDTH < D:
        in_head = tl.arange(WIDTH, WIDTH + TAIL)[None, :] < D
        q_tail = tl.where(in_head, QTail.load([row, head * D + WIDTH]), 0).to(tl.bfloat16)
        out_tail = tl.zeros([M, TAIL], tl.float32)

    out, total = tl.zeros([M, WIDTH], tl.float32), tl.zeros([M], tl.float32)
    top = tl.full([M], 0.0 if BOUNDED else EMPTY, tl.float32)
    for MASKED in tl.static_range(2):
        for offset in range(0, plan.length(ends, MASKED), N):
            key = plan.position(ends, offset, MASKED)
            slot = batch * S + (key % S if RING else key)
            k, v = load(K, slot, kv_head, N, KV, D), load(V, slot, kv_head, N, KV, D)
            dots = tl.dot(q, k.T)
            if WIDTH < D:
                v_tail = VTail.load([slot, kv_head * D + WIDTH])
                dots = tl.dot(q_tail, KTail.load([slot, kv_head * D + WIDTH]).T, dots)
            scores, factor, _ = capped(dots, SCALE, CAP)
            if MASKED:
                mask = seen(key + tl.arange(0, N)[None, :], start, end)
                scores = tl.where(mask, scores, -float("inf"))
            if not BOUNDED:
                new_top = tl.maximum(top, tl.max(scores, 1) * factor)
                fade = tl.exp2(top - new_top)
                top, total, out = new_top, total * fade, out * fade[:, None]
                if WIDTH < D:
                    out_tail *= fade[:, None]
            p = tl.exp2(scores * factor - top[:, None])
            total += tl.sum(p, 1)
            out = tl.dot(p.to(tl.bfloat16), v, out)
            if WIDTH < D:
                out_tail = tl.dot(p.to(tl.bfloat16), v_tail, out_tail)

    lse = tl.where(total == 0, EMPTY, (top + tl.log2(total)) / LOG2_E)
    tl.store(Lse + (batch * H + head).to(tl.int64) * T + query + tl.arange(0, M), lse)
    share = tl.where(total == 0, 0.0, 1 / total)[:, None]
    tl.store(pointers(Out, row, head, M, H, D, WIDTH), (out * share).to(tl.bfloat16))
    if WIDTH < D:
        tails = pointers(Out + WIDTH, row, head, M, H, D, TAIL)
        tl.store(tails, (out_tail * share).to(tl.bfloat16), in_head)
