"""The backward pass. It uses no atomics, so gradients are the same on every run.

One kernel walks each block of queries over its keys and gives dQ. Another walks each block of keys
over its queries, recomputes the scores, and gives dK and dV. With heads of 256 those two do not fit
in the registers together and take a launch each, unless `stash.py` can supply them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jgemma.triton.attention import plan, stash, wide
from jgemma.triton.attention.tiles import (
    BODY,
    LOG2_E,
    capped,
    constants,
    has_tail,
    load,
    pointers,
    seen,
    store,
    tiled,
    tiling,
)
from jgemma.triton.launch import launch


def backward(
    q: Array,
    k: Array,
    v: Array,
    start: Array,
    end: Array,
    out: Array,
    lse: Array,
    d_out: Array,
    d_lse: Array,
    *,
    scale: float,
    softcap: float | None,
) -> tuple[Array, Array, Array]:
    if has_tail(q.shape[3]):
        widths = [(0, 0)] * 3 + [(0, 2 * BODY - q.shape[3])]
        q, k, v, out, d_out = (jnp.pad(x, widths) for x in (q, k, v, out, d_out))
    (batch, queries, heads, size), (_, keys, kv_heads, _) = q.shape, k.shape
    query_plan = plan.for_queries(start, end)
    key_plan = plan.for_keys(query_plan, keys)
    stashed = stash.pays(q, k)
    if stashed and size > stash.WIDTH:
        spans, outputs = (start, end, query_plan), (out, lse, d_lse)
        dq, p, ds = wide.query_gradients((q, k, v, d_out), spans, outputs, scale, softcap)
        return dq, *stash.key_gradients(q, k, d_out, p, ds, key_plan, scale)
    unused = jax.ShapeDtypeStruct((1,), jnp.bfloat16)

    def run(kernel: Any, tile: Any, *operands: Array, **options: Any) -> Any:
        rows = tile.queries, tile.keys, tile.keys, tile.queries
        matrices = map(tiled, (q, k, v, d_out), rows)
        options |= constants(q, k, tile, scale, softcap)
        return launch(kernel, *matrices, start, end, lse, *operands, **options)

    tile = tiling(size).dq
    dq, delta, p, ds = run(
        attention_dq,
        tile,
        out,
        d_lse,
        query_plan,
        outputs=(q, lse, *[stash.buffer(q, k) if stashed else unused] * 2),
        grid=(heads, queries // tile.queries, batch),
        STASH=stashed,
    )
    if stashed:
        return dq, *stash.key_gradients(q, k, d_out, p, ds, key_plan, scale)

    def key_gradients(dk: bool, dv: bool) -> tuple[Array, Array]:
        tile = tiling(size).dkv
        return run(
            attention_dkv,
            tile,
            delta,
            key_plan,
            outputs=(k if dk else unused, v if dv else unused),
            grid=(kv_heads, batch, keys // tile.keys),
            WITH_DK=dk,
            WITH_DV=dv,
        )

    if size < 256:
        return dq, *key_gradients(dk=True, dv=True)
    return dq, key_gradients(dk=True, dv=False)[0], key_gradients(dk=False, dv=True)[1]


@triton.jit
def attention_dq(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    DOut: tl.tensor,
    Start: tl.tensor,
    End: tl.tensor,
    Lse: tl.tensor,
    Out: tl.tensor,
    DLse: tl.tensor,
    Plan: tl.tensor,
    DQ: tl.tensor,
    Delta: tl.tensor,
    P: tl.tensor,
    DS: tl.tensor,
    T: tl.constexpr,
    S: tl.constexpr,
    H: tl.constexpr,
    KV: tl.constexpr,
    D: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    STASH: tl.constexpr,
) -> None:
    head, batch = tl.program_id(0), tl.program_id(2)
    query = T - M - tl.program_id(1) * M
    row, kv_head = batch * T + query, head // (H // KV)
    start = tl.load(Start + row + tl.arange(0, M))[:, None]
    end = tl.load(End + row + tl.arange(0, M))[:, None]
    ends = plan.read(Plan, row)
    entries = (batch * H + head).to(tl.int64) * T + query + tl.arange(0, M)
    lse, d_lse = tl.load(Lse + entries) * LOG2_E, tl.load(DLse + entries)
    out = tl.load(pointers(Out, row, head, M, H, D))
    q, d_out = load(Q, row, head, M, H, D), load(DOut, row, head, M, H, D)
    delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1) - d_lse
    tl.store(Delta + entries, delta)

    dq = tl.zeros([M, D], tl.float32)
    for MASKED in tl.static_range(2):
        for offset in range(0, plan.length(ends, MASKED), N):
            key = plan.position(ends, offset, MASKED)
            k = load(K, batch * S + key, kv_head, N, KV, D)
            v = load(V, batch * S + key, kv_head, N, KV, D)
            dots, dp = tl.dot(q, k.T), tl.dot(d_out, v.T)
            scores, factor, slope = capped(dots, SCALE, CAP)
            p = tl.exp2(scores * factor - lse[:, None])
            if MASKED:
                p = tl.where(seen(key + tl.arange(0, N)[None, :], start, end), p, 0.0)
            ds = (p * slope * (dp - delta[:, None])).to(tl.bfloat16)
            dq = tl.dot(ds, k, dq)
            if STASH:
                stash.write(P, p.to(tl.bfloat16), batch * H + head, query, key, T, S)
                stash.write(DS, ds, batch * H + head, query, key, T, S)
    store(DQ, row, head, dq * SCALE, H)


@triton.jit
def attention_dkv(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    DOut: tl.tensor,
    Start: tl.tensor,
    End: tl.tensor,
    Lse: tl.tensor,
    Delta: tl.tensor,
    Plan: tl.tensor,
    DK: tl.tensor,
    DV: tl.tensor,
    T: tl.constexpr,
    S: tl.constexpr,
    H: tl.constexpr,
    KV: tl.constexpr,
    D: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WITH_DK: tl.constexpr,
    WITH_DV: tl.constexpr,
) -> None:
    """Tiles here are transposed: keys by queries."""
    GROUP: tl.constexpr = H // KV
    kv_head, batch, key = tl.program_id(0), tl.program_id(1), tl.program_id(2) * N
    slot = batch * S + key
    ends = plan.read(Plan, slot)
    k = load(K, slot, kv_head, N, KV, D)
    if WITH_DK:
        v = load(V, slot, kv_head, N, KV, D)

    dk, dv = tl.zeros([N, D], tl.float32), tl.zeros([N, D], tl.float32)
    for MASKED in tl.static_range(2):
        length = plan.length(ends, MASKED)
        # From the last query back, so that programs read the same rows at the same time, from L2.
        for step in range(length // M * GROUP):
            query = tl.multiple_of(plan.position(ends, length - M - step // GROUP * M, MASKED), M)
            row, head = batch * T + query, kv_head * GROUP + step % GROUP
            entries = (batch * H + head).to(tl.int64) * T + query + tl.arange(0, M)
            q, d_out = load(Q, row, head, M, H, D), load(DOut, row, head, M, H, D)
            dots = tl.dot(k, q.T)
            if WITH_DK:
                dp = tl.dot(v, d_out.T)
            scores, factor, slope = capped(dots, SCALE, CAP)
            p = tl.exp2(scores * factor - tl.load(Lse + entries)[None, :] * LOG2_E)
            if MASKED:
                keys = key + tl.arange(0, N)[:, None]
                start = tl.load(Start + row + tl.arange(0, M))[None, :]
                end = tl.load(End + row + tl.arange(0, M))[None, :]
                p = tl.where((start <= keys) & (keys < end), p, 0.0)
            if WITH_DV:
                dv = tl.dot(p.to(tl.bfloat16), d_out, dv)
            if WITH_DK:
                ds = p * slope * (dp - tl.load(Delta + entries)[None, :])
                dk = tl.dot(ds.to(tl.bfloat16), q, dk)
    if WITH_DK:
        store(DK, slot, kv_head, dk * SCALE, KV)
    if WITH_DV:
        store(DV, slot, kv_head, dv, KV)
