"""The stash and dQ for heads of 512, which leave `attention_dq` no room to work.

Each is a plain matrix product, taken a part of the head at a time.
"""

import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jgemma.triton.attention import plan, stash
from jgemma.triton.attention.plan import BLOCK
from jgemma.triton.attention.tiles import LOG2_E, Tile, capped, constants, load, seen, store, tiled
from jgemma.triton.launch import launch

SCORES = Tile(BLOCK.value, BLOCK.value, warps=8, stages=3)
QUERIES = Tile(BLOCK.value, 64, warps=8, stages=3)
DEPTH = 64


def query_gradients(
    inputs: tuple[Array, ...],
    spans: tuple[Array, Array, Array],
    outputs: tuple[Array, Array, Array],
    scale: float,
    softcap: float | None,
) -> tuple[Array, Array, Array]:
    """dQ, P and dS, from `(q, k, v, d_out)`, `(start, end, plan)` and `(out, lse, d_lse)`."""
    (q, k, _, d_out), (out, lse, d_lse) = inputs, outputs
    batch, queries, heads, size = q.shape
    delta = (out.astype(jnp.float32) * d_out).sum(-1).swapaxes(1, 2) - d_lse
    p, ds = launch(
        attention_scores,
        *(tiled(x, BLOCK.value, DEPTH) for x in inputs),
        *spans,
        lse,
        delta,
        outputs=(stash.buffer(q, k),) * 2,
        grid=(k.shape[1] // BLOCK.value, queries // SCORES.queries, batch * heads),
        W=DEPTH,
        **constants(q, k, SCORES, scale, softcap),
    )
    dq = launch(
        attention_dq_from_stash,
        tiled(ds, QUERIES.queries, QUERIES.keys),
        tiled(k, QUERIES.keys, stash.WIDTH),
        spans[2],
        outputs=q,
        grid=(heads * size // stash.WIDTH, queries // QUERIES.queries, batch),
        W=stash.WIDTH,
        **constants(q, k, QUERIES, scale, None),
    )
    return dq, p, ds


@triton.jit
def attention_scores(
    Q: tl.tensor,
    K: tl.tensor,
    V: tl.tensor,
    DOut: tl.tensor,
    Start: tl.tensor,
    End: tl.tensor,
    Plan: tl.tensor,
    Lse: tl.tensor,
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
    W: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = D // W
    key, query = tl.program_id(0) * N, tl.program_id(1) * M
    batch, head = tl.program_id(2) // H, tl.program_id(2) % H
    row, slot, kv_head = batch * T + query, batch * S + key, head // (H // KV)
    first, stop, _, _ = plan.read(Plan, row)
    if first <= key and key < stop:
        dots, dp = tl.zeros([M, N], tl.float32), tl.zeros([M, N], tl.float32)
        for part in range(PARTS):
            ours, theirs = head * PARTS + part, kv_head * PARTS + part
            k, v = load(K, slot, theirs, N, KV * PARTS, W), load(V, slot, theirs, N, KV * PARTS, W)
            dots = tl.dot(load(Q, row, ours, M, H * PARTS, W), k.T, dots)
            dp = tl.dot(load(DOut, row, ours, M, H * PARTS, W), v.T, dp)
        rows = tl.arange(0, M)[:, None]
        entries = tl.program_id(2) * T + query + rows
        scores, factor, slope = capped(dots, SCALE, CAP)
        p = tl.exp2(scores * factor - tl.load(Lse + entries) * LOG2_E)
        start, end = tl.load(Start + row + rows), tl.load(End + row + rows)
        p = tl.where(seen(key + tl.arange(0, N)[None, :], start, end), p, 0.0)
        corner = stash.row_of(tl.program_id(2), tl.program_id(0), query, T, S)
        store(P, corner, 0, p, 1)
        store(DS, corner, 0, p * slope * (dp - tl.load(Delta + entries)), 1)


@triton.jit
def attention_dq_from_stash(
    DS: tl.tensor,
    K: tl.tensor,
    Plan: tl.tensor,
    DQ: tl.tensor,
    T: tl.constexpr,
    S: tl.constexpr,
    H: tl.constexpr,
    KV: tl.constexpr,
    D: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    W: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = D // W
    head, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    query, batch = T - M - tl.program_id(1) * M, tl.program_id(2)
    first, stop, _, _ = plan.read(Plan, batch * T + query)
    total = tl.zeros([M, W], tl.float32)
    for key in range(first, stop, N):
        corner = stash.row_of(batch * H + head, key // BLOCK, query, T, S)
        ds = load(DS, corner, key % BLOCK // N, M, BLOCK // N, N)
        k = load(K, batch * S + key, head // (H // KV) * PARTS + part, N, KV * PARTS, W)
        total = tl.dot(ds, k, total)
    store(DQ, batch * T + query, tl.program_id(0), total * SCALE, H * PARTS)
