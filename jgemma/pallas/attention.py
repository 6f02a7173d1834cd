"""Flash attention over spans, forward and backward.

`[B, T, H, D]` is seen as `[B, T, H * D]`, so a tile is some rows of one head and nothing is
transposed. Blocks of keys outside every span of a block of queries are never fetched.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from jgemma.pallas import tiles
from jgemma.pallas.tiles import EMPTY, LANES, dot, launch, scores, seen, visited, visits


def padded_sizes(queries: int, keys: int, size: int) -> tuple[int, int, int]:
    size += -size % LANES
    height, width = tiles.block_for(size, queries), tiles.block_for(size, keys)
    return queries + -queries % height, keys + -keys % width, size


def _flat(x: Array) -> Array:
    return x.reshape(*x.shape[:2], -1)


def _walk_keys(q: Array, k: Array, start: Array, end: Array) -> tuple[Any, ...]:
    """For the grid (row, head, block of queries, step): its plan and size, and the blocks of a
    query array, a key array, a column for each query, and a column for each query and head."""
    (batch, queries, heads, size), (_, keys, kv_heads, _) = q.shape, k.shape
    height, width = tiles.block_for(size, queries), tiles.block_for(size, keys)
    blocks = queries // height

    def key_block(b: Any, h: Any, i: Any, step: Any, *plan: Any) -> tuple[Any, ...]:
        first, count = plan
        return b, visited(first, count, b * blocks + i, step), jax.lax.div(h, heads // kv_heads)

    return (
        visits(start, end, height, width),
        (batch, heads, blocks),
        pl.BlockSpec((None, height, size), lambda b, h, i, *_: (b, i, h)),
        pl.BlockSpec((None, width, size), key_block),
        pl.BlockSpec((None, height, 1), lambda b, h, i, *_: (b, i, 0)),
        pl.BlockSpec((None, None, height, 1), lambda b, h, i, *_: (b, h, i, 0)),
    )


def forward(
    q: Array, k: Array, v: Array, start: Array, end: Array, *, ring: int, **options: Any
) -> tuple[Array, Array]:
    assert not ring, "a ring is read by the decoding kernel, or by XLA"
    plan, grid, query, key, column, entry = _walk_keys(q, k, start, end)
    _, height, size = query.block_shape
    lse = jax.ShapeDtypeStruct((*grid[:2], q.shape[1], 1), jnp.float32)
    spans = [(x[..., None], column) for x in (start, end)]
    inputs = [(_flat(q), query), (_flat(k), key), (_flat(v), key), *spans]
    outputs = [(_flat(q), query), (lse, entry)]
    sums = [(height, size), (height, 1), (height, 1)]
    out, lse = launch(attention_forward, plan, grid, inputs, outputs, sums, **options)
    return out.reshape(q.shape), lse[..., 0]


def attention_forward(first: Any, count: Any, *refs: Any, scale: float, softcap: Any) -> None:
    q, k, v, start, end, out, lse, mixed, top, total = refs
    at, step = pl.program_id(0) * pl.num_programs(2) + pl.program_id(2), pl.program_id(3)

    @pl.when(step == 0)
    def _() -> None:
        mixed[...], total[...] = jnp.zeros_like(mixed), jnp.zeros_like(total)
        top[...] = jnp.full_like(top, EMPTY)

    @pl.when(step < count[at])
    def _() -> None:
        tile, _ = scores(q[...], k[...].astype(q.dtype), scale, softcap)
        mask = seen(start[...], end[...], first[at] + step, tile.shape, 1)
        tile = jnp.where(mask, tile, 2 * EMPTY)
        new_top = jnp.maximum(top[...], tile.max(1, keepdims=True))
        p, fade = jnp.exp(tile - new_top), jnp.exp(top[...] - new_top)
        top[...], total[...] = new_top, total[...] * fade + p.sum(1, keepdims=True)
        mixed[...] = mixed[...] * fade + dot(p, v[...].astype(q.dtype))

    @pl.when(step == pl.num_programs(3) - 1)
    def _() -> None:
        divisor = jnp.where(total[...] == 0, 1, total[...])
        out[...], lse[...] = (mixed[...] / divisor).astype(out.dtype), top[...] + jnp.log(divisor)


def backward(*arrays: Array, **options: Any) -> tuple[Array, Array, Array]:
    """From `q, k, v, start, end, out, lse, d_out, d_lse`: the gradients of the first three."""
    q, k, v, start, end, out, lse, d_out, d_lse = arrays
    delta = (out.astype(jnp.float32) * d_out).sum(-1).mT - d_lse
    matrices, vectors = [_flat(x) for x in (q, k, v, d_out)], (start, end, lse, delta)

    plan, grid, query, key, column, entry = _walk_keys(q, k, start, end)
    (_, height, size), (_, width, _) = query.block_shape, key.block_shape
    specs = query, key, key, query, column, column, entry, entry
    inputs = list(zip([*matrices, *(x[..., None] for x in vectors)], specs, strict=True))
    outputs = [(matrices[0], query)]
    (dq,) = launch(attention_dq, plan, grid, inputs, outputs, [(height, size)], **options)

    plan, grid, query, key, row, entry = _walk_queries(q, k, plan, height, width)
    specs = query, key, key, query, row, row, entry, entry
    inputs = list(zip([*matrices, *(x[..., None, :] for x in vectors)], specs, strict=True))
    outputs = [(matrices[1], key)] * 2
    dk, dv = launch(attention_dkv, plan, grid, inputs, outputs, [(width, size)] * 2, **options)
    return dq.reshape(q.shape), dk.reshape(k.shape), dv.reshape(v.shape)


def _walk_queries(q: Array, k: Array, plan: Any, height: int, width: int) -> tuple[Any, ...]:
    """As `_walk_keys`, for the grid (row, key head, block of keys, head of its group, step)."""
    (batch, _, heads, size), (_, keys, kv_heads, _) = q.shape, k.shape
    group, blocks = heads // kv_heads, keys // width
    offset = jnp.arange(blocks)[:, None] - plan[0][:, None]
    meets, index = (offset >= 0) & (offset < plan[1][:, None]), jnp.arange(offset.shape[2])
    first = meets.argmax(-1).astype(jnp.int32)
    count = jnp.where(meets, index + 1, 0).max(-1) - first

    def spec(shape: tuple[Any, ...], place: Any) -> pl.BlockSpec:
        def block(b: Any, h: Any, j: Any, member: Any, step: Any, first: Any, count: Any) -> Any:
            return place(b, h * group + member, visited(first, count, b * blocks + j, step))

        return pl.BlockSpec(shape, block)

    return (
        (first, count),
        (batch, kv_heads, blocks, group),
        spec((None, height, size), lambda b, h, i: (b, i, h)),
        pl.BlockSpec((None, width, size), lambda b, h, j, *_: (b, j, h)),
        spec((None, 1, height), lambda b, h, i: (b, 0, i)),
        spec((None, None, 1, height), lambda b, h, i: (b, h, 0, i)),
    )


def _tile_gradients(
    refs: Any, key_block: Any, key_axis: int, **options: Any
) -> tuple[Array, Array]:
    """A tile's probabilities, and the gradient of its raw products."""
    q, k, v, d_out, start, end, lse, delta = (ref[...] for ref in refs)
    tile, slope = scores(*((q, k) if key_axis else (k, q)), **options)
    mask = seen(start, end, key_block, tile.shape, key_axis)
    p = jnp.exp(jnp.where(mask, tile - lse, EMPTY))
    dp = dot(d_out, v, transposed=True) if key_axis else dot(v, d_out, transposed=True)
    return p, p * (dp - delta) * slope


