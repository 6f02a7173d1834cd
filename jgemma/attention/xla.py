"""Attention in plain XLA: one dense tile if the input is short, else a loop over tiles.

Tiles outside every span are skipped, and the backward pass recomputes probabilities from the
log-sum-exp, so memory is linear in length. Inside, arrays are `[B, Hkv, T, G, ...]`, where G counts
the query heads that share a key head.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

BLOCK = 256
# Stands for log(0). It is finite so that two empty runs can be joined without a NaN.
EMPTY = -1e30


def multiple(length: int) -> int:
    """What a query or key length has to be a multiple of."""
    return min(length, BLOCK)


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
    """The output `[B, T, H, D]` and the log-sum-exp `[B, H, T]`."""
    shape, keys = q.shape, k.shape[1]
    q, k, v = _group(q, k.shape[2]), k.swapaxes(1, 2), v.swapaxes(1, 2)

    def query_block(_: None, block: tuple[Array, ...]) -> tuple[None, tuple[Array, Array]]:
        q, start, end = block[0], block[1][:, 0], block[2][:, 0]

        def key_block(at: Array | int, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            top, total, out = carry
            scores = _scores(q, _keys(k, at), scale, softcap)
            seen = _seen(start, end, at, multiple(keys), ring)
            new_top = jnp.maximum(top, jnp.where(seen, scores, EMPTY).max(-1))
            p = jnp.where(seen, jnp.exp(scores - new_top[..., None]), 0)
            fade = jnp.exp(top - new_top)
            out = out * fade[..., None] + _dot("bhtgs,bhsd->bhtgd", p, _keys(v, at))
            return new_top, total * fade + p.sum(-1), out

        zero = jnp.zeros_like(q, jnp.float32)
        top, total, out = _over_keys(
            key_block, (zero[..., 0] + EMPTY, zero[..., 0], zero), start, end, keys, ring
        )
        total = jnp.where(total == 0, 1, total)
        return None, ((out / total[..., None]).astype(q.dtype), top + jnp.log(total))

    _, (out, lse) = _over_queries(query_block, None, (q, start[:, None], end[:, None]))
    return out.swapaxes(1, 2).reshape(shape), lse.swapaxes(2, 3).reshape(shape[0], shape[2], -1)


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
    """The gradients of `q`, `k` and `v`."""
    shape, (_, keys, kv_heads, _) = q.shape, k.shape
    delta = (out.astype(jnp.float32) * d_out).sum(-1) - d_lse.swapaxes(1, 2)
    rows = tuple(_group(x, kv_heads) for x in (q, d_out, lse.swapaxes(1, 2), delta))
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)

    def query_block(
        d_kv: tuple[Array, ...], block: tuple[Array, ...]
    ) -> tuple[tuple[Array, ...], Array]:
        q, d_out, lse, delta = block[:4]
        start, end = block[4][:, 0], block[5][:, 0]

        def key_block(at: Array | int, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            dq, dk, dv = carry
            scores = _scores(q, _keys(k, at), scale, softcap)
            seen = _seen(start, end, at, multiple(keys), ring=0)
            p = jnp.where(seen, jnp.exp(scores - lse[..., None]), 0)
            ds = p * (_dot("bhtgd,bhsd->bhtgs", d_out, _keys(v, at)) - delta[..., None]) * scale
            if softcap is not None:
                ds *= 1 - jnp.square(scores / softcap)
            return (
                dq + _dot("bhtgs,bhsd->bhtgd", ds, _keys(k, at)),
                _add_keys(dk, _dot("bhtgs,bhtgd->bhsd", ds, q), at),
                _add_keys(dv, _dot("bhtgs,bhtgd->bhsd", p, d_out), at),
            )

        dq, dk, dv = _over_keys(
            key_block, (jnp.zeros_like(q, jnp.float32), *d_kv), start, end, keys, ring=0
        )
        return (dk, dv), dq.astype(q.dtype)

    zero = jnp.zeros_like(k, jnp.float32)
    (dk, dv), dq = _over_queries(query_block, (zero, zero), (*rows, start[:, None], end[:, None]))
    return (
        dq.swapaxes(1, 2).reshape(shape),
        dk.astype(k.dtype).swapaxes(1, 2),
        dv.astype(v.dtype).swapaxes(1, 2),
    )


def _over_queries(step, carry, rows):
    import jax

    length = rows[0].shape[2]
    if length <= BLOCK:
        return step(carry, rows)
    blocks = tuple(
        jnp.moveaxis(x.reshape(*x.shape[:2], -1, BLOCK, *x.shape[3:]), 2, 0) for x in rows
    )
    carry, results = lax.scan(step, carry, blocks)
    return carry, jax.tree.map(lambda x: lax.collapse(jnp.moveaxis(x, 0, 2), 2, 4), results)


def _over_keys(step, carry, start, end, keys, ring):
    if keys <= BLOCK:
        return step(0, carry)
    if ring:
        start, end = start % ring, start % ring + end - start
        start, end = jnp.where(end > ring, 0, start), jnp.minimum(end, ring)
    first = jnp.where(start < end, start, keys).min() // BLOCK
    stop = (jnp.where(start < end, end, 0).max() + BLOCK - 1) // BLOCK
    return lax.fori_loop(first, stop, lambda n, carry: step(n * BLOCK, carry), carry)


def _group(x: Array, kv_heads: int) -> Array:
    return x.reshape(*x.shape[:2], kv_heads, -1, *x.shape[3:]).swapaxes(1, 2)


def _keys(x: Array, at: Array | int) -> Array:
    return lax.dynamic_slice_in_dim(x, at, multiple(x.shape[2]), axis=2)


def _add_keys(x: Array, block: Array, at: Array | int) -> Array:
    return lax.dynamic_update_slice_in_dim(x, _keys(x, at) + block, at, axis=2)


def _dot(spec: str, a: Array, b: Array) -> Array:
    precision = lax.Precision.HIGHEST if b.dtype == jnp.float32 else None
    return jnp.einsum(
        spec, a.astype(b.dtype), b, precision=precision, preferred_element_type=jnp.float32
    )


def _scores(q: Array, k: Array, scale: float, softcap: float | None) -> Array:
    raw = _dot("bhtgd,bhsd->bhtgs", q, k)
    return raw * scale if softcap is None else softcap * jnp.tanh(raw * (scale / softcap))


def _seen(start: Array, end: Array, at: Array | int, size: int, ring: int) -> Array:
    slot = at + jnp.arange(size)
    start, end = start[:, None, :, None, None], end[:, None, :, None, None]
    if ring:
        return ((slot - start) % ring < end - start) & (slot < ring)
    return (start <= slot) & (slot < end)