def attention_dq(first: Any, count: Any, *refs: Any, **options: Any) -> None:
    *inputs, dq, total = refs
    at, step = pl.program_id(0) * pl.num_programs(2) + pl.program_id(2), pl.program_id(3)

    @pl.when(step == 0)
    def _() -> None:
        total[...] = jnp.zeros_like(total)

    @pl.when(step < count[at])
    def _() -> None:
        _, ds = _tile_gradients(inputs, first[at] + step, 1, **options)
        total[...] += dot(ds, inputs[1][...])

    @pl.when(step == pl.num_programs(3) - 1)
    def _() -> None:
        dq[...] = total[...].astype(dq.dtype)


def attention_dkv(first: Any, count: Any, *refs: Any, **options: Any) -> None:
    """Tiles here are keys by queries."""
    *inputs, dk, dv, dk_total, dv_total = refs
    block, member, step = pl.program_id(2), pl.program_id(3), pl.program_id(4)

    @pl.when((member == 0) & (step == 0))
    def _() -> None:
        dk_total[...], dv_total[...] = jnp.zeros_like(dk_total), jnp.zeros_like(dv_total)

    @pl.when(step < count[pl.program_id(0) * pl.num_programs(2) + block])
    def _() -> None:
        p, ds = _tile_gradients(inputs, block, 0, **options)
        dk_total[...] += dot(ds, inputs[0][...])
        dv_total[...] += dot(p, inputs[3][...])

    @pl.when((member == pl.num_programs(3) - 1) & (step == pl.num_programs(4) - 1))
    def _() -> None:
        dk[...], dv[...] = dk_total[...].astype(dk.dtype), dv_total[...].astype(dv.dtype)
